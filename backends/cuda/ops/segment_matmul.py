"""Chooses the tiles of the ragged product, and launches it."""

from typing import NamedTuple

from torch import Tensor

from opsdispatch.backends.cuda.ops.tiling import (
    SIMT_SHAPE,
    Shape,
    Tiling,
    ceil_div,
    has_short_segments,
    is_thin,
    math_for,
)
from opsdispatch.backends.cuda.runtime.compiler import Variant
from opsdispatch.backends.cuda.runtime.gpu import Chip, open_gpu
from opsdispatch.plugin import Device, Problem, Run

_MAX_BLOCK_ROWS = 512
_BLOCKS_PER_MULTIPROCESSOR = 8


class ProductTiling(NamedTuple):
    """The Python side of `kernels/matmul/block_product.cuh`."""

    tiling: Tiling
    transposed: bool

    @property
    def fixed_bytes(self) -> int:
        tiling, shape = self.tiling, self.tiling.shape
        return (
            shape.stages * tiling.tile_bytes(shape.height, shape.depth)
            + tiling.scratch_elements * tiling.dtype.itemsize
            + shape.width * tiling.sum_dtype.itemsize
            + _MAX_BLOCK_ROWS * 8
        )

    @property
    def weight_tile_bytes(self) -> int:
        shape = self.tiling.shape
        sides = (shape.width, shape.depth) if self.transposed else (shape.depth, shape.width)
        return self.tiling.tile_bytes(*sides)

    def shared_bytes(self, weight_tiles: int) -> int:
        return self.fixed_bytes + weight_tiles * self.weight_tile_bytes

    def weight_tiles(self, k: int, chip: Chip) -> int:
        """All that K takes, so that they can stay, if that crowds no block out."""
        shape = self.tiling.shape
        whole = max(ceil_div(k, shape.depth), 1)
        fits = self.shared_bytes(whole) + 1024 <= chip.shared_bytes // shape.min_blocks
        return whole if fits or whole <= shape.stages else shape.stages

    def variant(self, source: str, **macros: object) -> Variant:
        return Variant.of(
            source,
            **self.tiling.macros(),
            **macros,
            TRANSPOSED=int(self.transposed),
            MAX_BLOCK_ROWS=_MAX_BLOCK_ROWS,
            FIXED_SHARED_BYTES=self.fixed_bytes,
            WEIGHT_TILE_BYTES=self.weight_tile_bytes,
        )

    def split_shift(self, rows: int, n: int, chip: Chip) -> int:
        """Long splits reuse the weight, but there must be enough of them to fill the chip."""
        shape = self.tiling.shape
        wanted = rows * ceil_div(n, shape.width) // chip.multiprocessors
        length = min(max(wanted // _BLOCKS_PER_MULTIPROCESSOR, shape.height), _MAX_BLOCK_ROWS)
        return length.bit_length() - 1


def _shape(problem: Problem, math: str) -> Shape:
    if math == "kSimt":
        return SIMT_SHAPE
    if problem.dtype.itemsize == 2:
        if problem.n <= 64:
            return Shape(64, 64, 64, 32, 32, stages=3, min_blocks=4)
        if problem.k <= 128:
            return Shape(64, 128, 64, 32, 64, stages=3, min_blocks=3)
        return Shape(128, 128, 64, 64, 64, stages=2, min_blocks=2)
    if problem.n <= 32 and problem.k >= 64:
        return Shape(128, 32, 32, 32, 32, stages=3, min_blocks=3)
    if problem.n <= 32:
        return Shape(128, 32, 16, 32, 32, stages=3, min_blocks=4)
    if problem.n <= 64:
        return Shape(64, 64, 32, 32, 32, stages=3, min_blocks=4)
    if has_short_segments(problem):
        return Shape(32, 128, 32, 32, 32, stages=3, min_blocks=3)
    return Shape(128, 128, 32, 64, 64, stages=2, min_blocks=2)


def choose(problem: Problem, tensor_cores: bool) -> ProductTiling:
    math = math_for(problem, tensor_cores)
    tiling = Tiling(problem.dtype, math, _shape(problem, math), is_thin(problem, math))
    return ProductTiling(tiling, "transposed" in problem.flags)


def build(problem: Problem, device: Device, tensor_cores: bool) -> Run:
    gpu, chosen = open_gpu(device.index), choose(problem, tensor_cores)
    code = chosen.variant("matmul/segment_matmul.cu")
    kernel = gpu.function(code, "multiply", "6Q2q4if", overlaps=True)
    k, n, shape = problem.k, problem.n, chosen.tiling.shape
    across, threads = ceil_div(n, shape.width), shape.threads
    shift = chosen.split_shift(problem.rows, n, gpu.chip)
    weight_tiles = chosen.weight_tiles(k, gpu.chip)
    shared_bytes = chosen.shared_bytes(weight_tiles)
    constants = k, n, shift, weight_tiles, problem.leftover

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        order: Tensor | None,
        other: Tensor,
        bias: Tensor | None,
    ) -> None:
        rows, segments = out.shape[0], other.shape[0]
        slots = (rows >> shift) + segments + 1
        values = (
            out.data_ptr(),
            inputs.data_ptr(),
            ptr.data_ptr(),
            0 if order is None else order.data_ptr(),
            other.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            rows,
            segments,
            *constants,
        )
        kernel.launch(slots * across, threads, shared_bytes, values)

    return run
