"""Checking a graph's edges, and sorting them into its plan; see kernels/plans/."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import extension
from opsdispatch.plugin import Device, Problem, Run

DTYPES = (torch.int32, torch.int64)


def bind_check_edges(problem: Problem, device: Device) -> Run:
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
    """Passes a table with one `struct edge_index` for each edge index."""
    table = []
    end = 0
    for place, edges in enumerate(edge_indices):
        start, end = end, end + edges.shape[1]
        table.append((edges, edges.stride(), start, end, spans[4 * place : 4 * place + 4]))
    extension().check_edges(
        torch.get_num_threads(),
        sources,
        targets,
        types,
        changed,
        table,
        edge_type,
        len(edge_indices),
        end,
        count,
        sources.dtype == torch.int64,
        compares,
        fault,
        site,
    )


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
    extension().coo_to_csr(
        torch.get_num_threads(),
        ptr,
        order,
        owner,
        index,
        sorted_values,
        spoiled,
        rows,
        columns,
        values,
        limit,
        rows.numel(),
        ptr.numel() - 1,
        rows.dtype == torch.int64,
        values is not None and values.dtype == torch.float64,
    )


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
    extension().group_pairs(
        torch.get_num_threads(),
        type_ptr,
        pair_ptr,
        pair_target,
        unit_ptr,
        order,
        edge_pair,
        edge_source,
        inverse_degree,
        counts,
        types,
        targets,
        sources,
        types.numel(),
        pair_target.numel(),
        type_ptr.numel() - 1,
        target_count,
        types.dtype == torch.int64,
        inverse_degree.dtype == torch.float64,
    )
