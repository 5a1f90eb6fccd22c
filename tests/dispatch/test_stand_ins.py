"""Ragged kernels that stand in for the grouped ones that a backend lacks."""

import pytest
import torch
from torch.testing import assert_close

from opsdispatch import BackendError, explain, grouped_matmul, restore, use_backend
from opsdispatch.nn import HeteroConv, SAGEConv
from opsdispatch.reference import gather, products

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


def typed_step(model, backend):
    torch.manual_seed(1)
    xs = {key: torch.randn(5, 3, requires_grad=True) for key in "ab"}
    edges = {key: torch.randint(5, (2, 9)) for key in model.convs.keys()}  # noqa: SIM118
    with use_backend(backend):
        out = model(xs, edges)["a"]
    return out, torch.autograd.grad(out.square().sum(), [*xs.values(), *model.parameters()])


@pytest.fixture
def typed_layer():
    return HeteroConv({(key, "to", "a"): SAGEConv(3, 2) for key in "ab"}, "mean")


@pytest.mark.filterwarnings("ignore:There exist node types")
def test_a_typed_layer_is_composed_of_the_first_primitives(install, plugin, typed_layer):
    install(plugin("a", {}, OUTER, {"op": "segment_sum", "run": gather.segment_sum}))
    ran = explain(typed_step, typed_layer, "a")
    assert {entry.backend for entry in ran} == {"a"}
    assert {entry.op for entry in ran} == {"segment_matmul", "segment_outer", "segment_sum"}
    assert_close(typed_step(typed_layer, "a"), typed_step(restore(typed_layer), "a"))


@pytest.mark.filterwarnings("ignore:There exist node types")
@pytest.mark.parametrize(
    ("backend", "reason"), [("a", "cannot run both"), ("auto", "only the slow reference")]
)
def test_a_typed_layer_that_no_kernel_serves_runs_pygs_code(
    install, plugin, typed_layer, backend, reason
):
    sums = {"op": "segment_sum", "run": gather.segment_sum, "should_not": lambda *_: ["is slow"]}
    install(plugin("a", {}, sums))  # it has no kernel for the weights' gradient
    ran = explain(typed_step, typed_layer, backend)
    assert not ran
    assert [reason in layer.reason for layer in ran.layers] == [True, True]
