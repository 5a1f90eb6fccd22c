"""Each conv's options, alone and in a wrapper, and what makes PyG's own code run."""

import copy

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_csc_tensor, trim_to_layer

from opsdispatch import accelerate, explain, use_backend
from opsdispatch.nn.fusion import tuning

CONVS = {
    "sage": lambda: pyg.SAGEConv(8, 8),
    "sage of everything": lambda: pyg.SAGEConv(8, 8, "sum", normalize=True, project=True),
    "sage with no root": lambda: pyg.SAGEConv(8, 8, root_weight=False),
    "graph": lambda: pyg.GraphConv(8, 8),
    "graph mean": lambda: pyg.GraphConv(8, 8, "mean", bias=False),
    "gcn": lambda: pyg.GCNConv(8, 8),
    "gcn improved": lambda: pyg.GCNConv(8, 8, improved=True),
    "gcn mean": lambda: pyg.GCNConv(8, 8, aggr="mean"),
    "gcn with no loops": lambda: pyg.GCNConv(8, 8, add_self_loops=False),
    "gcn plain": lambda: pyg.GCNConv(8, 8, normalize=False, bias=False),
    "gin": lambda: pyg.GINConv(torch.nn.Linear(8, 8), train_eps=True),
}
WEIGHTED = [name for name in CONVS if name.startswith(("graph", "gcn"))]


def twins(sums, name, device):
    stock = CONVS[name]().double().to(device)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return sums.converted(stock), stock


def graph(device, nodes=12):
    """With self-loops, and with nodes that have no edges."""
    edges = torch.randint(nodes - 2, (2, 60))
    edges = torch.cat([edges[:, edges[0] != edges[1]], torch.arange(3).expand(2, 3)], 1)
    return torch.randn(nodes, 8).double().to(device).requires_grad_(), edges.to(device)


@pytest.mark.parametrize("name", CONVS)
def test_a_conv_alone(device, sums, name):
    ours, stock = twins(sums, name, device)
    assert repr(ours) == repr(stock)
    x, edges = graph(device)
    for given in edges, EdgeIndex(edges, sparse_size=(12, 12)), edges[:, :0]:
        sums.check(ours, stock, (x, given))
    assert_close(ours(x, edges.int()), stock(x, edges))
    assert_close(ours(x.t().contiguous().t(), edges.t().contiguous().t()), stock(x, edges))


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("name", WEIGHTED)
def test_edge_weights(device, sums, name, learns):
    x, edges = graph(device)
    weight = (torch.rand(edges.shape[1]).double().to(device) + 0.1).requires_grad_(learns)
    sums.check(*twins(sums, name, device), (x, edges, weight))


@pytest.mark.parametrize("learns", [False, True])
def test_edge_weights_for_some_edge_types(device, sums, learns):
    aggrs = iter(["sum", "mean"] * 5)
    stock = sums.model("HeteroConv", lambda: pyg.GraphConv(8, 8, next(aggrs))).to(device)
    xs, edges = sums.batch(device)
    weights = {
        key: torch.rand(edges[key].shape[1]).double().to(device).requires_grad_(learns)
        for key in sums.EDGE_TYPES[1:]
    }
    sums.check(sums.converted(stock), stock, (xs, edges), ["a"], edge_weight_dict=weights)


def test_a_cached_gcn_ignores_later_edges(device, sums):
    stock = pyg.GCNConv(8, 8, cached=True).double().to(device)
    ours, (x, edges) = sums.converted(stock), graph(device)
    for given in edges, edges[:, :5]:
        sums.check(ours, stock, (x, given))
    ours.register_message_forward_hook(lambda *_: None)  # PyG's code reads the same cache
    assert_close(ours(x, edges[:, :5]), stock(x, edges))


@pytest.mark.parametrize("name", ["sage", "graph", "gin"])
@pytest.mark.parametrize("size", [None, (12, 10), (None, np.int64(15))])
def test_no_target_features(device, sums, name, size):
    x, edges = graph(device)
    sums.check(*twins(sums, name, device), ((x, None), edges), size=size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_dtypes(device, sums, wrapper, dtype, aggr):
    exact = sums.model(wrapper, aggr=aggr).to(dtype).double().to(device)
    xs, edges = sums.batch(device)
    rounded = {key: x.detach().to(dtype).requires_grad_() for key, x in xs.items()}
    got, _ = sums.step(sums.converted(exact).to(dtype), (rounded, edges))
    expected, _ = sums.step(exact, (xs, edges))
    assert got["out"]["a"].dtype == dtype
    tolerance = 40 * torch.finfo(dtype).eps
    assert_close(got, expected, check_dtype=False, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["sage", "sage of everything", "graph", "gcn", "gcn plain", "gin"])
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_autocast(device, sums, wrapper, name, aggr):
    edge_types = [("a", "x", "a"), ("a", "y", "a")]
    stock = sums.model(wrapper, CONVS[name], aggr, edge_types).float().to(device)
    xs, edges = sums.batch(device, {"a": 20}, edge_types)
    inputs = {"a": xs["a"].detach().float().requires_grad_()}, edges
    models = sums.converted(stock), stock
    with torch.autocast(device.type, torch.bfloat16):
        outs = [model(*inputs)["a"] for model in models]
        assert all(layer.fused for layer in explain(models[0], *inputs).layers)
    assert_close(*outs, rtol=0.06, atol=0.06)
    grads = [
        torch.autograd.grad(out.float().sum(), [inputs[0]["a"], *model.parameters()])
        for out, model in zip(outs, models, strict=True)
    ]
    for got, expected in zip(*grads, strict=True):
        assert_close(got, expected, rtol=0, atol=0.05 + 0.1 * expected.abs().max().item())


def test_lazy_sizes_get_stocks_random_values(device, sums, wrapper):
    stock = sums.model(wrapper, lambda: pyg.SAGEConv((-1, -1), 8)).to(device)
    ours, batch = sums.converted(stock), sums.batch(device, widths={"a": 3, "b": 8, "c": 5})
    torch.manual_seed(2)
    assert {layer.reason for layer in explain(ours, *batch).layers} == {
        "its lin_l has lazy or sharded parameters"
    }
    sums.check(ours, stock, batch)
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_frozen_parameters(device, sums, pair):
    ours, stock, (xs, edges) = pair
    for part in "lin_l.weight", "lin_r", "convs.0":
        for name, each in (*ours.named_parameters(), *stock.named_parameters()):
            each.requires_grad_(part not in name)
        sums.check(ours, stock, ({key: x.detach() for key, x in xs.items()}, edges), ["b"])


class Trimmed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList(pyg.SAGEConv(8, 8) for _ in range(2))

    def forward(self, x, edge_index, nodes_by_hop, edges_by_hop):
        for hop, conv in enumerate(self.convs):
            x, edge_index, _ = trim_to_layer(hop, nodes_by_hop, edges_by_hop, x, edge_index)
            x = conv(x, edge_index)
        return x


def test_trimming_between_layers(device, sums):
    edge_types = [("a", "x", "b"), ("b", "y", "a"), ("a", "z", "a")]
    stock = Trimmed()
    stock.convs = sums.model("HeteroConv", edge_types=edge_types).convs.to(device)
    xs, _ = sums.batch(device, {"a": 6, "b": 5}, [])
    ends = [[2, 4, 5], [0, 1, 1]], [[0, 1, 3, 4], [0, 1, 2, 2]], [[2, 3], [0, 2]]
    edges = {key: torch.tensor(e, device=device) for key, e in zip(edge_types, ends, strict=True)}
    by_hop = (
        {"a": [2, 1, 3], "b": [0, 2, 3]},
        dict(zip(edge_types, [[0, 3], [2, 2], [1, 1]], strict=True)),
    )
    sums.check(sums.converted(stock), stock, (xs, edges, *by_hop))


def test_many_pairs_go_in_turns(device, sums, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_TURN_BYTES", {"cpu": 0, "gpu": 0})
    stock = sums.model("to_hetero", aggr="mean").to(device)
    ours, batch = sums.converted(stock), sums.batch(device, edges=200)
    with torch.inference_mode():
        assert_close(ours(*batch), stock(*batch))
        assert sum(each.op == "typed_sum" for each in explain(ours, *batch)) > 4
    ran = sums.check(ours, stock, batch, ["a"])  # on the plan that inference made
    assert sum(each.op == "typed_sum" for each in ran) > 4


class Mine(pyg.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


def replace_lin(conv):
    conv.lin_l = torch.nn.Sequential(conv.lin_l, torch.nn.Tanh())


def subclass(conv):
    conv.__class__ = Mine


CUSTOMS = {
    "has a hook": lambda conv: conv.register_forward_hook(lambda _, args, out: out * 3),
    "message": lambda conv: conv.register_message_forward_hook(lambda _, args, out: out * 3),
    "lin_r has a hook": lambda c: c.lin_r.register_forward_hook(lambda _, args, out: out * 3),
    "lin_l is a Sequential": replace_lin,
    "subclass": subclass,
    "of its lin_l has been replaced": lambda conv: setattr(conv.lin_l, "forward", torch.sin),
    "update has been overridden": lambda conv: setattr(conv, "update", lambda inputs: 3 * inputs),
    "flow": lambda conv: setattr(conv, "flow", "target_to_source"),
    "does not match": lambda conv: setattr(conv.lin_r, "bias", conv.lin_l.bias),
    "MaxAggregation": lambda conv: setattr(conv, "aggr_module", pyg.MaxAggregation()),
}


@pytest.mark.parametrize("cause", CUSTOMS)
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_one_odd_conv_leaves_its_siblings_fused(device, sums, wrapper, cause, aggr):
    stock = sums.model(wrapper, aggr=aggr).to(device)
    ours = sums.converted(stock)
    name = next(name for name, _ in stock.named_modules() if "__z__" in name)
    sums.check(ours, stock, sums.batch(device))  # so that the change comes to a conv that is known
    for model in ours, stock:
        CUSTOMS[cause](model.get_submodule(name))
    ran = sums.check(ours, stock, sums.batch(device), unfused=[name])
    (odd,) = (layer for layer in ran.layers if not layer.fused)
    assert cause in odd.reason
    assert f"{name}: not fused, since {odd.reason}" in str(ran).splitlines()


def test_other_convs_share_a_wrapper(device, sums):
    convs = {key: pyg.SAGEConv(8, 8) for key in sums.EDGE_TYPES}
    convs["c", "w", "b"] = pyg.ResGatedGraphConv(8, 8)
    stock = pyg.HeteroConv(convs).double().to(device)
    sums.check(sums.converted(stock), stock, sums.batch(device), unfused=["__w__"])


def test_inputs_of_other_kinds_get_pygs_result_or_error(sums):
    ours, stock = twins(sums, "sage", "cpu")
    x, edges = graph("cpu")
    edges = edges.unique(dim=1)
    sums.check(ours, stock, (x, edges))
    adjacency = to_torch_csc_tensor(edges, size=(12, 12)).t().double()
    for inputs in (x.detach(), adjacency), (x.expand(2, 12, 8), edges):
        sums.check(ours, stock, inputs, unfused=[""])
    for inputs in (x[:, :5], edges), (x.float(), edges), (x, edges, (11, 12)), (x, None):
        with pytest.raises((RuntimeError, ValueError)) as expected:
            stock(*inputs)
        with pytest.raises(expected.type) as got:
            ours(*inputs)
        assert str(got.value) == str(expected.value)


def test_a_keyword_must_end_in_dict(sums):
    xs, edges = sums.batch()
    with pytest.raises(ValueError, match="_dict"):
        sums.converted(sums.model("HeteroConv")).convs[0](xs, edge_index=edges)


def test_a_conv_that_two_edge_types_share(device, sums):
    conv = pyg.SAGEConv(8, 8)
    stock = sums.model("HeteroConv", lambda: conv).to(device)
    sums.check(accelerate(copy.deepcopy(stock)), stock, sums.batch(device))


def test_the_reference_runs_it_when_named(sums, wrapper):
    stock = sums.model(wrapper)
    with use_backend("reference"):
        ran = sums.check(sums.converted(stock), stock, sums.batch())
    assert {each.backend for each in ran} == {"reference"}


@pytest.mark.parametrize("cls", [pyg.SAGEConv, pyg.Linear, pyg.MeanAggregation])
def test_a_forward_that_was_patched_on_its_class(sums, wrapper, monkeypatch, cls):
    stock, forward = sums.model(wrapper), cls.forward
    ours = sums.converted(stock)
    ours(*sums.batch())
    monkeypatch.setattr(cls, "forward", lambda *args, **more: 2 * forward(*args, **more))
    ran = sums.check(ours, stock, sums.batch(), unfused=[""])
    assert "has been replaced" in ran.layers[0].reason


def test_gcn_replaces_a_self_loop_and_does_not_multiply_it_by_zero(device, sums):
    ours, stock = twins(sums, "gcn", device)
    x, edges = graph(device)
    x = x.detach().index_put((torch.tensor(0), torch.tensor(0)), x.new_tensor(torch.inf))
    assert_close(ours(x, edges), stock(x, edges), equal_nan=True)
