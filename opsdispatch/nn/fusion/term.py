"""What an adapter makes of one call of a conv, and the checks that all adapters share."""

from collections.abc import Callable
from operator import index
from typing import Any, NamedTuple, Union

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric import EdgeIndex
from torch_geometric.typing import OptPairTensor

from opsdispatch._compat.layers import child_of, parameter_of
from opsdispatch._compat.modes import may_be_recomputed
from opsdispatch.core.arguments import autocast_dtype
from opsdispatch.dispatch import requested_backend
from opsdispatch.nn import fast_path
from opsdispatch.nn.fusion.attention import Tensors
from opsdispatch.nn.fusion.backends import why_no_kernels
from opsdispatch.reference.attention import Form

Features = Union[Tensor, OptPairTensor]  # noqa: UP007 (TorchScript needs this spelling)
LINEARS = pyg.Linear, torch.nn.Linear


class Returns(NamedTuple):
    """How a conv returns its attention weights."""

    edge_index: Any
    after_dropout: bool


class Attends(NamedTuple):
    """What makes a term's aggregate an attention."""

    form: Form
    tensors: Tensors
    returns: Returns | None


class Term(NamedTuple):
    """`finish(aggregate(source) @ weight.T + target @ root.T + bias)`, for one edge type."""

    source: Tensor
    target: Tensor | None
    targets: int
    edge_index: Tensor
    edge_weight: Tensor | None
    is_mean: bool
    weight: Tensor | None
    root: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype
    """What it is computed in."""
    out_dtype: torch.dtype
    multiplies_first: bool = False
    """PyG's code does."""
    finish: Callable[[Tensor], Tensor] | None = None
    """The rest of the conv's forward pass. It keeps the term out of a sum over edge types."""
    attention: Attends | None = None
    given_index: Tensor | None = None
    """What `edge_index` was made from, if that is new at each call. The plan lives as long."""

    def reads_target(self) -> bool:
        return self.root is not None or (self.attention is not None and self.target is not None)

    def finished(self, out: Tensor) -> Tensor:
        out = out if out.dtype == self.out_dtype else out.to(self.out_dtype)
        return out if self.finish is None else self.finish(out)


class Adapter(NamedTuple):
    """All that the engine knows of a class of conv."""

    pyg_class: Any
    read: Callable[..., Term | str]
    """Takes the conv and its arguments, and gives its term or why PyG's own code must run."""
    has_own_steps: bool = False
    """Each edge type takes some of torch's operations even when it is fused."""
    multiplies_first: bool = False
    """PyG's code may drop some edges unchecked, and gathers products and not features."""
    attends: bool = False


ADAPTERS: dict[type, Adapter] = {}


def read_graph(
    conv: Any, pyg_class: Any, x: Any, edge_index: Any, size: Any, node_dims: tuple[int, ...]
) -> tuple[Tensor, Any, int, Tensor, bool] | str:
    """The sources, the targets, their number, the edges, and whether it takes their mean."""
    if fast_path.is_exporting():
        return "it is being exported, and the program must load without opsdispatch"
    if not fast_path.has_stock_forward(pyg_class):
        return f"the forward of PyG's {pyg_class.__name__} has been replaced"
    if reason := fast_path.why_propagated(conv, pyg_class, node_dims):
        return reason
    aggr = child_of(conv, "aggr_module")
    if reason := fast_path.why_called("aggr", aggr, pyg.MeanAggregation, pyg.SumAggregation):
        return reason
    if conv.flow != "source_to_target":
        return f"its flow is {conv.flow}"
    source, target = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x)
    if not (fast_path.is_matrix(source) and (target is None or fast_path.is_matrix(target))):
        return "its x is not a plain matrix of floats"
    if reason := fast_path.why_unplanned(edge_index, source.device):
        return reason
    targets = source.shape[0] if target is None else target.shape[0]
    if isinstance(edge_index, EdgeIndex):
        size, edge_index = (edge_index.num_rows, edge_index.num_cols), edge_index.as_tensor()
    if size is not None:
        if target is None and size[1] is not None:
            targets = size[1] if isinstance(size[1], (int, torch.SymInt)) else index(size[1])
        if any(n is not None and n != own for n, own in zip(size, (source.shape[0], targets))):  # noqa: B905
            return "its size does not match its x"
    return source, target, targets, edge_index, type(aggr) is pyg.MeanAggregation


def read_call(
    conv: Any,
    pyg_class: Any,
    x: Any,
    edge_index: Any,
    edge_weight: Any = None,
    size: Any = None,
    lin: str | None = None,
    root_lin: str | None = None,
) -> Term | str:
    """The term of a conv that sums or averages, or why PyG's own code must run.

    `lin` and `root_lin` name the children that multiply the aggregate and the targets. PyG has its
    own results or errors for all that is refused here.
    """
    given = read_graph(conv, pyg_class, x, edge_index, size, node_dims=(0, -2))
    if isinstance(given, str):
        return given
    source, target, targets, edge_index, is_mean = given
    weight = root = bias = None
    if lin is not None:
        found = read_linear(conv, lin, source)
        if isinstance(found, str):
            return found
        weight, bias = found
    if root_lin is not None and target is not None:
        found = read_linear(conv, root_lin, target)
        if isinstance(found, str):
            return found
        root, root_bias = found
        assert weight is not None
        if root_bias is not None or (root.shape[0], root.dtype) != (weight.shape[0], weight.dtype):
            return f"its {root_lin} does not match its {lin}"
    dtype = source.dtype if weight is None else dtype_in_product(source)
    if edge_weight is not None and (reason := _why_unweighted(edge_weight, edge_index, source)):
        return reason
    # `index` makes constants of them, where a compiler would have symbols.
    shape = index(source.shape[1]), None if weight is None else index(weight.shape[0])
    if reason := why_no_kernels(requested_backend(None), source.device, dtype, *shape):
        return reason
    graph = targets, edge_index, edge_weight, is_mean
    return Term(source, target, *graph, weight, root, bias, dtype, dtype)


def dtype_in_product(x: Tensor) -> torch.dtype:
    cast = autocast_dtype(x)
    return x.dtype if cast is None or x.dtype == torch.float64 else cast


def why_not_multiplied(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> str:
    """Why `F.linear` must take these operands, or "" if a grouped product may."""
    if weight.dim() != 2 or x.shape[1] != weight.shape[1] or x.device != weight.device:
        return f"its x does not have the width or the device of its {name}"
    if x.dtype != weight.dtype and dtype_in_product(x) != dtype_in_product(weight):
        return f"its x does not have the dtype of its {name}"
    if bias is not None and not is_bias_for(bias, weight):
        return f"the bias of its {name} does not match the weight"
    return ""


def is_bias_for(bias: Tensor, weight: Tensor) -> bool:
    is_alike = bias.dtype == weight.dtype and bias.device == weight.device
    return is_alike and bias.shape == weight.shape[:1]


def read_linear(conv: Any, name: str, x: Tensor) -> tuple[Tensor, Tensor | None] | str:
    lin = child_of(conv, name)
    reason = fast_path.why_called(name, lin, *LINEARS)
    if reason and type(lin) is pyg.Linear and is_lazy(lin.weight) and _will_run_again():
        lin.initialize_parameters(lin, (x,))
        reason = fast_path.why_called(name, lin, *LINEARS)
    if reason:
        return reason
    weight, bias = parameter_of(lin, "weight"), parameter_of(lin, "bias")
    return why_not_multiplied(name, x, weight, bias) or (weight, bias)


def _will_run_again() -> bool:
    """A checkpoint must take the same path twice, so a lazy first call cannot be PyG's."""
    return not torch.compiler.is_compiling() and may_be_recomputed()


def _why_unweighted(edge_weight: Any, edge_index: Tensor, source: Tensor) -> str:
    if not fast_path.is_plain_class(edge_weight) or edge_weight.device != source.device:
        return "its edge_weight is not a plain tensor on the device of x"
    if edge_weight.dim() not in (1, 2) or edge_weight.numel() != edge_index.shape[1]:
        return "its edge_weight does not have one number for each edge"
    wider = torch.promote_types(edge_weight.dtype, source.dtype)
    if wider != source.dtype and (wider != torch.float32 or autocast_dtype(source) is None):
        return "its edge_weight has a wider dtype than its x"
    return ""
