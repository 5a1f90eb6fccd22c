"""Inputs that are small enough to check by eye."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

import opsdispatch.nn
from opsdispatch import accelerate, explain

AB, BA, BB = ("a", "to", "b"), ("b", "to", "a"), ("b", "to", "b")


def with_unit_weights(model, device):
    for name, parameter in model.named_parameters():
        torch.nn.init.constant_(parameter, name.endswith("weight"))
    return model.to(device)


def tiny(device):
    xs = {"a": [[1.0], [3.0]], "b": [[10.0], [20.0], [30.0]]}
    edges = {AB: [[0, 1], [2, 2]], BA: [[0], [1]], BB: [[], []]}
    return (
        {key: torch.tensor(x, device=device) for key, x in xs.items()},
        {key: torch.tensor(e, dtype=torch.int64, device=device) for key, e in edges.items()},
    )


def layer(aggr, device):
    convs = {key: pyg.SAGEConv((1, 1), 1) for key in (AB, BA, BB)}
    return with_unit_weights(opsdispatch.nn.HeteroConv(convs, aggr), device)


class One(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.SAGEConv((1, 1), 1)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


@pytest.mark.parametrize(
    ("aggr", "b"), [("sum", [20, 40, 62]), ("mean", [10, 20, 31]), ("max", [10, 20, 32])]
)
def test_an_empty_edge_type_still_counts(device, wrapper, aggr, b):
    model = layer(aggr, device)
    if wrapper == "to_hetero":
        model = opsdispatch.nn.to_hetero(One(), (["a", "b"], [AB, BA, BB]), aggr)
    out = with_unit_weights(model, device)(*tiny(device))
    assert (out["a"].flatten().tolist(), out["b"].flatten().tolist()) == ([1, 13], b)


@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_an_absent_edge_type_does_not(device, aggr):
    xs, edges = tiny(device)
    out = layer(aggr, device)(xs, {AB: edges[AB]})
    assert {key: x.flatten().tolist() for key, x in out.items()} == {"b": [10, 20, 32]}


def test_cat_goes_by_the_constructors_order(device):
    xs, edges = tiny(device)
    out = layer("cat", device)(xs, dict(reversed(edges.items())))
    assert out["b"].tolist() == [[10, 10], [20, 20], [32, 30]]


def test_no_edge_types_give_no_keys():
    assert layer("sum", "cpu")(tiny("cpu")[0], {}) == {}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_hub_in_half_precision(device, dtype):
    conv = with_unit_weights(opsdispatch.nn.SAGEConv(1, 1), device).to(dtype)
    sources = torch.arange(70_000, device=device)
    x = (sources % 2 * 6)[:, None].to(dtype), torch.zeros(1, 1, dtype=dtype, device=device)
    assert conv(x, torch.stack([sources, sources * 0])).item() == 3


def test_gcn_counts_a_hubs_degree_in_float32(device):
    conv = with_unit_weights(opsdispatch.nn.GCNConv(1, 1), device).half()
    sources = torch.arange(10_000, device=device)
    out = conv(torch.ones(10_000, 1, device=device).half(), torch.stack([sources, sources * 0]))
    assert out[0].item() == pytest.approx(9_999 / 100 + 1e-4, rel=2e-3)


def test_each_gradient_and_each_output_has_its_own_elements(device, pair):
    ours, stock, (xs, edges) = pair
    norms = []
    for model in ours, stock:
        out = model(xs, edges)
        sum(x.square().sum() for x in out.values()).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    assert_close(*norms)
    assert_close(*([each.grad for each in model.parameters()] for model in (ours, stock)))
    for tensors in (
        torch.autograd.grad(sum(x.sum() for x in ours(xs, edges).values()), ours.parameters()),
        layer("sum", device)(*tiny(device)).values(),
    ):
        assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)


def test_an_output_may_be_written_to(device):
    model, (xs, edges) = layer("sum", device), tiny(device)
    model(xs, edges)["b"].mul_(2).sum().backward()
    assert model.convs[AB].lin_r.weight.grad.item() == 120


@pytest.mark.parametrize(("row", "value", "bound"), [(0, 2, 2), (1, 3, 3), (0, -1, 2)])
def test_an_index_out_of_range_names_its_edge_type(any_device, row, value, bound):
    xs, edges = tiny(any_device)
    edges[AB][row, 1] = value
    message = rf"\[{row}\]\[1\] is {value}, but must be at least 0 and less than {bound}"
    with pytest.raises(
        ValueError, match=rf"HeteroConv: in \('a', 'to', 'b'\), edge_index{message}"
    ):
        layer("sum", any_device)(xs, edges)
    model = accelerate(pyg.to_hetero(One(), (["a", "b"], [AB, BA, BB]))).to(any_device)
    with pytest.raises(ValueError, match=f"conv: in a__to__b, edge_index{message}"):
        model(xs, edges)


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GCNConv"])
def test_a_bad_edge_is_an_error_or_is_left_out(any_device, monkeypatch, name):
    conv = getattr(opsdispatch.nn, name)(4, 4).double().to(any_device)
    x = torch.randn(3, 4).double().to(any_device)
    edges = torch.tensor([[0, 7, 1, 5], [1, 1, 2, 5]], device=any_device)
    with pytest.raises(ValueError, match=rf"^{name}: edge_index\[.\]\[[13]\] is [57], but"):
        conv(x, edges)
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    with pytest.warns(RuntimeWarning, match="left out"):
        out = conv(x, edges)
    assert_close(out, conv(x, edges[:, ::2]))


def test_a_write_to_the_edges_is_noticed(device):
    model, (xs, edges) = layer("sum", device), tiny(device)
    model(xs, edges)
    edges[AB].data[1] = 0
    assert model(xs, edges)["b"].flatten().tolist() == [22, 40, 60]


def test_the_launches_do_not_grow_with_the_edge_types(device, sums):
    def dispatches(count):
        edge_types = [("a", f"r{i}", "b") for i in range(count)] + [("b", "back", "a")]
        model = sums.converted(sums.model("to_hetero", edge_types=edge_types)).to(device)
        batch = sums.batch(device, {"a": 5, "b": 6}, edge_types)
        return [each.op for each in explain(sums.step, model, batch)]

    assert dispatches(2) == dispatches(40)
