"""What a plain call remembers never reaches a call that differs."""

import pytest
import torch

from opsdispatch import Segments, explain, segment_matmul, segment_sum, typed_matmul
from opsdispatch.core import prepared
from opsdispatch.dispatch import selector


@pytest.fixture
def f(example, device):
    """An example whose call has been seen."""
    made = example(device, requires_grad=True)
    made.plan, made.bias = Segments.from_ptr([0, 1, 1, 3]).to(device), made.w.new_ones(3, 1)
    assert segment_matmul(made.x, made.plan, made.w).tolist() == made.out
    assert segment_matmul(made.x, made.plan, made.w, made.bias).grad_fn.variant
    return made


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda f: (f.x[:2], f.plan, f.w), ValueError, "must end at the number of rows"),
        (lambda f: (f.x[:, :1], f.plan, f.w), ValueError, "other must be"),
        (lambda f: (f.x, f.plan, f.w[:2]), ValueError, "ptr must have 3 entries"),
        (lambda f: (f.x, f.ptr[:3], f.w), ValueError, "ptr must have 4 entries"),
        (lambda f: (f.x, f.plan, f.w.double()), TypeError, "dtype of inputs"),
        (lambda f: (f.x, f.plan, f.w, f.bias[:2]), ValueError, "bias must be"),
        (lambda f: (f.x, f.plan, f.w, f.bias.double()), TypeError, "dtype of inputs"),
    ],
)
def test_bad_operands_are_still_refused(f, monkeypatch, arguments, error, message):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "strict")
    for _ in range(2):
        with pytest.raises(error, match=message):
            segment_matmul(*arguments(f))


def test_plan_from_types_stays_refused_after_typed_matmul_took_it(f):
    plan = Segments.from_types(f.types, 3)
    assert typed_matmul(f.x, plan, f.w).tolist() == f.out
    with pytest.raises(ValueError, match="only typed_matmul takes"):
        segment_matmul(f.x, plan, f.w)


def test_other_layouts_of_the_same_shapes(f):
    spread_w, spread_bias = (t.repeat_interleave(2, -1)[..., ::2] for t in (f.w, f.bias))
    assert segment_matmul(f.x, f.plan, spread_w).tolist() == f.out
    assert segment_matmul(f.x, f.plan, f.w, spread_bias).sub(1).tolist() == f.out
    assert segment_matmul(f.x.T.contiguous().T, f.plan, f.w).tolist() == f.out
    assert segment_matmul(f.x, f.plan, torch._neg_view(-f.w)).tolist() == f.out


def test_saved_tensors_may_come_back_in_another_layout(device):
    x, w = (torch.randn(size, device=device).requires_grad_() for size in [(5, 3), (2, 3, 4)])
    ptr = torch.tensor([0, 2, 5], device=device)
    expected = torch.autograd.grad(segment_matmul(x, ptr, w).sum(), (x, w))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.mT.contiguous().mT if t.dim() > 1 else t, lambda t: t
    ):
        out = segment_matmul(x, ptr, w)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), (x, w)), expected)


def test_environment_is_read_at_every_call(example, monkeypatch):
    f = example()
    for name in "cpu", "reference", "cpu":
        monkeypatch.setenv("OPSDISPATCH_BACKEND", name)
        assert [entry.backend for entry in explain(segment_matmul, f.x, f.ptr, f.w)] == [name]


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(selector, "_CACHED_CHOICES", 3)
    for width in range(100, 108):
        segment_matmul(torch.ones(1, width), torch.tensor([0, 1]), torch.ones(1, width, 1))
        assert 1 <= len(prepared._variants) <= 3


def test_compiled_autograd_follows_eager_calls():
    x, w = (torch.randn(size, requires_grad=True) for size in [(5, 3), (2, 3, 4)])
    for ptr in torch.tensor([0, 2, 5]), torch.tensor([0, 4, 5]):
        loss = segment_sum(segment_matmul(x, ptr, w), ptr).square().sum()
        expected = torch.autograd.grad(loss, (x, w), retain_graph=True)
        x.grad = w.grad = None
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        torch.testing.assert_close((x.grad, w.grad), expected)
