"""Bad offsets and indices of `segment_sum`, in each mode of OPSDISPATCH_BOUNDS_CHECK."""

import itertools

import pytest
import torch

from opsdispatch import Segments, segment_sum

PTR, INDEX, OUT = [0, 1, 1, 3], [2, 0, 2], [5, 0, 510]
ALL = [0, 1, 2]

# The bad argument, ptr and index, the message, and the segments that are affected.
BAD = {
    "short": ("ptr", [0, 1, 1, 2], INDEX, r"3, but ptr\[3\] is 2", ALL),
    "shifted": ("ptr", [5, 6, 6, 8], INDEX, r"start at 0, but ptr\[0\] is 5", ALL),
    "falling": ("ptr", [0, 2**40, 1, 3], INDEX, r"never fall, but ptr\[2\] is 1", ALL),
    "no_index": ("ptr", [0, 1, 1, 4], None, r"3, but ptr\[3\] is 4", ALL),
    "large": ("index", PTR, [2, 3, 2], r"index\[1\] is 3, .* less than 3", [2]),
    "negative": ("index", PTR, [-1, 0, 2], r"index\[0\] is -1", [0]),
    "past_32_bits": ("index", PTR, [2, 0, 2**32], r"index\[2\] is 4294967296", [2]),
}
bad_input = pytest.mark.parametrize(
    ("culprit", "ptr", "index", "message", "affected"), BAD.values(), ids=BAD
)


def operands(device):
    x = torch.tensor([[1.0], [3], [5]], device=device, requires_grad=True)
    return x, torch.tensor([1.0, 10, 100], device=device, requires_grad=True)


def placements(device, ptr, index):
    """ptr and index, each on the host and on the device."""
    for first, second in itertools.product(dict.fromkeys([torch.device("cpu"), device]), repeat=2):
        rows = None if index is None else torch.tensor(index, device=second)
        yield {"ptr": torch.tensor(ptr, device=first), "index": rows}


def check_that_good_input_works(device):
    x, weight = operands(device)
    assert segment_sum(x, PTR, INDEX, weight)[:, 0].tolist() == OUT


@bad_input
@pytest.mark.parametrize("mode", ["raise", "strict"])
def test_raises_at_the_call(device, monkeypatch, mode, culprit, ptr, index, message, affected):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", mode)
    x, weight = operands(device)
    for plan in placements(device, ptr, index):
        if mode == "strict" or plan[culprit].is_cpu:
            with pytest.raises(ValueError, match=f"segment_sum: .*{message}"):
                segment_sum(x, weight=weight, **plan)
    check_that_good_input_works(device)


@bad_input
def test_warns_and_gives_zeros(
    device, monkeypatch, poisoned_allocations, culprit, ptr, index, message, affected
):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    x, weight = operands(device)
    kept = x.new([[segment not in affected] for segment in ALL])
    expected = segment_sum(x, PTR, INDEX, weight) * kept
    expected_grads = torch.autograd.grad(expected.sum(), (x, weight))
    for plan in placements(device, ptr, index):
        with pytest.warns(RuntimeWarning, match=message) as caught:
            out = segment_sum(x, weight=weight, **plan)
            assert out.tolist() == expected.tolist()  # which waits for the GPU
            check_that_good_input_works(device)
        assert [each.filename for each in caught if "are zero" in str(each.message)] == [__file__]
        torch.testing.assert_close(torch.autograd.grad(out.sum(), (x, weight)), expected_grads)


@pytest.mark.gpu
@bad_input
def test_gpu_gives_nan_and_the_next_call_raises(cuda, culprit, ptr, index, message, affected):
    x, weight = operands(cuda)
    expected = [-1 if segment in affected else OUT[segment] for segment in ALL]
    for plan in placements(cuda, ptr, index):
        if plan[culprit].is_cuda:
            out = segment_sum(x, weight=weight, **plan)
            assert out[:, 0].nan_to_num(-1).tolist() == expected
            with pytest.raises(ValueError, match=rf"segment_sum: .*{message}.*of_sums.py:\d+"):
                Segments.from_sizes([1])
    check_that_good_input_works(cuda)


@pytest.mark.parametrize(
    ("rows", "ptr", "index"),
    [(0, [0, 1, 2], [0, 0]), (3, [0], [1, 1]), (2, [0], None)],
    ids=["no_rows", "no_segments", "no_segments_or_index"],
)
def test_positions_that_lead_nowhere(device, monkeypatch, poisoned_allocations, rows, ptr, index):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    x, weight = (torch.ones(shape, device=device, requires_grad=True) for shape in [(rows, 2), 2])
    with pytest.warns(RuntimeWarning, match="segment_sum: "):
        out = segment_sum(x, ptr, index, weight)
    out.sum().backward()
    assert out.tolist() == [[0, 0]] * (len(ptr) - 1)
    assert (x.grad.tolist(), weight.grad.tolist()) == ([[0, 0]] * rows, [0, 0])


def test_spoiled_segment_gives_no_gradient_whatever_it_holds(device, monkeypatch):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    x = torch.tensor([[torch.inf], [3]], device=device, requires_grad=True)
    weight = torch.tensor([2, torch.nan, torch.inf], device=device, requires_grad=True)
    with pytest.warns(RuntimeWarning, match=r"index\[1\] is 7"):
        out = segment_sum(x, [0, 1, 3], [1, 7, 1], weight)
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist(), weight.grad.tolist()) == (
        [[6], [0]],
        [[0], [2]],
        [3, 0, 0],
    )


@pytest.mark.parametrize("index", [None, INDEX])
def test_plan_for_another_length_is_refused(any_device, monkeypatch, index):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "strict")
    plan = Segments.from_ptr(torch.tensor([0, 2, 6], device=any_device))
    with pytest.raises(ValueError, match=r"segment_sum: .*ptr\[2\] is 6"):
        segment_sum(operands(any_device)[0], plan, index)


def test_compiled_code_checks_too():
    torch.compiler.reset()
    compiled = torch.compile(segment_sum, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"index\[1\] is 3"):
        compiled(torch.ones(3, 2), torch.tensor(PTR), torch.tensor([0, 3, 0]))
