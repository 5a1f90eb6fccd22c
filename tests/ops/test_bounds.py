"""Bad offsets and types, in each mode of OPSDISPATCH_BOUNDS_CHECK."""

import pytest
import torch

from opsdispatch import Segments, segment_matmul, typed_matmul

bad_input = pytest.mark.parametrize(
    ("function", "plan", "message", "zeroed"),
    [
        (segment_matmul, [0, 1, 1, 2], r"rows, 3, but ptr\[3\] is 2", [0, 0, 0]),
        (segment_matmul, [5, 6, 6, 8], r"start at 0, but ptr\[0\] is 5", [0, 0, 0]),
        (segment_matmul, [0, 2**40, 1, 3], r"never fall, but ptr\[2\] is 1", [0, 0, 0]),
        (typed_matmul, [0, 3, 1], r"type_vec\[1\] is 3, .* less than 3", [3, 0, 110]),
        (typed_matmul, [0, -1, 1], r"type_vec\[1\] is -1", [3, 0, 110]),
    ],
    ids=["short", "shifted", "falling", "large_type", "negative_type"],
)


def wait_for(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


@bad_input
@pytest.mark.parametrize("mode", ["raise", "strict"])
def test_raises_at_the_call(device, example, monkeypatch, mode, function, plan, message, zeroed):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", mode)
    f = example(device)
    with pytest.raises(ValueError, match=f"{function.__name__}: .*{message}"):
        function(f.x, torch.tensor(plan, device=device if mode == "strict" else "cpu"), f.w)
    assert segment_matmul(f.x, f.ptr, f.w).tolist() == f.out


@bad_input
def test_warns_and_gives_zeros(
    device, example, monkeypatch, poisoned_allocations, function, plan, message, zeroed
):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", " Warn ")
    f = example(device, requires_grad=True)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        out = function(f.x, torch.tensor(plan, device=device), f.w)
        wait_for(device)
        assert segment_matmul(f.x, f.ptr, f.w).tolist() == f.out
    assert [each.filename for each in caught if "are zero" in str(each.message)] == [__file__]
    out.sum().backward()
    assert out[:, 0].tolist() == zeroed
    assert f.x.grad[:, 0].bool().tolist() == list(map(bool, zeroed))
    assert f.w.grad.sum() == f.x[out[:, 0] != 0].sum()


@pytest.mark.gpu
@bad_input
def test_gpu_gives_nan_and_the_next_call_raises(cuda, example, function, plan, message, zeroed):
    f = example(cuda)
    out = function(f.x, torch.tensor(plan, device=cuda), f.w)
    assert out[:, 0].nan_to_num(-1).tolist() == [value or -1 for value in zeroed]
    with pytest.raises(ValueError, match=rf"{function.__name__}: .*{message}.*test_bounds.py:\d+"):
        Segments.from_sizes([1])
    assert segment_matmul(f.x, f.ptr, f.w).tolist() == f.out


@pytest.mark.gpu
def test_unreported_fault_is_printed_at_exit(run_python):
    finished = run_python("""
        import torch, opsdispatch
        opsdispatch.Segments.from_types(torch.tensor([0, 7], device="cuda"), 3)
    """)
    assert "unreported bad input: Segments.from_types: type_vec[1] is 7" in finished.stderr


def test_plan_for_another_row_count_is_refused(any_device, example, monkeypatch):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "strict")
    f = example(any_device)
    plan = Segments.from_ptr(f.ptr * 2)
    for function in (segment_matmul, typed_matmul):
        with pytest.raises(ValueError, match=r"ptr\[3\] is 6"):
            function(f.x, plan, f.w)


def test_compiled_code_checks_too(example):
    f = example()
    compiled = torch.compile(typed_matmul, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"type_vec\[1\] is 3"):
        compiled(f.x, f.types + 1, f.w)


def test_unknown_mode_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "off")
    with pytest.raises(ValueError, match="raise, strict, warn; got 'off'"):
        Segments.from_sizes([1])
