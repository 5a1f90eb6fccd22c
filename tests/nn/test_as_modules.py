"""The layers are built, saved, copied and scripted as PyG's are."""

import copy
import inspect
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import opsdispatch.nn
from opsdispatch import accelerate

NAMES = ["RGCNConv", "FastRGCNConv", "HGTConv", "HeteroDictLinear"]
METADATA = ["a", "b"], [("a", "to", "b"), ("b", "to", "a")]
layers = pytest.mark.parametrize("name", NAMES)


@layers
def test_the_constructor_has_pygs_signature(name):
    ours, theirs = getattr(opsdispatch.nn, name), getattr(pyg, name)
    signatures = [inspect.signature(cls).parameters.values() for cls in (ours, theirs)]
    described = [[(each.name, each.kind, each.default) for each in one] for one in signatures]
    assert issubclass(ours, theirs)
    assert described[0] == described[1]


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("RGCNConv", (4, 8, 3)),
        ("RGCNConv", ((4, 2), 8, 3, 2)),
        ("FastRGCNConv", (4, 8, 3, None, 2)),
        ("HGTConv", ({"a": 4, "b": 2}, 8, METADATA, 2)),
        ("HeteroDictLinear", ({"a": 4, "b": 2}, 8)),
    ],
)
def test_a_seed_gives_pygs_layer(name, args):
    made = []
    for package in opsdispatch.nn, pyg:
        torch.manual_seed(1)
        made.append((getattr(package, name)(*args), torch.rand(1)))
    (ours, our_next), (theirs, their_next) = made
    assert (repr(ours), our_next) == (repr(theirs), their_next)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert vars(ours).keys() >= vars(theirs).keys()


@layers
def test_float32(device, case, assert_same, name):
    def call(layer, x, *edges):
        return layer(tree_map(torch.Tensor.float, x), *edges)

    c = case(device)
    assert_same(c.ours.float(), c.theirs.float(), *c.inputs, call=call, tolerance=2e-4)


@layers
def test_state_dict_loads_both_ways(device, case, assert_same, name):
    c = case(device)
    for source, destination in (c.ours, c.theirs), (c.theirs, c.ours):
        source.reset_parameters()
        destination.load_state_dict(source.state_dict())
        assert_same(c.ours, c.theirs, *c.inputs)


@layers
@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copies_are_fused_and_hold_no_plan(case, assert_same, name, accelerated, duplicate):
    c = case()
    layer = accelerate(case().theirs) if accelerated else c.ours
    size = len(pickle.dumps(layer))
    layer(*c.inputs)
    assert len(pickle.dumps(layer)) < size + 500
    assert_same(duplicate(layer), c.theirs, *c.inputs)


def test_a_lazy_layer_can_be_copied(twins, hetero, metadata, assert_same):
    ours, theirs = twins("HGTConv", -1, 16, metadata, 2)
    assert_same(pickle.loads(pickle.dumps(copy.deepcopy(ours))).double(), theirs, *hetero())


def test_pickles_load_in_a_fresh_process(twins, graph, hetero, metadata, run_python, tmp_path):
    saved = []
    for name, args, inputs in [
        ("FastRGCNConv", (16, 16, 4), graph()),
        ("RGCNConv", (16, 16, 4), graph()),
        ("HGTConv", (16, 16, metadata), hetero()),
    ]:
        ours, theirs = twins(name, *args)
        expected = theirs(*inputs)
        saved += [(ours, inputs, expected), (accelerate(theirs), inputs, expected)]
    torch.save(saved, tmp_path / "layers.pt")
    source = """
        import os
        import torch

        for layer, inputs, expected in torch.load(os.environ["LAYERS"], weights_only=False):
            assert type(layer).__module__.startswith("opsdispatch")
            torch.testing.assert_close(layer(*inputs), expected)
            layer.register_message_forward_hook(lambda *_: None)
            torch.testing.assert_close(layer(*inputs), expected)
    """
    run_python(source, LAYERS=str(tmp_path / "layers.pt"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv", "HeteroDictLinear"])
@pytest.mark.parametrize("accelerated", [False, True])
def test_torchscript(case, name, accelerated):
    c = case()
    layer = accelerate(case().theirs) if accelerated else c.ours
    scripted = torch.jit.script(layer)
    assert_close(scripted(*c.inputs), c.theirs(*c.inputs))
    if name != "HeteroDictLinear":
        x, *edges = c.inputs
        for given in None, (x, 2 * x):
            assert_close(scripted(given, *edges), c.theirs(given, *edges))
        with pytest.raises(torch.jit.Error, match="edge_weight is not available"):
            scripted(*c.inputs, torch.ones(60))
