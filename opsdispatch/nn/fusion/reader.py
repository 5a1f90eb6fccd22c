"""Reads the call of a conv that attends, with the checks that all such adapters share."""

import copy
from collections.abc import Sequence
from functools import partial
from operator import index
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.layers import child_of, parameter_of
from opsdispatch.core.arguments import autocast_dtype
from opsdispatch.dispatch import requested_backend
from opsdispatch.nn import fast_path
from opsdispatch.nn.fusion.attention import Tensors
from opsdispatch.nn.fusion.backends import why_no_kernels
from opsdispatch.nn.fusion.dropout import NO_CHANCE, keeps_all_edges
from opsdispatch.nn.fusion.loops import with_self_loops
from opsdispatch.nn.fusion.term import (
    Attends,
    Returns,
    Term,
    dtype_in_product,
    read_graph,
    read_linear,
)
from opsdispatch.reference.attention import Form


class Reader:
    """Reads a conv's call piece by piece. After the first reason against fusing it, all is None."""

    def __init__(self, conv: Any, pyg_class: Any, x: Any, edge_index: Any, size: Any) -> None:
        self._conv = conv
        self._like: Any = None
        self.source: Any = None
        self.target: Any = None
        graph = read_graph(conv, pyg_class, x, edge_index, size, node_dims=(0,))
        self.reason = graph if isinstance(graph, str) else ""
        if not isinstance(graph, str):
            self.source, self.target, self._targets, self.edge_index, is_mean = graph
            self.require(not is_mean, "its aggr is the mean")

    def require(self, holds: bool, reason: str) -> None:
        if not (holds or self.reason):
            self.reason = reason

    def linear(self, name: str, x: Any, width: int, takes_bias: bool = True) -> tuple[Any, Any]:
        """The weight and bias of a child that makes rows of that width."""
        if self.reason or x is None:
            return None, None
        found = read_linear(self._conv, name, x)
        if isinstance(found, str):
            self.reason = found
            return None, None
        self.require_alike(name, found[0], (width, found[0].shape[1]))
        self.require(takes_bias or found[1] is None, f"its {name} has a bias")
        return found

    def parameter(self, name: str, *shape: int) -> Any:
        if self.reason or (found := parameter_of(self._conv, name)) is None:
            return None
        self.require_alike(name, found, shape)
        return found

    def edge_features(self, edge_attr: Any, width: int) -> tuple[Any, Any]:
        """As a matrix, and the weight of `lin_edge`."""
        if self.reason or edge_attr is None:
            return None, None
        if fast_path.is_plain_class(edge_attr) and edge_attr.dim() == 1:
            edge_attr = edge_attr[:, None]
        fits = fast_path.is_matrix(edge_attr) and edge_attr.shape[0] == self.edge_index.shape[1]
        self.require(
            fits, "its edge_attr is not a plain matrix of floats, with a row for each edge"
        )
        return edge_attr, self.linear("lin_edge", edge_attr, width, takes_bias=False)[0]

    def term(
        self, form: Form, weight: Tensor, tensors: Tensors, returns: Returns | None = None
    ) -> Term | str:
        """The attention alone, without what the conv adds to it."""
        if self.reason:
            return self.reason
        source, dtype = self.source, dtype_in_product(self.source)
        shape = index(source.shape[1]), index(weight.shape[0])
        if reason := why_refused(form, source.device, dtype, *shape):
            return reason
        graph = source, self.target, self._targets, self.edge_index, None, False
        attention = Attends(form, tensors, returns)
        return Term(*graph, weight, None, None, dtype, dtype, attention=attention)

    def require_alike(self, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
        """All parameters have the first one's dtype, and are beside the features."""
        self.require(fast_path.is_plain_class(tensor), f"its {name} is not a plain tensor")
        if not self.reason:
            self._like = self._like or (tensor.dtype, self.source.device)
            is_alike = tensor.shape == shape and (tensor.dtype, tensor.device) == self._like
            self.require(is_alike, f"its {name} does not match its other parameters")


def why_refused(form: Form, device: torch.device, dtype: torch.dtype, k: int, n: int) -> str:
    """For sources of `k` features and messages of `n`."""
    if not (form.heads > 0 and n > 0 and k > 0 and 0 <= form.dropout <= 1):
        return "it has no heads or no features, or its dropout is no probability"
    return why_no_kernels(requested_backend(None), device, dtype, k, n, form.heads)


def dropout_of(conv: Any) -> float:
    chance = float(conv.dropout) if conv.training else 0.0
    return NO_CHANCE if chance and keeps_all_edges() else chance


def dtype_of_softmax(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """What PyG's softmax makes of such scores. Autocast widens it on some devices."""
    return dtype if autocast_dtype(like) is None else like.new_empty(0, dtype=dtype).exp().dtype


def finish_gat(conv: Any, term: Term, root: Any, bias: Any) -> Term:
    """What GAT and GATv2 have in common: the loops, the heads' mean, the residual and the bias."""
    assert term.weight is not None
    term = term._replace(out_dtype=torch.promote_types(term.dtype, term.weight.dtype))
    if conv.add_self_loops:
        term = with_self_loops(term, conv.fill_value)
    if conv.concat:
        return term._replace(root=root, bias=bias)
    return term._replace(finish=partial(average_heads, conv.heads, term.target, root, bias))


def average_heads(heads: int, target: Any, root: Any, bias: Any, out: Tensor) -> Tensor:
    out = out.unflatten(1, (heads, -1)).mean(1)
    out = out if root is None else out + torch.nn.functional.linear(target, root)
    return out if bias is None else out + bias


def has_child(conv: Any, name: str) -> bool:
    return child_of(conv, name) is not None


def scriptable(conv: Any, ours: type) -> Any:
    """PyG's own layer on the same parameters, since TorchScript inherits no overloads."""
    from opsdispatch.nn.convert import restore  # which imports the layers

    if type(conv) is not ours:
        return conv
    twin: Any = copy.copy(conv)
    twin.inspector = copy.copy(twin.inspector)
    return restore(twin)
