"""Small models of two layers, their batches, and a training step."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from opsdispatch import accelerate

EDGE_TYPES = [("a", "to", "b"), ("b", "to", "a"), ("a", "near", "a")]
METADATA, WIDTH = (["a", "b"], EDGE_TYPES), 8


def hetero(make):
    return lambda: pyg.HeteroConv({key: make() for key in EDGE_TYPES})


class Relational(torch.nn.Module):
    """A layer for one type of nodes, with the arguments of the others."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, xs, edges):
        index = edges[EDGE_TYPES[2]]
        if not hasattr(index, "types"):  # a plan is kept only for the same tensors
            index.types = index[0] % 3
        return {"a": self.conv(xs["a"], index, index.types), "b": xs["b"]}


LAYERS = {
    "sage": hetero(lambda: pyg.SAGEConv(WIDTH, WIDTH)),
    "gat": hetero(lambda: pyg.GATConv(WIDTH, WIDTH // 2, 2, add_self_loops=False)),
    "rgcn": lambda: Relational(pyg.RGCNConv(WIDTH, WIDTH, 3)),
    "han": lambda: pyg.HANConv(WIDTH, WIDTH, METADATA, 2),
    "hgt": lambda: pyg.HGTConv(WIDTH, WIDTH, METADATA, 2),
}
SOME = pytest.mark.parametrize("name", ["sage", "gat", "rgcn"])


class Model(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layers = torch.nn.ModuleList(LAYERS[name]() for _ in range(2))

    def forward(self, xs, edges):
        for each in self.layers:
            xs = {key: x.tanh() for key, x in each(xs, edges).items()}
        return xs["a"]


def models(name):
    stock = Model(name)
    return accelerate(copy.deepcopy(stock)), stock


def batch(a=30, b=20, edges=200):
    counts = {"a": a, "b": b}
    xs = {key: torch.randn(count, WIDTH, requires_grad=True) for key, count in counts.items()}
    ends = {key: [torch.randint(counts[key[i]], (edges,)) for i in (0, 2)] for key in EDGE_TYPES}
    return xs, {key: torch.stack(own) for key, own in ends.items()}


def gradients(model, out, xs, **options):
    leaves = [*xs.values(), *model.parameters()]
    return torch.autograd.grad(out.square().sum(), leaves, allow_unused=True, **options)


def step(model, xs, edges):
    out = model(xs, edges)
    return out, gradients(model, out, xs)


def assert_alike(ours, theirs):
    assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
