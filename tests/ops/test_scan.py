"""`scan` against torch's own functions, a segment at a time."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric import Index

from opsdispatch import Segments, explain, scan
from opsdispatch.plugin import FLOAT_DTYPES, SCAN_OPS

INF, NAN = math.inf, math.nan
RUNNING = {
    "sum": torch.cumsum,
    "prod": torch.cumprod,
    "max": lambda x, dim: x.cummax(dim).values,
    "min": lambda x, dim: x.cummin(dim).values,
    "logsumexp": torch.logcumsumexp,
}
IDENTITY = {"sum": 0, "prod": 1, "max": -INF, "min": INF, "logsumexp": -INF}
OPTIONS = [
    {"exclusive": exclusive, "reverse": reverse}
    for exclusive, reverse in itertools.product([False, True], repeat=2)
]
each_op = pytest.mark.parametrize("op", SCAN_OPS)


def plain(x, ptr, op, exclusive=False, reverse=False, dim=0, identity=None):
    parts = []
    for part in x.movedim(dim, 0).tensor_split(ptr[1:-1]):
        part = part.flip(0) if reverse else part
        out = RUNNING[op](part[:-1] if exclusive else part, 0)
        if exclusive:
            first = IDENTITY[op] if identity is None else identity
            out = torch.cat([out.new_full(part[:1].shape, first), out])
        parts.append(out.flip(0) if reverse else out)
    return torch.cat(parts).movedim(0, dim)


def both(x, ptr, op, grad=None, **options):
    """Our values and gradient, and torch's in float64 on the host."""
    grad = torch.randn_like(x) if grad is None else grad
    results = []
    for function, leaf in [(scan, x.detach()), (plain, x.detach().cpu().double())]:
        out = function(leaf.requires_grad_(), ptr, op=op, **options)
        assert (out.dtype, out.device) == (leaf.dtype, leaf.device)
        (d_x,) = torch.autograd.grad(out, leaf, grad.to(leaf))
        results.append([each.detach().cpu().double() for each in (out, d_x)])
    return results


@each_op
@settings(max_examples=25)
@given(data=st.data())
def test_values_and_gradients(device, draw_leaf, op, data):
    sizes = data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=5), label="sizes")
    shape = data.draw(st.lists(st.sampled_from([2, 1, 3, 17, 0]), max_size=2), label="others")
    place = data.draw(st.integers(0, len(shape)), label="place")
    shape.insert(place, sum(sizes))
    dim = data.draw(st.sampled_from([place, place - len(shape)]), label="dim")
    x, ptr = draw_leaf(data, shape, torch.float64, device), [0, *itertools.accumulate(sizes)]
    assert_close(*both(x, ptr, op, dim=dim, **data.draw(st.sampled_from(OPTIONS))))


@each_op
@pytest.mark.parametrize("dtype", FLOAT_DTYPES[1:], ids=str)
def test_long_segments_are_carried_in_float32(device, op, dtype):
    """Adding up a thousand ones stalls at 256 in bfloat16, forwards or backwards."""
    x = (1 + torch.randn(3005, 3, device=device) / 64).to(dtype)
    ours, theirs = both(x, [0, 3000, 3005], op, grad=torch.ones_like(x))
    assert_close(ours, theirs, rtol=max(torch.finfo(dtype).eps, 1e-4), atol=1e-6)


@pytest.mark.parametrize("op", SCAN_OPS[:4])
def test_integers_are_exact_and_typed_as_in_torch(device, op):
    ptr = [0, 5, 5, 6, 40]
    for dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool):
        info = None if dtype == torch.bool else torch.iinfo(dtype)
        least, most = (info.min, info.max) if info else (0, 1)
        x = torch.randint(least, most + (most == 1), (40, 3)).to(dtype)
        identity = {"max": least, "min": most}.get(op)
        for options in OPTIONS:
            expected = plain(x, ptr, op, **options, identity=identity)
            assert_close(scan(x.to(device), ptr, op=op, **options).cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("op", "pool"),
    [("prod", [0, 2, -3]), ("max", [1, 2, NAN, -INF]), ("min", [1, 2, NAN, INF])],
    ids=["prod", "max", "min"],
)
def test_every_pattern_of_zeros_ties_and_nan(device, op, pool, options):
    x = torch.tensor(list(itertools.product(pool, repeat=4)), dtype=torch.float64, device=device)
    assert_close(*both(x.repeat(1, 2), [0, 4, 8], op, dim=1, **options), equal_nan=True)


@pytest.mark.parametrize("op", ["max", "min"])
def test_a_gradient_that_is_not_finite_reaches_only_the_element_that_counts(device, op):
    x = torch.tensor([1.0, 0, 2, 0, 3, 0, 4, 0], device=device) * (1 if op == "max" else -1)
    grad = x.new_tensor([1, 2, 3, INF, 5, NAN, -INF, 8])
    assert_close(*both(x, [0, 8], op, grad=grad), equal_nan=True)
    tangent = torch.func.jvp(lambda x: scan(x, op=op), (x,), (grad,))[1]
    assert tangent.tolist() == [1, 1, 3, 3, 5, 5, -INF, -INF]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_logsumexp_treats_minus_infinity_as_absent(device, options):
    pool = list(itertools.product([-INF, 0.5, 1000], repeat=4))
    x = torch.tensor(pool, dtype=torch.float64, device=device, requires_grad=True)
    out = scan(x, op="logsumexp", dim=1, **options)
    assert_close(out.cpu(), plain(x.cpu(), [0, 4], "logsumexp", dim=1, **options))
    grad = torch.randn_like(x)
    # torch's own gradient is NaN at -inf, so it gets a stand-in, and no gradient for empty sums.
    finite = x.detach().clamp(min=-1e4)
    expected = both(finite, [0, 4], "logsumexp", grad * out.isfinite(), dim=1, **options)[1][1]
    (d_x,) = torch.autograd.grad(out, x, grad, create_graph=True)
    assert_close(d_x.cpu(), expected)
    assert torch.autograd.grad(d_x.square().sum(), x)[0].isfinite().all()


@each_op
@pytest.mark.parametrize("spoiler", [1e38, INF, -INF, NAN])
def test_a_segment_is_untouched_by_its_neighbours(device, op, spoiler):
    x, grad = torch.randn(2, 9, 3, device=device)
    x_spoilt, grad_spoilt = x.clone(), grad.clone()
    x_spoilt[:3] = x_spoilt[6:] = grad_spoilt[:3] = grad_spoilt[6:] = spoiler
    for options in OPTIONS:
        clean = both(x, [0, 3, 3, 6, 9], op, grad, **options)[0]
        spoilt = both(x_spoilt, [0, 3, 3, 6, 9], op, grad_spoilt, **options)[0]
        assert_close([each[3:6] for each in spoilt], [each[3:6] for each in clean], rtol=0, atol=0)


@each_op
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("spoiler", [1e38, INF, -INF, NAN])
def test_what_follows_the_results_in_use_does_not_count(device, op, options, dtype, spoiler):
    """Two segments of six, of which the loss reads the first two results."""
    clean, grad, tangent = torch.randn(3, 2, 6, dtype=dtype, device=device)
    spoilt, read = clean.clone(), 1 if options["exclusive"] else 2
    spoilt[:, [read, 3, 5]] = spoiler
    grad[:, 2:] = 0

    def walked(rows):
        return (rows.flip(1) if options["reverse"] else rows).flatten()

    def run(x):
        return scan(x, [0, 6, 12], op=op, **options)

    expected = both(walked(clean), [0, 6, 12], op, walked(grad), **options)[1][1]
    (d_x,) = torch.func.vjp(run, walked(spoilt))[1](walked(grad))
    assert_close(d_x.cpu(), expected.to(dtype))
    tangents = [torch.func.jvp(run, (walked(x),), (walked(tangent),))[1] for x in (spoilt, clean)]
    assert_close(*(each[walked(grad) != 0] for each in tangents))


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("logsumexp", [1, INF, 2], [[1, 0, 0], [0, 1, 0], [0, 1, 0]]),
        ("logsumexp", [INF, 1, INF], [[1, 0, 0], [1, 0, 0], [0, 0, 1]]),
        ("logsumexp", [1, NAN, INF], [[1, 0, 0], [NAN, NAN, 0], [NAN, NAN, NAN]]),
        ("prod", [2, INF, 3], [[1, 0, 0], [INF, 2, 0], [INF, 6, INF]]),
        ("prod", [2, NAN, 3], [[1, 0, 0], [NAN, 2, 0], [NAN, 6, NAN]]),
    ],
)
def test_jacobians_around_infinity_and_nan(device, jacobian, dtype, op, x, expected):
    x = torch.tensor(x, dtype=dtype, device=device)
    assert_close(jacobian(lambda x: scan(x, op=op))(x), x.new_tensor(expected), equal_nan=True)


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("spoiler", [INF, NAN])
@pytest.mark.parametrize(
    ("op", "corner"), [("logsumexp", [[0.25, -0.25], [-0.25, 0.25]]), ("prod", [[0, 1], [1, 0]])]
)
def test_second_derivatives_ignore_what_follows(device, outer, spoiler, op, corner):
    x = torch.tensor([3, 3, spoiler, 2], device=device)
    hessian = outer(torch.func.grad(lambda x: scan(x, op=op)[1]))(x)
    assert_close(hessian, torch.block_diag(x.new_tensor(corner), x.new_zeros(2, 2)))


def test_every_form_of_ptr(device, form):
    x, ptr = torch.ones(4, device=device), form(torch.tensor([0, 1, 1, 4], device=device))
    assert scan(x, ptr).tolist() == scan(x, Segments.from_ptr(ptr)).tolist() == [1, 1, 2, 3]


def test_unusual_inputs(device):
    assert scan(torch.tensor(3.0, device=device), op="prod", exclusive=True).tolist() == 1
    assert scan(torch.ones(1, device=device).expand(3), dim=-1).tolist() == [1, 2, 3]
    assert scan(Index([1, 2, 3], device=device)).tolist() == [1, 3, 6]
    assert scan(torch.ones(0, 2, device=device), [0]).shape == (0, 2)


@each_op
def test_backward_pass_is_a_few_scans_however_many_segments(device, op):
    x = torch.rand(600, 2, device=device, requires_grad=True)
    entries = explain(lambda: scan(x, list(range(0, 601, 3)), op=op).sum().backward())
    assert {entry.op for entry in entries} <= {"scan", "linear_scan"}
    assert len(entries) == {"sum": 2, "max": 5, "min": 5, "logsumexp": 6}.get(op, 4)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ([1.0], {}, TypeError, "x must be a tensor, got list"),
        (torch.ones(2), {"op": "mean"}, ValueError, "op must be one of sum, .* 'mean'"),
        (torch.ones(2), {"dim": 1}, ValueError, r"dim must be from -1 to 0 .* got 1"),
        (torch.ones(2), {"dim": 0.0}, TypeError, "dim must be an integer, got float"),
        (torch.ones(2).long(), {"op": "logsumexp"}, TypeError, "torch.int64"),
        (torch.ones(2) * 1j, {"op": "max"}, TypeError, "torch.complex64"),
        (torch.ones(2).to(torch.uint16), {}, TypeError, "int64, .*got torch.uint16"),
        (torch.ones(2), {"ptr": [0.0, 2.0]}, TypeError, "ptr must hold integers"),
        (torch.ones(2), {"ptr": []}, ValueError, "ptr must start at 0"),
    ],
)
def test_bad_arguments_are_named(x, options, error, message):
    with pytest.raises(error, match=f"scan: .*{message}"):
        scan(x, **options)


def test_logsumexp_derivatives_do_not_drift_along_a_segment(device):
    x = (0.1 * torch.randn(1_000_000, device=device)).log_softmax(0).requires_grad_()
    (gradient,) = torch.autograd.grad(scan(x, op="logsumexp")[-1], x)
    torch.testing.assert_close(gradient.double(), x.double().softmax(0), rtol=5e-5, atol=0)
    ones = torch.ones_like(x)
    _, tangent = torch.func.jvp(lambda x: scan(x, op="logsumexp"), (x.detach(),), (ones,))
    torch.testing.assert_close(tangent, ones, rtol=5e-5, atol=0)


def test_prod_gradient_after_a_zero_survives_overflow(device):
    x = torch.full((200,), 2.0, device=device)
    x[0] = 0
    (gradient,) = torch.autograd.grad(scan(x.requires_grad_(), op="prod").sum(), x)
    assert gradient.tolist() == [float("inf"), *[0] * 199]
