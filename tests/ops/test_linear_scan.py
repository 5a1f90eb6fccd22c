"""`linear_scan` against the recurrence written as a loop."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from opsdispatch import explain, linear_scan
from opsdispatch.plugin import FLOAT_DTYPES

INF, NAN = math.inf, math.nan
each_way = pytest.mark.parametrize("reverse", [False, True])


def plain(a, b, ptr, initial=None, reverse=False, dim=0):
    gates, inputs = a.expand_as(b).unbind(dim), b.unbind(dim)
    states = list(inputs)
    for segment, (start, end) in enumerate(itertools.pairwise(ptr)):
        h = None if initial is None else initial[segment]
        for t in range(start, end)[:: -1 if reverse else 1]:
            h = states[t] = inputs[t] if h is None else gates[t] * h + inputs[t]
    return torch.stack(states, dim) if states else b.clone()


def differentiate(function, tensors, grad, ptr, **options):
    """The states, and the gradients of `a`, `b` and perhaps `initial`."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    out = function(*leaves[:2], ptr, initial=leaves[2] if leaves[2:] else None, **options)
    assert (out.dtype, out.device) == (leaves[1].dtype, leaves[1].device)
    grads = torch.autograd.grad(out, leaves, grad.to(out), materialize_grads=True)
    return [each.detach().cpu().double() for each in (out, *grads)]


def both(tensors, ptr, grad=None, **options):
    grad = torch.randn_like(tensors[1]) if grad is None else grad
    wide = [each.cpu().double() for each in tensors]
    ours = differentiate(linear_scan, tensors, grad, ptr, **options)
    return ours, differentiate(plain, wide, grad, ptr, **options)


@settings(max_examples=120)
@given(data=st.data(), has_initial=st.booleans(), reverse=st.booleans())
def test_values_and_gradients(device, draw_leaf, data, has_initial, reverse):
    sizes = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=4), label="sizes")
    others = data.draw(st.lists(st.sampled_from([2, 1, 3, 9, 0]), max_size=3), label="others")
    place = data.draw(st.integers(0, len(others)), label="place")
    shape = [*others[:place], sum(sizes), *others[place:]]
    dim = data.draw(st.sampled_from([place, place - len(shape)]), label="dim")
    gate_shape = [data.draw(st.sampled_from([size, 1])) for size in shape]
    gate_shape = gate_shape[data.draw(st.sampled_from([0, 0, 1, 2]), label="dropped") :]
    shapes = [gate_shape, shape, [len(sizes), *others]][: 2 + has_initial]
    tensors = [draw_leaf(data, each, torch.float64, device) for each in shapes]
    assert_close(*both(tensors, [0, *itertools.accumulate(sizes)], reverse=reverse, dim=dim))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[1:], ids=str)
def test_long_segments_are_carried_in_float32(device, dtype):
    """Steps this small are lost on a state in half precision."""
    a, b, initial = (torch.ones(rows, 2, dtype=dtype, device=device) for rows in (700, 700, 2))
    results = both([a, b / 4096, initial], [0, 690, 700], grad=b)
    assert_close(*results, rtol=2 * torch.finfo(dtype).eps, atol=0)


@each_way
@pytest.mark.parametrize("has_initial", [False, True])
def test_every_pattern_of_zero_and_negative_gates(device, reverse, has_initial):
    a = torch.tensor(list(itertools.product([0, -1, 0.5], repeat=5)), device=device).double().T
    tensors = [a, torch.randn_like(a), torch.randn_like(a[:2])][: 2 + has_initial]
    assert_close(*both(tensors, [0, 4, 5], reverse=reverse))


@each_way
@pytest.mark.parametrize("gate", [NAN, INF])
def test_first_gate_has_no_effect_without_initial(device, reverse, gate):
    a, b = torch.randn(2, 6, 2, dtype=torch.float64, device=device)
    a[[1, 2, 5] if reverse else [0, 2, 3]] = gate
    ptr = [0, 2, 3, 3, 6]
    assert_close(*both([a, b], ptr, reverse=reverse))

    def hessian(function):
        return torch.func.hessian(lambda a: function(a, b, ptr, reverse=reverse).sin().sum())(a)

    assert_close(hessian(linear_scan), hessian(plain))


@each_way
@pytest.mark.parametrize("spoiler", [1e38, INF, NAN])
def test_a_segment_is_untouched_by_its_neighbours(device, reverse, spoiler):
    clean = [torch.randn(rows, 3, device=device) for rows in (9, 9, 4, 9)]
    places = [slice(3, 6), slice(3, 6), slice(2, 3), slice(3, 6)]
    spoilt = [torch.full_like(each, spoiler) for each in clean]
    for target, source, place in zip(spoilt, clean, places, strict=True):
        target[place] = source[place]

    def middle(a, b, initial, grad):
        *rows, d_initial = differentiate(
            linear_scan, [a, b, initial], grad, [0, 3, 3, 6, 9], reverse=reverse
        )
        return [each[3:6] for each in rows], d_initial[1:3]

    assert_close(middle(*spoilt), middle(*clean), rtol=0, atol=0)


def test_a_last_state_carries_a_sequence_on(device):
    a, b = torch.rand(2, 50, 4, device=device)
    head = linear_scan(a[:20], b[:20])
    assert_close(linear_scan(a[20:], b[20:], initial=head[-1:]), linear_scan(a, b)[20:])


def test_no_dimensions_and_no_segments(device):
    two = torch.tensor(2.0, device=device)
    assert linear_scan(two, two, initial=two[None]).tolist() == 6
    ours, theirs = both(torch.ones(3, 0, 2, device=device).unbind(), [0])
    assert [each.shape for each in ours] == [each.shape for each in theirs]


def test_shared_gates_reach_the_kernel_unexpanded(device):
    a, b = torch.rand(6, 4, 1, device=device), torch.rand(6, 4, 8, device=device)
    (entry,) = explain(linear_scan, a, b)
    assert (entry.problem.heads, entry.problem.n) == (4, 32)


@pytest.mark.parametrize(("learns_gates", "scans"), [(False, 2), (True, 3)])
def test_backward_pass_is_scans_however_many_segments(device, learns_gates, scans):
    a = torch.rand(600, 2, device=device, requires_grad=learns_gates)
    b, initial = (torch.rand(rows, 2, device=device, requires_grad=True) for rows in (600, 200))
    ptr = list(range(0, 601, 3))
    entries = explain(lambda: linear_scan(a, b, ptr, initial=initial).sum().backward())
    assert [entry.op for entry in entries] == ["linear_scan"] * scans


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"a": 0.5}, TypeError, "a must be a tensor, got float"),
        ({"a": torch.ones(3)}, ValueError, r"a must broadcast to b \[3, 2\], got \[3\]"),
        ({"a": torch.ones(1, 3, 2)}, ValueError, "a must broadcast"),
        ({"a": torch.ones(3, 2).double()}, TypeError, "a must have the dtype of b"),
        ({"a": torch.ones(3, 2, device="meta")}, ValueError, "a must be on the device of b"),
        ({"b": torch.ones(3, 2).long()}, TypeError, "b must be float64, .* torch.int64"),
        ({"initial": torch.ones(2)}, ValueError, r"initial must be \[1, 2\], .* got \[2\]"),
        ({"initial": torch.ones(1, 2).half()}, TypeError, "initial must have the dtype of b"),
        ({"dim": -3}, ValueError, "dim must be from -2 to 1"),
    ],
)
def test_bad_arguments_are_named(changed, error, message):
    with pytest.raises(error, match=f"linear_scan: {message}"):
        linear_scan(**{"a": torch.ones(3, 2), "b": torch.ones(3, 2), **changed})
