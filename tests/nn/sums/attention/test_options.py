"""GAT, GATv2 and Transformer convs, alone and in both wrappers, beside stock PyG's."""

import itertools

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from opsdispatch import explain
from tests.nn.sums.attention.convs import (
    CONVS,
    METHODS,
    disturbed,
    each_conv,
    edge_features,
    graph,
    ran_kernel,
)


@each_conv
@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.usefixtures("poisoned_allocations")
def test_whole_model(sums, wrapper, device, conv, aggr):
    stock = disturbed(sums.model(wrapper, conv, aggr)).to(device)
    ours = sums.converted(stock)
    for keys in None, ["c"]:
        assert ran_kernel(sums.check(ours, stock, sums.batch(device), keys))


def test_one_layer_mixes_sums_and_attention(sums, wrapper, device):
    makers = itertools.cycle([*CONVS.values(), lambda: pyg.SAGEConv(8, 8), CONVS["gat"]])
    stock = sums.model(wrapper)
    for layer in stock.convs if wrapper == "HeteroConv" else stock.convs.children():
        convs = getattr(layer, "convs", layer)
        for key in list(convs.keys()):
            convs[key] = next(makers)().double()
    stock = disturbed(stock).to(device)
    ran = sums.check(sums.converted(stock), stock, sums.batch(device), ["b"])
    assert sum(each.op == "typed_attention" for each in ran) == 6  # one for each score and layer


GAT_OPTIONS = [
    {"add_self_loops": True},
    {"concat": False, "residual": True},
    {"residual": True, "bias": False, "negative_slope": 0.0},
    {"edge_dim": 3},
    {"edge_dim": 3, "add_self_loops": True},
    {"edge_dim": 1, "add_self_loops": True, "fill_value": 2.0},
    {"edge_dim": 3, "add_self_loops": True, "fill_value": torch.tensor([1.0, 2, 3])},
    {"edge_dim": 3, "add_self_loops": True, "fill_value": "max"},
]
OPTIONS = [
    *itertools.product(["gat", "gatv2"], GAT_OPTIONS),
    ("gatv2", {"share_weights": True}),
    ("transformer", {"concat": False}),
    ("transformer", {"beta": True, "edge_dim": 3}),
    ("transformer", {"beta": True, "concat": False}),
    ("transformer", {"root_weight": False, "bias": False}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
@pytest.mark.usefixtures("poisoned_allocations")
def test_options(sums, device, force, name, options):
    stock = disturbed(CONVS[name](**options)).double().to(device)
    ours = sums.converted(stock)
    xs, index = graph(device, sources=9)
    more = edge_features(options, index)
    for x in xs[0], xs:
        assert ran_kernel(sums.check(ours, stock, (x, index), **more))
    sums.check(ours, stock, (xs, index[:, :0]), **edge_features(options, index[:, :0]))
    force(METHODS[-1])
    sums.check(ours, stock, (xs, index), **more)

    results = []
    for model in ours, stock:
        out, (edges, weights) = model(xs, index, **more, return_attention_weights=True)
        loss, leaves = out.sin().sum() + weights.sin().sum(), [*model.parameters(), *xs]
        results.append((out, edges, weights, torch.autograd.grad(loss, leaves, allow_unused=True)))
    assert_close(*results)
    assert explain(ours, xs, index, **more, return_attention_weights=True).layers[0].fused


@pytest.mark.parametrize("size", [None, (7, 9)])
def test_gat_without_target_features(sums, device, force, size):
    stock = disturbed(CONVS["gat"]((8, 5), add_self_loops=True, residual=True)).double().to(device)
    (x, _), index = graph(device)
    for method in METHODS[0], METHODS[-1]:
        force(method)
        sums.check(sums.converted(stock), stock, ((x, None), index), size=size)


@each_conv
def test_types_without_nodes(sums, wrapper, device, conv):
    stock = disturbed(sums.model(wrapper, conv)).to(device)
    sums.check(sums.converted(stock), stock, sums.batch(device, {"a": 7, "b": 9, "c": 0}))


@each_conv
def test_lazy_sizes(sums, wrapper, conv):
    stock = sums.model(wrapper, lambda: conv((-1, -1)))
    ours, batch = sums.converted(stock), sums.batch(widths={"a": 3, "b": 5, "c": 2})
    for model in ours, stock:
        sums.step(model, batch)
    sums.check(ours, stock, batch)
