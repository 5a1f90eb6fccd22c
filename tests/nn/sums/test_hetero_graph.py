"""The rewritten graph of a `to_hetero` model, and how converted models are stored."""

import copy
import io
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

import opsdispatch.nn
from opsdispatch import accelerate, explain, restore


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.other = pyg.SAGEConv(8, 8), pyg.GraphConv(8, 8)
        self.lin, self.head = pyg.Linear(8, 8), torch.nn.Linear(8, 4, bias=False)

    def forward(self, x, edge_index):
        x = torch.add(self.conv(x, edge_index), x)
        twice = self.conv(self.lin(x), edge_index)
        x = torch.add(torch.add(twice, twice), self.other(x, edge_index=edge_index))
        return self.head(torch.div(self.conv(x, edge_index), 3)), twice


@pytest.fixture
def metadata(sums):
    return list(sums.COUNTS), sums.EDGE_TYPES


def count_sums(model, batch):
    return sum(each.op == "typed_sum" for each in explain(model, *batch))


@pytest.mark.parametrize("aggr", ["sum", "mean", "min"])
def test_the_users_own_sums_and_linears(device, sums, metadata, aggr):
    stock = pyg.to_hetero(Residual(), metadata, aggr).double().to(device)
    ours, batch = sums.converted(stock), sums.batch(device)
    ran = sums.check(ours, stock, batch)
    assert count_sums(ours, batch) == 2 * 4
    assert sum(each.op == "grouped_matmul" for each in ran) == 2 * 4 + 2
    grads = [
        torch.autograd.grad(model(*batch)[0]["c"].sum(), model.parameters(), allow_unused=True)
        for model in (ours, stock)
    ]
    assert_close(*grads)


def test_a_hooked_linear_is_called(sums, metadata):
    stock = pyg.to_hetero(Residual(), metadata).double()
    ours = sums.converted(stock)
    for model in ours, stock:
        model.lin["b"].register_forward_hook(lambda _, args, out: out * 3)
    sums.check(ours, stock, sums.batch())


def test_converting_before_to_hetero_goes_conv_by_conv(sums, metadata):
    ours = pyg.to_hetero(accelerate(Residual()), metadata).double()
    stock = restore(copy.deepcopy(ours))
    sums.check(ours, stock, sums.batch())


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, copy.copy, saved_and_loaded, accelerate])
def test_a_copy_is_still_fused(device, sums, pair, clone):
    ours, stock, batch = pair
    twin = clone(clone(ours))
    sums.check(twin, stock, batch)
    assert count_sums(twin, batch) == 4


def test_a_loaded_stock_model_converts(device, sums, pair):
    _, stock, batch = pair
    assert count_sums(accelerate(saved_and_loaded(stock)), batch) == 4


def test_names_and_checkpoints_are_pygs(pair):
    ours, stock, _ = pair
    assert repr(ours) == repr(stock)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert [name for name, _ in ours.named_modules()] == [name for name, _ in stock.named_modules()]


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_restore_leaves_nothing_of_ours(sums, pair, clone):
    ours, stock, batch = pair
    ours(*batch)
    restored = restore(clone(ours))
    assert b"opsdispatch" not in pickle.dumps(restored)
    assert not sums.check(restored, stock, batch, unfused=[""])


def test_restore_of_one_layer(device, sums, pair):
    ours, stock, batch = pair
    restore(ours.convs[0])
    sums.check(ours, stock, batch, unfused=["convs.0"])


def test_an_edited_graph_is_fused_anew(sums):
    model, batch = sums.converted(sums.model("to_hetero")), sums.batch()
    for node in model.graph.nodes:
        node.target = "sigmoid" if node.target == "tanh" else node.target
    model.recompile()
    assert all(x.min() > 0 for x in model(*batch).values())
    assert count_sums(model, batch) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GCNConv", "GINConv"])
def test_a_conv_scripts_and_traces(name):
    args = (torch.nn.Linear(8, 8),) if name == "GINConv" else (8, 8)
    conv = getattr(opsdispatch.nn, name)(*args)
    graphs = [(torch.randn(n, 8), torch.randint(n, (2, 3 * n))) for n in (6, 9)]
    for program in torch.jit.script(conv), torch.jit.trace(conv, graphs[0]):
        assert_close(program(*graphs[1]), conv(*graphs[1]))


class Keyed(torch.nn.Module):
    """TorchScript's tracer takes no dict with tuples for keys."""

    def __init__(self, model, edge_types):
        super().__init__()
        self.model, self.edge_types = model, edge_types

    def forward(self, a, b, c, *edges):
        return self.model({"a": a, "b": b, "c": c}, dict(zip(self.edge_types, edges)))["b"]  # noqa: B905


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["trace", "export", "strict export"])
def test_a_model_traces_and_exports(sums, wrapper, how):
    stock = Keyed(sums.model(wrapper), sums.EDGE_TYPES)
    first, second = (
        (*xs.values(), *edges.values()) for xs, edges in (sums.batch() for _ in range(2))
    )
    ours = sums.converted(stock)
    if how == "trace":
        program = torch.jit.trace(ours, first)
    else:
        program = torch.export.export(ours, first, strict=how == "strict export").module()
        assert "opsdispatch" not in program.code
    assert_close(program(*second), stock(*second))
