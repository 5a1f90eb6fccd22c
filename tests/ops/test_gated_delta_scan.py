"""The gated delta scan's values and gradients, against a plain recurrence in float64."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opsdispatch import explain, gated_delta_scan
from opsdispatch.ops.delta import derivatives as delta_derivatives
from opsdispatch.plugin import FLOAT_DTYPES, sum_dtype

NAMES = ("q", "k", "v", "g", "beta", "initial")
# Of a sequence's largest value. In bfloat16 a GPU rounds the operands of every product.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}

with_and_without_beta = pytest.mark.parametrize("absent", [(), ("beta",)], ids=["delta", "linear"])
in_short_and_long_chunks = pytest.mark.parametrize("widths", [(8, 5), (40, 5)], ids=str)


def recurrence(q, k, v, g, beta, ptr, scale=None, initial=None):
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    betas = [None] * len(v) if beta is None else beta[..., None]
    tokens = zip(q, k, v, g.exp()[..., None, None], betas, strict=True)
    outs, finals = [], []
    for s, (start, end) in enumerate(itertools.pairwise(ptr)):
        state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if initial is None else initial[s]
        for query, key, u, decay, rate in itertools.islice(tokens, end - start):
            state = decay * state
            if rate is not None:
                u = rate * (u - (state * key).sum(1))
            state = state + key * u[:, None]
            outs.append((state * query).sum(1))
        finals.append(state)
    return torch.stack(outs) * (k.shape[2] ** -0.5 if scale is None else scale), torch.stack(finals)


def problem(sizes, dtype=torch.float32, heads=(1, 2), widths=(8, 5), absent=()):
    tokens, wide = sum(sizes), sum_dtype(dtype)
    operands = {
        "q": torch.randn(tokens, heads[0], widths[0]).to(dtype),
        "k": normalize(torch.randn(tokens, heads[0], widths[0]), dim=2).to(dtype),
        "v": torch.randn(tokens, heads[1], widths[1]).to(dtype),
        "g": -(torch.rand(tokens, heads[1], dtype=wide) ** 4) / 4,
        "beta": torch.rand(tokens, heads[1], dtype=wide),
        "initial": torch.randn(len(sizes), heads[1], *widths, dtype=wide),
    }
    return {**operands, **dict.fromkeys(absent), "ptr": [0, *itertools.accumulate(sizes)]}


def results(function, given, *conversion):
    """The outputs, and the gradients of a fixed sum of them, on the host in float64."""
    leaves = {name: given[name] for name in NAMES if given[name] is not None}
    leaves = {name: x.detach().to(*conversion).requires_grad_() for name, x in leaves.items()}
    outputs = function(**{**given, **leaves})
    weights = [(torch.arange(x.numel()) ** 2 % 7 - 2).view(x.shape).to(x) for x in outputs]
    grads = torch.autograd.grad(outputs, list(leaves.values()), weights)
    named = zip(("out", "final", *leaves), (*outputs, *grads), strict=True)
    return {name: x.detach().cpu().double() for name, x in named}


def by_sequence(name, x, ptr):
    return x.unbind() if name in ("final", "initial") else x.tensor_split(ptr[1:-1])


def check(given, device, **options):
    got = results(gated_delta_scan, {**given, **options}, device)
    tolerance = TOLERANCES[given["v"].dtype]
    expected = results(recurrence, given, torch.float64)
    for name, whole in expected.items():
        pairs = zip(*(by_sequence(name, x, given["ptr"]) for x in (got[name], whole)), strict=True)
        for s, (part, truth) in enumerate(pairs):
            if truth.numel():
                allowed = tolerance * max(truth.abs().max(), whole.abs().max() / 10) + 1e-30
                assert (part - truth).abs().max() <= allowed, f"{name} of sequence {s}"
    return got, expected


def test_a_scan_small_enough_to_check_by_eye(device):
    k = torch.tensor([[[1.0, 0]], [[0, 1]], [[1, 0]]], device=device)
    v = torch.tensor([[[8.0]], [[2]], [[10]]], device=device)
    g, beta = torch.tensor([[1, 0.5, 0.5], [1, 1, 0.25]], device=device)[..., None]
    out, final = gated_delta_scan(torch.ones_like(k), k, v, g.log(), beta, scale=1)
    assert_close(
        (out.flatten().tolist(), final.flatten().tolist()),
        ([8.0, 6, 5], [4.0, 1]),
        rtol=0,
        atol=1e-5,
        check_dtype=False,
    )


@with_and_without_beta
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_each_dtype(device, poisoned_allocations, dtype, absent):
    given = problem((0, 70, 1, 0, 0, 33, 0), dtype, (2, 6), absent=absent)
    check(given, device)
    out, final = gated_delta_scan(**{name: moved(x, device) for name, x in given.items()})
    assert (out.dtype, final.dtype) == (dtype, sum_dtype(dtype))


def moved(x, device):
    return x.to(device) if isinstance(x, torch.Tensor) else x


@pytest.mark.parametrize(
    ("chunk", "sizes"),
    [
        (16, (15, 16, 17, 0, 1, 31, 32, 33)),
        (32, (31, 32, 33, 0, 1, 63, 64, 65)),
        (64, (63, 64, 65, 0, 1, 127, 128, 129, 255, 256, 257, 513)),
    ],
)
def test_lengths_around_the_ends_of_chunks(device, chunk, sizes):
    given = problem(sizes, widths=(40, 5))
    passes = explain(check, given, device)[1:]
    assert [f"chunk{chunk}" in each.problem.flags for each in passes] == [True, True]


@pytest.mark.parametrize(("width", "chunk"), [(16, 16), (17, 32), (32, 32), (33, 64)])
def test_a_chunk_is_not_much_longer_than_a_head_is_wide(width, chunk):
    passes = explain(check, problem([200], widths=(4, width)), "cpu")[1:]
    assert [f"chunk{chunk}" in each.problem.flags for each in passes] == [True, True]


@in_short_and_long_chunks
@pytest.mark.parametrize("length", [1, 64, 8192])
def test_one_sequence_without_decay(device, length, widths):
    given = problem([length], heads=(1, 1), widths=widths, absent=["initial"])
    check({**given, "g": torch.zeros_like(given["g"])}, device)


def test_a_long_sequence_in_a_form_that_matrix_cores_take(device):
    check(problem([8193], torch.bfloat16, (1, 1), (8, 8)), device)


@with_and_without_beta
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@in_short_and_long_chunks
def test_decay_whose_inverse_overflows(device, dtype, absent, widths):
    given = problem((200, 70), dtype, widths=widths, absent=absent)
    check({**given, "g": -30 * torch.rand_like(given["g"]) ** 2}, device)


@with_and_without_beta
@in_short_and_long_chunks
def test_huge_decays_clear_the_state(device, absent, widths):
    given = problem((200, 70), widths=widths, absent=absent)
    rows = [0, 3, 4, 63, 64, 100, 150, 199]
    given["g"][rows] = torch.tensor([-math.inf, -3e38, -3e38, -1e4] * 2)[:, None]
    got, _ = check(given, device)
    assert not got["g"][rows].any()  # noise there would be scaled up by whatever made g so large


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spread", [0.1, 10], ids=["alike_keys", "unlike_keys"])
@pytest.mark.parametrize("keys", [32, 40], ids=["chunks_of_32", "chunks_of_64"])
def test_gradients_with_the_operands_of_a_gpu(device, monkeypatch, dtype, spread, keys):
    monkeypatch.setattr(delta_derivatives, "operand_dtype", lambda v: v.dtype)
    given = problem((300, 70), dtype, (1, 1), (keys, 32))
    given["k"] = normalize(given["k"][:1] + spread * given["k"], dim=2)
    ran = explain(check, given, device)
    assert {each.problem.dtype for each in ran} == {dtype}
    is_fused = device.type == "cuda" and dtype == torch.bfloat16
    backward = ["gated_delta_gradients"] if is_fused else ["chunk_states"] * 2
    assert [each.op for each in ran] == ["gated_delta_scan", *backward]


@pytest.mark.parametrize("widths", [(1, 1), (3, 70), (256, 256)], ids=str)
def test_head_sizes_and_scale(device, widths):
    check({**problem((20, 3), widths=widths), "scale": -0.3}, device)


def test_the_reference(any_device):
    check(problem((0, 70, 1, 33), torch.float64, (2, 4)), any_device, backend="reference")


@with_and_without_beta
def test_a_sequence_continues_from_its_final_state(device, absent):
    def in_two(ptr, initial, **tokens):
        before, after = (
            {name: None if x is None else x[rows] for name, x in tokens.items()}
            for rows in (slice(77), slice(77, None))
        )
        first, state = gated_delta_scan(**before, initial=initial)
        second, final = gated_delta_scan(**after, initial=state)
        return torch.cat([first, second]), final

    given = problem([150], torch.float64, absent=absent)
    assert_close(results(in_two, given, device), results(recurrence, given, torch.float64))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_nan_and_infinity_stay_in_their_sequence(device, name, special):
    given = problem((20, 21, *[0] * 3, 5))
    clean = results(gated_delta_scan, given, device)
    given[name][[1] if name == "initial" else [20, 40]] = special
    spoiled = results(gated_delta_scan, given, device)
    assert not spoiled["out"][40].isfinite().any()
    for each in clean:
        got, expected = (list(by_sequence(each, x[each], given["ptr"])) for x in (spoiled, clean))
        del got[1], expected[1]
        assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("sizes", "heads", "widths"),
    [
        ((), (1, 2), (3, 4)),
        ((0, 0), (1, 2), (3, 4)),
        ((2, 3), (0, 0), (3, 4)),
        ((2, 3), (2, 0), (3, 4)),
        ((2, 3), (1, 2), (0, 4)),
        ((2, 3), (1, 2), (3, 0)),
    ],
    ids=str,
)
def test_sizes_of_zero(device, poisoned_allocations, sizes, heads, widths):
    given = problem(sizes, heads=heads, widths=widths)
    got = results(gated_delta_scan, given, device)
    assert_close(got.pop("final"), given["initial"].double())
    assert got.pop("initial").any() == given["initial"].any()
    assert_close(
        got, {name: torch.zeros_like(given.get(name, given["v"])).double() for name in got}
    )


def test_any_strides_and_lazy_negation(device):
    def awkward(ptr, **tensors):
        strided = {
            name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in tensors.items()
        }
        strided |= {name: torch._neg_view(-tensors[name]) for name in ("k", "g")}
        return gated_delta_scan(ptr=ptr, **strided)

    given = problem((20, 0, 3), heads=(2, 4))
    assert_close(results(awkward, given, device), results(gated_delta_scan, given, device))


def test_gates_and_states_may_be_in_half_precision(device):
    given = problem((20, 3), torch.bfloat16)
    check({**given, **{name: given[name].bfloat16() for name in NAMES}}, device)


def test_autocast_brings_queries_and_keys_to_the_dtype_of_v(device):
    q, k, v, g, beta = (problem([9], torch.bfloat16)[name].to(device) for name in NAMES[:5])
    with torch.autocast(device.type, torch.bfloat16):
        got = gated_delta_scan(q.float(), k.float(), v, g, beta)
    assert_close(got, gated_delta_scan(q, k, v, g, beta))


@pytest.mark.parametrize(("sizes", "states"), [([2048], 2048 / 64), ([2] * 100, 2 * 100)])
def test_memory_grows_with_chunks_and_not_with_tokens(device, sizes, states):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args, kwargs=None):
            out = function(*args, **kwargs or {})
            tensors = [x for x in tree_leaves(out) if isinstance(x, torch.Tensor)]
            self.elements = max([self.elements, *(x.numel() for x in tensors)])
            return out

    with Largest() as largest:
        results(gated_delta_scan, problem(sizes, heads=(1, 1), widths=(64, 64)), device)
    assert states / 2 <= largest.elements / 64**2 <= states


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": [1.0]}, TypeError, "v must be a tensor, got list"),
        ({"g": None}, TypeError, "g must be a tensor, got NoneType"),
        ({"v": torch.ones(5, 2, 5).long()}, TypeError, "v must be float64, .* got torch.int64"),
        ({"q": torch.ones(5, 1, 8).half()}, TypeError, "q must have the dtype of v"),
        ({"g": torch.ones(5, 2).double()}, TypeError, "g must be torch.float32 .* torch.float64"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number or None, got Tensor"),
        ({"beta": torch.ones(5, 2, device="meta")}, ValueError, "beta must be on the device of v"),
        ({"v": torch.ones(5, 2)}, ValueError, r"v must be \[T, Hv, V\], got \[5, 2\]"),
        ({"k": torch.ones(4, 1, 8)}, ValueError, r"k must be \[5, H, K\] .* got \[4, 1, 8\]"),
        ({"k": torch.ones(5, 3, 8)}, ValueError, "heads of v, 2, must be a multiple .* of k, 3"),
        ({"q": torch.ones(5, 2, 8)}, ValueError, r"q must be .* \[5, 1, 8\], got \[5, 2, 8\]"),
        ({"g": torch.ones(5, 1)}, ValueError, r"g must be .* \[5, 2\], got \[5, 1\]"),
        ({"beta": torch.ones(5)}, ValueError, r"beta must be .* \[5, 2\], got \[5\]"),
        ({"ptr": None}, ValueError, r"initial must be .* \[1, 2, 8, 5\], got \[2, 2, 8, 5\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=f"gated_delta_scan: .*{message}"):
        gated_delta_scan(**{**problem((2, 3)), **change})
