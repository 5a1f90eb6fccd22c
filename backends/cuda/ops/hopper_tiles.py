"""Chooses the tiles of Hopper's products, and says where `tensorop` is the faster."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from opsdispatch.backends.cuda import tuning
from opsdispatch.backends.cuda.ops.tiling import ELEMENTS, has_short_segments, math_for
from opsdispatch.backends.cuda.runtime.compiler import Source, Variant
from opsdispatch.plugin import Device, Problem

LINE_BYTES = 128
_GROUP_SIZE = 128
_INSTRUCTIONS = {
    torch.float32: "8_F32TF32TF32_SS_TN",
    torch.float16: "16_F32F16F16_SS",
    torch.bfloat16: "16_F32BF16BF16_SS",
}
DTYPES = tuple(_INSTRUCTIONS)


class Tiles(NamedTuple):
    """The Python side of `kernels/matmul/hopper_ring.cuh`."""

    height: int
    width: int = 256
    stages: int = 4
    splits: bool = False
    """Three TF32 products make one in full float32. Such tiles take any rows, and need no maps."""

    @property
    def shared_bytes(self) -> int:
        lines = self.stages * (self.height + self.width)
        lines += self.stages * self.height if self.splits else self.height  # small parts or scratch
        return lines * LINE_BYTES + 1024 + 24 * self.stages

    def threads(self, helpers: int = 1) -> int:
        return (helpers + (self.width if self.splits else self.height) // 64) * _GROUP_SIZE

    def variant(self, source: Source, dtype: torch.dtype, **macros: object) -> Variant:
        usual, split = f"{self.width}x{_INSTRUCTIONS[dtype]}", f"{self.height}x8_F32TF32TF32_RS_TN"
        return source.variant(
            ELEMENT=ELEMENTS[dtype],
            TF32=int(dtype == torch.float32),
            **{name.upper(): int(value) for name, value in self._asdict().items()},
            **macros,
            INSTRUCTION=f"MMA_64x{split if self.splits else usual}",
            SHARED_BYTES=self.shared_bytes,
        )._replace(architecture_suffix="a")


def _is_full_float32(problem: Problem) -> bool:
    return math_for(problem, tensor_cores=True) == "kSplit"


def tiles_for(problem: Problem) -> Tiles:
    is_outer = problem.op.endswith("outer")
    if _is_full_float32(problem) or problem.op.startswith("grouped"):
        if has_short_segments(problem) and not is_outer:
            return Tiles(height=64, width=128, stages=6, splits=True)
        return Tiles(height=128, width=128, splits=True)
    # A low tile has one warpgroup, whose stores nothing hides. It suits only short segments, and
    # only where the weight need not be fetched again for each tile.
    keeps_weight = problem.dtype.itemsize == 2 and problem.k <= 256 and not is_outer
    return Tiles(height=64 if keeps_weight and has_short_segments(problem) else 128)


def should_not(problem: Problem, device: Device) -> Iterator[str]:
    """By sweeps on an H100. Below these sizes `tensorop` runs at the speed of memory."""
    if _is_full_float32(problem):
        yield from _against_splitting(problem)
    elif problem.op.startswith("grouped"):
        yield "makes three products where TF32 allows one"
    else:
        yield from _against_one_product(problem)


def _against_splitting(problem: Problem) -> Iterator[str]:
    narrow, wide = sorted([problem.k, problem.n])
    # A layer's spread bias and the gradient of its scores are nearly all stores, which it overlaps.
    only_stores = problem.op == "grouped_matmul" and problem.k <= 32
    if (narrow <= 32 and not only_stores) or wide <= 64:
        yield "has tiles that are too wide for these rows"
    elif (
        problem.op.endswith("outer") and wide <= 128 and problem.rows < tuning.SPLIT_MIN_OUTER_ROWS
    ):
        yield "is slower on so few rows"


def _against_one_product(problem: Problem) -> Iterator[str]:
    is_tf32, is_outer = problem.dtype == torch.float32, problem.op == "segment_outer"
    is_short = has_short_segments(problem)
    is_narrow = max(problem.k, problem.n) <= 256
    if problem.n <= (64 if (is_tf32 or is_outer) and not is_short else 128) or problem.k <= 64:
        yield "has tiles that are too wide for these rows"
    elif is_narrow and is_short and is_outer:
        yield "is slower on short segments"
    elif is_narrow and not is_short and problem.rows < _least_rows(problem):
        yield "is slower on so few rows"


def _least_rows(problem: Problem) -> int:
    """The rows from which one product of narrow rows is quicker on `wgmma`."""
    is_outer = problem.op == "segment_outer"
    if not is_outer and min(problem.k, problem.n) > 128:
        return tuning.WGMMA_MIN_ROWS // 2  # there `tensorop` already takes longer than the host
    # Beside a plan's launches the host sets the pace for longer, and here it has maps to make.
    is_gathered = "order" in problem.flags and not (is_outer and problem.n > 128)
    return 2 * tuning.WGMMA_MIN_ROWS if is_gathered else tuning.WGMMA_MIN_ROWS
