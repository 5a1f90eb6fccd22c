"""Drop-in replacements for PyG's layers."""

from opsdispatch.nn.convert import accelerate, restore, to_hetero
from opsdispatch.nn.gcn_conv import GCNConv
from opsdispatch.nn.gin_conv import GINConv
from opsdispatch.nn.graph_conv import GraphConv
from opsdispatch.nn.hetero_conv import HeteroConv
from opsdispatch.nn.hetero_dict_linear import HeteroDictLinear
from opsdispatch.nn.hetero_linear import HeteroLinear
from opsdispatch.nn.hgt_conv import HGTConv
from opsdispatch.nn.rgcn_conv import FastRGCNConv, RGCNConv
from opsdispatch.nn.sage_conv import SAGEConv

__all__ = [
    "FastRGCNConv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "HGTConv",
    "HeteroConv",
    "HeteroDictLinear",
    "HeteroLinear",
    "RGCNConv",
    "SAGEConv",
    "accelerate",
    "restore",
    "to_hetero",
]
