"""Launches the products that use Hopper's wgmma and TMA."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opsdispatch.backends.cuda import tuning
from opsdispatch.backends.cuda.ops import grouped
from opsdispatch.backends.cuda.ops.hopper_tiles import (
    DTYPES,
    LINE_BYTES,
    Tiles,
    should_not,
    tiles_for,
)
from opsdispatch.backends.cuda.ops.segment_outer import (
    FINISHING_THREADS,
    finishing_depth,
    split_shift,
)
from opsdispatch.backends.cuda.ops.tiling import (
    VECTOR_BYTES,
    Shape,
    at_least,
    at_most,
    ceil_div,
)
from opsdispatch.backends.cuda.runtime.compiler import Source, Variant
from opsdispatch.backends.cuda.runtime.gpu import open_gpu
from opsdispatch.backends.cuda.runtime.launches import (
    TensorMap,
    is_misaligned,
    join,
    run_on_aligned_copies,
    workspace,
)
from opsdispatch.backends.cuda.runtime.structs import (
    BOOL,
    FLOAT,
    I64,
    INT,
    TENSOR_MAP,
    UNSIGNED,
    Struct,
    addresses,
)
from opsdispatch.plugin import Device, Kernel, Problem, Run

_MAX_COUNT = 2**30  # of rows, segments and columns, which the kernels hold in 32 bits
_MAX_SPAN = 2**16  # longer sums in one register lose accuracy
_UINT16, _FLOAT32, _TFLOAT32 = 1, 7, 11  # values of CUtensorMapDataType

_PRODUCT_ARGUMENTS = Struct(
    "Arguments",
    input_map=TENSOR_MAP,
    weight_map=TENSOR_MAP,
    **addresses("out inputs weights bias ptr order"),
    **dict.fromkeys(["rows", "segments", "k", "n"], INT),
    runs=UNSIGNED,
    run_length=UNSIGNED,
    leftover=FLOAT,
    fills_leftover=BOOL,
)
_OUTER_ARGUMENTS = Struct(
    "Arguments",
    input_map=TENSOR_MAP,
    grad_map=TENSOR_MAP,
    **addresses("out sums inputs grads ptr order partials"),
    span=I64,
    gap=I64,
    **dict.fromkeys(["segments", "k", "n"], INT),
    tiles=UNSIGNED,
    has_maps=BOOL,
    keeps_pace=BOOL,
)
# By whether the tiles split their operands.
_PRODUCTS = [
    Source(f"matmul/{name}_matmul.cu", multiply=_PRODUCT_ARGUMENTS) for name in ("hopper", "split")
]
_OUTERS = [
    Source(f"matmul/{name}_outer.cu", multiply=_OUTER_ARGUMENTS, finish=_OUTER_ARGUMENTS)
    for name in ("hopper", "split")
]


def product_variant(problem: Problem) -> Variant:
    tiles, transposed = tiles_for(problem), int("transposed" in problem.flags)
    return tiles.variant(_PRODUCTS[tiles.splits], problem.dtype, TRANSPOSED=transposed)


def outer_variant(problem: Problem) -> Variant:
    tiles = tiles_for(problem)
    return tiles.variant(_OUTERS[tiles.splits], problem.dtype)


def grouped_variant(problem: Problem) -> Variant:
    tiles, size = tiles_for(problem), grouped.table_size(problem)
    if problem.op == "grouped_outer":
        return tiles.variant(grouped.SPLIT_OUTERS[size], problem.dtype, MAX_GROUPS=size)
    macros = {"MAX_GROUPS": size, "TRANSPOSED": int("transposed" in problem.flags)}
    return tiles.variant(grouped.SPLIT_PRODUCTS[size], problem.dtype, **macros)


def _run_length(tiles: Tiles, problem: Problem, slots: int, blocks: int) -> int:
    """How many tiles of the same columns a block takes in a row."""
    across = ceil_div(problem.n, tiles.width)
    steps = ceil_div(problem.k * problem.dtype.itemsize, LINE_BYTES)
    if tiles.splits:
        length = slots * across // (tuning.SPLIT_LEAST_TURNS * blocks)
        return at_most(at_least(length, 1), max(tuning.SPLIT_RUN_STEPS // steps, 1))
    if tiles.stages % steps:  # the weight cannot stay in the ring, and comes from the L2 cache
        return 1
    share = ceil_div(slots, max(blocks // across, 1))
    if tiles.height < 128 or problem.dtype.itemsize > 2:
        return share
    # Memory is quicker while the blocks work on neighbouring rows. A branch would fork the program.
    length = tuning.WGMMA_RUN_TILES
    return share + (length - share) * (share >= length * tuning.WGMMA_LEAST_TURNS)


def _map(tensor: Tensor, shape: tuple[int, int, int], lines: int, rounds: bool) -> TensorMap:
    """If it `rounds`, float32 arrives as TF32."""
    kind = _UINT16 if tensor.element_size() == 2 else _TFLOAT32 if rounds else _FLOAT32
    return TensorMap(tensor, kind, *shape, lines)


def _build_product(problem: Problem, device: Device) -> Run:
    gpu, tiles, k, n = open_gpu(device.index), tiles_for(problem), problem.k, problem.n
    kernel = gpu.function(product_variant(problem), "multiply", overlaps=True)
    depth, across = LINE_BYTES // problem.dtype.itemsize, ceil_div(n, tiles.width)
    stored, lines = ((n, k), tiles.width) if "transposed" in problem.flags else ((k, n), depth)
    blocks = gpu.chip.multiprocessors
    threads, shared_bytes = tiles.threads(1 + tiles.splits), tiles.shared_bytes
    by_map = not tiles.splits

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        order: Tensor | None,
        other: Tensor,
        bias: Tensor | None,
    ) -> None:
        if by_map and is_misaligned(out, inputs, other):
            return run_on_aligned_copies(run, (out,), inputs, ptr, order, other, bias)
        rows, segments = out.shape[0], other.shape[0]
        slots = rows // tiles.height + segments + 1
        length = _run_length(tiles, problem, slots, blocks)
        runs = ceil_div(slots, length)
        fields = dict(
            input_map=_map(inputs, (1, rows, k), tiles.height, rounds=True) if by_map else None,
            weight_map=_map(other, (segments, *stored), lines, rounds=True) if by_map else None,
            out=out,
            inputs=inputs,
            weights=other,
            bias=bias,
            ptr=ptr,
            order=order,
            rows=rows,
            segments=segments,
            k=k,
            n=n,
            runs=runs,
            run_length=length,
            leftover=problem.leftover,
            fills_leftover="spare" not in problem.flags,
        )
        kernel.launch(at_most(runs * across, blocks), threads, shared_bytes, fields)

    return run


def count_spans(length: int, shortest: int, tiles: int, multiprocessors: int) -> int:
    """The fewest that keep the chip busy, since each one more has partial sums to add."""
    waves = int(ceil_div(ceil_div(length, _MAX_SPAN) * tiles, multiprocessors))
    while (spans := waves * multiprocessors // tiles) * tiles < 0.9 * waves * multiprocessors:
        waves += 1
    return at_most(at_least(length // shortest, 1), spans)


def _fetches_by_map(problem: Problem) -> bool:
    """The copy engine spares the threads, but where memory is the limit they are the faster."""
    return (
        "order" not in problem.flags
        and not tiles_for(problem).splits
        and problem.k * problem.n * problem.dtype.itemsize > tuning.WGMMA_MAP_BYTES
    )


def _build_outer(problem: Problem, device: Device) -> Run:
    gpu, tiles, k, n = open_gpu(device.index), tiles_for(problem), problem.k, problem.n
    multiply, finish = (
        gpu.function(outer_variant(problem), name, overlaps=True) for name in ("multiply", "finish")
    )
    depth = LINE_BYTES // problem.dtype.itemsize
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
        if not tiles.splits and is_misaligned(out, inputs, grads):
            return run_on_aligned_copies(run, (out, sums), inputs, grads, ptr, order)
        rows, segments = inputs.shape[0], out.shape[0]
        length = rows + segments * gap
        spans = count_spans(length, 4 * gap, count, gpu.chip.multiprocessors)
        fields = dict(
            input_map=_map(inputs, (1, rows, k), depth, rounds=False) if by_map else None,
            grad_map=_map(grads, (1, rows, n), depth, rounds=False) if by_map else None,
            out=out,
            sums=sums,
            inputs=inputs,
            grads=grads,
            ptr=ptr,
            order=order,
            partials=workspace(out, 2 * (spans - 1) * (k + 1) * n, torch.float32),
            span=ceil_div(length, spans),
            gap=gap,
            segments=segments,
            k=k,
            n=n,
            tiles=count,
            has_maps=by_map,
            keeps_pace=keeps_pace,
        )
        multiply.launch(spans * count, threads, shared_bytes, fields)
        if spans > 1:
            finish.launch(
                spans - 1, FINISHING_THREADS, 0, fields, finishing_depth(spans - 1, gpu.chip)
            )

    return run


def _build_grouped(problem: Problem, device: Device) -> Run:
    gpu, code, size = open_gpu(device.index), grouped_variant(problem), grouped.table_size(problem)
    tiles = tiles_for(problem)
    # Of 16 warps. The splits of an outer product should give a multiprocessor four turns.
    shape = Shape(tiles.height, tiles.width, 32, tiles.height // 4, 32, tiles.stages, min_blocks=4)
    shift = tiles.height.bit_length() - 1
    cut = grouped.Blocks(shape, shift, tiles.shared_bytes, gpu.chip.multiprocessors)
    if problem.op == "grouped_matmul":
        return grouped.products(gpu, code, size, cut)
    cut = cut._replace(shift=split_shift(problem, shape, gpu.chip))
    return grouped.outer_products(gpu, code, size, cut, problem.dtype)


def _cannot(problem: Problem, device: Device) -> Iterator[str]:
    vector, widths = VECTOR_BYTES // problem.dtype.itemsize, (problem.k, problem.n)
    if 0 in widths and not problem.op.startswith("grouped"):
        yield "takes no K or N of 0"
    if not tiles_for(problem).splits and any(width % vector for width in widths):
        yield f"takes K and N that are multiples of {vector}"
    if max(problem.rows, problem.segments, 4 * problem.k, 4 * problem.n) > _MAX_COUNT:
        yield f"takes fewer than {_MAX_COUNT} rows, segments and bytes in a row"


KERNELS = [
    Kernel(
        op=op,
        name="wgmma",
        rank=95,
        features=["sm90a"],
        dtypes=dtypes,
        cannot=_cannot,
        should_not=should_not,
        build=build,
        fills_leftover=True,
        extensions=["spare"],
        join=join,
    )
    for op, build, dtypes in [
        ("segment_matmul", _build_product, DTYPES),
        ("segment_outer", _build_outer, DTYPES),
        ("grouped_matmul", _build_grouped, (torch.float32,)),
        ("grouped_outer", _build_grouped, (torch.float32,)),
    ]
]
