"""Chooses the tiles of the products that use Hopper's wgmma and TMA, and launches them."""

import ctypes
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opsdispatch.backends.cuda.ops.segment_outer import FINISHING_THREADS, finishing_depth
from opsdispatch.backends.cuda.ops.tiling import (
    ELEMENTS,
    VECTOR_BYTES,
    ceil_div,
    has_short_segments,
)
from opsdispatch.backends.cuda.runtime.compiler import Variant
from opsdispatch.backends.cuda.runtime.gpu import (
    Gpu,
    address,
    checked,
    open_gpu,
    run_on_aligned_copies,
)
from opsdispatch.plugin import Device, Kernel, Problem, Run

_LINE_BYTES = 128
_GROUP_SIZE = 128
_MAX_COUNT = 2**30  # of rows, segments and columns, which the kernels hold in 32 bits
_MAX_SPAN = 2**16  # longer sums in one register lose accuracy
_MANY_ROWS = 2**16
_MAP_BYTES = 128
_INSTRUCTIONS = {
    torch.float32: "8_F32TF32TF32_SS_TN",
    torch.float16: "16_F32F16F16_SS",
    torch.bfloat16: "16_F32BF16BF16_SS",
}


class Tiles(NamedTuple):
    """The Python side of `kernels/matmul/hopper_ring.cuh`."""

    height: int
    width: int = 256
    stages: int = 4

    @property
    def shared_bytes(self) -> int:
        lines = self.stages * (self.height + self.width) + self.height
        return lines * _LINE_BYTES + 1024 + 24 * self.stages

    def threads(self, helpers: int = 1) -> int:
        return (helpers + self.height // 64) * _GROUP_SIZE

    def variant(self, source: str, dtype: torch.dtype, **macros: object) -> Variant:
        return Variant.of(
            source,
            ELEMENT=ELEMENTS[dtype],
            TF32=int(dtype == torch.float32),
            **{name.upper(): value for name, value in self._asdict().items()},
            **macros,
            INSTRUCTION=f"MMA_64x{self.width}x{_INSTRUCTIONS[dtype]}",
            SHARED_BYTES=self.shared_bytes,
        )._replace(architecture_suffix="a")


_OUTER_TILES = Tiles(height=128)


def _product_tiles(problem: Problem) -> Tiles:
    """Tall tiles only pay where the weight has to be fetched again for each."""
    return Tiles(height=64 if problem.dtype.itemsize == 2 and problem.k <= 256 else 128)


def product_variant(problem: Problem) -> Variant:
    transposed = int("transposed" in problem.flags)
    return _product_tiles(problem).variant(
        "matmul/hopper_matmul.cu", problem.dtype, TRANSPOSED=transposed
    )


def outer_variant(problem: Problem) -> Variant:
    return _OUTER_TILES.variant("matmul/hopper_outer.cu", problem.dtype)


@functools.lru_cache(maxsize=1024)
def _tensor_map(
    gpu: Gpu, kind: str, start: int, itemsize: int, count: int, rows: int, width: int, lines: int
) -> bytes:
    """For `count` matrices of `rows` x `width`, which are read in boxes of `lines`."""
    driver, pitch = gpu.driver, width * itemsize
    with gpu.current():
        made = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
            3,
            start,
            [driver.cuuint64_t(size) for size in (width, rows, count)],
            [driver.cuuint64_t(stride) for stride in (pitch, pitch * rows)],
            [driver.cuuint32_t(size) for size in (_LINE_BYTES // itemsize, lines, 1)],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(checked(made, "describe a tensor").getPtr(), _MAP_BYTES)


def _map(gpu: Gpu, tensor: Tensor, shape: tuple[int, int, int], lines: int, rounds: bool) -> bytes:
    """If it `rounds`, float32 arrives as TF32. An empty tensor is never read."""
    if not (start := tensor.data_ptr()) or 0 in shape:
        return b""
    size = tensor.element_size()
    kind = "UINT16" if size == 2 else "TFLOAT32" if rounds else "FLOAT32"
    return _tensor_map(gpu, kind, start, size, *shape, lines)


def _build_product(problem: Problem, device: Device) -> Run:
    gpu, tiles, k, n = open_gpu(device.index), _product_tiles(problem), problem.k, problem.n
    kernel = gpu.function(product_variant(problem), "multiply", "128s128s5Q4i2If", overlaps=True)
    depth, across = _LINE_BYTES // problem.dtype.itemsize, ceil_div(n, tiles.width)
    stored, lines = ((n, k), tiles.width) if "transposed" in problem.flags else ((k, n), depth)
    blocks = gpu.chip.multiprocessors
    # Long runs let a weight stay in the ring. One that cannot is shared through the L2 cache.
    most_runs = max(blocks // across, 1) if tiles.stages % ceil_div(k, depth) == 0 else _MAX_COUNT
    threads, shared_bytes, leftover = tiles.threads(), tiles.shared_bytes, problem.leftover

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        order: Tensor | None,
        other: Tensor,
        bias: Tensor | None,
    ) -> None:
        if (out.data_ptr() | inputs.data_ptr() | other.data_ptr()) % VECTOR_BYTES:
            return run_on_aligned_copies(run, (out,), inputs, ptr, order, other, bias)
        rows, segments = out.shape[0], other.shape[0]
        slots = rows // tiles.height + segments + 1
        length = ceil_div(slots, most_runs)
        runs = ceil_div(slots, length)
        values = (
            _map(gpu, inputs, (1, rows, k), tiles.height, rounds=True),
            _map(gpu, other, (segments, *stored), lines, rounds=True),
            *map(address, (out, inputs, bias, ptr, order)),
            *(rows, segments, k, n, runs, length, leftover),
        )
        kernel.launch(min(runs * across, blocks), threads, shared_bytes, values)

    return run


def count_spans(length: int, shortest: int, tiles: int, multiprocessors: int) -> int:
    """The fewest that keep the chip busy, since each one more has partial sums to add."""
    waves = ceil_div(ceil_div(length, _MAX_SPAN) * tiles, multiprocessors)
    while (spans := waves * multiprocessors // tiles) * tiles < 0.9 * waves * multiprocessors:
        waves += 1
    return min(spans, max(length // shortest, 1))


def _fetches_by_map(problem: Problem) -> bool:
    """The copy engine spares the threads, but where memory is the limit they are the faster."""
    return "order" not in problem.flags and problem.k * problem.n * problem.dtype.itemsize > 2**19


def _build_outer(problem: Problem, device: Device) -> Run:
    gpu, tiles, k, n = open_gpu(device.index), _OUTER_TILES, problem.k, problem.n
    multiply, finish = (
        gpu.function(outer_variant(problem), name, "128s128s7Q2q3iI2?", overlaps=True)
        for name in ("multiply", "finish")
    )
    depth = _LINE_BYTES // problem.dtype.itemsize
    by_map = _fetches_by_map(problem)
    count = ceil_div(k, tiles.height) * ceil_div(n, tiles.width)
    # The tiles of a span share rows through the L2 cache. Looking up an order paces them already.
    keeps_pace = count > 1 and "order" not in problem.flags and not by_map
    # In rows: a tile's outputs, and the half step that an average segment leaves empty.
    gap = tiles.height * tiles.width // (tiles.height + tiles.width) + depth // 2
    threads, shared_bytes = tiles.threads(1 + (problem.dtype == torch.float32)), tiles.shared_bytes

    def run(
        out: Tensor,
        sums: Tensor | None,
        inputs: Tensor,
        grads: Tensor,
        ptr: Tensor,
        order: Tensor | None,
    ) -> None:
        if (out.data_ptr() | inputs.data_ptr() | grads.data_ptr()) % VECTOR_BYTES:
            return run_on_aligned_copies(run, (out, sums), inputs, grads, ptr, order)
        rows, segments = inputs.shape[0], out.shape[0]
        length = rows + segments * gap
        spans = count_spans(length, 4 * gap, count, gpu.chip.multiprocessors)
        partials = gpu.allocate(2 * (spans - 1) * (k + 1) * n, torch.float32)
        values = (
            _map(gpu, inputs, (1, rows, k), depth, rounds=False) if by_map else b"",
            _map(gpu, grads, (1, rows, n), depth, rounds=False) if by_map else b"",
            *map(address, (out, sums, inputs, grads, ptr, order, partials)),
            *(ceil_div(length, spans), gap, segments, k, n, count, by_map, keeps_pace),
        )
        multiply.launch(spans * count, threads, shared_bytes, values)
        if spans > 1:
            finish.launch(
                spans - 1, FINISHING_THREADS, 0, values, finishing_depth(spans - 1, gpu.chip)
            )

    return run


def _cannot(problem: Problem, device: Device) -> Iterator[str]:
    if problem.dtype == torch.float32 and "tf32" not in problem.flags:
        yield "takes float32 only where TF32 is allowed"
    vector = VECTOR_BYTES // problem.dtype.itemsize
    if any(width == 0 or width % vector for width in (problem.k, problem.n)):
        yield f"takes K and N that are multiples of {vector}, from {vector} up"
    if max(problem.rows, problem.segments, 4 * problem.k, 4 * problem.n) > _MAX_COUNT:
        yield f"takes fewer than {_MAX_COUNT} rows, segments and bytes in a row"


def _should_not(problem: Problem, device: Device) -> Iterator[str]:
    """By sweeps on an H100. Below these sizes `tensorop` runs at the speed of memory."""
    is_tf32, is_outer = problem.dtype == torch.float32, problem.op == "segment_outer"
    is_short = has_short_segments(problem)
    is_narrow = max(problem.k, problem.n) <= 256
    # Beside a plan's launches the host sets the pace for longer, and here it has maps to make.
    is_gathered = "order" in problem.flags and not (is_outer and problem.n > 128)
    few_rows = 2 * _MANY_ROWS if is_gathered else _MANY_ROWS
    if problem.n <= (64 if (is_tf32 or is_outer) and not is_short else 128) or problem.k <= 64:
        yield "has tiles that are too wide for these rows"
    elif is_narrow and is_short and is_outer:
        yield "is slower on short segments"
    elif is_narrow and not is_short and problem.rows < few_rows:
        yield "is slower on so few rows"


KERNELS = [
    Kernel(
        op=op,
        name="wgmma",
        rank=95,
        features=["sm90a"],
        dtypes=tuple(_INSTRUCTIONS),
        cannot=_cannot,
        should_not=_should_not,
        build=build,
        fills_leftover=True,
    )
    for op, build in [("segment_matmul", _build_product), ("segment_outer", _build_outer)]
]
