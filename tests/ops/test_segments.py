import copy
import pickle

import pytest
import torch
from torch.utils._pytree import tree_map

from opsdispatch import Segments, segment_matmul, typed_matmul


def test_constructors(any_device):
    def vector(*values):
        return torch.tensor(values, dtype=torch.int32, device=any_device)

    typed = Segments.from_types(vector(2, 0, 2), 3)
    for plan in (Segments.from_ptr(vector(0, 1, 1, 3)), Segments.from_sizes(vector(1, 0, 2))):
        assert (plan.ptr.tolist(), plan.ptr.dtype, plan.order) == ([0, 1, 1, 3], torch.int64, None)
    assert (typed.ptr.tolist(), typed.order.tolist()) == ([0, 1, 1, 3], [1, 0, 2])
    assert Segments.from_sizes([]).ptr.tolist() == [0]


def test_is_immutable_and_owns_its_tensors(device, example):
    f = example(device)
    plans = Segments.from_ptr(f.ptr), Segments.from_types(f.types, 3)
    for tensor in (f.ptr, f.types, plans[0].ptr, plans[1].ptr, plans[1].order):
        tensor.fill_(99)
    for name in ("ptr", "order", "anything"):
        with pytest.raises(AttributeError):
            setattr(plans[0], name, f.ptr)
    assert [typed_matmul(f.x, plan, f.w).tolist() for plan in plans] == [f.out, f.out]


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda plan: pickle.loads(pickle.dumps(plan)),
        lambda plan: tree_map(torch.clone, plan),
        lambda plan: plan.to("cpu"),
    ],
    ids=["deepcopy", "pickle", "pytree", "to"],
)
def test_copies_work(device, example, duplicate):
    f = example(device)
    assert segment_matmul(f.x, duplicate(Segments.from_ptr(f.ptr)), f.w).tolist() == f.out
    plan = duplicate(Segments.from_types(f.types.flip(0), 3))
    assert typed_matmul(f.x, plan, f.w).tolist() == [[300], [700], [11]]


def test_plan_whose_leaves_were_cast_reaches_no_kernel(example):
    f = example()
    plan = tree_map(torch.Tensor.int, Segments.from_types(f.types, 3))
    with pytest.raises(TypeError, match=r"int64.*got torch\.int32"):
        typed_matmul(f.x, plan, f.w)


@pytest.mark.parametrize("kind", ["ptr", "sizes", "types", "moved"])
def test_a_plan_from_inference_mode_serves_training(device, kind):
    with torch.inference_mode():
        plan = {
            "ptr": lambda: Segments.from_ptr(torch.tensor([0, 1, 3], device=device)),
            "sizes": lambda: Segments.from_sizes(torch.tensor([1, 2], device=device)),
            "types": lambda: Segments.from_types(torch.tensor([1, 0, 1], device=device), 2),
            "moved": lambda: Segments.from_types([1, 0, 1], 2).to(device),
        }[kind]()
    weight = torch.ones(2, 1, 1, device=device, requires_grad=True)
    typed_matmul(torch.ones(3, 1, device=device), plan, weight).sum().backward()
    assert weight.grad.flatten().tolist() == [1, 2]
