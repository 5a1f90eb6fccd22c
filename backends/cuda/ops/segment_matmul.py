"""Chooses the tiles of the ragged product, and launches it."""

from typing import Any, NamedTuple

from torch import Tensor

from opsdispatch.backends.cuda import tuning
from opsdispatch.backends.cuda.ops.plans import PTR_CHECK, PtrCheck
from opsdispatch.backends.cuda.ops.tiling import (
    SIMT_SHAPE,
    Shape,
    Tiling,
    ceil_div,
    fitted,
    has_short_segments,
    is_thin,
    math_for,
)
from opsdispatch.backends.cuda.runtime.compiler import Source, Variant
from opsdispatch.backends.cuda.runtime.gpu import Chip, open_gpu
from opsdispatch.backends.cuda.runtime.structs import (
    BOOL,
    FLOAT,
    I64,
    INT,
    Struct,
    addresses,
)
from opsdispatch.plugin import Device, Problem, Run

_MAX_BLOCK_ROWS = 512

SOURCE = Source(
    "matmul/segment_matmul.cu",
    multiply=Struct(
        "Arguments",
        **addresses("out inputs ptr order other bias"),
        rows=I64,
        segments=I64,
        **dict.fromkeys(["k", "n", "shift", "weight_tiles"], INT),
        leftover=FLOAT,
        fills_leftover=BOOL,
        check=PTR_CHECK,
    ),
)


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
        fits = chip.resident_blocks(self.shared_bytes(whole)) >= shape.min_blocks
        return whole if fits or whole <= shape.stages else shape.stages

    def variant(self, source: Source, **macros: object) -> Variant:
        return source.variant(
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
        length = min(max(wanted // tuning.BLOCKS_PER_MULTIPROCESSOR, shape.height), _MAX_BLOCK_ROWS)
        return length.bit_length() - 1


def _shape(problem: Problem, math: str) -> Shape:
    if math == "kSimt":
        return SIMT_SHAPE
    if problem.dtype.itemsize == 2:
        if max(problem.k, problem.n) <= 32:
            return Shape(64, 32, 32, 32, 32, stages=4, min_blocks=8)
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


def choose(problem: Problem, tensor_cores: bool, chip: Chip) -> ProductTiling:
    math, transposed = math_for(problem, tensor_cores), "transposed" in problem.flags
    tuned = Tiling(problem.dtype, math, _shape(problem, math), is_thin(problem, math))

    def least_bytes(tiling: Tiling) -> int:
        weight_tiles = min(max(ceil_div(problem.k, tiling.shape.depth), 1), tiling.shape.stages)
        return ProductTiling(tiling, transposed).shared_bytes(weight_tiles)

    return ProductTiling(fitted(tuned, chip, least_bytes), transposed)


def _longest_split(problem: Problem, tiling: Tiling) -> int:
    """Memory is quicker while the blocks work on neighbouring rows, and so on short splits.

    That pays only where memory is the limit, and the weight is cheap to fetch again.
    """
    k, n, size = problem.k, problem.n, problem.dtype.itemsize
    is_light = tiling.math == "kTensorOp" and 0 < k * n * size <= tuning.STREAMED_BYTES // 2
    if not is_light or "order" in problem.flags:
        return _MAX_BLOCK_ROWS
    return max(tuning.STREAMED_BYTES // ((k + n) * size), tuning.LEAST_STREAMED_ROWS)


class Product:
    """The kernel, ready for one class of problems."""

    def __init__(self, problem: Problem, device: Device, tensor_cores: bool) -> None:
        gpu = open_gpu(device.index)
        chosen = choose(problem, tensor_cores, gpu.chip)
        self._kernel = gpu.function(chosen.variant(SOURCE), "multiply", overlaps=True)
        self._problem, self._shape = problem, chosen.tiling.shape
        most = _longest_split(problem, chosen.tiling).bit_length() - 1
        self._shift = min(chosen.split_shift(problem.rows, problem.n, gpu.chip), most)
        self._weight_tiles = chosen.weight_tiles(problem.k, gpu.chip)
        self._shared_bytes = chosen.shared_bytes(self._weight_tiles)

    def __call__(
        self,
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        order: Tensor | None,
        other: Tensor,
        bias: Tensor | None,
        check: tuple[Any, ...] = (None, None, 0, None, 0),
    ) -> None:
        problem, rows, segments = self._problem, out.shape[0], other.shape[0]
        fields = dict(
            out=out,
            inputs=inputs,
            ptr=ptr,
            order=order,
            other=other,
            bias=bias,
            rows=rows,
            segments=segments,
            k=problem.k,
            n=problem.n,
            shift=self._shift,
            weight_tiles=self._weight_tiles,
            leftover=problem.leftover,
            fills_leftover="spare" not in problem.flags,
            check=PtrCheck.fields(*check),
        )
        blocks = ((rows >> self._shift) + segments + 1) * ceil_div(problem.n, self._shape.width)
        self._kernel.launch(blocks, self._shape.threads, self._shared_bytes, fields)

    def absorb(self, before: Run, check: tuple[Any, ...], args: tuple[Any, ...]) -> bool:
        """Checks a raw `ptr` within the product, if that is the call before and this is small."""
        out, inputs, ptr, order, other, bias = args
        is_small = self._problem.rows <= tuning.INLINE_CHECK_ROWS
        is_small = is_small and self._problem.segments <= tuning.INLINE_CHECK_SEGMENTS
        if not (is_small and isinstance(before, PtrCheck) and check[0] is ptr):
            return False
        if check[2] != out.shape[0]:  # the rows that it must end at
            return False
        copy = None if ptr.last_use is args else ptr  # only a backward pass would read it
        self(out, inputs, check[1], order, other, bias, (copy, *check[1:]))
        return True
