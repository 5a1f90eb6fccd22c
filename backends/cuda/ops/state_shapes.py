"""How the blocks that carry a matrix state are shaped: see `lane_state.cuh`, `chunk_pass.cuh`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from opsdispatch.backends.cuda.ops.tiling import VECTOR_BYTES, WARP_SIZE, ceil_div
from opsdispatch.backends.cuda.runtime.gpu import Chip
from opsdispatch.backends.cuda.runtime.launches import Fields
from opsdispatch.backends.cuda.runtime.structs import I64, INT, Struct
from opsdispatch.plugin import Device, Problem, sum_dtype

PATCH = 16
HALF_BYTES = 2
SIZES = Struct("Sizes", segments=I64, heads=INT, keys=INT, width=INT, strips=INT)

_ELEMENTS = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
}
_MAX_KEYS = 256
_MAX_WIDTH = 2**22  # so that a place in a state fits in 32 bits
_VECTOR = VECTOR_BYTES // HALF_BYTES


def type_macros(dtype: torch.dtype) -> dict[str, object]:
    return {"ELEMENT": _ELEMENTS[dtype], "SUM": _ELEMENTS[sum_dtype(dtype)]}


def sizes(problem: Problem, segments: int, strips: int) -> Fields:
    return dict(
        segments=segments, heads=problem.heads, keys=problem.k, width=problem.n, strips=strips
    )


def cannot(problem: Problem, device: Device) -> Iterator[str]:
    if problem.k > _MAX_KEYS:
        yield f"takes K up to {_MAX_KEYS}"
    if problem.n > _MAX_WIDTH:
        yield f"takes V up to {_MAX_WIDTH}"


def cannot_on_tensor_cores(problem: Problem, device: Device) -> Iterator[str]:
    yield from cannot(problem, device)
    if problem.k % _VECTOR or problem.n % _VECTOR:
        yield f"takes K and V that are multiples of {_VECTOR}"


def _padded(keys: int, step: int) -> int:
    return ceil_div(max(keys, 1), step) * step


class LaneShape(NamedTuple):
    keys: int
    team: int

    @property
    def threads(self) -> int:
        return 128

    @property
    def strip_width(self) -> int:
        return self.threads // self.team * 2


def lane_shape(problem: Problem) -> LaneShape:
    team = 8 if problem.k <= 128 else 16
    return LaneShape(_padded(problem.k, 4 * team), team)


class PassShape(NamedTuple):
    keys: int
    chunk: int
    workers: int
    movers: int
    stages: int

    @property
    def threads(self) -> int:
        return (self.workers + self.movers) * WARP_SIZE

    @property
    def strip_width(self) -> int:
        return self.workers * PATCH

    @property
    def operand_bytes(self) -> int:
        """Of a chunk's two tiles of keys and one of values."""
        return 2 * tile_bytes(self.chunk, self.keys) + tile_bytes(self.chunk, self.strip_width)


def tile_bytes(rows: int, columns: int) -> int:
    return rows * (columns * HALF_BYTES + VECTOR_BYTES)


def pass_shapes(
    problem: Problem, chip: Chip, chunk: int, movers: int, stages: int
) -> Iterator[PassShape]:
    """From the best to the one that needs the least shared memory.

    Wide strips fetch the keys less often. Narrow ones are for problems that would leave
    multiprocessors idle, so their blocks have room for one more stage.
    """
    keys, narrow_strips = _padded(problem.k, 32), ceil_div(problem.n, 2 * PATCH)
    blocks = max(problem.segments // 2, 1) * problem.heads * narrow_strips
    if narrow_strips > 1 and blocks > chip.multiprocessors:
        yield from (PassShape(keys, chunk, 4, movers, each) for each in range(stages, 1, -1))
    yield from (PassShape(keys, chunk, 2, min(movers, 2), n) for n in range(stages + 1, 1, -1))


def macros(shape: LaneShape | PassShape) -> dict[str, object]:
    return {name.upper(): value for name, value in shape._asdict().items()}
