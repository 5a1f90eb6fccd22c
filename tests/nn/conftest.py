"""Graphs, and the comparison of a layer with PyG's.

Widths are multiples of 8 and nearly all values float64, so that a GPU compiles few kernels.
"""

from types import SimpleNamespace

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import opsdispatch.nn
from opsdispatch import explain

NODE_COUNTS = {"author": 7, "paper": 9, "venue": 3, "lonely": 2}
EDGE_TYPES = [
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("paper", "written_by", "author"),
    ("venue", "prints", "paper"),
]


@pytest.fixture
def features():
    def make(*shape, device="cpu"):
        return torch.randn(*shape, dtype=torch.float64).to(device).requires_grad_()

    return make


@pytest.fixture
def graph(features):
    """Makes a graph for 4 relations. The last has no edges, nor have the last nodes."""

    def make(device="cpu", edges=60, sources=12, targets=12):
        ends = [torch.randint(max(count - 2, 1), (edges,)) for count in (sources, targets)]
        x = features(sources, 16, device=device)
        return x, torch.stack(ends).to(device), torch.randint(3, (edges,)).to(device)

    return make


@pytest.fixture
def hetero(features):
    """Makes a graph in which one node type only sends and another has no edges."""

    def make(device="cpu", edges=20, **counts):
        counts = {**NODE_COUNTS, **counts}
        edge_index_dict = {}
        for edge_type in EDGE_TYPES:
            sizes = [counts[node_type] for node_type in edge_type[::2]]
            length = edges if all(sizes) else 0
            ends = [torch.randint(max(size - 1, 1), (length,)) for size in sizes]
            edge_index_dict[edge_type] = torch.stack(ends).to(device)
        return {k: features(n, 16, device=device) for k, n in counts.items()}, edge_index_dict

    return make


@pytest.fixture
def metadata():
    return list(NODE_COUNTS), list(EDGE_TYPES)


@pytest.fixture
def twins():
    """Makes our layer of a name and PyG's, with equal random parameters."""

    def make(name, *args, device="cpu", **kwargs):
        layers = []
        for package in opsdispatch.nn, pyg:
            layer = getattr(package, name)(*args, **kwargs).double()
            torch.manual_seed(1)
            for parameter in layer.parameters():
                if not torch.nn.parameter.is_lazy(parameter):
                    torch.nn.init.normal_(parameter, std=0.3)  # biases and priors start constant
            layers.append(layer.to(device))
        return layers

    return make


@pytest.fixture
def case(request, twins, graph, hetero, metadata):
    """Makes the twins and the inputs for the test's parameter `name`."""
    name = request.getfixturevalue("name")

    def make(device="cpu"):
        if name == "HGTConv":
            layers, inputs = twins(name, 16, 16, metadata, 2, device=device), hetero(device)
        elif name == "HeteroDictLinear":
            layers, inputs = twins(name, 16, 8, metadata[0], device=device), hetero(device)[:1]
        else:
            layers, inputs = twins(name, 16, 16, 4, device=device), graph(device)
        return SimpleNamespace(ours=layers[0], theirs=layers[1], inputs=inputs)

    return make


def _outcome(layer, *inputs, call=None, also=()):
    torch.manual_seed(2)
    out = layer(*inputs) if call is None else call(layer, *inputs)
    loss = sum(each.double().sin().sum() for each in tree_leaves(out))
    leaves = [each for each in tree_leaves([inputs, also]) if getattr(each, "requires_grad", False)]
    parameters = [each for each in layer.parameters() if not torch.nn.parameter.is_lazy(each)]
    grads = torch.autograd.grad(loss, [*leaves, *parameters], allow_unused=True)
    return {"out": out, "grads": grads}


@pytest.fixture
def outcome():
    """Runs a layer for its output and all gradients, with None for what was not used."""
    return _outcome


@pytest.fixture
def assert_same():
    """Compares the outcomes of two layers, of which the first must take the given path."""

    def check(ours, theirs, *inputs, fused=True, tolerance=1e-9, **options):
        got = {}
        ran = explain(lambda: got.update(_outcome(ours, *inputs, **options)))
        expected = _outcome(theirs, *inputs, **options)
        assert_close(got, expected, rtol=tolerance, atol=tolerance)
        if isinstance(got["out"], dict):
            assert list(got["out"]) == list(expected["out"])
        is_linear = isinstance(ours, pyg.HeteroDictLinear)
        marks = ("grouped_matmul", "segment_matmul") if is_linear else ("segment_sum",)
        assert any(entry.op in marks for entry in ran) == fused, ran

    return check
