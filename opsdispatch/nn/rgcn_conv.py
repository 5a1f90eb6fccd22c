"""`RGCNConv` and `FastRGCNConv`: which calls take the fused path, and PyG's own for the rest."""

import contextlib
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Optional, Union

import torch
import torch_geometric
from torch import Tensor
from torch._jit_internal import is_scripting
from torch.jit._trace import is_tracing
from torch_geometric.nn import MeanAggregation, MessagePassing, SumAggregation
from torch_geometric.typing import Adj

from opsdispatch.core.arguments import autocast_dtype
from opsdispatch.core.operator import has_values
from opsdispatch.dispatch import requested_backend
from opsdispatch.nn import fast_path, relational
from opsdispatch.ops.convolution import Convolution, can_fuse

_PygConv, _PygFastConv = torch_geometric.nn.RGCNConv, torch_geometric.nn.FastRGCNConv

# TorchScript needs these spellings.
Features = Union[Optional[Tensor], tuple[Optional[Tensor], Tensor]]  # noqa: UP007, UP045


def _as_pyg_forward(forward: Any) -> Any:
    """A copy under the name it will go by, since TorchScript files a method by its own name."""
    copy = FunctionType(forward.__code__, forward.__globals__, "_pyg_forward", forward.__defaults__)
    copy.__annotations__ = forward.__annotations__
    return copy


class RGCNConv(_PygConv):  # type: ignore[misc, valid-type]
    """PyG's `RGCNConv`, with one product for each distinct (relation, target) pair.

    `forward` also takes `edge_weight`, which scales each edge's message before the aggregation.
    """

    # propagate_type: (x: Tensor, edge_type_ptr: OptTensor)
    # PyG reads the line above to generate a `propagate`. It keeps the one below for explanations;
    # the inherited one may be a generated one, which ignores their masks.
    propagate = MessagePassing.propagate
    _pyg_forward = _as_pyg_forward(_PygConv.forward)

    def forward(
        self,
        x: Features,
        edge_index: Adj,
        edge_type: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        if is_scripting():
            assert edge_weight is None, "edge_weight is not available in TorchScript"
            out: Tensor = self._pyg_forward(x, edge_index, edge_type)
            return out
        return _forward(self, _PygConv, x, edge_index, edge_type, edge_weight)

    def __prepare_scriptable__(self) -> "RGCNConv":
        # PyG's forward scripts only once a call has set this, and a fused call does not.
        self.__dict__.setdefault("_use_segment_matmul_heuristic_output", False)
        return self


class FastRGCNConv(_PygFastConv, RGCNConv):  # type: ignore[misc, valid-type]
    """PyG's `FastRGCNConv`, on the same fused path as `RGCNConv`."""

    # propagate_type: (x: Tensor, edge_type: OptTensor)
    propagate = MessagePassing.propagate
    _pyg_forward = _as_pyg_forward(_PygFastConv.forward)

    def forward(
        self,
        x: Features,
        edge_index: Adj,
        edge_type: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        if is_scripting():
            assert edge_weight is None, "edge_weight is not available in TorchScript"
            out: Tensor = self._pyg_forward(x, edge_index, edge_type)
            return out
        return _forward(self, _PygFastConv, x, edge_index, edge_type, edge_weight)


def _forward(
    layer: Any, pyg_class: Any, x: Any, edge_index: Any, edge_type: Any, edge_weight: Tensor | None
) -> Tensor:
    sources, targets = x if isinstance(x, tuple) else (x, x)
    if sources is None:
        # Not `layer.weight`, which would run a parametrization once more than PyG does.
        device = (edge_index if isinstance(edge_index, Tensor) else layer.weight).device
        sources = torch.arange(layer.in_channels_l, device=device)
        targets = targets if isinstance(x, tuple) else sources
    _check(layer, edge_index, edge_type, edge_weight)
    mean = _is_mean(layer, pyg_class)
    if mean is None or not _suits(layer, sources, targets, edge_index, edge_type):
        if edge_weight is not None:
            x, edge_index = _a_source_for_each_edge(
                layer, sources, targets, edge_index, edge_weight
            )
        with _without_pyg_lib():
            result: Tensor = layer._pyg_forward(x, edge_index, edge_type)
        return result

    if pyg_class is _PygFastConv and not sources.is_floating_point():
        sources = torch.arange(sources.shape[0], device=sources.device)  # it ignores the ids
    edges = fast_path.unwrapped(edge_index), fast_path.unwrapped(edge_type)
    weight, root, bias = relational.relation_weights(layer), layer.root, layer.bias
    # PyG's RGCNConv sums into zeros of the default dtype.
    floor = torch.get_default_dtype() if pyg_class is _PygConv else weight.dtype
    operands = sources, weight, root, bias
    is_plain = edge_weight is None and sources is targets
    fuses = is_plain and floor.itemsize <= weight.dtype.itemsize and can_fuse(*operands)
    fuses = fuses and has_values(edges[0])
    pairs = relational.plan(layer, sources, targets.shape[0], weight, *edges, loops=fuses)
    if fuses:
        fused: Tensor = Convolution.apply(*operands, pairs, mean, requested_backend(None))
        return fused

    out = relational.convolve(sources, weight, pairs, mean, edge_weight)
    if pyg_class is _PygConv:
        out = out.to(torch.promote_types(out.dtype, floor))
    elif mean and autocast_dtype(out) is not None:
        # It divides by the counts, which autocast does in float32 on some devices.
        out = out.to(out.new_empty(0).reciprocal().dtype)
    if root is not None:
        out = out + (targets @ root if targets.is_floating_point() else root[targets])
    return out if bias is None else out + bias


def _check(layer: Any, edge_index: Any, edge_type: Any, edge_weight: Any) -> None:
    name = type(layer).__name__
    if edge_weight is not None:
        if not (fast_path.is_dense(edge_weight) and fast_path.is_dense(edge_index)):
            raise TypeError(f"{name}: edge_weight and its edge_index must be dense tensors")
        if edge_weight.device != edge_index.device:
            raise ValueError(
                f"{name}: edge_weight must be on the device of edge_index, {edge_index.device}, "
                f"got {edge_weight.device}"
            )
    if is_tracing() or not fast_path.is_integer_tensor(edge_index, 2):
        return
    for argument, value in ("edge_type", edge_type), ("edge_weight", edge_weight):
        if isinstance(value, Tensor) and value.shape != edge_index.shape[1:]:
            raise ValueError(
                f"{name}: {argument} must be [{edge_index.shape[1]}], one for each edge, "
                f"got {list(value.shape)}"
            )


def _is_mean(layer: Any, pyg_class: Any) -> bool | None:
    """Whether the layer takes the mean or the sum; None if it may do anything else."""
    if not fast_path.passes_messages_plainly(layer, pyg_class):
        return None
    if pyg_class is _PygFastConv:
        return layer.aggr == "mean" if layer.aggr in ("add", "sum", "mean") else None
    if not fast_path.is_untouched(layer.aggr_module, MeanAggregation, SumAggregation):
        return None
    return isinstance(layer.aggr_module, MeanAggregation)


def _suits(layer: Any, sources: Any, targets: Any, edge_index: Any, edge_type: Any) -> bool:
    """Whether the inputs are of the plain kinds. PyG has its own results or errors for the rest."""
    if not (
        fast_path.is_dense(sources)
        and fast_path.is_dense(targets)
        and fast_path.is_edge_index(edge_index, sources.device)
    ):
        return False
    if sources.is_floating_point():
        has_features = sources.dim() == 2 and targets.is_floating_point()
        plain = has_features and sources.shape[1] == layer.in_channels_l
    else:
        has_ids = sources.dtype in (torch.int64, torch.int32) and sources.dim() == 1
        plain = has_ids and not targets.is_floating_point() and layer.num_blocks is None
    return (
        plain
        and (layer.flow == "source_to_target" or sources is targets)
        and fast_path.is_integer_tensor(edge_type, 1)
        and sources.device == edge_type.device
    )


def _a_source_for_each_edge(
    layer: Any, sources: Tensor, targets: Tensor, edge_index: Tensor, edge_weight: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """An unweighted bipartite graph that sends the weighted messages."""
    if not sources.is_floating_point() or layer.flow != "source_to_target":
        raise ValueError(
            f"{type(layer).__name__}: with featureless input or flow='target_to_source', "
            "edge_weight needs a mean or sum with no hooks, masks or overridden steps"
        )
    starts, ends = fast_path.unwrapped(edge_index)
    messages = sources.index_select(0, starts) * edge_weight.to(sources.dtype)[:, None]
    return (messages, targets), torch.stack([torch.arange(ends.shape[0], device=ends.device), ends])


_pyg_lib_lock = threading.RLock()


@contextlib.contextmanager
def _without_pyg_lib() -> Iterator[None]:
    """On pyg-lib, PyG aggregates over all relations at once, which is wrong for all but the sum."""
    if not torch_geometric.typing.WITH_SEGMM or torch.compiler.is_compiling():
        yield
        return
    with _pyg_lib_lock:  # the setting is the whole process's
        setting = torch_geometric.backend.use_segment_matmul
        torch_geometric.backend.use_segment_matmul = False
        try:
            yield
        finally:
            torch_geometric.backend.use_segment_matmul = setting
