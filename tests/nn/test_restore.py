"""`restore`, and what `accelerate` says of a model that it cannot help."""

import copy
import pickle
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

import opsdispatch.nn
from opsdispatch import accelerate, explain, restore

WAYS = {
    "imported": lambda c: c.ours,
    "accelerated": lambda c: accelerate(copy.deepcopy(c.theirs)),
    "copied": lambda c: copy.deepcopy(c.ours),
    "loaded": lambda c: pickle.loads(pickle.dumps(c.ours)),
}


@pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv", "HGTConv", "HeteroDictLinear"])
@pytest.mark.parametrize("way", WAYS)
def test_a_restored_layer_is_pygs_own(case, outcome, name, way):
    c = case()
    layer = WAYS[way](c)
    assert explain(layer, *c.inputs)
    assert restore(layer) is layer and not explain(layer, *c.inputs)
    assert list(map(type, layer.modules())) == list(map(type, c.theirs.modules()))
    stored = pickle.dumps(layer)
    assert b"opsdispatch" not in stored
    assert_close(outcome(pickle.loads(stored), *c.inputs), outcome(c.theirs, *c.inputs))
    assert explain(accelerate(layer), *c.inputs)


def test_it_loads_where_opsdispatch_is_missing(run_python, tmp_path):
    layers = [opsdispatch.nn.RGCNConv(2, 3, 2), opsdispatch.nn.HeteroLinear(-1, 3, 2)]
    torch.save(restore(torch.nn.ModuleList(layers)), tmp_path / "model.pt")
    finished = run_python(f"""
        import sys, torch
        sys.modules["opsdispatch"] = None
        conv, linear = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        types = torch.tensor([0, 1])
        print(*linear(conv(torch.ones(2, 2), torch.stack([types, types]), types), types).shape)
    """)
    assert finished.stdout.split() == ["2", "3"]


def test_only_the_submodule_is_restored():
    model = accelerate(torch.nn.ModuleList(pyg.HeteroLinear(2, 2, 2) for _ in range(2)))
    restore(model[1])
    assert list(map(type, model)) == [opsdispatch.nn.HeteroLinear, pyg.HeteroLinear]
    with pytest.raises(TypeError, match=r"restore: model must be a torch\.nn\.Module, got list"):
        restore([model])


@pytest.mark.parametrize("function", [accelerate, opsdispatch.nn.accelerate])
def test_accelerate_warns_only_if_nothing_is_ours(function):
    with pytest.warns(UserWarning, match="no layer that it converts") as caught:
        function(pyg.ChebConv(2, 2, 2))
    assert [each.filename for each in caught] == [__file__]
    model = pyg.HeteroLinear(2, 2, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        function(function(model))
