"""Drop-in replacements for PyG's layers that have a weight per type."""

from opsdispatch.nn.convert import accelerate, restore
from opsdispatch.nn.hetero_dict_linear import HeteroDictLinear
from opsdispatch.nn.hetero_linear import HeteroLinear
from opsdispatch.nn.hgt_conv import HGTConv
from opsdispatch.nn.rgcn_conv import FastRGCNConv, RGCNConv

__all__ = [
    "FastRGCNConv",
    "HGTConv",
    "HeteroDictLinear",
    "HeteroLinear",
    "RGCNConv",
    "accelerate",
    "restore",
]
