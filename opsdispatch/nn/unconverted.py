"""Tells `explain` of the graph layers that are not ours."""

import contextlib
from collections.abc import Iterator

import torch_geometric.nn as pyg
from torch.nn import Module

from opsdispatch.dispatch import layer_log
from opsdispatch.nn.convert import REPLACEMENTS, is_ours

_GRAPH_LAYERS = pyg.MessagePassing, pyg.HeteroLinear, pyg.HeteroDictLinear


def why_not_converted(layer: Module) -> str:
    kind = type(layer)
    if kind in REPLACEMENTS:
        return f"it is PyG's {kind.__name__}, which `accelerate` would convert"
    if base := next((each for each in kind.__mro__ if each in REPLACEMENTS), None):
        return f"{kind.__name__} is a subclass of {base.__name__}, and so is left alone"
    return f"{kind.__name__} has no fused form"


def _others(module: Module) -> Iterator[Module]:
    # A hook on a child of one of ours would keep that from fusing.
    if is_ours(module) and not isinstance(module, pyg.HeteroConv):
        return
    if isinstance(module, _GRAPH_LAYERS):
        yield module
    for child in module.children():
        yield from _others(child)


def _note(layer: Module, args: object) -> None:
    layer_log.note(layer, why_not_converted(layer))


@contextlib.contextmanager
def watching(model: Module) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in set(_others(model)):
            hooks.enter_context(layer.register_forward_pre_hook(_note))
        yield
