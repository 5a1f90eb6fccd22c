"""`HGTConv` against PyG's."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import EdgeIndex

from opsdispatch import explain
from opsdispatch.nn.fusion import tuning


@pytest.fixture
def name():
    return "HGTConv"


@pytest.fixture(autouse=True, params=[False, True], ids=["projected", "folded"])
def is_folded(request, monkeypatch):
    """Graphs as small as these fold their weights only if told to."""
    if request.param:
        monkeypatch.setattr(tuning, "LEAST_SAVING", {"cpu": 0, "gpu": 0})
        monkeypatch.setattr(tuning, "HGT_FOLDED_ROWS", 1000)
    return request.param


def test_folding_leaves_only_the_output_to_a_grouped_product(device, case, is_folded):
    c = case(device)
    ran = [each.op for each in explain(c.ours, *c.inputs)]
    assert (ran.count("grouped_matmul"), ran.count("typed_attention")) == (2 - is_folded, 1)


def test_a_hook_on_a_projection_is_called(device, case, assert_same):
    c = case(device)
    for layer in c.ours, c.theirs:
        layer.kqv_lin.lins["paper"].register_forward_hook(lambda module, args, out: 2 * out)
    assert_same(c.ours, c.theirs, *c.inputs)


@pytest.mark.parametrize(("width", "heads"), [(16, 1), (16, 2), (32, 4)])
def test_heads_and_widths(device, twins, hetero, metadata, assert_same, name, width, heads):
    assert_same(*twins(name, 16, width, metadata, heads, device=device), *hetero(device))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_width_for_each_type(device, twins, hetero, features, metadata, assert_same, name, lazy):
    x_dict, edges = hetero(device)
    x_dict["author"] = features(7, 8, device=device)
    widths = -1 if lazy else {key: x.shape[1] for key, x in x_dict.items()}
    assert_same(*twins(name, widths, 16, metadata, 2, device=device), x_dict, edges)


def test_the_order_of_the_dicts_does_not_matter(device, case, assert_same):
    c = case(device)

    def call(layer, *dicts):
        return layer(*(dict(reversed(each.items())) if layer is c.ours else each for each in dicts))

    assert_same(c.ours, c.theirs, *c.inputs, call=call)


@pytest.mark.parametrize("stock_children", [False, True])
def test_nor_does_it_on_the_fallback(any_device, case, assert_same, stock_children):
    c = case(any_device)
    c.ours.register_message_forward_hook(lambda *_: None)
    if stock_children:
        c.ours.k_rel.__class__ = c.ours.v_rel.__class__ = type(c.theirs.k_rel)

    def call(layer, x_dict, edges):
        return layer(x_dict, dict(reversed(edges.items())) if layer is c.ours else edges)

    assert_same(c.ours, c.theirs, *c.inputs, call=call, fused=False)


@pytest.mark.parametrize("absent", [["venue"], ["author", "lonely"], ["author", "venue", "lonely"]])
def test_absent_types_get_no_gradient(device, case, assert_same, absent):
    c = case(device)
    x_dict = {key: x for key, x in c.inputs[0].items() if key not in absent}
    edges = {key: each for key, each in c.inputs[1].items() if not set(key) & set(absent)}
    assert_same(c.ours, c.theirs, x_dict, edges)


def test_a_type_that_gets_no_messages(device, case, assert_same):
    c = case(device)
    del c.inputs[1]["paper", "written_by", "author"]
    assert_same(c.ours, c.theirs, *c.inputs)


def test_a_loss_on_one_type(device, case, assert_same):
    c = case(device)
    assert_same(c.ours, c.theirs, *c.inputs, call=lambda layer, *inputs: layer(*inputs)["author"])


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(
    "sizes",
    [{"edges": 0}, {"author": 0}, {"author": 0, "paper": 0, "venue": 0, "lonely": 0}],
    ids=["no edges", "no authors", "no nodes"],
)
def test_empty_types_get_zero_gradients(device, case, hetero, outcome, sizes):
    c, inputs = case(device), hetero(device, **sizes)
    got = outcome(c.ours, *inputs)
    assert all(grad is not None for grad in got["grads"][:4])
    if "lonely" in sizes:  # PyG cannot run this
        assert [out.shape for out in got["out"].values()] == [(0, 16)] * 2
        assert not any(grad.any() for grad in got["grads"] if grad is not None)
    else:
        assert_close(got, outcome(c.theirs, *inputs))


@pytest.mark.usefixtures("poisoned_allocations")
def test_few_nodes_receive(device, case, hetero, assert_same, is_folded):
    c, inputs = case(device), hetero(device, edges=6, author=40, paper=50)
    assert_same(c.ours, c.theirs, *inputs)

    def slopes(layer, x_dict, edges):
        loss = layer(x_dict, edges)["paper"].sin().sum()
        return torch.autograd.grad(loss, [x_dict["author"], x_dict["paper"]], create_graph=True)

    assert_same(c.ours, c.theirs, *inputs, call=slopes)
    heights = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: heights.append(x.shape[:1] * x.is_floating_point()) or x, lambda x: x
    ):
        c.ours(*inputs)
    assert ((sum(map(len, inputs[0].values())),) in heights) != is_folded


def test_large_scores_do_not_overflow(device, case, assert_same):
    c = case(device)
    x_dict = {key: 100 * x for key, x in c.inputs[0].items()}
    assert_same(c.ours, c.theirs, x_dict, c.inputs[1], tolerance=1e-6)


def test_nodes_with_many_edges(device, case, hetero, assert_same):
    c = case(device)
    assert_same(c.ours, c.theirs, *hetero(device, edges=700))


@pytest.mark.parametrize("convert", [EdgeIndex, torch.Tensor.int], ids=["EdgeIndex", "int32"])
def test_forms_of_the_edges(device, case, assert_same, convert):
    c = case(device)

    def call(layer, x_dict, edges):
        return layer(x_dict, {k: convert(v) if layer is c.ours else v for k, v in edges.items()})

    assert_same(c.ours, c.theirs, *c.inputs, call=call)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_matrices_fall_back(case, assert_same, layout):
    c = case()
    x_dict, edges = c.inputs
    for key, edge_index in edges.items():
        matrix = torch.zeros(len(x_dict[key[2]]), len(x_dict[key[0]]))
        matrix[edge_index[1], edge_index[0]] = 1
        edges[key] = matrix.to_sparse(layout=layout)
    assert_same(c.ours, c.theirs, x_dict, edges, fused=False)


def test_the_other_flow_falls_back(twins, features, assert_same, name):
    edge_type = "node", "to", "node"
    layers = twins(name, 16, 16, (["node"], [edge_type]), flow="target_to_source")
    inputs = {"node": features(9, 16)}, {edge_type: torch.randint(9, (2, 30))}
    assert_same(*layers, *inputs, fused=False)


@pytest.mark.parametrize("width", [16, 32])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_gives_pygs_dtypes(
    device, twins, hetero, metadata, assert_same, name, width, autocast
):
    dtype = torch.float32 if autocast else torch.bfloat16
    layers = twins(name, 16, width, metadata, width // 8, device=device)

    def call(layer, x_dict, edges):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return layer({key: (x / 4).to(dtype) for key, x in x_dict.items()}, edges)

    assert_same(*(each.to(dtype) for each in layers), *hetero(device), call=call, tolerance=0.3)


def test_a_missing_node_type_is_named(case):
    c = case()
    del c.inputs[0]["venue"]
    with pytest.raises(KeyError, match="x_dict has no 'venue'"):
        c.ours(*c.inputs)


def test_an_edge_cannot_reach_into_another_node_type(case):
    c = case()
    c.inputs[1]["paper", "written_by", "author"][1, 5] = 7
    with pytest.raises(ValueError, match=r"entry 2 .*edge_index\[1\]\[5\] is 7.*less than 7"):
        c.ours(*c.inputs)


@pytest.mark.parametrize("hooked", [False, True])
def test_no_edge_types_are_as_empty_ones(any_device, case, hetero, assert_same, hooked):
    c, (x_dict, empty) = case(any_device), hetero(any_device, edges=0)
    if hooked:
        c.ours.register_message_forward_hook(lambda *_: None)

    def call(layer, x_dict):
        return layer(x_dict, {} if layer is c.ours else empty)

    assert_same(c.ours, c.theirs, x_dict, call=call, fused=not hooked)


@pytest.mark.parametrize("hooked", [False, True])
def test_node_types_that_no_edge_type_joins(any_device, case, hetero, hooked):
    c, (x_dict, empty) = case(any_device), hetero(any_device, edges=0)
    if hooked:
        c.ours.register_message_forward_hook(lambda *_: None)
    expected = {"author": c.theirs(x_dict, empty)["author"]}
    assert_close(c.ours({"author": x_dict["author"]}, {}), expected)
    assert c.ours({}, {}) == {}
