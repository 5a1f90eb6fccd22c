"""Both scans under derivatives, transforms, compilers, bad offsets and the GPU's own features."""

import io
from functools import partial

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opsdispatch import Segments, explain, linear_scan, scan, use_backend
from opsdispatch.plugin import SCAN_OPS

PTR, OTHER_PTR = [0, 3, 3, 5], [0, 1, 5, 5]


def recurrence(x, ptr, reverse=False, has_initial=True):
    initial = x[:3].sin() if has_initial else None
    return linear_scan(x[:, :1].cos(), x, ptr, initial=initial, reverse=reverse)


def backwards_and_exclusive(x, ptr, op):
    return scan(x, ptr, op=op, exclusive=True, reverse=True).clamp(-99, 99)


# Each takes `x` `[5, 2]` and the offsets of three segments.
FORWARDS = {op: partial(scan, op=op) for op in SCAN_OPS} | {"linear": recurrence}
FUNCTIONS = {
    **FORWARDS,
    **{f"{op}_turned": partial(backwards_and_exclusive, op=op) for op in SCAN_OPS},
    "linear_turned": partial(recurrence, reverse=True),
    "linear_from_nothing": partial(recurrence, has_initial=False),
}


def each_of(*names):
    return pytest.mark.parametrize("function", [FUNCTIONS[name] for name in names], ids=names)


each_function = each_of(*FUNCTIONS)
each_derivative = each_of("sum", "prod_turned", "max", "logsumexp", "linear")


def leaf(device, dtype=torch.float64):
    return torch.randn(5, 2, dtype=dtype, device=device, requires_grad=True)


def step(function, x, ptr):
    out = function(x, ptr)
    return out.detach(), *torch.autograd.grad(out.sum(), x)


@each_function
def test_first_and_second_derivatives(device, function):
    call, checks = partial(function, ptr=PTR), {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(call, leaf(device), check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(call, leaf(device), check_fwd_over_rev=True, **checks)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2), (1, 2)], ids=str)
def test_derivatives_of_some_operands(device, wanted):
    operands = [leaf(device)[:rows].detach() for rows in (5, 5, 3)]
    for position in wanted:
        operands[position].requires_grad_()

    def call(a, b, initial):
        return linear_scan(a, b, PTR, initial=initial)

    assert torch.autograd.gradcheck(call, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, operands, fast_mode=True)


@each_derivative
def test_torch_func_agrees_with_autograd(device, function):
    x, call = leaf(device).detach(), partial(function, ptr=PTR)

    def loss(x):
        return call(x).sin().sum()

    jacobian = torch.autograd.functional.jacobian(call, x)
    assert_close([func.jacrev(call)(x), func.jacfwd(call)(x)], [jacobian] * 2)
    hessian = torch.autograd.functional.hessian(loss, x)
    assert_close([func.hessian(loss)(x), func.jacfwd(func.jacfwd(loss))(x)], [hessian] * 2)
    assert_close(func.functionalize(call)(x), call(x))
    samples = torch.stack([x, -x], 2)
    assert_close(func.vmap(call, 2)(samples), torch.stack([call(x), call(-x)]))
    assert func.vmap(call, 2)(samples[..., :0]).shape == (0, 5, 2)


@each_derivative
def test_vmap_of_grad_over_offsets(device, function):
    x, ptrs = leaf(device), torch.tensor([PTR, OTHER_PTR], device=device)
    grads = func.vmap(func.grad(lambda *args: function(*args).sum()), (None, 0))(x.detach(), ptrs)
    assert_close(grads, torch.stack([step(function, x, ptr)[1] for ptr in ptrs]))


@each_derivative
def test_conventions(device, function):
    x = leaf(device, torch.float32)
    out, d_x = step(function, x, PTR)
    assert_close(step(lambda *args: function(*args).mul_(2), x, PTR), (2 * out, 2 * d_x))
    for reentrant in (False, True):
        x.grad = None
        checkpoint(function, x, PTR, use_reentrant=reentrant).sum().backward()
        assert_close(x.grad, d_x)
    with torch.inference_mode():
        assert_close(function(x, PTR), out)
    with torch.autocast(device.type):
        assert_close(step(function, x, PTR), (out, d_x))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = step(function, x, PTR)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(results, (out, d_x))


@each_derivative
def test_meta_tensors_give_shapes(function):
    for ptr in (PTR, torch.tensor(PTR, device="meta")):
        results = step(function, leaf("meta"), ptr)
        assert [(each.shape, each.is_meta) for each in results] == [((5, 2), True)] * 2


@each_of("sum", "prod", "linear")
def test_complex_tensors_go_to_the_reference(any_device, function):
    x = leaf(any_device, torch.complex128)

    def call(x):
        return function(x.conj(), PTR)

    assert [entry.backend for entry in explain(call, x)] == ["reference"]
    assert_close(call(x), function(x, PTR).conj())
    assert torch.autograd.gradcheck(call, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, x, fast_mode=True)


@each_derivative
def test_backend_of_a_call_governs_its_backward_pass(any_device, function):
    def forward(x, ptr):
        with use_backend("reference"):
            return function(x, ptr)

    backends = [entry.backend for entry in explain(step, forward, leaf(any_device), PTR)]
    assert backends == ["reference"] * max(len(backends), 2)


class Program(torch.nn.Module):
    """Every kind of derivative at once, since each compilation takes a while."""

    def forward(self, x, ptr):
        whole = scan(x, dim=1) + linear_scan(x[0], x)
        parts = recurrence(x, ptr) + scan(x, ptr, op="max") + scan(x, ptr, op="logsumexp")
        return whole + parts + scan(x, ptr, op="prod", exclusive=True) + scan(x > 0, ptr)


def check_both_plans(run, device, plan=lambda ptr: ptr):
    for offsets in (PTR, OTHER_PTR):
        x, ptr = leaf(device), plan(torch.tensor(offsets, device=device))
        assert_close(step(run, x, ptr), step(Program(), x, ptr))


@pytest.mark.parametrize(
    ("compiler", "plan"),
    [("aot_eager", Segments.from_ptr), ("inductor", torch.clone)],
    ids=["aot_eager", "inductor"],
)
def test_compiles_once_for_all_segment_sizes(device, compiler, plan):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    check_both_plans(torch.compile(Program(), fullgraph=True, backend=counter), device, plan)
    assert counter.frame_count == 1


def test_compiles_once_for_all_lengths(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Program(), fullgraph=True, dynamic=True, backend=counter)
    for rows in (7, 8, 30):
        x = torch.rand(rows, 6, dtype=torch.float64, device=device, requires_grad=True)
        ptr = torch.tensor([0, 2, 2, rows], device=device)
        assert_close(step(compiled, x, ptr), step(Program(), x, ptr))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    args = leaf(device), torch.tensor(PTR, device=device)
    check_both_plans(torch.export.export(Program(), args, strict=strict).module(), device)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_trace_survives_saving_and_other_widths(device):
    file, ptr = io.BytesIO(), torch.tensor(PTR, device=device)
    torch.jit.save(torch.jit.trace(Program(), (leaf(device), ptr)), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    with torch.jit.optimized_execution(False):
        check_both_plans(loaded, device)
        x = torch.rand(5, 3, dtype=torch.float64, device=device)
        assert_close(loaded(x, ptr), Program()(x, ptr))
        with pytest.raises(RuntimeError, match="expanded size"):
            loaded(x, ptr[[0, 1, 3]])  # one segment fewer than there are initial states


def test_trace_takes_gates_that_broadcast_another_way(device):
    a, b = torch.rand(5, 1, 2, device=device), torch.rand(5, 3, 2, device=device)
    traced = torch.jit.trace(lambda a, b: linear_scan(a, b), (a[..., :1], b))
    assert_close(traced(a, b), linear_scan(a, b))


BAD = {
    "short": ([0, 3, 3, 4], r"5, but ptr\[3\] is 4"),
    "long": ([0, 3, 3, 2**33], r"ptr\[3\] is 8589934592"),
    "shifted": ([1, 3, 3, 5], r"start at 0, but ptr\[0\] is 1"),
    "falling": ([0, 2**40, -7, 5], r"never fall, but ptr\[2\] is -7"),
}


@each_of("sum", "linear")
@pytest.mark.parametrize("mode", ["raise", "strict"])
def test_bad_ptr_raises_at_the_call(device, monkeypatch, function, mode):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", mode)
    x = leaf(device)
    expected = function(x, PTR)
    for ptr, message in BAD.values():
        with pytest.raises(ValueError, match=f"scan: .*{message}"):
            function(x, torch.tensor(ptr, device=device if mode == "strict" else "cpu"))
    assert_close(function(x, PTR), expected)


def warned(call, message):
    with pytest.warns(RuntimeWarning, match=message):
        results = [each.tolist() for each in call()]  # which waits for the GPU
        Segments.from_sizes([1])
    return results


@each_of(*FORWARDS)
def test_bad_ptr_warns_and_gives_zeros(device, monkeypatch, poisoned_allocations, function):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    x = (1000 * leaf(device).abs()).detach().requires_grad_()  # too large for exp
    for ptr, message in BAD.values():
        call = partial(step, function, x, torch.tensor(ptr, device=device))
        assert warned(call, message) == [[[0, 0]] * 5] * 2


def test_rows_without_any_segment(device, monkeypatch, poisoned_allocations):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    ptr = torch.tensor([0], device=device)
    call = partial(step, lambda x, ptr: linear_scan(x, x, ptr, initial=x[:0]), leaf(device), ptr)
    assert warned(call, r"ptr\[0\] is 0") == [[[0, 0]] * 5] * 2


@pytest.mark.gpu
@each_of("sum", "max", "linear")
def test_gpu_gives_nan_and_the_next_call_raises(cuda, function):
    x = leaf(cuda)
    expected = function(x, PTR)
    for ptr, message in BAD.values():
        assert function(x, torch.tensor(ptr, device=cuda)).isnan().all()
        with pytest.raises(ValueError, match=rf"scan: .*{message}.*conventions.py:\d+"):
            Segments.from_sizes([1])
    assert_close(function(x, PTR), expected)


@pytest.mark.gpu
def test_gpu_gives_integers_zeros_for_a_bad_ptr(cuda):
    x, ptr = torch.ones(5, dtype=torch.int32, device=cuda), torch.tensor([0, 4], device=cuda)
    assert scan(x, ptr, op="max").tolist() == [0] * 5
    with pytest.raises(ValueError, match=r"ptr\[1\] is 4"):
        Segments.from_sizes([1])


@pytest.mark.gpu
def test_calls_do_not_wait_for_the_gpu(cuda):
    x, ptr = leaf(cuda), torch.tensor(PTR, device=cuda)
    expected = step(Program(), x, ptr)  # builds the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [step(Program(), x, each) for each in (ptr, PTR, Segments.from_ptr(ptr))]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, [expected] * 3)


@pytest.mark.gpu
def test_runs_on_the_current_stream(cuda):
    x, later = torch.ones(3, device=cuda), torch.zeros(3, device=cuda)
    linear_scan(x, scan(x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would overtake the copy
        assert linear_scan(later.copy_(x), scan(later)).tolist() == [1, 3, 6]


@pytest.mark.gpu
def test_graph_replays_with_other_values_and_segments(cuda):
    """Many tiles, whose flags must be cleared for every replay."""
    x, ptr = torch.rand(40_000, 2, dtype=torch.float64, device=cuda), torch.tensor(PTR, device=cuda)
    ptr, graph = ptr * 8000, torch.cuda.CUDAGraph()

    def fresh_step():
        return step(Program(), x.detach().requires_grad_(), ptr)

    fresh_step()
    with torch.cuda.graph(graph):
        results = fresh_step()
    for offsets in (OTHER_PTR, PTR):
        ptr.copy_(torch.tensor(offsets) * 8000)
        x.uniform_()
        graph.replay()
        assert_close(results, fresh_step())


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(cuda):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    x = torch.zeros(2**25 + 1, 64, dtype=torch.float16, device=cuda)
    x[0, 0], x[-1, -3:] = 7, 1
    assert scan(x.view(-1), [0, x.numel() - 1, x.numel()])[-4:].tolist() == [7, 8, 9, 1]
    assert scan(x, reverse=True)[0].tolist() == [7, *[0] * 60, 1, 1, 1]
    assert linear_scan(x.new_ones(1), x)[-1].tolist() == [7, *[0] * 60, 1, 1, 1]
    del x
    torch.cuda.empty_cache()
