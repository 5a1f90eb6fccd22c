"""Launches the kernels that check offsets and group by key."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opsdispatch.backends.cuda.ops.tiling import WARP_SIZE, ceil_div
from opsdispatch.backends.cuda.runtime.compiler import Variant
from opsdispatch.backends.cuda.runtime.gpu import address, open_gpu
from opsdispatch.plugin import Device, Kernel, Problem, Run

VARIANT = Variant("plans/plans.cu")

_GROUP_LAYOUT = "4Q3qQq"
_THREADS = 256
_MAX_THREADS = 1024
_MAX_WARPS = 16
_MAX_COUNTED_SEGMENTS = 2048
_MIN_SPAN = 16 * WARP_SIZE
_MAX_INT = 2**31 - 1


def _build_check(problem: Problem, device: Device) -> Run:
    kernel = open_gpu(device.index).function(VARIANT, "check_ptr", "2Q2qQq", overlaps=True)
    threads = min(max(problem.segments, WARP_SIZE), _MAX_THREADS)

    def run(out: Tensor, ptr: Tensor, rows: int, fault: Tensor, site: int) -> None:
        values = out.data_ptr(), ptr.data_ptr(), ptr.shape[0], rows, fault.data_ptr(), site
        kernel.launch(1, threads, 0, values)

    return run


def _build_index_check(problem: Problem, device: Device) -> Run:
    gpu = open_gpu(device.index)
    copy = gpu.function(VARIANT, "copy_index", "5Q4qQq", overlaps=True)
    spoil = gpu.function(VARIANT, "spoil_segments", "5Q4qQq", overlaps=True)
    blocks = ceil_div(max(problem.rows, problem.segments), 4 * _THREADS)
    blocks = min(blocks, 8 * gpu.chip.multiprocessors)

    def run(
        out: Tensor,
        spoiled: Tensor,
        index: Tensor,
        ptr: Tensor,
        rows: int,
        fault: Tensor,
        site: int,
    ) -> None:
        first_bad = out.new_empty(blocks)
        tensors = map(address, (out, spoiled, index, ptr, first_bad))
        values = (*tensors, out.shape[0], spoiled.shape[0], rows, blocks, fault.data_ptr(), site)
        copy.launch(blocks, _THREADS, 0, values)
        spoil.launch(1, _MAX_THREADS, 0, values)

    return run


def _too_many_to_count(problem: Problem, device: Device) -> Iterator[str]:
    if problem.segments > _MAX_COUNTED_SEGMENTS:
        yield f"takes fewer than {_MAX_COUNTED_SEGMENTS} segments"
    if problem.rows > _MAX_INT + 1:
        yield f"takes up to {_MAX_INT} rows"


def _build_counting(problem: Problem, device: Device) -> Run:
    gpu = open_gpu(device.index)
    count = gpu.function(VARIANT, "count_keys", _GROUP_LAYOUT, overlaps=True)
    place = gpu.function(VARIANT, "place_keys", _GROUP_LAYOUT, overlaps=True)
    warps = min(gpu.chip.shared_bytes // (4 * problem.segments) - 1, _MAX_WARPS)
    threads, most_warps = warps * WARP_SIZE, warps * gpu.chip.multiprocessors

    def run(ptr: Tensor, order: Tensor, keys: Tensor, fault: Tensor, site: int) -> None:
        length, bins = keys.shape[0], ptr.shape[0]
        blocks = max(ceil_div(min(ceil_div(length, _MIN_SPAN), most_warps), warps), 1)
        span = ceil_div(length, blocks * threads) * WARP_SIZE
        counts = gpu.allocate(blocks * bins, torch.int32) if blocks > 1 else None
        tensors = map(address, (ptr, order, keys, counts))
        values = (*tensors, length, bins - 1, span, fault.data_ptr(), site)
        if blocks > 1:
            count.launch(blocks, threads, 4 * bins, values)
        place.launch(blocks, threads, 4 * bins * (warps + 1), values)

    return run


def _too_many_to_sort(problem: Problem, device: Device) -> Iterator[str]:
    if problem.segments > _MAX_INT + 1:
        yield f"takes up to {_MAX_INT} segments"


def _build_sorting(problem: Problem, device: Device) -> Run:
    gpu = open_gpu(device.index)
    write_bins = gpu.function(VARIANT, "write_bins", _GROUP_LAYOUT)
    find_offsets = gpu.function(VARIANT, "find_offsets", _GROUP_LAYOUT)

    def run(ptr: Tensor, order: Tensor, keys: Tensor, fault: Tensor, site: int) -> None:
        length, segments = keys.shape[0], ptr.shape[0] - 1

        def values(bins: Tensor) -> tuple[int, ...]:
            tensors = map(address, (ptr, order, keys, bins))
            return (*tensors, length, segments, 0, fault.data_ptr(), site)

        bins, sorted_bins = keys.new_empty((2, length), dtype=torch.int32)
        if length:
            write_bins.launch(ceil_div(length, _THREADS), _THREADS, 0, values(bins))
            torch.sort(bins, stable=True, out=(sorted_bins, order))
        find_offsets.launch(ceil_div(segments + 1, _THREADS), _THREADS, 0, values(sorted_bins))

    return run


KERNELS = [
    Kernel(op="check_ptr", name="block", rank=80, build=_build_check),
    Kernel(op="check_index", name="grid", rank=80, build=_build_index_check),
    Kernel(
        op="group_by_key",
        name="counting",
        rank=80,
        features=["sm70"],
        cannot=_too_many_to_count,
        build=_build_counting,
    ),
    Kernel(
        op="group_by_key", name="radix", rank=60, cannot=_too_many_to_sort, build=_build_sorting
    ),
]
