"""Random schemas, models on them, and the comparison of a whole model with stock PyG's."""

import copy
import random
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from opsdispatch import accelerate, explain, use_backend

COUNTS = {"a": 7, "b": 9, "c": 4}
EDGE_TYPES = [("a", "x", "b"), ("b", "y", "a"), ("b", "z", "b"), ("c", "w", "b"), ("a", "v", "c")]


@pytest.fixture(autouse=True)
def _named_backend(request, _isolated):
    """`auto` may leave graphs as small as these to PyG's code."""
    if "auto" in request.fixturenames:
        yield
        return
    has_device = "any_device" in request.fixturenames
    with use_backend(request.getfixturevalue("any_device").type if has_device else "cpu"):
        yield


@pytest.fixture
def auto():
    """Leaves the choice of backend to `auto`."""


class Stack(torch.nn.Module):
    def __init__(self, *convs):
        super().__init__()
        self.convs = torch.nn.ModuleList(convs)

    def forward(self, x, edge_index):
        for conv in self.convs:
            x = conv(x, edge_index).tanh()
        return x


class DictStack(Stack):
    def forward(self, xs, edges, **more):
        for conv in self.convs:
            xs = {key: x.tanh().flatten(1) for key, x in conv(xs, edges, **more).items()}
        return xs


def make_batch(device="cpu", counts=COUNTS, edge_types=EDGE_TYPES, widths=8, edges=15):
    """The last node of each type has no edges."""
    xs = {
        key: torch.randn(count, widths[key] if isinstance(widths, dict) else widths).double()
        for key, count in counts.items()
    }
    indices = {}
    for edge_type in edge_types:
        sizes = [counts[key] for key in edge_type[::2]]
        length = random.Random(str(edge_type)).randint(edges // 2, edges) * all(sizes)
        indices[edge_type] = torch.stack([torch.randint(max(n - 1, 1), (length,)) for n in sizes])
    xs, indices = tree_map(lambda each: each.to(device), (xs, indices))
    return {key: x.requires_grad_() for key, x in xs.items()}, indices


def make_model(wrapper, conv=lambda: pyg.SAGEConv(8, 8), aggr="sum", edge_types=EDGE_TYPES):
    """Two layers in stock PyG, in float64."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if wrapper == "to_hetero":
            types = list(dict.fromkeys(key for each in edge_types for key in each[::2]))
            return pyg.to_hetero(Stack(conv(), conv()), (types, edge_types), aggr).double()
        layers = (pyg.HeteroConv({key: conv() for key in edge_types}, aggr) for _ in range(2))
        return DictStack(*layers).double()


def train_step(model, inputs, keys=None, **more):
    """The outputs, every gradient or None, and the parameters whose hooks were called."""
    torch.manual_seed(2)
    out = model(*inputs, **more)
    parameters = {
        name: each
        for name, each in model.named_parameters()
        if not torch.nn.parameter.is_lazy(each) and each.requires_grad
    }
    leaves = [x for x in tree_leaves([inputs, more]) if getattr(x, "requires_grad", False)]
    called = set()
    hooks = [p.register_hook(lambda _, n=n: called.add(n)) for n, p in parameters.items()]
    for each in (*leaves, *parameters.values()):
        each.grad = None
    used = tree_leaves(out if keys is None else [out[key] for key in keys])
    sum(each.double().sin().sum() for each in used).backward()
    for hook in hooks:
        hook.remove()
    grads = {name: each.grad for name, each in parameters.items()}
    return {"out": out, "grads": grads, "inputs": [x.grad for x in leaves]}, called


def assert_like_stock(ours, stock, inputs, keys=None, unfused=(), tolerance=1e-9, **more):
    """All convs must run fused, but for those that have any of `unfused` in their names."""
    got, expected = (train_step(model, inputs, keys, **more) for model in (ours, stock))
    assert_close(got[0], expected[0], rtol=tolerance, atol=tolerance)
    assert got[1] == expected[1]
    if isinstance(got[0]["out"], dict):
        assert list(got[0]["out"]) == list(expected[0]["out"])
    ran = explain(ours, *inputs, **more)
    assert ran.layers
    for layer in ran.layers:
        assert layer.fused != any(part in layer.name for part in unfused), layer
    return ran


def converted(stock):
    return accelerate(copy.deepcopy(stock))


@pytest.fixture
def sums():
    """The helpers above."""
    return SimpleNamespace(
        Stack=Stack,
        DictStack=DictStack,
        COUNTS=COUNTS,
        EDGE_TYPES=EDGE_TYPES,
        batch=make_batch,
        model=make_model,
        step=train_step,
        check=assert_like_stock,
        converted=converted,
    )


@pytest.fixture(params=["HeteroConv", "to_hetero"])
def wrapper(request):
    return request.param


@pytest.fixture
def pair(wrapper, any_device):
    """A converted model of two SAGE layers, stock's, and a batch."""
    stock = make_model(wrapper).to(any_device)
    return converted(stock), stock, make_batch(any_device)
