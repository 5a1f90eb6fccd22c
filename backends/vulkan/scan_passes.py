"""Shapes the tiles of a scan and dispatches its passes; see kernels/scan_passes.glsl."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from opsdispatch.backends.vulkan import scan_marks
from opsdispatch.backends.vulkan.adapter import Adapter
from opsdispatch.backends.vulkan.pieces import Integers
from opsdispatch.backends.vulkan.variant import PLAIN_THREADS, TYPES, Variant, ceil_div, padded
from opsdispatch.plugin import SCAN_OPS, Problem, sum_dtype

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.stream import Batch

_STRIP_COLUMNS = 32  # a cache line of float32
_THREADS, _SHARED_BYTES = 256, 32 << 10  # half of each will do on any device
_ITEMS = {torch.float32: 17, torch.int64: 9}


def is_padded(width: int) -> bool:
    """Narrow rows are not, since that would multiply their bytes."""
    return width > _STRIP_COLUMNS


def pitch_of(width: int) -> int:
    return padded(width) if is_padded(width) else width


class Matrix(NamedTuple):
    """What is scanned. The addresses and the depths are those of kernels/scan_tile.glsl."""

    dtype: torch.dtype
    rows: int
    width: int
    restarts: Integers
    results: int
    values: int
    gates: int = 0
    initial: int = 0
    depth: int = 1
    first_depth: int = 0
    exclusive: bool = False


class Passes:
    """The shaders of one problem on one device."""

    def __init__(self, problem: Problem, adapter: Adapter) -> None:
        self.carried = sum_dtype(problem.dtype)
        self.reverse = "reverse" in problem.flags
        self._dtype, self._items = problem.dtype, _ITEMS[self.carried]
        is_roomy = adapter.max_threads >= _THREADS and adapter.shared_bytes >= _SHARED_BYTES
        self._threads = _THREADS if is_roomy else PLAIN_THREADS
        self._shader = "scan_int64" if problem.dtype == torch.int64 else problem.op
        self._op = [code for code, op in enumerate(SCAN_OPS) if op in problem.flags]

    def _variant(self, dtype: torch.dtype, reduces: bool) -> Variant:
        constants = self._threads, TYPES.get(dtype, 0), self._items, reduces, *self._op
        return Variant(self._shader, constants)

    def variants(self) -> list[Variant]:
        dtypes = self._dtype, self.carried
        return [self._variant(dtype, reduces) for dtype in dtypes for reduces in (False, True)]

    def _columns_and_teams(self, rows: int, width: int) -> tuple[int, int]:
        if not is_padded(width):
            return width, self._threads // width // 4 * 4  # so that tiles start at whole quads
        columns, teams = _STRIP_COLUMNS, self._threads // _STRIP_COLUMNS
        while teams // 2 * self._items >= rows and columns < width:  # teams would stand idle
            columns, teams = columns * 2, teams // 2
        return columns, teams

    def dispatch(self, batch: "Batch", matrix: Matrix, carry_in: int, carry_out: int) -> None:
        """The carries are rows of running values, or 0 where there is no piece before or after."""
        rows, width, pitch = matrix.rows, matrix.width, pitch_of(matrix.width)
        columns, teams = self._columns_and_teams(rows, width)
        height = teams * self._items
        tiles, strips = ceil_div(rows, height), ceil_div(pitch, columns)
        marks = batch.upload(scan_marks.as_bits(matrix.restarts, rows), pad=False)
        counts = 0
        if matrix.initial:
            counts = batch.upload(scan_marks.counts_before_words(matrix.restarts, rows), pad=False)
        operands = matrix.results, matrix.values, matrix.gates, marks, matrix.initial, counts
        sizes = rows, width, pitch, columns, teams, strips, tiles, matrix.depth, matrix.first_depth

        def run(reduces: bool, *addresses: int) -> None:
            numbers = *sizes, self.reverse, matrix.exclusive
            variant = self._variant(matrix.dtype, reduces)
            batch.dispatch(variant, tiles * strips, (*operands, *addresses), numbers)

        if tiles == 1:
            run(False, 0, 0, carry_in, carry_out)
            return
        size = tiles * pitch * self.carried.itemsize
        values, gates = batch.scratch(size).address, matrix.gates and batch.scratch(size).address
        run(True, values, gates, 0, 0)
        effects = Matrix(
            self.carried, tiles, width, matrix.restarts // height, values, values, gates
        )
        self.dispatch(batch, effects, carry_in, carry_out)
        run(False, values, gates, carry_in, 0)
