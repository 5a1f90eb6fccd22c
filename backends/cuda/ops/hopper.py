"""Chooses the tiles of the products that use Hopper's wgmma and TMA, and launches them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opsdispatch.backends.cuda import tuning
from opsdispatch.backends.cuda.ops.segment_outer import FINISHING_THREADS, finishing_depth
from opsdispatch.backends.cuda.ops.tiling import (
    ELEMENTS,
    VECTOR_BYTES,
    at_least,
    at_most,
    ceil_div,
    has_short_segments,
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

_LINE_BYTES = 128
_GROUP_SIZE = 128
_MAX_COUNT = 2**30  # of rows, segments and columns, which the kernels hold in 32 bits
_MAX_SPAN = 2**16  # longer sums in one register lose accuracy
_UINT16, _FLOAT32, _TFLOAT32 = 1, 7, 11  # values of CUtensorMapDataType
_INSTRUCTIONS = {
    torch.float32: "8_F32TF32TF32_SS_TN",
    torch.float16: "16_F32F16F16_SS",
    torch.bfloat16: "16_F32BF16BF16_SS",
}

_PRODUCT = Source(
    "matmul/hopper_matmul.cu",
    multiply=Struct(
        "Arguments",
        input_map=TENSOR_MAP,
        weight_map=TENSOR_MAP,
        **addresses("out inputs bias ptr order"),
        **dict.fromkeys(["rows", "segments", "k", "n"], INT),
        runs=UNSIGNED,
        run_length=UNSIGNED,
        leftover=FLOAT,
    ),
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
_OUTER = Source("matmul/hopper_outer.cu", multiply=_OUTER_ARGUMENTS, finish=_OUTER_ARGUMENTS)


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

    def variant(self, source: Source, dtype: torch.dtype, **macros: object) -> Variant:
        return source.variant(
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
    return _product_tiles(problem).variant(_PRODUCT, problem.dtype, TRANSPOSED=transposed)


def outer_variant(problem: Problem) -> Variant:
    return _OUTER_TILES.variant(_OUTER, problem.dtype)


def _map(tensor: Tensor, shape: tuple[int, int, int], lines: int, rounds: bool) -> TensorMap:
    """If it `rounds`, float32 arrives as TF32."""
    kind = _UINT16 if tensor.element_size() == 2 else _TFLOAT32 if rounds else _FLOAT32
    return TensorMap(tensor, kind, *shape, lines)


def _build_product(problem: Problem, device: Device) -> Run:
    gpu, tiles, k, n = open_gpu(device.index), _product_tiles(problem), problem.k, problem.n
    kernel = gpu.function(product_variant(problem), "multiply", overlaps=True)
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
        if is_misaligned(out, inputs, other):
            return run_on_aligned_copies(run, (out,), inputs, ptr, order, other, bias)
        rows, segments = out.shape[0], other.shape[0]
        slots = rows // tiles.height + segments + 1
        length = ceil_div(slots, most_runs)
        runs = ceil_div(slots, length)
        fields = dict(
            input_map=_map(inputs, (1, rows, k), tiles.height, rounds=True),
            weight_map=_map(other, (segments, *stored), lines, rounds=True),
            out=out,
            inputs=inputs,
            bias=bias,
            ptr=ptr,
            order=order,
            rows=rows,
            segments=segments,
            k=k,
            n=n,
            runs=runs,
            run_length=length,
            leftover=leftover,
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
        and problem.k * problem.n * problem.dtype.itemsize > tuning.WGMMA_MAP_BYTES
    )


def _build_outer(problem: Problem, device: Device) -> Run:
    gpu, tiles, k, n = open_gpu(device.index), _OUTER_TILES, problem.k, problem.n
    multiply, finish = (
        gpu.function(outer_variant(problem), name, overlaps=True) for name in ("multiply", "finish")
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
        if is_misaligned(out, inputs, grads):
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
    few_rows = 2 * tuning.WGMMA_MIN_ROWS if is_gathered else tuning.WGMMA_MIN_ROWS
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
        join=join,
    )
    for op, build in [("segment_matmul", _build_product), ("segment_outer", _build_outer)]
]
