"""Recognises the usual call of a conv in few steps, since a layer may have hundreds of them.

It only ever says yes. Whatever it does not recognise goes through the checks that give reasons.
"""

from typing import Any

import torch_geometric.nn as pyg

from opsdispatch._compat import layers
from opsdispatch._compat.modes import is_any_autocast_enabled, needs_operators
from opsdispatch._compat.tensors import tensor_guard
from opsdispatch.core.arguments import autocast_dtype
from opsdispatch.dispatch import requested_backend, selector
from opsdispatch.nn import fast_path

_AGGREGATIONS = pyg.MeanAggregation, pyg.SumAggregation

# By the conv's `id`, which is only a hint: the guards decide.
_accepted = selector.Memo()


def _settings(source: Any) -> tuple[Any, ...]:
    cast = autocast_dtype(source) if is_any_autocast_enabled() else None
    return requested_backend(None) or selector.default_request(), cast


def remember(conv: Any, term: Any) -> None:
    """Notes that tensors of these kinds have passed the checks. The term has a root."""
    if needs_operators():
        return
    own = [term.source, term.edge_index, term.weight, *[term.bias] * (term.bias is not None)]
    guards = []
    for tensors in own, [term.target, term.root]:  # apart, as a guard takes no tensor twice
        sizes = [list(each.shape) for each in tensors]
        sizes[0][0] = None
        if tensors is own:
            sizes[1][1] = None
        guards.append(tensor_guard(tensors, sizes, [[None] * each.dim() for each in tensors]))
    _accepted.keep(id(conv), (_settings(term.source), term.bias is None, *guards, term.dtype))


def recognise(conv: Any, pyg_class: Any, x: Any, edge_index: Any, lin: Any, root_lin: Any) -> Any:
    """The fields of the call's term, or None."""
    if needs_operators() or (known := _accepted.get(id(conv))) is None:
        return None
    children = layers.unhooked_children(conv, "aggr_module", lin, root_lin)
    if children is None or fast_path.why_overridden(conv, pyg_class):
        return None
    if conv.explain or conv.flow != "source_to_target" or conv.node_dim != -2:
        return None
    (aggr, _), (first, weights), (second, roots) = children
    is_stock = fast_path.STOCK_FORWARDS.get
    for cls in type(aggr), type(first), type(second), pyg_class:
        if cls.forward is not is_stock(cls):
            return None
    if type(aggr) not in _AGGREGATIONS or not (type(first) is type(second) is pyg.Linear):
        return None
    source, target = x if type(x) is tuple and len(x) == 2 else (x, x)
    settings, has_no_bias, guard, root_guard, dtype = known
    try:
        weight, bias, root = weights["weight"], weights["bias"], roots["weight"]
        # torch's guard would abort the process on asking a nested tensor for its strides.
        if source.is_nested or target.is_nested or edge_index.is_nested:
            return None
        if roots["bias"] is not None or (bias is None) != has_no_bias:
            return None
    except (AttributeError, KeyError):
        return None
    own = (source, edge_index, weight) if has_no_bias else (source, edge_index, weight, bias)
    if not (guard(*own) and root_guard(target, root) and settings == _settings(source)):
        return None
    graph = target.shape[0], edge_index, None, type(aggr) is pyg.MeanAggregation
    return source, target, *graph, weight, root, bias, dtype, dtype
