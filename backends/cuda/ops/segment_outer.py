"""Chooses the tiles of the ragged outer product, and launches it."""

import torch
from torch import Tensor

from opsdispatch.backends.cuda import tuning
from opsdispatch.backends.cuda.ops.tiling import (
    SIMT_SHAPE,
    VECTOR_BYTES,
    Shape,
    Tiling,
    at_least,
    at_most,
    ceil_div,
    fitted,
    is_thin,
    math_for,
)
from opsdispatch.backends.cuda.runtime.compiler import Source, Variant
from opsdispatch.backends.cuda.runtime.gpu import Chip, open_gpu
from opsdispatch.backends.cuda.runtime.launches import (
    workspace,
)
from opsdispatch.backends.cuda.runtime.structs import (
    I64,
    INT,
    U64,
    Struct,
    addresses,
)
from opsdispatch.plugin import Device, Problem, Run

_MAX_SPLIT_ROWS = 4096  # longer sums in one register lose accuracy
FINISHING_THREADS = 256

_ARGUMENTS = Struct(
    "Arguments",
    **addresses("out sums inputs grads ptr order partials"),
    rows=I64,
    segments=I64,
    length=Struct("AnyLength", length=I64, reciprocal=U64),
    k=INT,
    n=INT,
)
SOURCE = Source("matmul/segment_outer.cu", multiply=_ARGUMENTS, finish=_ARGUMENTS)


def _is_small(problem: Problem) -> bool:
    """Whether large tiles would leave multiprocessors idle. A segment costs about 64 rows."""
    return (
        max(problem.k, problem.n) <= 128
        and problem.rows + 64 * problem.segments < tuning.SMALL_OUTER_ROWS
    )


def _shape(problem: Problem, math: str) -> Shape:
    if math == "kSimt":
        return SIMT_SHAPE
    if max(problem.k, problem.n) <= 32:  # one warp makes all the sums, so no other need wait for it
        stages, min_blocks = (3, 16) if problem.dtype.itemsize == 2 else (2, 12)
        return Shape(32, 32, 32, 32, 32, stages, min_blocks)
    if problem.dtype.itemsize == 4 and problem.n <= 32 and problem.k > 64:
        return Shape(128, 32, 32, 32, 32, stages=2, min_blocks=4)
    if min(problem.k, problem.n) <= 64 or (math == "kSplit" and _is_small(problem)):
        return Shape(64, 64, 32, 32, 32, stages=3, min_blocks=4)
    stages = 4 if problem.dtype.itemsize == 2 else 3
    return Shape(128, 128, 32, 64, 64, stages=stages, min_blocks=2)


def choose(problem: Problem, tensor_cores: bool, chip: Chip) -> Tiling:
    math = math_for(problem, tensor_cores)
    tuned = Tiling(problem.dtype, math, _shape(problem, math), is_thin(problem, math))
    return fitted(tuned, chip, shared_bytes)


def shared_bytes(tiling: Tiling) -> int:
    shape = tiling.shape
    stage = tiling.tile_bytes(shape.depth, shape.height) + tiling.tile_bytes(
        shape.depth, shape.width
    )
    column_sums = shape.threads * VECTOR_BYTES // tiling.dtype.itemsize
    results = (tiling.scratch_elements + column_sums) * tiling.sum_dtype.itemsize
    return max(shape.stages * stage, results)


def variant(tiling: Tiling, source: Source, **macros: object) -> Variant:
    return source.variant(**tiling.macros(), **macros, SHARED_BYTES=shared_bytes(tiling))


def finishing_depth(blocks: int, chip: Chip) -> int:
    """How deep a grid of so many blocks must be for adding the partial sums to fill the chip."""
    return at_least(chip.multiprocessors * tuning.BLOCKS_PER_MULTIPROCESSOR // blocks, 1)


def count_tiles(k: int, n: int, shape: Shape) -> int:
    """With K = 0 there are still the column sums to make."""
    return max(ceil_div(k, shape.height), 1) * ceil_div(n, shape.width)


def _shortest_split(problem: Problem) -> int:
    """Long enough for its partial sum to be cheap beside its products."""
    is_slow = problem.dtype == torch.float32 and "tf32" not in problem.flags
    factor = 1 if is_slow else 4 if problem.segments >= tuning.SEGMENTS_THAT_FILL_A_CHIP else 2
    return max(tuning.MIN_SPLIT_ROWS, factor * min(problem.k, problem.n))


def split_shift(problem: Problem, shape: Shape, chip: Chip) -> int:
    """Enough splits to fill the chip."""
    wanted = problem.rows * count_tiles(problem.k, problem.n, shape)
    wanted //= chip.multiprocessors * shape.min_blocks
    return max(min(wanted, _MAX_SPLIT_ROWS), _shortest_split(problem)).bit_length() - 1


def even_length(rows: int, segments: int, at_once: int) -> int:
    """For few segments, a length of split that leaves no last wave of blocks nearly empty."""
    waves = ceil_div(rows // _MAX_SPLIT_ROWS + segments + 1, at_once)
    return ceil_div(rows, waves * at_once - segments)


def build(problem: Problem, device: Device, tensor_cores: bool) -> Run:
    gpu = open_gpu(device.index)
    tiling = choose(problem, tensor_cores, gpu.chip)
    code = variant(tiling, SOURCE)
    multiply, finish = (gpu.function(code, name, overlaps=True) for name in ("multiply", "finish"))
    k, n, shape = problem.k, problem.n, tiling.shape
    tiles = count_tiles(k, n, shape)
    usual = 1 << split_shift(problem, shape, gpu.chip)
    at_once = gpu.chip.multiprocessors * shape.min_blocks // max(tiles, 1)
    shortest = _shortest_split(problem)
    fits_waves = problem.rows >= at_once * shortest and 4 * problem.segments <= at_once
    threads, shared, sum_dtype = shape.threads, shared_bytes(tiling), tiling.sum_dtype

    def run(
        out: Tensor,
        sums: Tensor | None,
        inputs: Tensor,
        grads: Tensor,
        ptr: Tensor,
        order: Tensor | None,
    ) -> None:
        rows, segments = inputs.shape[0], out.shape[0]
        length = at_least(even_length(rows, segments, at_once), shortest) if fits_waves else usual
        crossings = rows // length
        size = (crossings + at_most(segments, crossings)) * (k + 1) * n
        fields = dict(
            out=out,
            sums=sums,
            inputs=inputs,
            grads=grads,
            ptr=ptr,
            order=order,
            partials=workspace(out, size, sum_dtype) if size else None,
            rows=rows,
            segments=segments,
            length=dict(length=length, reciprocal=ceil_div(2**64, length)),
            k=k,
            n=n,
        )
        multiply.launch((crossings + segments) * tiles, threads, shared, fields)
        if crossings:
            depth = finishing_depth(crossings, gpu.chip)
            finish.launch(crossings, FINISHING_THREADS, 0, fields, depth)

    return run
