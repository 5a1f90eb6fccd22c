"""`explain(model).layers` says which layers ran fused, and why the others did not."""

import pytest
import torch
import torch_geometric.nn as pyg

import opsdispatch.nn
from opsdispatch import accelerate, explain


class Mine(pyg.RGCNConv):
    pass


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.typed = torch.nn.ModuleList([pyg.RGCNConv(16, 16, 4), Mine(16, 16, 4)])
        self.other, self.idle = pyg.ChebConv(16, 16, 2), pyg.RGCNConv(16, 16, 4)
        self.head = torch.nn.Linear(16, 1)

    def encode(self, x, edge_index, edge_type):
        for conv in self.typed:
            x = conv(x, edge_index, edge_type)
        return x

    def forward(self, x, edge_index, edge_type):
        return self.head(self.other(self.encode(x, edge_index, edge_type), edge_index))


def test_each_graph_layer_that_ran_has_an_entry(graph):
    model, inputs = Model().double(), graph()
    assert "`accelerate` would convert" in explain(model, *inputs).layers[0].reason
    found = explain(accelerate(model), *inputs)
    assert [(each.name, each.fused) for each in found.layers] == [
        ("typed.0", True),
        ("typed.1", False),
        ("other", False),
    ]
    assert str(found).splitlines()[:3] == [
        "typed.0: fused",
        "typed.1: not fused, since Mine is a subclass of RGCNConv, and so is left alone",
        "other: not fused, since ChebConv has no fused form",
    ]
    assert found.layers[0].reason == "" and any(each.op == "segment_sum" for each in found)
    assert [each.name for each in explain(model.encode, *inputs).layers] == ["typed.0", "typed.1"]
    assert [each.name for each in explain(lambda: model(*inputs)).layers] == ["RGCNConv"]


def test_it_leaves_no_hook_behind_even_after_an_error(graph):
    model = Model().double()
    with pytest.raises(IndexError):
        explain(model, torch.ones(1, 16).double(), *graph()[1:])
    assert not any(each._forward_pre_hooks for each in model.modules())


def nothing(*_):
    return None


CAUSES = {
    "hook": (lambda layer: layer.register_aggregate_forward_hook(nothing), "hook"),
    "child's hook": (
        lambda layer: layer.aggr_module.register_forward_hook(nothing),
        "aggr has a hook",
    ),
    "option": (lambda layer: setattr(layer, "aggr_module", pyg.MaxAggregation()), "MaxAggregation"),
    "override": (lambda layer: setattr(layer, "update", lambda inputs: inputs), "update has been"),
}


@pytest.mark.parametrize("name", ["RGCNConv", "HGTConv"])
@pytest.mark.parametrize("cause", CAUSES)
def test_the_reason_names_the_cause(case, name, cause):
    c, (change, words) = case(), CAUSES[cause]
    assert explain(c.ours, *c.inputs).layers[0] == ("", True, "")
    change(c.ours)
    found = explain(c.ours, *c.inputs)
    assert not found.layers[0].fused and words in found.layers[0].reason
    assert not any(each.op == "segment_sum" for each in found)


@pytest.mark.parametrize("name", ["HeteroDictLinear"])
def test_one_type_that_is_left_out_is_named(case, name):
    c = case()
    c.ours.lins["paper"].register_forward_hook(nothing)
    (layer,) = explain(c.ours, *c.inputs).layers
    assert not layer.fused and "lins['paper'] has a hook" in layer.reason


@pytest.mark.parametrize("name", ["HGTConv"])
def test_explaining_does_not_keep_a_layer_from_fusing(case, name):
    c = case()
    c.ours.k_rel.__class__ = pyg.HeteroLinear
    assert all(each.fused for each in explain(c.ours, *c.inputs).layers)


def test_many_layers_print_in_one_line():
    class Many(torch.nn.ModuleList):
        def forward(self, x, types):
            return [layer(x, types) for layer in self]

    model = Many(opsdispatch.nn.HeteroLinear(2, 2, 1) for _ in range(40))
    found = explain(model, torch.ones(1, 2), torch.tensor([0]))
    assert len(found.layers) == 40 and str(found).startswith("0, 1, 2 and 37 more: fused\n")
