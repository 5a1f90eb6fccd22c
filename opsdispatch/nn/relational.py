"""The R-GCN convolution by pairs: sum each (relation, target) pair's sources, then multiply."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.core import arguments
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.matmul.ragged import checked_product
from opsdispatch.ops.sparse.functions import segment_sum
from opsdispatch.ops.sparse.products import weighted_sum
from opsdispatch.plans.checks import check_index, one_segment
from opsdispatch.plans.pairs import Pairs, find_pairs
from opsdispatch.plugin import sum_dtype


def plan(
    layer: Any,
    sources: Tensor,
    targets: int,
    weight: Tensor,
    edge_index: Tensor,
    edge_type: Tensor,
    loops: bool,
) -> Pairs:
    """The (relation, target) pairs. `sources` holds features, or ids for a featureless layer."""
    arguments.begin_call()
    forwards = layer.flow == "source_to_target"
    nodes = [sources.shape[0], targets] if forwards else [targets, sources.shape[0]]
    return find_pairs(
        type(layer).__name__,
        [edge_index],
        edge_type,
        types=layer.num_relations,
        nodes=nodes,
        spans=[0, nodes[0], 0, nodes[1]],
        near_row=1 if forwards else 0,
        dtype=sum_dtype((sources if sources.is_floating_point() else weight).dtype),
        loops=loops,
    )


def relation_weights(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    if layer.num_bases is not None:
        weight = (layer.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
    return weight


def convolve(
    sources: Tensor, weight: Tensor, pairs: Pairs, mean: bool, edge_weight: Tensor | None
) -> Tensor:
    """The messages that each target gets."""
    backend = requested_backend(None)
    scale = pairs.edge_share if mean else None
    if edge_weight is not None:
        given = edge_weight.to(pairs.edge_share.dtype).index_select(0, pairs.edge_order)[:, None]
        scale = given if scale is None else given * scale

    if sources.is_floating_point():
        sums = weighted_sum(sources, scale, pairs.far_to_pairs(), backend)
        messages = multiply_pairs(sums, weight, pairs, backend)
    else:
        messages = _look_up(sources, weight, pairs, scale)
    return weighted_sum(messages, None, pairs.pairs_to_near(), backend)


def multiply_pairs(rows: Tensor, weight: Tensor, pairs: Pairs, backend: str) -> Tensor:
    """Each pair's row times its type's weight: `[types, K, N]`, or blocks `[types, B, K, N]`."""
    dtype = arguments.autocast_dtype(rows)
    rows, weight = arguments.autocast(rows, dtype), arguments.autocast(weight, dtype)
    if weight.dim() == 3:
        return checked_product(rows, weight, pairs.type_ptr, None, backend)
    types, blocks, k, n = weight.shape
    ptr, order = pairs.by_type_and_part(blocks, types)
    parts = rows.view(rows.shape[0] * blocks, k)
    out = checked_product(parts, weight.flatten(0, 1), ptr, order, backend)
    return out.view(rows.shape[0], blocks * n)


def _look_up(ids: Tensor, weight: Tensor, pairs: Pairs, scale: Tensor | None) -> Tensor:
    known = weight.shape[1]
    ids = torch.where((ids < 0) & (ids >= -known), ids.long() + known, ids)  # as indexing does
    whole = one_segment(ids.shape[0], ids.device)
    check_index(ids, whole, known, "RGCNConv:x")  # for its message; the sum checks again
    ids = ids[pairs.edge_far]
    rows = ids + known * pairs.pair_type[pairs.edge_pair]
    # An id that is out of range must not pass for one of the next relation.
    rows = torch.where((ids < 0) | (ids >= known), -1, rows)
    return segment_sum(
        weight.flatten(0, 1), pairs.pair_ptr, rows, None if scale is None else scale[:, 0]
    )
