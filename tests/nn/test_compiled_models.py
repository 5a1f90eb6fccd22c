"""Several convolutions in one compiled or exported graph, where they share a plan's operator."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from opsdispatch import accelerate, explain

WIRINGS = {
    "in a row": lambda first, second, x, *edges: second(first(x, *edges).relu(), *edges),
    "one called twice": lambda first, _, x, *edges: first(first(x, *edges), *edges),
    "side by side": lambda first, second, x, *edges: first(x, *edges) * second(x, *edges),
    "featureless first": lambda first, second, _, *edges: second(first(None, *edges), *edges),
}


class Two(torch.nn.Module):
    def __init__(self, wiring, first, second):
        super().__init__()
        self.wiring, self.first, self.second = wiring, first, second

    def forward(self, *inputs):
        return self.wiring(self.first, self.second, *inputs)


def both(model, device):
    torch.compiler.reset()
    theirs = model.double().to(device)
    return accelerate(copy.deepcopy(theirs)), theirs


def relational(wiring, device, **options):
    layers = pyg.RGCNConv(16, 16, 4), pyg.RGCNConv(16, 16, 4, **options)
    return both(Two(WIRINGS[wiring], *layers), device)


def attention(metadata, device):
    def wiring(first, second, x_dict, edges):
        return second({**x_dict, **first(x_dict, edges)}, edges)

    return both(Two(wiring, *(pyg.HGTConv(16, 16, metadata, 2) for _ in range(2))), device)


@pytest.mark.parametrize(
    ("wiring", "options", "settings"),
    [
        ("in a row", {}, {}),
        ("in a row", {"num_blocks": 2}, {"fullgraph": True, "dynamic": True}),
        ("in a row", {}, {"fullgraph": True, "backend": "inductor"}),
        ("one called twice", {}, {"fullgraph": True}),
        ("side by side", {"num_bases": 2}, {}),
        ("featureless first", {}, {"fullgraph": True}),
    ],
    ids=str,
)
def test_two_relational_layers(device, graph, assert_same, wiring, options, settings):
    ours, theirs = relational(wiring, device, **options)
    ours.compile(**{"backend": "aot_eager", **settings})
    assert_same(ours, theirs, *graph(device))
    sizes = (35, 20, 20) if settings.get("dynamic") else ()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(ours, theirs, *graph(device, *sizes))


def test_two_attention_layers(device, hetero, metadata, assert_same):
    ours, theirs = attention(metadata, device)
    ours.compile(backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_same(ours, theirs, *hetero(device))


@pytest.mark.parametrize(("wiring", "strict"), [("in a row", False), ("side by side", True)])
def test_two_exported_relational_layers(device, graph, outcome, wiring, strict):
    (ours, theirs), any_size = relational(wiring, device), torch.export.Dim.DYNAMIC
    shapes = (({0: any_size}, {1: any_size}, {0: any_size}),)
    program = torch.export.export(ours, graph(device), dynamic_shapes=shapes, strict=strict)
    module, other = program.module(), graph(device, 35, 20, 20)
    assert explain(module, *other)
    assert_close(outcome(module, *other), outcome(theirs, *other))


def test_two_exported_attention_layers(device, hetero, metadata):
    ours, theirs = attention(metadata, device)
    module, other = torch.export.export(ours, hetero(device)).module(), hetero(device)
    assert explain(module, *other)
    assert_close(module(*other), theirs(*other))
