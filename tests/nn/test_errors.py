"""An error names the layer that was called, and the argument as the caller knows it."""

import pytest
import torch

from opsdispatch.nn import FastRGCNConv

relational = pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv"])
FAULTS = {
    "dtype": (torch.Tensor.float, TypeError, "float32"),
    "width": (lambda x: x[:, :8], ValueError, r"\b8\b"),
}
any_fault = pytest.mark.parametrize(("spoil", "error", "detail"), FAULTS.values(), ids=FAULTS)


@any_fault
@pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv", "HeteroLinear"])
def test_features(any_device, twins, graph, name, spoil, error, detail):
    x, edge_index, types = graph(any_device)
    rest = (types[:12],) if name == "HeteroLinear" else (edge_index, types)
    with pytest.raises(error, match=rf"^{name}: (?=.*\bx\b)(?=.*{detail})"):
        twins(name, 16, 16, 4, device=any_device)[0](spoil(x), *rest)


@any_fault
@relational
def test_the_targets_of_a_bipartite_graph(any_device, twins, graph, name, spoil, error, detail):
    x, *edges = graph(any_device)
    with pytest.raises(error, match=rf"^{name}: x\[1\] must .*{detail}"):
        twins(name, 16, 16, 4, device=any_device)[0]((x, spoil(x)), *edges)


@any_fault
@pytest.mark.parametrize("name", ["HGTConv", "HeteroDictLinear"])
def test_an_entry_of_x_dict(any_device, case, name, spoil, error, detail):
    c = case(any_device)
    c.inputs[0]["paper"] = spoil(c.inputs[0]["paper"])
    with pytest.raises(error, match=rf"^{name}: x_dict\['paper'\] must .*{detail}"):
        c.ours(*c.inputs)


@pytest.mark.parametrize("name", ["HGTConv"])
def test_hgt_takes_only_matrices(case, name):
    c = case()
    c.inputs[0]["paper"] = c.inputs[0]["paper"][None]
    with pytest.raises(ValueError, match=r"^HGTConv: x_dict\['paper'\] must .*\[1, 9, 16\]"):
        c.ours(*c.inputs)


@pytest.mark.parametrize("name", ["HeteroDictLinear"])
def test_a_bias_of_another_dtype(case, name):
    c = case()
    bias = c.ours.lins["paper"].bias
    bias.data = bias.data.float()
    with pytest.raises(TypeError, match=r"^HeteroDictLinear: .*bias.*'paper'"):
        c.ours(*c.inputs)


@pytest.mark.parametrize(
    ("types", "error"),
    [([0, 4, 1], ValueError), ([0, 1], ValueError), ([0.0, 1.0, 2.0], TypeError)],
    ids=["range", "length", "dtype"],
)
def test_type_vec(twins, features, types, error):
    with pytest.raises(error, match=r"^HeteroLinear: .*type_vec"):
        twins("HeteroLinear", 16, 16, 4)[0](features(3, 16), torch.tensor(types))


@relational
def test_more_ids_than_the_layer_has_rows(device, twins, assert_same, name):
    # Ids may repeat, so there may be more nodes than `in_channels`.
    ids, edge_type = torch.zeros(6, dtype=torch.int64), torch.tensor([0, 0, 1, 0])
    inputs = ids, torch.tensor([[0, 5, 3, 4], [1, 1, 5, 2]]), edge_type
    assert_same(*twins(name, 4, 2, 2, device=device), *(each.to(device) for each in inputs))


def test_a_source_past_the_last_row_of_the_weights():
    ids, edge_index = torch.zeros(6, dtype=torch.int64), torch.tensor([[0, 5], [1, 1]])
    with pytest.raises(ValueError, match=r"^FastRGCNConv: \(edge_type \* in_channels \+ source\)"):
        FastRGCNConv(4, 2, 2)(ids, edge_index, torch.tensor([0, 1]))
