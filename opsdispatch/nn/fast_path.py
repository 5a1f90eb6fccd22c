"""Whether a fused forward pass would skip something that the user put in PyG's way."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch_geometric import EdgeIndex, Index
from torch_geometric.nn import FastRGCNConv, HGTConv, MessagePassing, RGCNConv

from opsdispatch._compat import layers
from opsdispatch._compat.modes import is_batched, is_traced, is_tracing

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _steps(pyg_class: Any, *more: str) -> tuple[tuple[str, Any], ...]:
    """The methods that a fused pass stands for, or None where one has been patched already."""
    methods = {
        name: getattr(pyg_class, name, None) for name in ("message", "aggregate", "update", *more)
    }
    return tuple(
        (name, method if method and method.__module__.startswith("torch_geometric.") else None)
        for name, method in methods.items()
    )


_STOCK_STEPS = {
    "RGCNConv": _steps(RGCNConv),
    "FastRGCNConv": _steps(FastRGCNConv),
    "HGTConv": _steps(HGTConv, *layers.HGT_STEPS),
}


def is_untouched(module: Any, *types: type) -> bool:
    """Whether calling a child module would do no more than the `forward` of one of the types."""
    return (
        type(module) in types
        and not layers.has_hooks(module)
        and "forward" not in module.__dict__
        and (torch.compiler.is_compiling() or _has_plain_parameters(module))
    )


def _has_plain_parameters(module: Any) -> bool:
    values = layers.own_parameters(module)
    return all(each is None or type(each) in (Parameter, Tensor) for each in values)


def is_exporting_to_onnx() -> bool:
    """ONNX has no functions for our operators, so PyG's own code must run."""
    return is_traced() and torch.onnx.is_in_onnx_export()


def passes_messages_plainly(layer: Any, pyg_class: Any) -> bool:
    """Whether `propagate` would run the steps of PyG's own layer, and nothing else."""
    cls, own = type(layer), layer.__dict__
    propagate = _function_of(own["propagate"]) if "propagate" in own else cls.propagate
    return (
        not layer.explain
        and layer.node_dim == 0
        and not layers.has_message_hooks(layer)
        and _runs_stock_steps(layer, pyg_class)
        and (
            layers.is_generated(propagate, cls)
            or propagate is MessagePassing.propagate
            or layers.is_generated(propagate, pyg_class)  # bound before `accelerate`
        )
    )


def _function_of(method: Any) -> Any:
    """Not by `getattr`, to which torch 2.11's compiler gives the default."""
    return method.__func__ if isinstance(method, MethodType) else None


def _runs_stock_steps(layer: Any, pyg_class: Any) -> bool:
    cls, own = type(layer), layer.__dict__
    for name, stock in _STOCK_STEPS[pyg_class.__name__]:
        if name in own or getattr(cls, name) is not stock:
            return False
    return True


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def is_integer_tensor(value: Any, dims: int) -> bool:
    return is_dense(value) and value.dim() == dims and value.dtype in _INTEGERS


def is_edge_index(value: Any, device: torch.device) -> bool:
    """Whether a plan can be built for it. `torch.jit.trace` cannot record that step."""
    return (
        is_integer_tensor(value, 2)
        and not (is_tracing() or is_exporting_to_onnx() or value.is_meta)
        and (torch.compiler.is_compiling() or not is_batched(value))  # a graph for each
        and value.shape[0] == 2
        and value.device == device
    )


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor within one of PyG's."""
    plain: Tensor = tensor.as_tensor() if isinstance(tensor, (EdgeIndex, Index)) else tensor
    return plain
