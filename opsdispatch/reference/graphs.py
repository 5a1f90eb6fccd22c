"""Checking a graph's edges, and sorting them into its plan."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from opsdispatch.plugin import Device, Fault, Problem, Run
from opsdispatch.reference.plans import report


def build_check_edges(problem: Problem, device: Device) -> Run:
    return functools.partial(_check_edges, "compare" in problem.flags)


def _check_edges(
    compares: bool,
    sources: Tensor,
    targets: Tensor,
    types: Tensor | None,
    changed: Tensor,
    edge_indices: Sequence[Tensor],
    edge_type: Tensor | None,
    spans: Sequence[int],
    count: int,
    fault: Tensor | None,
    site: int,
) -> None:
    if not compares:
        changed.zero_()
    start = 0
    for place, edges in enumerate(edge_indices):
        columns = slice(start, start := start + edges.shape[1])
        kinds = torch.full_like(edges[0], place) if edge_type is None else edge_type[columns]
        given = torch.stack([edges[0], edges[1], kinds], 1)
        span = spans[4 * place : 4 * place + 4]
        firsts, bounds = given.new_tensor([[*span[::2], 0], [*span[1::2], count]])
        is_bad = (given < 0) | (given >= bounds)
        copies = (given + firsts).masked_fill(is_bad, -1)
        for out, copy in zip((sources, targets, types), copies.T, strict=True):
            if out is not None and compares:
                changed.masked_fill_((out[columns] != copy).any(), 1)
            elif out is not None:
                out[columns] = copy
        if fault is not None and not compares and is_bad.any():
            column, field = is_bad.nonzero()[0].tolist()
            position = 3 * (len(edge_indices) * column + place) + field
            report(
                fault, site, Fault.RANGE, position, int(given[column, field]), int(bounds[field])
            )


def _write_sorted(out: Tensor | None, values: Tensor | None, order: Tensor, lost: Tensor) -> None:
    if out is not None and values is not None:
        out.view(-1).copy_(values.view(-1)[order].masked_fill(lost, 0))


def coo_to_csr(
    ptr: Tensor,
    order: Tensor,
    owner: Tensor,
    index: Tensor | None,
    sorted_values: Tensor | None,
    spoiled: Tensor | None,
    rows: Tensor,
    columns: Tensor | None,
    values: Tensor | None,
    limit: Tensor | None,
) -> None:
    count, is_left_out = len(ptr) - 1, rows < 0
    if limit is not None:
        is_left_out |= torch.arange(len(rows), device=rows.device) >= limit[0]
    is_spoiling = torch.zeros_like(is_left_out) if columns is None else (columns < 0) & ~is_left_out
    if spoiled is not None:
        marks = spoiled.new_zeros(count + 1)
        spoiled.copy_(marks.index_fill_(0, rows.long().masked_fill(~is_spoiling, count), True)[:-1])
    keys, places = rows.masked_fill(is_left_out | is_spoiling, count).sort(stable=True)
    order.copy_(places)
    ptr.copy_(torch.searchsorted(keys, torch.arange(count + 1, device=keys.device)))
    for out, given in (owner, rows), (index, columns), (sorted_values, values):
        _write_sorted(out, given, places, keys == count)


def group_pairs(
    type_ptr: Tensor,
    pair_ptr: Tensor,
    pair_target: Tensor,
    unit_ptr: Tensor,
    order: Tensor,
    edge_pair: Tensor,
    edge_source: Tensor,
    inverse_degree: Tensor,
    counts: Tensor,
    types: Tensor,
    targets: Tensor,
    sources: Tensor,
    target_count: int,
) -> None:
    type_count, is_left_out = len(type_ptr) - 1, (types < 0) | (targets < 0) | (sources < 0)
    keys = (types.long() * target_count + targets).masked_fill(
        is_left_out, type_count * target_count
    )
    keys, places = keys.sort(stable=True)
    kept = len(keys) - int(is_left_out.sum())
    distinct, pair, degrees = keys[:kept].unique_consecutive(
        return_inverse=True, return_counts=True
    )
    pairs, starts = len(distinct), torch.arange(type_count + 1, device=keys.device) * target_count
    type_ptr.copy_(torch.searchsorted(distinct, starts))
    pair_ptr.fill_(kept)[:pairs] = degrees.cumsum(0) - degrees
    pair_target.zero_()[:pairs] = distinct % max(target_count, 1)
    unit_ptr.copy_(torch.arange(len(unit_ptr), device=keys.device).clamp(max=pairs))
    order.copy_(places)
    edge_pair.zero_()[:kept] = pair
    edge_source.zero_()[:kept] = sources[places[:kept]]
    inverse_degree.view(-1).zero_()[:kept] = degrees.to(inverse_degree.dtype).reciprocal()[pair]
    counts.copy_(counts.new_tensor([pairs, kept]))
