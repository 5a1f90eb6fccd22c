"""Launches the kernels that build a graph's plan."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from opsdispatch.backends.cuda import tuning
from opsdispatch.backends.cuda.ops.plans import REPORTER
from opsdispatch.backends.cuda.ops.tiling import at_least, at_most, ceil_div
from opsdispatch.backends.cuda.runtime.compiler import Source, Variant
from opsdispatch.backends.cuda.runtime.gpu import Gpu, open_gpu
from opsdispatch.backends.cuda.runtime.launches import Fields, join, workspace
from opsdispatch.backends.cuda.runtime.structs import BOOL, I64, INT, Array, Struct, addresses
from opsdispatch.plugin import Device, Kernel, Problem, Run

_CHECK_THREADS = 256
_SORT_THREADS = 1024
_DIGIT_BITS = 9
_TABLES = {"check_few_edges": 16, "check_many_edges": 496}  # arguments end at 32 KB
_C_TYPES = {torch.int32: ("int", "unsigned"), torch.int64: ("i64", "u64")}

_SPAN = "first_source", "sources", "first_target", "targets"
_EDGE_INDEX = Struct(
    "EdgeIndex",
    **addresses("data"),
    **dict.fromkeys(["row_stride", "column_stride", "first_edge", *_SPAN], I64),
)
_SORTER = Struct("Sorter", **addresses("keys spare_keys order spare_order counts"))
_SOURCE = Source(
    "plans/graphs.cu",
    **{
        name: Struct(
            f"CheckArguments<{length}>",
            **addresses("sources targets types changed edge_type"),
            reporter=REPORTER,
            end=I64,
            types_allowed=I64,
            first_place=INT,
            places=INT,
            count=INT,
            compares=BOOL,
            table=Array(_EDGE_INDEX, length),
        )
        for name, length in _TABLES.items()
    },
    coo_to_csr=Struct(
        "CsrArguments",
        **addresses("ptr owner index sorted_values spoiled rows columns values limit"),
        sorter=_SORTER,
        entries=I64,
        row_count=I64,
        is_double=BOOL,
    ),
    group_pairs=Struct(
        "PairArguments",
        **addresses("type_ptr pair_ptr pair_target unit_ptr edge_pair edge_source"),
        **addresses("inverse_degree counts types targets sources"),
        sorter=_SORTER,
        edges=I64,
        type_count=I64,
        target_count=I64,
        room=I64,
        is_double=BOOL,
    ),
)


def variant(dtype: torch.dtype) -> Variant:
    (index, count), (few, many) = _C_TYPES[dtype], _TABLES.values()
    sizes = {"THREADS": _SORT_THREADS, "DIGIT_BITS": _DIGIT_BITS, "FEW": few, "MANY": many}
    return _SOURCE.variant(INDEX=index, COUNT=count, **sizes)


def _build_check(problem: Problem, device: Device) -> Run:
    few, many = _TABLES
    name = few if problem.segments <= _TABLES[few] else many
    kernel = open_gpu(device.index).function(variant(problem.dtype), name, overlaps=True)

    def run(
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
        firsts = list(itertools.accumulate((each.shape[1] for each in edge_indices), initial=0))
        entries = [
            {"data": each, "row_stride": each.stride()[0], "column_stride": each.stride()[1]}
            | {"first_edge": firsts[place]}
            | dict(zip(_SPAN, spans[4 * place : 4 * place + 4], strict=True))
            for place, each in enumerate(edge_indices)
        ]
        for first in range(0, max(len(entries), 1), _TABLES[name]):
            table = entries[first : first + _TABLES[name]]
            end = firsts[first + len(table)]
            fields = dict(
                sources=sources,
                targets=targets,
                types=types,
                changed=changed,
                edge_type=edge_type,
                reporter=dict(fault=fault, site=site),
                end=end,
                types_allowed=count,
                first_place=first,
                places=len(entries),
                count=len(table),
                compares="compare" in problem.flags,
                table=table,
            )
            blocks = at_least(ceil_div(end - firsts[first], _CHECK_THREADS), 1)
            kernel.launch(blocks, _CHECK_THREADS, 0, fields)

    return run


def _sorter(gpu: Gpu, order: Tensor, offsets: int) -> tuple[int, Fields]:
    """The blocks of a sort that also writes so many offsets, and its workspace."""
    length, most = order.shape[0], min(gpu.chip.multiprocessors, _SORT_THREADS)
    blocks = at_most((length + offsets) // tuning.SORTED_KEYS_PER_BLOCK + 1, most)
    start = workspace(order, 3 * length + (blocks << _DIGIT_BITS), order.dtype)
    step = length * order.element_size()
    rest = {
        name: start.data_ptr() + place * step
        for place, name in enumerate(["spare_keys", "spare_order", "counts"], 1)
    }
    return blocks, {"keys": start, "order": order, **rest}


def _build_csr(problem: Problem, device: Device) -> Run:
    gpu = open_gpu(device.index)
    kernel = gpu.function(variant(problem.dtype), "coo_to_csr", cooperates=True)

    def run(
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
        blocks, sorter = _sorter(gpu, order, ptr.shape[0])
        fields = dict(
            ptr=ptr,
            owner=owner,
            index=index,
            sorted_values=sorted_values,
            spoiled=spoiled,
            rows=rows,
            columns=columns,
            values=values,
            limit=limit,
            sorter=sorter,
            entries=order.shape[0],
            row_count=ptr.shape[0] - 1,
            is_double="double" in problem.flags,
        )
        kernel.launch(blocks, _SORT_THREADS, 0, fields)

    return run


def _build_pairs(problem: Problem, device: Device) -> Run:
    gpu = open_gpu(device.index)
    kernel = gpu.function(variant(problem.dtype), "group_pairs", cooperates=True)

    def run(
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
        blocks, sorter = _sorter(gpu, order, type_ptr.shape[0])
        fields = dict(
            type_ptr=type_ptr,
            pair_ptr=pair_ptr,
            pair_target=pair_target,
            unit_ptr=unit_ptr,
            edge_pair=edge_pair,
            edge_source=edge_source,
            inverse_degree=inverse_degree,
            counts=counts,
            types=types,
            targets=targets,
            sources=sources,
            sorter=sorter,
            edges=order.shape[0],
            type_count=type_ptr.shape[0] - 1,
            target_count=target_count,
            room=pair_target.shape[0],
            is_double="double" in problem.flags,
        )
        kernel.launch(blocks, _SORT_THREADS, 0, fields)

    return run


KERNELS = [
    Kernel(
        op=op, name=name, rank=80, features=["sm70"], dtypes=tuple(_C_TYPES), build=build, join=join
    )
    for op, name, build in [
        ("check_edges", "grid", _build_check),
        ("coo_to_csr", "radix", _build_csr),
        ("group_pairs", "radix", _build_pairs),
    ]
]
