"""Drop-in replacements for PyG's layers."""

from opsdispatch.nn.convert import accelerate, restore, to_hetero
from opsdispatch.nn.gat_conv import GATConv
from opsdispatch.nn.gatv2_conv import GATv2Conv
from opsdispatch.nn.gcn_conv import GCNConv
from opsdispatch.nn.gin_conv import GINConv
from opsdispatch.nn.graph_conv import GraphConv
from opsdispatch.nn.han_conv import HANConv
from opsdispatch.nn.hetero_conv import HeteroConv
from opsdispatch.nn.hetero_dict_linear import HeteroDictLinear
from opsdispatch.nn.hetero_linear import HeteroLinear
from opsdispatch.nn.hgt_conv import HGTConv
from opsdispatch.nn.rgat_conv import RGATConv
from opsdispatch.nn.rgcn_conv import FastRGCNConv, RGCNConv
from opsdispatch.nn.sage_conv import SAGEConv
from opsdispatch.nn.transformer_conv import TransformerConv

__all__ = [
    "FastRGCNConv",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "HANConv",
    "HGTConv",
    "HeteroConv",
    "HeteroDictLinear",
    "HeteroLinear",
    "RGATConv",
    "RGCNConv",
    "SAGEConv",
    "TransformerConv",
    "accelerate",
    "restore",
    "to_hetero",
]
