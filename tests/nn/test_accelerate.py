import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch_geometric.nn.to_hetero_module import ToHeteroLinear

import opsdispatch.nn
from opsdispatch import accelerate

layers = pytest.mark.parametrize(
    "name", ["RGCNConv", "FastRGCNConv", "HGTConv", "HeteroDictLinear"]
)


@pytest.fixture
def assert_unchanged(outcome):
    """Accelerates a copy of a model, in which so many layers must become ours."""

    def check(model, *inputs, converted):
        ours = accelerate(copy.deepcopy(model))
        origins = [type(layer).__module__ for layer in ours.modules()]
        assert sum(origin.startswith("opsdispatch") for origin in origins) == converted
        assert_close(outcome(ours, *inputs), outcome(model, *inputs))

    return check


@layers
def test_training_goes_on_with_the_same_optimizer(device, case, name):
    c = case(device)
    models = c.theirs, case(device).theirs
    optimizers = [torch.optim.SGD(each.parameters(), 0.01, 0.9, 0, 0.1) for each in models]
    before, text = list(models[1].parameters()), repr(models[1])
    for _ in range(3):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            outs = tree_leaves(model(*c.inputs))
            sum(out.sin().sum() for out in outs).backward()
            optimizer.step()
        assert accelerate(models[1]) is models[1]
    assert (type(models[1]), repr(models[1])) == (getattr(opsdispatch.nn, name), text)
    assert all(a is b for a, b in zip(before, models[1].parameters(), strict=True))
    assert_close(models[1].state_dict(), models[0].state_dict())


def test_heat_conv(device, graph, features, assert_unchanged):
    x, edge_index, edge_type = graph(device)
    model = pyg.HEATConv(16, 16, 3, 4, 8, 8, 8).to(device, torch.float64)
    inputs = x, edge_index, edge_type[:12], edge_type, features(60, 8, device=device)
    assert_unchanged(model, *inputs, converted=1)


def test_to_hetero_linear(device, graph, metadata, assert_unchanged):
    model = ToHeteroLinear(pyg.Linear(16, 16), metadata[0]).to(device, torch.float64)
    x, _, types = graph(device, edges=12)
    assert_unchanged(model, x, types.sort().values, converted=1)


def test_sequential(device, graph, assert_unchanged):
    steps = [(cls(16, 16, 4), "x, edges, types -> x") for cls in (pyg.RGCNConv, pyg.FastRGCNConv)]
    model = pyg.Sequential("x, edges, types", [steps[0], torch.nn.Tanh(), steps[1]])
    assert_unchanged(model.to(device, torch.float64), *graph(device), converted=2)


class Relational(torch.nn.Module):
    def __init__(self, cls):
        super().__init__()
        self.conv = cls(16, 16, 4)

    def forward(self, x, edge_index, edge_attr):
        return self.conv(x, edge_index, edge_attr.view(-1)).tanh()


@pytest.fixture
def typed_hetero(hetero):
    def make(device):
        x_dict, edges = hetero(device)
        x_dict = {key: x_dict[key] for key in ("author", "paper")}
        edges = {key: each for key, each in edges.items() if key[0] in x_dict}
        types = {key: torch.randint(4, (20, 1)).to(device) for key in edges}
        return (list(x_dict), list(edges)), (x_dict, edges, types)

    return make


@pytest.mark.parametrize("cls", [pyg.RGCNConv, opsdispatch.nn.RGCNConv], ids=["after", "before"])
def test_to_hetero(device, typed_hetero, assert_unchanged, cls):
    metadata, inputs = typed_hetero(device)
    model = pyg.to_hetero(Relational(cls), metadata).to(device, torch.float64)
    assert_unchanged(model, *inputs, converted=3)


def test_to_hetero_with_bases(typed_hetero, outcome):
    metadata, inputs = typed_hetero("cpu")
    model = pyg.to_hetero_with_bases(Relational(pyg.FastRGCNConv), metadata, 2).double()
    expected = outcome(model, *inputs)
    assert_close(outcome(accelerate(model), *inputs), expected)
    convs = [each for each in model.modules() if isinstance(each, pyg.RGCNConv)]
    assert [type(each) for each in convs] == [opsdispatch.nn.FastRGCNConv] * 2


def test_lazy_layers(device, hetero, metadata, assert_unchanged):
    model = pyg.HGTConv(-1, 16, metadata, 2).to(device, torch.float64)
    assert_unchanged(model, *hetero(device), converted=5)


class Custom(pyg.RGCNConv): ...


def test_subclasses_and_other_instances_are_left_alone():
    parametrized, outside = pyg.HeteroLinear(2, 2, 2), pyg.RGCNConv(2, 2, 2)
    parametrize.register_parametrization(parametrized, "weight", torch.nn.Tanh())
    model = torch.nn.ModuleList([Custom(2, 2, 2), parametrized, pyg.RGCNConv(2, 2, 2)])
    expected = [Custom, type(parametrized), opsdispatch.nn.RGCNConv]
    assert [type(layer) for layer in accelerate(model)] == expected
    assert type(outside) is pyg.RGCNConv


@pytest.mark.parametrize("name", ["RGCNConv"])
def test_hooks_are_kept(case, assert_same, name):
    first, second = case(), case()
    for layer in first.theirs, second.theirs:
        layer.register_message_forward_hook(lambda _, inputs, out: out.tanh())
    assert_same(accelerate(second.theirs), first.theirs, *first.inputs, fused=False)


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        accelerate([pyg.RGCNConv(2, 2, 2)])
