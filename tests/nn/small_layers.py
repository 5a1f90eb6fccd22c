"""A small layer of each class that `accelerate` converts, with inputs for it."""

import copy

import torch
import torch_geometric.nn as pyg

from opsdispatch import accelerate, explain

EDGE_TYPES = [("a", "x", "b"), ("b", "y", "a"), ("b", "z", "b")]
METADATA = ["a", "b"], EDGE_TYPES
CONVS = {
    "SAGEConv": lambda: pyg.SAGEConv(4, 4),
    "GraphConv": lambda: pyg.GraphConv(4, 4, aggr="mean"),
    "GCNConv": lambda: pyg.GCNConv(4, 4),
    "GINConv": lambda: pyg.GINConv(torch.nn.Linear(4, 4)),
    "GATConv": lambda: pyg.GATConv(4, 2, 2),
    "GATv2Conv": lambda: pyg.GATv2Conv(4, 2, 2),
    "TransformerConv": lambda: pyg.TransformerConv(4, 2, 2),
}
RELATIONAL = {
    "RGCNConv": lambda: pyg.RGCNConv(4, 4, 3),
    "FastRGCNConv": lambda: pyg.FastRGCNConv(4, 4, 3),
    "RGATConv": lambda: pyg.RGATConv(4, 4, 3),
}
BY_TYPE = {
    "HeteroConv": lambda: pyg.HeteroConv({key: pyg.SAGEConv(4, 4) for key in EDGE_TYPES}),
    "to_hetero": lambda: pyg.to_hetero(pyg.GraphSAGE(4, 4, 2), METADATA),
    "HANConv": lambda: pyg.HANConv(4, 4, METADATA, 2),
    "HGTConv": lambda: pyg.HGTConv(4, 4, METADATA, 2),
}
LINEARS = {
    "HeteroLinear": lambda: pyg.HeteroLinear(4, 4, 3),
    "HeteroDictLinear": lambda: pyg.HeteroDictLinear(4, 4, ["a", "b"]),
}
WITH_EDGES = CONVS | RELATIONAL | BY_TYPE
LAYERS = WITH_EDGES | LINEARS


def make(name, dtype=torch.float32, edges=30):
    stock = LAYERS[name]().to(dtype)
    x, index = torch.randn(9, 4, dtype=dtype, requires_grad=True), torch.randint(9, (2, edges))
    xs = {"a": x, "b": torch.randn(12, 4, dtype=dtype, requires_grad=True)}
    if name in BY_TYPE:
        inputs = xs, {key: torch.randint(9, (2, edges)) for key in EDGE_TYPES}
    elif name in LINEARS:
        inputs = (x, torch.randint(3, (9,))) if name == "HeteroLinear" else (xs,)
    else:
        inputs = (x, index, torch.randint(3, (edges,))) if name in RELATIONAL else (x, index)
    return accelerate(copy.deepcopy(stock)), stock, inputs


def edges_of(inputs):
    return inputs[1][EDGE_TYPES[0]] if isinstance(inputs[1], dict) else inputs[1]


def reasons(layer, *inputs):
    return {each.reason for each in explain(layer, *inputs).layers}
