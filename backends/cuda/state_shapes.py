"""How the blocks that carry a matrix state are shaped: see `lane_state.cuh`, `chunk_pass.cuh`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opsdispatch.backends.cuda.runtime import Chip
from opsdispatch.backends.cuda.tiling import VECTOR_BYTES, WARP_SIZE, ceil_div
from opsdispatch.plugin import Device, Problem, sum_dtype

PATCH = 16
HALF_BYTES = 2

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


def _strips(problem: Problem, strip_width: int) -> int:
    """Of all states together, at the least."""
    return max(problem.segments // 2, 1) * problem.heads * ceil_div(problem.n, strip_width)


class LaneShape(NamedTuple):
    keys: int
    team: int
    columns: int

    @property
    def threads(self) -> int:
        return 128

    @property
    def strip_width(self) -> int:
        return self.threads // self.team * self.columns


def lane_shape(problem: Problem, chip: Chip, most_columns: int) -> LaneShape:
    """More columns a lane save reads of shared memory, but leave fewer blocks."""
    team = 8 if problem.k <= 128 else 16
    narrow = LaneShape(_padded(problem.k, 4 * team), team, columns=2)
    wide = narrow._replace(columns=most_columns)
    is_crowded = _strips(problem, wide.strip_width) >= 2 * chip.multiprocessors
    fits = problem.dtype != torch.float64 and problem.n > narrow.strip_width
    return wide if is_crowded and fits else narrow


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


def pass_shapes(problem: Problem, chip: Chip, chunk: int) -> Iterator[PassShape]:
    """From the best to the one that needs the least shared memory."""
    keys = _padded(problem.k, 32)
    is_narrow = problem.n <= 2 * PATCH or _strips(problem, 2 * PATCH) <= chip.multiprocessors
    for workers in (2,) if is_narrow else (4, 2):
        for stages in (4, 3, 2) if is_narrow else (3, 2):
            yield PassShape(keys, chunk, workers, 2, stages)


def macros(shape: LaneShape | PassShape) -> dict[str, object]:
    return {name.upper(): value for name, value in shape._asdict().items()}


def run_on_aligned_copies(
    run: Callable[..., None], outputs: tuple[Tensor, ...], *inputs: object
) -> None:
    """For the rare view that starts between two vector boundaries."""
    fresh = [torch.empty_like(each) for each in outputs]
    run(*fresh, *(each.clone() if isinstance(each, Tensor) else each for each in inputs))
    for output, result in zip(outputs, fresh, strict=True):
        output.copy_(result)
