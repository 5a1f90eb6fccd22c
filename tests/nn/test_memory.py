"""R-GCN goes through the pairs in blocks where their rows would take more memory than PyG does."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opsdispatch import accelerate, explain
from opsdispatch.bench.harness.memory import peak_bytes
from opsdispatch.nn import relational
from opsdispatch.plans.graph import GraphPlan


@pytest.fixture
def small_blocks(monkeypatch):
    """Cuts even a small graph. The test fails unless one was cut."""
    counts, cut = [], GraphPlan.in_blocks

    def listen(plan, most):
        counts.append(len(blocks := cut(plan, most)))
        return blocks

    monkeypatch.setattr(relational, "_LEAST_BLOCK_BYTES", 1)
    monkeypatch.setattr(relational, "_LEAST_CPU_BLOCK_BYTES", 1)
    monkeypatch.setattr(GraphPlan, "in_blocks", listen)
    yield
    assert counts and min(counts) > 2


@pytest.fixture
def dense(features):
    """Makes a graph in which nearly every pair of a relation and a target occurs."""

    def make(device="cpu"):
        edges = torch.randint(12, (2, 200)), torch.randint(4, (200,))
        return features(12, 16, device=device), *(each.to(device) for each in edges)

    return make


in_blocks = pytest.mark.usefixtures("small_blocks", "poisoned_allocations")
OPTIONS = [{}, {"aggr": "sum", "root_weight": False}, {"num_bases": 2}, {"num_blocks": 2}]


@in_blocks
@pytest.mark.parametrize("options", [*OPTIONS, {"flow": "target_to_source"}], ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_values_and_gradients(device, twins, dense, options, frozen):
    (x, *edges), results = dense(device), []
    for layer in twins("RGCNConv", 16, 32, 4, device=device, **options):
        leaves = [x] if frozen else [x, *layer.parameters()]
        out = layer.requires_grad_(not frozen)(x, *edges)
        with torch.inference_mode():
            evaluated = layer(x, *edges)
        results.append((out, evaluated, torch.autograd.grad(out.sin().sum(), leaves)))
    assert_close(*results)


@in_blocks
def test_bipartite(device, twins, dense, features, assert_same):
    x, *edges = dense(device)
    layers = twins("RGCNConv", (16, 8), 32, 4, device=device)
    assert_same(*layers, (x, features(12, 8, device=device)), *edges)


@in_blocks
@pytest.mark.parametrize("aggr", ["mean", "sum"])
def test_edge_weight(device, twins, dense, features, assert_same, aggr):
    ours, theirs = twins("RGCNConv", 16, 32, 4, device=device, aggr=aggr)

    def call(layer, x, edge_index, edge_type, weight):
        if layer is ours:
            return layer(x, edge_index, edge_type, weight)
        own = torch.stack([torch.arange(200, device=device), edge_index[1]])
        return layer((x[edge_index[0]] * weight[:, None], x), own, edge_type)

    assert_same(ours, theirs, *dense(device), features(200, device=device), call=call)


@in_blocks
@pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv"])
@pytest.mark.parametrize("aggr", ["mean", "sum"])
@torch.no_grad()
def test_featureless(device, twins, dense, name, aggr):
    ours, theirs = twins(name, 12, 32, 4, device=device, aggr=aggr)
    inputs = torch.randperm(12).to(device), *dense(device)[1:]
    assert_close(ours(*inputs), theirs(*inputs))


def slope(layer, x, *edges):
    return torch.autograd.grad(layer(x, *edges).sin().sum(), x, create_graph=True)


def checkpointed(layer, *inputs):
    return checkpoint(layer, *inputs, use_reentrant=False)


def written_to(layer, x, *edges):
    h = 2 * x
    h += layer(h, *edges)
    return h


def batched_gradients(layer, x, *edges):
    out = layer(x, *edges)
    grads = torch.stack([out, -2 * out]).detach()
    found = torch.autograd.grad(out, layer.weight, grads, is_grads_batched=True, retain_graph=True)
    return out, found


def forward_mode(layer, x, *edges):
    with torch.autograd.forward_ad.dual_level():
        out = layer(torch.autograd.forward_ad.make_dual(x, x.cos()), *edges)
        return tuple(torch.autograd.forward_ad.unpack_dual(out))


@in_blocks
@pytest.mark.parametrize("call", [slope, checkpointed, written_to, batched_gradients, forward_mode])
def test_autograds_tools(device, twins, dense, assert_same, call):
    layers = twins("RGCNConv", 16, 16, 4, device=device, root_weight=False)
    assert_same(*layers, *dense(device), call=call, tolerance=1e-7)


@in_blocks
def test_a_dense_graph_is_recomputed_and_hooks_fire_once(device, twins, dense):
    layer, (x, *edges), fired = twins("RGCNConv", 16, 16, 4, device=device)[0], dense(device), []
    for each in x, layer.weight:
        each.register_hook(fired.append)
    outs = []
    forwards = explain(lambda: outs.append(layer(x, *edges)))
    backwards = explain(outs[0].sum().backward)
    assert len(backwards) > 2 * len(forwards)
    assert len(fired) == 2


@in_blocks
def test_autocast(device, twins, dense, assert_same):
    def call(layer, x, *edges):
        with torch.autocast(device.type, torch.bfloat16):
            return layer((x / 4).float(), *edges)

    layers = [each.float() for each in twins("RGCNConv", 16, 16, 4, device=device)]
    assert_same(*layers, *dense(device), call=call, tolerance=0.2)


def peaks(device, nodes, edges, relations, training):
    """Ours, with the building of the plan, and PyG's."""
    theirs = pyg.RGCNConv(128, 128, relations).to(device)
    x = torch.randn(nodes, 128, device=device, requires_grad=training)
    graph = torch.randint(nodes, (2, edges)), torch.randint(relations, (edges,))
    graph = [each.to(device) for each in graph]

    def peak(layer):
        def step():
            with torch.set_grad_enabled(training):
                out = layer(x, *graph)
            if training:
                torch.autograd.grad(out.sum(), [x, *layer.parameters()])

        return peak_bytes(step, device)

    return peak(accelerate(copy.deepcopy(theirs))), peak(theirs)


def test_inference_takes_at_most_twice_pygs_memory(device):
    ours, theirs = peaks(device, 50_000, 2_000_000, 50, training=False)
    assert ours <= 2 * theirs


def test_training_on_a_dense_multigraph_takes_at_most_pygs_memory(device):
    ours, theirs = peaks(device, 20_000, 1_000_000, 20, training=True)
    assert ours <= theirs
