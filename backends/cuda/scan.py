"""Shapes the tiles of the scans, and launches them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opsdispatch.backends.cuda import tiling
from opsdispatch.backends.cuda.compiler import Variant
from opsdispatch.backends.cuda.runtime import address, open_gpu
from opsdispatch.backends.cuda.tiling import ELEMENTS, VECTOR_BYTES, ceil_div
from opsdispatch.plugin import FLOAT_DTYPES, SCAN_OPS, Device, Kernel, Problem, Run, sum_dtype

_ELEMENTS = {**ELEMENTS, torch.int64: "i64"}
_RADIX = 16
_MAX_COLUMNS = 32


class Block(NamedTuple):
    threads: int
    items: int
    min_blocks: int


def _block(bytes_per_item: int) -> Block:
    """About 34 KB of tile, so that six blocks fit on a large multiprocessor."""
    return Block(256, 128 // max(bytes_per_item, 4) + 1, min_blocks=4)


def variant(dtype: torch.dtype, op: str) -> tuple[Variant, Block]:
    """`op` is one of `SCAN_OPS`, or "linear"."""
    block = _block(dtype.itemsize * (2 if op == "linear" else 1))
    sizes = {name.upper(): value for name, value in block._asdict().items()}
    return Variant.of("scan.cu", ELEMENT=_ELEMENTS[dtype], OP=f"k{op.title()}", **sizes), block


def _arrange(width: int, vector: int, threads: int) -> tuple[int, int]:
    """The columns of a tile, and the groups of threads that each take one thread for each."""
    if width > _MAX_COLUMNS:
        columns = ceil_div(ceil_div(width, ceil_div(width, _MAX_COLUMNS)), vector) * vector
        return columns, threads // columns
    # So that every tile starts on a vector.
    multiple = vector // math.gcd(vector, width)
    return width, threads // width // multiple * multiple or threads // width


def _build(problem: Problem, device: Device) -> Run:
    gated, width = problem.op == "linear_scan", max(problem.n, 1)
    code, block = variant(problem.dtype, next(iter(problem.flags & set(SCAN_OPS)), "linear"))
    kernel = open_gpu(device.index).function(code, "scan", "7Q3q4i3I2if")
    columns, groups = _arrange(width, VECTOR_BYTES // problem.dtype.itemsize, block.threads)
    strips, height = ceil_div(width, columns), groups * block.items
    field_dtype, shape = sum_dtype(problem.dtype), (width, problem.heads, columns, groups)
    options = "reverse" in problem.flags, "exclusive" in problem.flags, problem.leftover

    def launch(
        out: Tensor, gates: Tensor | None, values: Tensor, ptr: Tensor, initial: Tensor | None
    ) -> None:
        batches, length, _ = out.shape
        tiles = ceil_div(batches * length, height)
        nodes = tiles + tiles // (_RADIX - 1)
        statuses = out.new_zeros(1 + strips * nodes, dtype=torch.int32)
        fields = out.new_empty(strips * nodes * columns * (1 + gated), dtype=field_dtype)
        tensors = *map(address, (out, values, gates, initial, ptr)), statuses.data_ptr() + 4
        sizes = batches, length, ptr.shape[0] - 1, *shape, tiles, strips, nodes
        kernel.launch(
            tiles * strips, block.threads, 0, (*tensors, address(fields), *sizes, *options)
        )

    return launch if gated else lambda out, x, ptr: launch(out, None, x, ptr, None)


KERNELS = [
    Kernel(
        op=op,
        name="onepass",
        rank=80,
        features=["sm70"],
        dtypes=dtypes,
        cannot=tiling.cannot,
        build=_build,
        fills_leftover=True,
    )
    for op, dtypes in [("scan", tuple(_ELEMENTS)), ("linear_scan", FLOAT_DTYPES)]
]
