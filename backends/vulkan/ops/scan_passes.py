"""Dispatches the passes of a scan; see kernels/scan/scan_passes.glsl."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.ops import scan_marks
from opsdispatch.backends.vulkan.ops.scan_tiling import Tiler, Tiling, pitch_of
from opsdispatch.backends.vulkan.ops.splits import Integers
from opsdispatch.backends.vulkan.runtime.adapter import Adapter
from opsdispatch.backends.vulkan.runtime.variant import TYPES, Variant, ceil_div, padded
from opsdispatch.plugin import SCAN_OPS, Problem, sum_dtype

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.stream import Batch


class Matrix(NamedTuple):
    """What is scanned. The addresses and the depths are those of kernels/scan/scan_tile.glsl."""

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
    holds_effects: bool = False


class Passes:
    """The shaders of one problem on one device."""

    def __init__(self, problem: Problem, adapter: Adapter) -> None:
        self.carried = sum_dtype(problem.dtype)
        self.reverse = "reverse" in problem.flags
        self._problem, self._tiler = problem, Tiler(adapter, self.carried)

    def _variant(
        self, tiling: Tiling, dtype: torch.dtype, reduces: bool, gating: tuple[bool, bool]
    ) -> Variant:
        """`gating` is whether columns share their gates, and whether there are initial states."""
        constants = tiling.threads, TYPES.get(dtype, 0), tiling.items, reduces, tiling.run_tiles > 1
        if self._problem.op == "linear_scan":
            return Variant("linear_scan", (*constants, *gating))
        (op,) = self._problem.flags & set(SCAN_OPS)
        shader = "scan_int64" if dtype == torch.int64 else "scan"
        return Variant(shader, (*constants, SCAN_OPS.index(op)))

    def smallest_variant(self) -> Variant:
        """All that a call of one tile needs."""
        problem = self._problem
        gating = problem.heads < problem.n, "initial" in problem.flags
        return self._variant(self._tiler.usual(problem.n), problem.dtype, False, gating)

    def _last_marks(self, batch: "Batch", matrix: Matrix, run_rows: int) -> int:
        """0 unless they spare enough reading to be worth a workgroup's waiting for them."""
        rows, spared = scan_marks.last_in_runs(matrix.restarts, matrix.rows, run_rows, self.reverse)
        return batch.upload_index(rows) if spared > tuning.SCAN_LEAST_SPARED * matrix.rows else 0

    def dispatch(self, batch: "Batch", matrix: Matrix, carry_in: int, carry_out: int) -> None:
        """The carries are rows of running values, or 0 where there is no piece before or after."""
        rows, width, pitch = matrix.rows, matrix.width, pitch_of(matrix.width)
        tiling = self._tiler.choose(rows, width, may_be_tall=matrix.holds_effects)
        runs, strips = ceil_div(rows, tiling.run_rows), ceil_div(pitch, tiling.columns)
        marks = batch.upload(scan_marks.as_bits(matrix.restarts, rows), pad=False)
        counts = 0
        if matrix.initial:
            counts = batch.upload(scan_marks.counts_before_words(matrix.restarts, rows), pad=False)
        operands = matrix.results, matrix.values, matrix.gates, marks, matrix.initial, counts
        numbers = (
            *(rows, width, pitch),
            *(tiling.columns, tiling.teams, strips, runs, tiling.run_tiles),
            *(matrix.depth, matrix.first_depth, self.reverse | matrix.exclusive << 1),
        )
        gating = matrix.depth > 1, bool(matrix.initial)

        def run(reduces: bool, *addresses: int) -> None:
            variant = self._variant(tiling, matrix.dtype, reduces, gating)
            batch.dispatch(variant, runs * strips, (*operands, *addresses), numbers)

        if runs == 1:
            run(False, 0, 0, carry_in, carry_out)
            return
        size = padded(runs * pitch) * self.carried.itemsize
        values = batch.scratch(2 * size if matrix.gates else size).address
        gates = matrix.gates and values + size
        run(True, values, self._last_marks(batch, matrix, tiling.run_rows), 0, 0)
        restarts = matrix.restarts // tiling.run_rows
        effects = Matrix(
            self.carried, runs, width, restarts, values, values, gates, holds_effects=True
        )
        self.dispatch(batch, effects, carry_in, carry_out)
        run(False, values, 0, carry_in, 0)
