"""Ragged kernels that stand in for the grouped ones that a backend lacks."""

import pytest
import torch
from torch.testing import assert_close

from opsdispatch import BackendError, explain, grouped_matmul
from opsdispatch.reference import products

OUTER = {"op": "segment_outer", "run": products.segment_outer}


@pytest.fixture
def operands():
    shapes = [(4, 3), (0, 2), (2, 5), (3, 2), (2, 3), (4, 5), 2, 3, 4]
    flat = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return flat[:3], [*flat[3:5], flat[5].T], flat[6:]


def step(operands, backend):
    outs = grouped_matmul(*operands, backend=backend)
    leaves = [leaf for kind in operands for leaf in kind]
    return outs, torch.autograd.grad(sum(out.square().sum() for out in outs), leaves)


@pytest.mark.parametrize("backend", [None, "a", "a/only"])
def test_ragged_kernels_run_once_for_each_group(install, plugin, operands, backend):
    install(plugin("a", {}, OUTER))
    ran = sorted((entry.backend, entry.op) for entry in explain(step, operands, backend))
    assert ran == [("a", "segment_matmul")] * 6 + [("a", "segment_outer")] * 3
    assert_close(step(operands, backend), step(operands, "reference"))


def test_each_group_is_judged_by_its_own_sizes(install, plugin, operands):
    install(plugin("a", {"cannot": lambda problem, device: ["too deep"] * (problem.k > 3)}))
    ran = [entry.backend for entry in explain(grouped_matmul, *operands)]
    assert ran == ["a", "a", "reference"]
    with pytest.raises(BackendError, match="too deep"):
        grouped_matmul(*operands, backend="a")


def test_own_grouped_kernel_is_preferred(install, plugin, operands):
    install(plugin("a", {"rank": 20}, {"op": "grouped_matmul", "run": products.grouped_matmul}))
    ran = explain(grouped_matmul, *(kind[:2] for kind in operands))
    assert [(entry.backend, entry.op) for entry in ran] == [("a", "grouped_matmul")]


def test_call_with_nothing_to_write_reaches_no_kernel(install, plugin):
    ops = ("grouped_matmul", "grouped_outer")
    install(plugin("a", *({"op": op, "run": lambda *args: pytest.fail("ran")} for op in ops)))
    x, w = torch.ones(3, 2), torch.ones(2, 0, requires_grad=True)
    (out,) = grouped_matmul([x], [w], backend="a")
    out.sum().backward()
    assert (out.shape, w.grad.shape) == ((3, 0), (2, 0))
