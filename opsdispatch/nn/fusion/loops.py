"""GAT's self-loops, which take the place of any that were given."""

import math
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import scatter

from opsdispatch._compat.modes import is_eager
from opsdispatch.nn.fusion.term import Attends, Term
from opsdispatch.plans.checks import is_capturing
from opsdispatch.plugin import sum_dtype
from opsdispatch.reference.products import widened


def with_self_loops(term: Term, fill_value: Any) -> Term:
    """Where no size may depend on the edges, the given loops stay, with a score of `-inf`."""
    assert term.attention is not None
    form, own, returns = term.attention
    edge_index, edge_attr, mask = term.edge_index.long(), own.edge_attr, None
    sources, targets = edge_index
    nodes = min(term.source.shape[0], term.targets)
    is_looped = (targets >= 0) & (targets < nodes)  # a bad index stays, for the plan to report
    is_loop = (sources == targets) & is_looped
    if edge_attr is not None:
        owners = targets.masked_fill(is_loop | ~is_looped, nodes)
        loop_attr = _loop_attr(edge_attr, owners, nodes, fill_value)
    can_mask = returns is None and (form.score != "additive" or form.slope > 0)
    if can_mask and not (is_eager(edge_index) and not is_capturing(edge_index)):
        mask = edge_index.new_zeros(is_loop.shape, dtype=sum_dtype(term.dtype))
        mask = torch.nn.functional.pad(mask.masked_fill(is_loop, -math.inf), (0, nodes))
        mask = mask[:, None].repeat(1, form.heads)
        # A NaN there would outweigh the mask.
        edge_attr = None if edge_attr is None else edge_attr.masked_fill(is_loop[:, None], 0)
    elif not (is_eager(edge_index) and edge_index.is_cpu) or is_loop.any():
        kept = (~is_loop).nonzero().squeeze(1)
        edge_index = edge_index.index_select(1, kept)
        edge_attr = None if edge_attr is None else edge_attr.index_select(0, kept)
    loops = torch.arange(nodes, device=edge_index.device).expand(2, nodes)
    edge_index = torch.cat([edge_index, loops], 1)
    edge_attr = None if edge_attr is None else torch.cat([edge_attr, loop_attr])
    if returns is not None:
        is_wrapped, size = (
            isinstance(returns.edge_index, EdgeIndex),
            (len(term.source), term.targets),
        )
        returned = EdgeIndex(edge_index, sparse_size=size) if is_wrapped else edge_index
        returns = returns._replace(edge_index=returned)
    attention = Attends(form, own._replace(edge_attr=edge_attr, mask=mask), returns)
    return term._replace(edge_index=edge_index, given_index=term.edge_index, attention=attention)


def _loop_attr(edge_attr: Tensor, owners: Tensor, nodes: int, fill_value: Any) -> Tensor:
    if isinstance(fill_value, str):
        reduced: Tensor = scatter(widened(edge_attr), owners, 0, nodes + 1, fill_value)
        return reduced[:nodes].to(edge_attr.dtype)
    shape = nodes, edge_attr.shape[1]
    if isinstance(fill_value, Tensor):
        return fill_value.to(edge_attr.device, edge_attr.dtype).expand(shape)
    return edge_attr.new_full(shape, 1 if fill_value is None else fill_value)
