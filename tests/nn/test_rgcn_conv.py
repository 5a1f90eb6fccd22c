"""`RGCNConv` and `FastRGCNConv` against PyG's, for each option and kind of input."""

import numpy as np
import pytest
import torch
import torch_geometric
from torch.testing import assert_close
from torch_geometric import EdgeIndex, Index

import opsdispatch.nn
from opsdispatch.nn import RGCNConv

both = pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv"])
WEIGHTS = [{}, {"num_bases": 2}, {"num_blocks": 2}]
any_weights = pytest.mark.parametrize("weights", WEIGHTS, ids=["full", "bases", "blocks"])
tables = pytest.mark.parametrize("weights", WEIGHTS[:2], ids=["full", "bases"])


@both
@any_weights
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"aggr": "sum"},
        {"aggr": "add", "root_weight": False, "bias": False},
        {"flow": "target_to_source"},
        {"is_sorted": True},
    ],
    ids=str,
)
def test_options(device, twins, graph, assert_same, name, weights, options):
    assert_same(*twins(name, 16, 32, 4, device=device, **weights, **options), *graph(device))


@any_weights
@pytest.mark.parametrize(
    "options",
    [
        {"aggr": "max"},
        {"aggr": "min", "flow": "target_to_source"},
        {"aggr": "softmax", "aggr_kwargs": {"learn": True}},
        {"aggr": ["sum", "max"], "aggr_kwargs": {"mode": "sum"}},
    ],
    ids=str,
)
def test_other_aggregations_fall_back(twins, graph, assert_same, weights, options):
    assert_same(*twins("RGCNConv", 16, 32, 4, **weights, **options), *graph(), fused=False)


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_decomposed_layers(twins, graph, assert_same, aggr):
    layers = twins("RGCNConv", 16, 32, 4, aggr=aggr, decomposed_layers=2)
    assert_same(*layers, *graph(), fused=aggr == "mean")


@both
@any_weights
@pytest.mark.parametrize("targets", [5, 20])
def test_bipartite(device, twins, graph, features, assert_same, name, weights, targets):
    x, *edges = graph(device, targets=targets)
    layers = twins(name, (16, 8), 32, 4, device=device, **weights)
    assert_same(*layers, (x, features(targets, 8, device=device)), *edges)


@both
def test_bipartite_against_the_flow_falls_back(twins, graph, features, assert_same, name):
    x, *edges = graph()
    layers = twins(name, (16, 8), 32, 4, flow="target_to_source")
    assert_same(*layers, (x, features(12, 8)), *edges, fused=False)


@both
@tables
@pytest.mark.parametrize("kind", ["none", "ids", "negative", "int32", "none, ids", "ids, ids"])
def test_featureless(device, twins, graph, assert_same, name, weights, kind):
    _, *edges = graph(device, targets=6)
    ids = torch.randint(16, (12,)).to(device)
    x = {
        "none": None,
        "ids": ids,
        "negative": ids - 16,
        "int32": ids.int(),
        "none, ids": (None, ids[:6]),
        "ids, ids": (ids, ids[6:]),
    }[kind]
    assert_same(*twins(name, 16, 32, 4, device=device, **weights), x, *edges)


@both
def test_featureless_against_the_flow(device, twins, graph, assert_same, name):
    layers = twins(name, 16, 32, 4, device=device, flow="target_to_source")
    assert_same(*layers, None, *graph(device)[1:])


@both
def test_featureless_blocks_are_refused(twins, graph, name):
    with pytest.raises(ValueError, match="Block-diagonal"):
        twins(name, 16, 32, 4, num_blocks=2)[0](None, *graph()[1:])


def test_an_id_out_of_range_is_not_taken_from_the_next_relation():
    layer, edges = RGCNConv(2, 1, 2, root_weight=False), torch.tensor([[0], [1]])
    with pytest.raises(ValueError, match=r"x\[0\] is 2"):
        layer(torch.tensor([2, 0]), edges, torch.tensor([0]))


@both
@any_weights
@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(("sources", "targets"), [(12, 12), (0, 0), (0, 3), (3, 0)])
def test_no_edges(device, twins, graph, features, assert_same, name, weights, sources, targets):
    x, *edges = graph(device, edges=0, sources=sources)
    layers = twins(name, 16, 32, 4, device=device, **weights)
    assert_same(*layers, (x, features(targets, 16, device=device)), *edges)


@both
def test_featureless_with_no_edges(device, twins, graph, assert_same, name):
    assert_same(*twins(name, 16, 32, 4, device=device), None, *graph(device, edges=0)[1:])


def test_one_node_has_most_of_the_edges(device, twins, graph, assert_same):
    x, edge_index, edge_type = graph(device, edges=3000, sources=300, targets=300)
    edge_index[1, :1500], edge_index[0, 1000:2500] = 7, 9
    assert_same(*twins("RGCNConv", 16, 32, 4, device=device), x, edge_index, edge_type)


@both
@pytest.mark.parametrize(
    "convert",
    [
        lambda index, types: (EdgeIndex(index, sparse_size=(12, 12)), Index(types, dim_size=4)),
        lambda index, types: (index.int(), types.int()),
        lambda index, types: (index, types.to(torch.uint8)),
        lambda index, types: (index.T.contiguous().T, types.repeat_interleave(2)[::2]),
    ],
    ids=["EdgeIndex", "int32", "uint8", "strided"],
)
def test_forms_of_the_edges(device, twins, graph, assert_same, name, convert):
    (x, *edges), (ours, theirs) = graph(device), twins(name, 16, 32, 4, device=device)

    def call(layer, x):
        return layer(x, *(convert(*edges) if layer is ours else edges))

    assert_same(ours, theirs, x, call=call)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_torch_sparse_matrix_falls_back(twins, graph, assert_same):
    x, edge_index, _ = graph()
    matrix = torch.sparse_coo_tensor(edge_index, torch.ones(60), (12, 12)).coalesce()
    types = torch.randint(4, matrix.values().shape)
    assert_same(*twins("FastRGCNConv", 16, 32, 4), x, matrix, types, fused=False)


@both
def test_a_sparse_tensor_falls_back(twins, graph, assert_same, name):
    sparse = pytest.importorskip("torch_sparse")
    x, edge_index, edge_type = graph()
    matrix = sparse.SparseTensor.from_edge_index(edge_index, edge_type, (12, 12)).t()
    assert_same(*twins(name, 16, 32, 4, aggr="sum"), x, matrix, fused=False)


def test_meta_tensors_give_shapes(twins, graph):
    layer = twins("FastRGCNConv", 16, 32, 4, device="meta")[0]
    assert layer(*graph("meta")).shape == (12, 32)


@both
@pytest.mark.parametrize("options", [*WEIGHTS, {"root_weight": False, "bias": False}], ids=str)
@pytest.mark.parametrize("mode", ["autocast", "autocast, half input", "half"])
def test_half_precision_gives_pygs_dtypes(device, twins, graph, assert_same, name, options, mode):
    x, *edges = graph(device, edges=20)
    dtype = torch.bfloat16 if mode == "half" else torch.float32
    layers = [each.to(dtype) for each in twins(name, 16, 16, 4, device=device, **options)]

    def call(layer, x):
        with torch.autocast(device.type, torch.bfloat16, enabled=mode != "half"):
            return layer(x.float() if mode == "autocast" else x.bfloat16(), *edges)

    assert_same(*layers, x, call=call, tolerance=0.2)


@pytest.mark.parametrize(("aggr", "expected"), [("mean", 12), ("sum", 14), ("max", 13)])
def test_the_aggregation_is_per_relation(monkeypatch, aggr, expected):
    # As if pyg-lib were there, on which PyG aggregates over all relations at once.
    monkeypatch.setattr(torch_geometric.typing, "WITH_SEGMM", True)
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", True)
    layer = RGCNConv(1, 1, 2, aggr=aggr, root_weight=False)
    torch.nn.init.ones_(layer.weight)
    x, edge_index = torch.tensor([[1.0], [3], [10]]), torch.tensor([[0, 1, 2], [0, 0, 0]])
    assert layer(x, edge_index, torch.tensor([0, 0, 1])).tolist() == [[expected], [0], [0]]
    assert torch_geometric.backend.use_segment_matmul is True


@both
def test_featureless_by_eye(name):
    layer = getattr(opsdispatch.nn, name)(2, 1, 1, root_weight=False, bias=False)
    layer.load_state_dict({"weight": torch.tensor([[[5.0], [7]]])})
    assert layer(None, torch.tensor([[0], [1]]), torch.tensor([0])).tolist() == [[0], [5]]


@both
def test_is_sorted_is_not_relied_on(name):
    layer = getattr(opsdispatch.nn, name)(1, 1, 2, root_weight=False, bias=False, is_sorted=True)
    layer.load_state_dict({"weight": torch.tensor([[[1.0]], [[10]]])})
    out = layer(torch.ones(3, 1), torch.arange(3).expand(2, 3), torch.tensor([1, 0, 1]))
    assert out.tolist() == [[10], [1], [10]]


def edge_by_edge(layer, x, edge_index, edge_type, edge_weight):
    """The definition of a weighted layer that has full weights and no root or bias."""
    starts, ends = edge_index if layer.flow == "source_to_target" else edge_index.flip(0)
    out = 0
    for relation, weight in enumerate(layer.weight):
        chosen = edge_type == relation
        rows = (weight if x is None else x)[starts[chosen]] * edge_weight[chosen, None]
        rows = torch_geometric.utils.scatter(rows, ends[chosen], 0, 16, layer.aggr)
        out = out + (rows if x is None else rows @ weight)
    return out


def weighted_twins(twins, name, **options):
    ours, theirs = twins(name, 16, 32, 4, root_weight=False, bias=False, **options)
    theirs.forward = lambda *inputs: edge_by_edge(theirs, *inputs)
    return ours, theirs


@both
@pytest.mark.parametrize("options", [{}, {"aggr": "sum"}, {"flow": "target_to_source"}], ids=str)
@pytest.mark.parametrize("featureless", [False, True])
def test_edge_weight(device, twins, graph, features, assert_same, name, options, featureless):
    (x, *edges), weight = graph(device, sources=16), features(60, device=device)
    layers = weighted_twins(twins, name, device=device, **options)
    assert_same(*layers, None if featureless else x, *edges, weight)


@pytest.mark.parametrize(
    ("name", "aggr"), [("RGCNConv", "max"), ("RGCNConv", "mean"), ("FastRGCNConv", "mean")]
)
def test_edge_weight_on_the_fallback(twins, graph, features, assert_same, name, aggr):
    ours, theirs = weighted_twins(twins, name, aggr=aggr)
    ours.register_message_forward_hook(lambda *_: None)
    assert_same(ours, theirs, *graph(sources=16), features(60), fused=False)


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_edge_weight_is_refused_where_the_fallback_cannot_apply_it(twins, graph, flow):
    (x, *edges), layer = graph(), twins("RGCNConv", 16, 32, 4, aggr="max", flow=flow)[0]
    with pytest.raises(ValueError, match="edge_weight needs a mean or sum"):
        layer(None if flow == "source_to_target" else x, *edges, torch.ones(60))


def test_bad_arguments_are_named(twins, graph):
    (x, edge_index, edge_type), layer = graph(), twins("RGCNConv", 16, 32, 4)[0]
    with pytest.raises(ValueError, match=r"edge_type must be \[60\].*got \[59\]"):
        layer(x, edge_index, edge_type[1:])
    with pytest.raises(ValueError, match=r"edge_weight must be \[60\].*got \[60, 1\]"):
        layer(x, edge_index, edge_type, torch.ones(60, 1))
    with pytest.raises(TypeError, match="edge_weight"):
        layer(x, edge_index, edge_type, [1.0] * 60)
    with pytest.raises(ValueError, match=r"edge_weight must be on .*cpu, got meta"):
        layer(x, edge_index, edge_type, torch.ones(60, device="meta"))
    with pytest.raises(TypeError, match="float32"):
        layer(x.float(), edge_index, edge_type)


@both
def test_the_output_may_be_changed_in_place(device, twins, graph, assert_same, name):
    layers = twins(name, 16, 32, 4, device=device, root_weight=False, bias=False)
    assert_same(*layers, *graph(device), call=lambda layer, *inputs: layer(*inputs).mul_(2))


def test_the_same_bits_with_a_new_plan(device, twins, graph, outcome):
    (x, *edges), layer = graph(device, edges=3000), twins("RGCNConv", 16, 32, 4, device=device)[0]
    again = outcome(layer, x, *(each.clone() for each in edges))
    assert_close(outcome(layer, x, *edges), again, rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_input_may_change_in_place_where_no_gradient_needs_it(device, frozen):
    edges = torch.tensor([[0, 1], [1, 2]], device=device), torch.tensor([0, 1], device=device)
    layer = opsdispatch.nn.RGCNConv(4, 4, 2, root_weight=frozen).to(device)
    layer.requires_grad_(not frozen)
    x = torch.randn(3, 4, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad((2 * x + layer(2 * x, *edges)).sum(), x)
    h = 2 * x
    h += layer(h, *edges)
    torch.testing.assert_close(torch.autograd.grad(h.sum(), x)[0], expected)


def test_id_out_of_range_is_named():
    layer = opsdispatch.nn.RGCNConv(10, 4, 3, root_weight=False)
    with pytest.raises(ValueError, match=r"x\[7\] is 10, .* less than 10"):
        layer(torch.arange(10) + 3, torch.tensor([[0], [1]]), torch.tensor([0]))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_write_to_one_gradient_leaves_the_others_usable(device, twins, graph, create_graph):
    layer = twins("RGCNConv", 16, 32, 4, device=device)[0]
    loss = layer(*graph(device)).square().sum()
    d_weight, d_root = torch.autograd.grad(
        loss, (layer.weight, layer.root), create_graph=create_graph
    )
    scale = torch.ones_like(d_weight, requires_grad=True)
    penalty = (scale * d_weight).sum()
    d_root.mul_(2)
    assert_close(torch.autograd.grad(penalty, scale)[0], d_weight)


@pytest.mark.parametrize("bases", [None, 2])
def test_the_roots_gradient_keeps_no_unused_memory(device, twins, graph, bases):
    layer = twins("RGCNConv", 16, 32, 4, device=device, num_bases=bases)[0]
    layer.weight.requires_grad_(bases is not None)
    layer(*graph(device)).sum().backward()
    assert layer.root.grad.untyped_storage().nbytes() == layer.root.nbytes


@pytest.mark.parametrize("kind", [np.int64, torch.tensor])
def test_a_count_of_relations_that_is_no_int(device, twins, graph, assert_same, kind):
    assert_same(*twins("RGCNConv", 16, 16, kind(4), device=device), *graph(device))


def test_a_bias_that_is_wider_than_the_weights(device, twins, graph):
    layers = [each.bfloat16() for each in twins("RGCNConv", 16, 16, 4, device=device)]
    x, *edges = graph(device)
    for layer in layers:
        layer.bias.data = layer.bias.data.float()
    assert_close(*(layer(x.bfloat16(), *edges) for layer in layers), rtol=0.05, atol=0.1)


def test_edge_types_whose_memory_is_not_their_values(device, twins, graph, assert_same):
    x, edge_index, edge_type = graph(device)
    negated = torch._neg_view(-edge_type)
    assert_same(*twins("RGCNConv", 16, 16, 4, device=device), x, edge_index, negated)
