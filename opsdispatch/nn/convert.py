"""`accelerate`: turns the PyG layers of an existing model into ours."""

from typing import Any, TypeVar

import torch_geometric.nn
from torch.nn import Module

from opsdispatch._compat.layers import generate_propagate
from opsdispatch.nn.hetero_dict_linear import HeteroDictLinear
from opsdispatch.nn.hetero_linear import HeteroLinear
from opsdispatch.nn.hgt_conv import HGTConv
from opsdispatch.nn.rgcn_conv import FastRGCNConv, RGCNConv

_REPLACEMENTS = {
    getattr(torch_geometric.nn, ours.__name__): ours
    for ours in (HeteroLinear, HeteroDictLinear, RGCNConv, FastRGCNConv, HGTConv)
}


Model = TypeVar("Model", bound=Module)


def accelerate(model: Model) -> Model:
    """Turns the PyG layers within `model` into ours, in place, and returns it.

    Only each layer's class changes, so parameters, hooks, optimizers and checkpoints stay valid.
    """
    if not isinstance(model, Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    layer: Any
    for layer in model.modules():
        # Exact types only: a subclass may be the user's, or one that FSDP or torch has made.
        if ours := _REPLACEMENTS.get(type(layer)):
            layer.__class__ = ours
            if isinstance(layer, torch_geometric.nn.MessagePassing):
                _generate_propagate(layer)
    return model


def _generate_propagate(layer: Any) -> None:
    """Has PyG set up the layer's new class, as it does in a constructor."""
    # A layer that was explained has a `propagate` of its own. Seeing that, PyG would set up the
    # class a second time, after which all its instances would ignore explanation masks.
    own = layer.__dict__.pop("propagate", None)
    generate_propagate(layer)
    if own is not None:
        layer.propagate = own
