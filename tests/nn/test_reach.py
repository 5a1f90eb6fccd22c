"""The backward pass reaches what PyG's does, and nothing else."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch_geometric.nn as pyg
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from opsdispatch import accelerate, explain, grouped_matmul


class Branches(torch.nn.Module):
    """A convolution feeds the key `b`, and the result is that of `a`."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = pyg.RGCNConv(16, 16, 4), pyg.HeteroDictLinear(16, 8, ["a", "b"])

    def forward(self, x, *edges):
        return self.linear({"a": x, "b": self.conv(x, *edges)})["a"]


def test_weight_decay_spares_what_feeds_an_unused_output(device, graph):
    model, inputs = accelerate(Branches().double().to(device)), graph(device)
    before = copy.deepcopy(model.conv.state_dict())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        ran = explain(model(*inputs).square().sum().backward)
        optimizer.step()
    assert {each.op for each in ran} == {"grouped_matmul", "grouped_outer"}
    assert all(each.grad is None for each in model.conv.parameters())
    assert_close(model.conv.state_dict(), before, rtol=0, atol=0)


def reached(layer, inputs, pick):
    """The gradient that each hook got, by the tensor's place."""
    leaves = [each for each in tree_leaves(inputs) if each.requires_grad]
    seen, handles = {}, []
    for place, tensor in enumerate([*leaves, *layer.parameters()]):
        hook = lambda grad, place=place: seen.setdefault(place, grad.clamp(-1, 1))  # noqa: E731
        handles.append(tensor.register_hook(hook))
    pick(layer(*inputs)).sin().sum().backward()
    for handle in handles:
        handle.remove()
    assert 0 < len(seen) < len(handles)
    return seen


@pytest.mark.parametrize("name", ["HGTConv", "HeteroDictLinear"])
@pytest.mark.parametrize("key", ["author", "paper"])
def test_hooks_of_unreached_parameters_are_not_called(device, case, name, key):
    c = case(device)
    assert_close(*(reached(each, c.inputs, lambda out: out[key]) for each in (c.ours, c.theirs)))


@pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv"])
def test_targets_are_not_reached_without_a_root(device, twins, graph, features, name):
    x, *edges = graph(device)
    inputs = (x, features(12, 8, device=device)), *edges
    layers = twins(name, (16, 8), 16, 4, root_weight=False, device=device)
    assert_close(*(reached(each, inputs, lambda out: out) for each in layers))


@pytest.mark.parametrize("name", ["HeteroDictLinear"])
def test_each_output_has_a_backward_pass_of_its_own(device, case, name):
    c = case(device)
    for layer in c.ours, c.theirs:
        for out in layer(*c.inputs).values():
            out.sin().sum().backward()
    assert_close(*([p.grad for p in layer.parameters()] for layer in (c.ours, c.theirs)))


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("needs gloo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = dist.FileStore(os.fspath(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Grouped(torch.nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.multiply = multiply
        self.weights = torch.nn.ParameterList(torch.eye(16).double().roll(n, 0) for n in range(4))

    def forward(self, x_dict):
        return dict(zip(x_dict, self.multiply(list(x_dict.values()), self.weights), strict=True))


class OneOutput(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.before = torch.nn.ModuleDict()
        for key in "author", "paper", "venue", "lonely":
            self.before[key] = torch.nn.Linear(16, 16).double()
        self.layer = layer

    def forward(self, x_dict, *edges):
        x_dict = {key: self.before[key](x) for key, x in x_dict.items()}
        return self.layer(x_dict, *edges)["author"].relu_()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("any_device", [torch.device("cpu")], ids=["cpu"])
@pytest.mark.parametrize("kind", ["HeteroDictLinear", "HGTConv", "grouped_matmul"])
@pytest.mark.parametrize("setting", [None, "find_unused_parameters", "static_graph"])
def test_ddp_with_a_loss_on_one_output(device, twins, hetero, kind, setting):
    x_dict, edges = hetero()
    if kind == "grouped_matmul":
        layers = Grouped(grouped_matmul), Grouped(lambda xs, ws: list(map(torch.mm, xs, ws)))
    elif kind == "HeteroDictLinear":
        layers = twins(kind, 16, 8, list(x_dict))
    else:  # a type that receives nothing would leave parameters unused whatever the loss
        edges |= {("paper", "to", key): torch.randint(2, (2, 3)) for key in ("venue", "lonely")}
        layers = twins(kind, 16, 16, (list(x_dict), list(edges)), 2)
    inputs = (x_dict, edges) if kind == "HGTConv" else (x_dict,)
    ours, theirs = map(OneOutput, layers)
    theirs.before.load_state_dict(ours.before.state_dict())
    shared = DistributedDataParallel(ours, **{setting: True} if setting else {})
    for _ in range(3):  # a parameter that was not reached is reported at the next step
        for model in shared, theirs:
            model.zero_grad()
            model(*inputs).sin().sum().backward()
        expected = [each.grad for each in theirs.parameters()]
        assert any(grad is None for grad in expected)
        if setting is None:  # where PyG fails
            pairs = zip(ours.parameters(), expected, strict=True)
            expected = [torch.zeros_like(p) if grad is None else grad for p, grad in pairs]
        assert_close([each.grad for each in ours.parameters()], expected)
    with torch.no_grad():
        assert_close(shared(*inputs), theirs(*inputs))


class Checkpointed(OneOutput):
    def forward(self, x_dict):
        def block(*xs):
            return self.layer(dict(zip(x_dict, xs, strict=True)))["author"]

        xs = [self.before[key](x) for key, x in x_dict.items()]
        return torch.utils.checkpoint.checkpoint(block, *xs, use_reentrant=True)


@pytest.mark.usefixtures("process_group")
def test_ddp_with_an_output_that_a_reentrant_checkpoint_drops(twins, hetero):
    x_dict, _ = hetero()
    model = Checkpointed(twins("HeteroDictLinear", 16, 8, list(x_dict))[0])
    shared = DistributedDataParallel(model)
    for _ in range(3):
        model.zero_grad()
        shared(x_dict).sum().backward()
        assert all(each.grad is not None for each in model.parameters())
    alone = Checkpointed(twins("HeteroDictLinear", 16, 8, list(x_dict))[0])
    alone(x_dict).sum().backward()
    assert alone.layer.lins["paper"].weight.grad is None
