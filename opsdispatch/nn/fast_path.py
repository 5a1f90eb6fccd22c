"""Why a fused forward pass would skip something that the user put in PyG's way, if it would."""

from types import FunctionType, MethodType
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Parameter
from torch_geometric import EdgeIndex, Index
from torch_geometric.nn import MessagePassing

from opsdispatch._compat import layers
from opsdispatch._compat.modes import is_batched, is_traced, is_tracing, is_transforming
from opsdispatch.plugin import FLOAT_DTYPES

_BLIND = "this release of torch or PyG hides its hooks; see `opsdispatch info`"
_PLAIN = Tensor, Parameter
_PLAIN_OR_NONE = Parameter, type(None), Tensor
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _stock(cls: Any, name: str) -> Any:
    """The library's own method, or None if it has been patched already."""
    method = getattr(cls, name, None)
    module = getattr(method, "__globals__", {}).get("__name__", "")
    return method if module.startswith(("torch_geometric.", "torch.nn.")) else None


def _steps(pyg_class: Any, *more: str) -> tuple[tuple[str, Any], ...]:
    """The methods that a fused pass stands for."""
    names = "message", "aggregate", "update", *more
    return tuple((name, _stock(pyg_class, name)) for name in names)


_UPDATE_EDGES = "GATConv", "GATv2Conv"
STOCK_FORWARDS = {
    cls: _stock(cls, "forward")
    for cls in (
        *(torch.nn.Linear, pyg.Linear, pyg.SumAggregation, pyg.MeanAggregation),
        *(pyg.SAGEConv, pyg.GraphConv, pyg.GCNConv, pyg.GINConv, pyg.HeteroConv),
        *(pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv, pyg.HANConv, pyg.RGATConv),
    )
}
_STOCK_STEPS = {
    **{
        name: _steps(getattr(pyg, name))
        for name in ("RGCNConv", "FastRGCNConv", "SAGEConv", "GCNConv", "GINConv")
    },
    **{name: _steps(getattr(pyg, name)) for name in ("TransformerConv", "HANConv", "RGATConv")},
    **{name: _steps(getattr(pyg, name), "edge_update") for name in _UPDATE_EDGES},
    "GraphConv": _steps(pyg.GraphConv, "message_and_aggregate"),
    "HGTConv": _steps(pyg.HGTConv, *layers.HGT_STEPS),
}


def as_pyg_forward(forward: Any) -> Any:
    """A copy under the name it will go by, since TorchScript files a method by its own name."""
    parts = "_pyg_forward", forward.__defaults__, forward.__closure__
    copy = FunctionType(forward.__code__, forward.__globals__, *parts)
    copy.__annotations__ = forward.__annotations__
    return copy


def has_stock_forward(cls: Any) -> bool:
    return cls not in STOCK_FORWARDS or cls.forward is STOCK_FORWARDS[cls]


def why_called(name: str, module: Any, *types: type) -> str:
    """Why a child must be called, or "" if that would only run one of the types' `forward`."""
    if type(module) not in types:
        return f"its {name} is a {type(module).__name__}"
    if not layers.CAN_INSPECT:
        return _BLIND
    # Before the hooks, since a lazy module has one of its own.
    for each in layers.own_parameters(module):
        if type(each) not in _PLAIN_OR_NONE and not torch.compiler.is_compiling():
            return f"its {name} has lazy or sharded parameters"
    if layers.has_hooks(module):
        return f"its {name} has a hook, or there is a global one"
    if "forward" in module.__dict__ or not has_stock_forward(type(module)):
        return f"the forward of its {name} has been replaced"
    return ""


def why_called_itself(conv: Any) -> str:
    """Why a wrapper must call the conv, or "" if that would only run its class's `forward`."""
    if layers.has_hooks(conv):
        return "it has a hook, or there is a global one" if layers.CAN_INSPECT else _BLIND
    return "its forward has been replaced" if "forward" in conv.__dict__ else ""


def is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Up to torch 2.11, the compiler would answer that it is always exporting. Now it makes the call.
torch.compiler.assume_constant_result(is_exporting)


def is_exporting_to_onnx() -> bool:
    """ONNX has no functions for our operators, so PyG's own code must run."""
    return is_traced() and torch.onnx.is_in_onnx_export()


def why_propagated(
    layer: Any, pyg_class: Any, node_dims: tuple[int, ...] = (0,), takes_mask: bool = False
) -> str:
    """Why `propagate` must run, or "" if it would run the steps of PyG's own layer and no more."""
    if layer.explain and not takes_mask:
        return "it has an explanation mask"
    if layer.node_dim not in node_dims:
        return f"its node_dim is {layer.node_dim}"
    if layers.has_message_hooks(layer):
        return "it has a message, aggregate or propagate hook" if layers.CAN_INSPECT else _BLIND
    if pyg_class.__name__ in _UPDATE_EDGES and (reason := _why_edges_updated(layer)):
        return reason
    return why_overridden(layer, pyg_class)


def _why_edges_updated(layer: Any) -> str:
    if layers.has_edge_hooks(layer):
        return "it has an edge_update hook" if layers.CAN_INSPECT_EDGES else _BLIND
    cls = type(layer)
    is_stock = cls.edge_updater is MessagePassing.edge_updater or layers.has_generated_updater(cls)
    if is_stock and "edge_updater" not in layer.__dict__:
        return ""
    return "its edge_updater has been overridden"


def why_overridden(layer: Any, pyg_class: Any) -> str:
    cls, own = type(layer), layer.__dict__
    for name, stock in _STOCK_STEPS[pyg_class.__name__]:
        if name in own or getattr(cls, name) is not stock:
            return f"its {name} has been overridden"
    propagate = _function_of(own["propagate"]) if "propagate" in own else cls.propagate
    if (
        layers.is_generated(propagate, cls)
        or propagate is MessagePassing.propagate
        or layers.is_generated(propagate, pyg_class)  # bound before `accelerate`
    ):
        return ""
    return "its propagate has been overridden"


def _function_of(method: Any) -> Any:
    """Not by `getattr`, to which torch 2.11's compiler gives the default."""
    return method.__func__ if isinstance(method, MethodType) else None


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def is_plain_class(value: Any) -> bool:
    """Whether it is a dense tensor, and no subclass that could give operations another meaning."""
    if type(value) not in _PLAIN and not (torch.compiler.is_compiling() and is_dense(value)):
        return False
    return bool(value.layout == torch.strided and not value.is_nested)


def is_matrix(value: Any) -> bool:
    return is_plain_class(value) and value.dim() == 2 and value.dtype in FLOAT_DTYPES


def is_integer_tensor(value: Any, dims: int) -> bool:
    return is_dense(value) and value.dim() == dims and value.dtype in _INTEGERS


def why_unplanned(edge_index: Any, device: torch.device) -> str:
    """Why no plan can be built for it, or "" if one can."""
    if is_traced() and (is_tracing() or is_exporting_to_onnx()):
        return "it is being traced or exported to ONNX"
    if not is_integer_tensor(edge_index, 2) or edge_index.shape[0] != 2:
        return "its edges are not a dense [2, E] tensor of integers"
    if edge_index.is_meta or edge_index.device != device:
        return f"its edges are on {edge_index.device}"
    if is_transforming() and not torch.compiler.is_compiling() and is_batched(edge_index):
        return "vmap gives it a graph for each sample"
    return ""


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor within one of PyG's."""
    plain: Tensor = tensor.as_tensor() if isinstance(tensor, (EdgeIndex, Index)) else tensor
    return plain
