"""The terms that the layer's program cannot take, each on the functions of one graph."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from opsdispatch._compat import modes
from opsdispatch.dispatch import requested_backend
from opsdispatch.nn.fusion.term import Term
from opsdispatch.ops import edge_sum
from opsdispatch.ops.attention.functions import attend_in_steps
from opsdispatch.plans.bounds import begin_call
from opsdispatch.plans.edges import read_edges
from opsdispatch.plugin import sum_dtype
from opsdispatch.reference.attention import Operands


def runs_apart(term: Term) -> bool:
    """Whether it returns its attention weights, or its edges' weights may need a derivative."""
    weight = term.edge_weight
    if weight is None:
        return term.attention is not None and term.attention.returns is not None
    is_needed = weight.requires_grad and torch.is_grad_enabled()
    return is_needed or modes.is_transforming() or modes.in_forward_mode()


def run_apart(layer: str, term: Term) -> Any:
    if term.attention is None:
        return term.finished(_with_own_part(term, _summed(term)))
    out, weights = _attended(layer, term)
    edge_index = term.attention.returns.edge_index  # type: ignore[union-attr]
    return term.finished(_with_own_part(term, out)), (edge_index, weights.to(term.out_dtype))


def _summed(term: Term) -> Tensor:
    x, weight = term.source, term.weight
    if weight is not None and term.multiplies_first:
        x, weight = linear(x, weight), None
    scale = None if term.edge_weight is None else term.edge_weight.to(sum_dtype(x.dtype)).flatten()
    reduce = "mean" if term.is_mean else "sum"
    out = edge_sum(x, term.edge_index, scale, reduce=reduce, num_targets=term.targets)
    return out if weight is None else linear(out, weight)


def _attended(layer: str, term: Any) -> tuple[Tensor, Tensor]:
    """The sums, and the weights in the order of the edges."""
    form, own, (_, after_dropout) = term.attention
    value = linear(term.source, term.weight, own.value_bias)
    query = key = vector = bias = edge = None
    if own.query_weight is not None:
        query = linear(term.target, own.query_weight, own.query_bias)
    if own.edge_attr is not None:
        edge = linear(own.edge_attr, own.edge_weight)
    if form.score == "dot":
        key = linear(term.source, own.key_weight, own.key_bias)
    elif form.score == "gatv2":
        vector = own.source_vector
    else:
        key = _against(value, own.source_vector)
        zeros = key.new_zeros(term.targets, form.heads)
        query = zeros if query is None else _against(query, own.target_vector)
        bias, edge = None if edge is None else _against(edge, own.edge_vector), None
    begin_call()
    edges = read_edges(layer, term.edge_index, (term.source.shape[0], term.targets), value.device)
    operands = Operands(query, key, value, vector, bias, edge)
    out, attention, pattern = attend_in_steps(edges, form, operands, requested_backend(None))
    return out, pattern.add("edge", attention.dropped if after_dropout else attention.weights)


def _against(rows: Tensor, vector: Tensor) -> Tensor:
    return torch.sum(rows.unflatten(1, vector.shape[1:]) * vector, 2)


def _with_own_part(term: Term, out: Tensor) -> Tensor:
    out = out if term.root is None else out + linear(term.target, term.root)  # type: ignore[arg-type]
    return out if term.bias is None else out + term.bias.to(out.dtype)
