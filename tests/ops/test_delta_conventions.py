"""The gated delta scan under transforms, compilers, bad offsets and the GPU's own features."""

import io
from functools import partial

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opsdispatch import Segments, explain, gated_delta_scan, use_backend

PTR, OTHER_PTR = [0, 18, 18, 21], [0, 1, 21, 21]
BAD = {
    "short": ([0, 3, 3, 4], r"21, but ptr\[3\] is 4"),
    "long": ([0, 3, 3, 2**33], r"ptr\[3\] is 8589934592"),
    "falling": ([0, 2**40, -7, 21], r"never fall, but ptr\[2\] is -7"),
}


class Scan(torch.nn.Module):
    def forward(self, ptr, q, k, v, g, beta, initial):
        return gated_delta_scan(q, k, v, g, beta, ptr, initial=initial)


scan = Scan()


def leaves(device, dtype=torch.float64, tokens=21):
    shapes = [(tokens, 2, 3)] * 2 + [(tokens, 4, 5)] + [(tokens, 4)] * 2 + [(3, 4, 3, 5)]
    q, k, v, g, beta, initial = (torch.rand(shape, dtype=dtype, device=device) for shape in shapes)
    return [x.requires_grad_() for x in (q, k - 0.5, v, -g / 4, beta, initial)]


def step(function, ptr, operands):
    out, final = function(ptr, *operands)
    return out.detach(), final.detach(), *torch.autograd.grad(out.sum() + final.sum(), operands)


def check_derivatives(call, operands):
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(call, operands, check_forward_ad=True, **checks)
    assert gradgradcheck(call, operands, check_fwd_over_rev=True, **checks)


def test_first_and_second_derivatives(device):
    check_derivatives(partial(scan, PTR), leaves(device))


def test_derivatives_without_beta_or_initial(device):
    check_derivatives(lambda *operands: scan(PTR, *operands, None, None), leaves(device)[:4])


@pytest.mark.parametrize("wanted", range(6))
def test_derivatives_of_one_operand(device, wanted):
    operands = [x.detach().requires_grad_(i == wanted) for i, x in enumerate(leaves(device))]
    assert gradcheck(partial(scan, PTR), operands, check_forward_ad=True, fast_mode=True)


def test_derivatives_without_tokens(device):
    initial = leaves(device)[5]
    call = partial(scan, [0] * 4, *(x.detach() for x in leaves(device, tokens=0)[:5]))
    assert gradcheck(lambda x: call(x)[1], initial, check_forward_ad=True, fast_mode=True)


def test_higher_derivatives_are_finite_where_the_state_is_cleared(device):
    operands = leaves(device)
    operands[3].data[[0, 7, 16]] = -torch.inf
    grads = torch.autograd.grad(scan(PTR, *operands)[0].square().sum(), operands, create_graph=True)
    seconds = torch.autograd.grad(sum(x.square().sum() for x in grads), operands)
    _, tangents = func.jvp(partial(scan, PTR), tuple(operands), tuple(leaves(device)))
    assert all(x.isfinite().all() and x.any() for x in (*seconds, *tangents))


def test_torch_func_agrees_with_autograd(device):
    operands, x = leaves(device), torch.rand(2, dtype=torch.float64, device=device)

    def call(x):
        outputs = scan(PTR, *(each.detach() * x[i % 2] for i, each in enumerate(operands)))
        return torch.stack([each.sin().sum() for each in outputs])

    def loss(x):
        return call(x).sum()

    jacobian = torch.autograd.functional.jacobian(call, x)
    assert_close([func.jacrev(call)(x), func.jacfwd(call)(x)], [jacobian] * 2)
    hessian = torch.autograd.functional.hessian(loss, x)
    assert_close([func.hessian(loss)(x), func.jacfwd(func.jacfwd(loss))(x)], [hessian] * 2)
    assert_close(func.functionalize(call)(x), call(x))
    assert_close(func.vmap(call)(torch.stack([x, x / 2])), torch.stack([call(x), call(x / 2)]))


def test_vmap_of_grad_over_offsets(device):
    operands, ptrs = leaves(device), torch.tensor([PTR, OTHER_PTR], device=device)
    d_q = func.grad(lambda q, ptr: scan(ptr, q, *operands[1:])[0].sum())
    grads = func.vmap(d_q, (None, 0))(operands[0].detach(), ptrs)
    assert_close(grads, torch.stack([step(scan, ptr, operands)[2] for ptr in ptrs]))


def test_conventions(device):
    operands = leaves(device, torch.float32)
    expected = step(scan, PTR, operands)
    doubled = step(lambda *args: [x.mul_(2) for x in scan(*args)], PTR, operands)
    assert_close(doubled, [2 * x for x in expected])
    assert_close(step(partial(checkpoint, scan, use_reentrant=False), PTR, operands), expected)
    with torch.inference_mode():
        assert_close(scan(PTR, *operands), expected[:2])
    with torch.autocast(device.type):
        assert_close(step(scan, PTR, operands), expected)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = step(scan, PTR, operands)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(results, expected)


def test_meta_tensors_give_shapes():
    shapes = [x.shape for x in step(scan, PTR, leaves("cpu"))]
    for ptr in (PTR, torch.tensor(PTR, device="meta")):
        assert [x.shape for x in step(scan, ptr, leaves("meta")) if x.is_meta] == shapes


def test_complex_tensors_go_to_the_reference(any_device):
    operands = leaves(any_device, torch.complex128)

    def call(*operands):
        return scan(PTR, *(x.conj() for x in operands))

    assert [entry.backend for entry in explain(call, *operands)] == ["reference"]
    assert_close(call(*operands), [x.conj() for x in scan(PTR, *operands)])
    assert gradcheck(call, operands, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call, operands, fast_mode=True)


def test_backend_of_a_call_governs_its_backward_pass(any_device):
    def forward(*args):
        with use_backend("reference"):
            return scan(*args)

    ran = [(each.op, each.backend) for each in explain(step, forward, PTR, leaves(any_device))]
    assert ran == [("gated_delta_scan", "reference"), *[("chunk_states", "reference")] * 2]


def check_both_plans(run, device, plan=lambda ptr: ptr):
    for offsets in (PTR, OTHER_PTR):
        ptr, operands = plan(torch.tensor(offsets, device=device)), leaves(device)
        assert_close(step(run, ptr, operands), step(scan, ptr, operands))


@pytest.mark.parametrize(
    ("compiler", "plan"),
    [("aot_eager", Segments.from_ptr), ("inductor", torch.clone)],
    ids=["aot_eager", "inductor"],
)
def test_compiles_once_for_all_segment_sizes(device, compiler, plan):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    check_both_plans(torch.compile(scan, fullgraph=True, backend=counter), device, plan)
    assert counter.frame_count == 1


def test_compiles_once_for_all_lengths(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(scan, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (7, 8, 400):
        ptr, operands = (
            torch.tensor([0, 2, 2, tokens], device=device),
            leaves(device, tokens=tokens),
        )
        assert_close(step(compiled, ptr, operands), step(scan, ptr, operands))
    assert counter.frame_count == 1


def test_compiles_with_a_scale_and_nothing_optional(device):
    def bare(scale, q, k, v, g):
        return gated_delta_scan(q, k, v, g, None, scale=scale)

    torch.compiler.reset()
    compiled, operands = torch.compile(bare, fullgraph=True, backend="aot_eager"), leaves(device)
    for scale in (0.5, 0.25):
        assert_close(step(compiled, scale, operands[:4]), step(bare, scale, operands[:4]))


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    args = torch.tensor(PTR, device=device), *leaves(device)
    check_both_plans(torch.export.export(scan, args, strict=strict).module(), device)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_trace_survives_saving_and_other_sizes(device):
    file, ptr = io.BytesIO(), torch.tensor(PTR, device=device)
    torch.jit.save(torch.jit.trace(scan, (ptr, *leaves(device))), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    with torch.jit.optimized_execution(False):
        check_both_plans(loaded, device)
        q, k, v, g, beta, initial = leaves(device, tokens=42)
        other = 2 * ptr, q[..., :2], k[..., :2], v, g, beta, initial[:, :, :2]
        assert_close(loaded(*other), scan(*other))
        with pytest.raises(RuntimeError, match=r"initial must be .* here \[2, 4, 3, 5\]"):
            loaded(ptr[[0, 1, 3]], *leaves(device))
        with pytest.raises(RuntimeError, match=r"q must be torch\.float64"):
            loaded(2 * ptr, q.float(), k, v, g, beta, initial)


@pytest.mark.parametrize("mode", ["raise", "strict"])
def test_bad_ptr_raises_at_the_call(device, monkeypatch, mode):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", mode)
    operands = leaves(device)
    expected = scan(PTR, *operands)
    for ptr, message in BAD.values():
        with pytest.raises(ValueError, match=f"gated_delta_scan: .*{message}"):
            scan(torch.tensor(ptr, device=device if mode == "strict" else "cpu"), *operands)
    assert_close(scan(PTR, *operands), expected)


def test_bad_ptr_warns_and_gives_zeros(device, monkeypatch, poisoned_allocations):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    *tokens, initial = leaves(device)
    for ptr, message in (*BAD.values(), ([0], r"ptr\[0\] is 0")):
        operands = *tokens, initial[: len(ptr) - 1]
        with pytest.warns(RuntimeWarning, match=message):
            results = step(scan, torch.tensor(ptr, device=device), operands)
            is_set = [bool(x.any()) for x in results]  # which waits for the GPU
            Segments.from_sizes([1])
        assert is_set == [False] * 8


def test_a_ptr_that_failed_its_check_gives_nan(device):
    """As the operator gets it on a GPU, where the error comes later."""

    def unchecked(ptr, *operands):
        return torch.ops.opsdispatch.gated_delta_scan(*operands, ptr, None, "")

    results = step(unchecked, torch.zeros(4, dtype=torch.int64, device=device), leaves(device))
    assert [bool(x.isnan().all()) for x in results] == [True] * 8


@pytest.mark.gpu
def test_gpu_gives_nan_and_the_next_call_raises(cuda):
    operands = leaves(cuda)
    expected = scan(PTR, *operands)
    for ptr, message in BAD.values():
        assert all(x.isnan().all() for x in scan(torch.tensor(ptr, device=cuda), *operands))
        with pytest.raises(ValueError, match=rf"gated_delta_scan: .*{message}.*conventions.py:\d+"):
            Segments.from_sizes([1])
    assert_close(scan(PTR, *operands), expected)


@pytest.mark.gpu
def test_calls_do_not_wait_for_the_gpu(cuda):
    operands, ptr = leaves(cuda), torch.tensor(PTR, device=cuda)
    expected = step(scan, ptr, operands)  # builds the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [step(scan, each, operands) for each in (ptr, PTR, Segments.from_ptr(ptr))]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, [expected] * 3)


@pytest.mark.gpu
def test_graph_replays_with_other_values_and_segments(cuda):
    operands = [x.detach() for x in leaves(cuda)]
    ptr, graph = torch.tensor(PTR, device=cuda), torch.cuda.CUDAGraph()

    def fresh_step():
        return step(scan, ptr, [x.detach().requires_grad_() for x in operands])

    fresh_step()
    with torch.cuda.graph(graph):
        results = fresh_step()
    for offsets in (OTHER_PTR, PTR):
        ptr.copy_(torch.tensor(offsets))
        operands[2].uniform_()
        graph.replay()
        assert_close(results, fresh_step())


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(cuda):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of GPU memory")
    tokens, ptr = 2**19 + 64, [*range(0, 2**19 + 1, 2**13), 2**19 + 64]
    k = torch.full((tokens, 1, 16), 0.25, dtype=torch.bfloat16, device=cuda)
    v, g = k.new_zeros(tokens, 32, 128), torch.zeros(tokens, 32, device=cuda)
    v[-2, -1, -1] = 7
    out, final = gated_delta_scan(k, k, v, g, None, ptr, scale=1)
    assert out[-3:, -1, -1].tolist() == [0, 7, 7] and final.sum() == 7 * 4
    del v, out
    torch.cuda.empty_cache()
