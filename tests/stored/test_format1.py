"""Files that an earlier release wrote still load, and give the values and gradients they gave."""

import json
import logging
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import opsdispatch
import opsdispatch.nn
from opsdispatch import Segments, cli, explain, segment_matmul, typed_matmul

FOLDER = Path(__file__).parent / "format1"
LAYERS = ["HeteroLinear", "HeteroDictLinear", "RGCNConv", "FastRGCNConv", "HGTConv"]
FUNCTIONS = [
    "segment_matmul",
    "typed_matmul",
    "grouped_matmul",
    "segment_sum",
    "scan",
    "linear_scan",
    "gated_delta_scan",
]

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


@pytest.fixture(scope="module")
def expected():
    return torch.load(FOLDER / "expected.pt")


def unpickle(name):
    return torch.load(FOLDER / f"{name}.pickle.pt", weights_only=False)


def check(function, calls):
    """The gradients are those of the sum of the results' sines."""
    is_module = isinstance(function, torch.nn.Module)
    parameters = dict(function.named_parameters()) if is_module else {}

    def run(call):
        inputs = tree_map(lambda x: x.clone().requires_grad_(x.is_floating_point()), call["inputs"])
        outputs = tree_leaves(function(*inputs))
        assert_close(outputs, call["outputs"], rtol=1e-4, atol=1e-5)
        leaves = {str(place): x for place, x in enumerate(tree_leaves(inputs)) if x.requires_grad}
        leaves.update(parameters)
        loss = sum(each.sin().sum() for each in outputs)
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        named = dict(zip(leaves, gradients, strict=True))
        assert_close(named, call["gradients"], rtol=1e-4, atol=1e-5)

    assert calls
    for call in calls:
        assert explain(run, call), "none of our kernels ran"


@pytest.mark.parametrize("name", LAYERS)
def test_pickled_layer(expected, name):
    layer = unpickle(name)
    assert type(layer) is getattr(opsdispatch.nn, name)
    check(layer, expected[f"{name}.pickle.pt"])


def test_pickled_output_of_to_hetero(expected):
    model = unpickle("to_hetero")
    convs = [each for each in model.modules() if isinstance(each, pyg.RGCNConv)]
    assert [type(each) for each in convs] == [opsdispatch.nn.RGCNConv] * 2
    check(model, expected["to_hetero.pickle.pt"])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pickled_function(expected, name):
    function = getattr(unpickle("holder"), name)
    assert function is getattr(opsdispatch, name)
    check(function, expected[name])


def test_pickled_segments(expected):
    holder = unpickle("holder")
    assert type(holder.by_ptr) is type(holder.by_type) is Segments
    check(
        lambda x, w: (segment_matmul(x, holder.by_ptr, w), typed_matmul(x, holder.by_type, w)),
        expected["Segments"],
    )


def test_state_dict(expected):
    calls = expected["HGTConv.state_dict.pt"]
    layer = opsdispatch.nn.HGTConv(4, 4, tuple(map(list, calls[0]["inputs"])), heads=2)
    layer.load_state_dict(torch.load(FOLDER / "HGTConv.state_dict.pt"))
    check(layer, calls)


@pytest.mark.parametrize("name", ["HeteroLinear.script", "functions.trace"])
def test_torchscript(expected, name):
    check(torch.jit.load(FOLDER / f"{name}.pt"), expected[f"{name}.pt"])


@pytest.mark.parametrize("name", ["RGCNConv", "two_graphs", "HGTConv", "HeteroLinear", "functions"])
def test_exported_program(expected, name):
    check(torch.export.load(FOLDER / f"{name}.pt2").module(), expected[f"{name}.pt2"])


def test_exported_program_that_takes_segments(expected, monkeypatch):
    # torch warns that it unpickles the example inputs, with a bad format that pytest raises for.
    monkeypatch.setattr(logging.getLogger("torch._export.serde.serialize"), "disabled", True)
    program = torch.export.load(FOLDER / "Segments.pt2").module()
    plans = Segments.from_ptr([0, 2, 2, 6]), Segments.from_types([2, 0, 2, 2, 0, 1], 3)
    check(lambda x, w: program(x, w, *plans), expected["Segments"])


def test_benchmark_results(capsys):
    path = FOLDER / "bench.json"
    assert cli.main(["bench", "--from-json", str(path)]) == 0
    (record,) = json.loads(path.read_text())["comparisons"]
    (line,) = (each for each in capsys.readouterr().out.splitlines() if "mini-batch" in each)
    assert {f"{ratio:.2f}" for ratio in record["ratios"].values()} <= set(line.split())
