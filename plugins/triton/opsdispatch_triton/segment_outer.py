"""Chooses how long a piece of the ragged outer product is, and launches it."""

from torch import Tensor

from opsdispatch.plugin import Problem, Run, sum_dtype
from opsdispatch_triton.kernels.segment_outer import add_partials, multiply
from opsdispatch_triton.runtime import constants, count_tiles, launch_scope

_WANTED_PROGRAMS = 1024  # several for each core of a large GPU
_MIN_PIECE_ROWS = 256
_MAX_PIECE_ROWS = 4096  # longer sums in one register lose accuracy
_ADDED_ELEMENTS = 128
_ADDED_PIECES = 16


def _piece_shift(problem: Problem, tiles: int) -> int:
    """Enough pieces to fill a GPU, each long enough for its partial sum to be cheap."""
    wanted = min(problem.rows * tiles // _WANTED_PROGRAMS, _MAX_PIECE_ROWS)
    return max(wanted, _MIN_PIECE_ROWS, 4 * min(problem.k, problem.n)).bit_length() - 1


def _add_partials(out: Tensor, partials: Tensor, ptr: Tensor, stretches: int, shift: int) -> None:
    segments, size = out.shape[0], out.numel() // out.shape[0]
    if programs := stretches * -(-size // _ADDED_ELEMENTS):
        launch = add_partials[(programs,)]
        launch(out, partials, ptr, segments, size, shift, _ADDED_ELEMENTS, _ADDED_PIECES)


def build(problem: Problem) -> Run:
    k, n, summed = problem.k, problem.n, sum_dtype(problem.dtype)
    tiles = max(count_tiles(k), 1) * count_tiles(n)  # with K = 0 there are still the column sums
    shift, fixed = _piece_shift(problem, tiles), constants(problem)
    scope = launch_scope(problem.device)

    def run(
        out: Tensor,
        sums: Tensor | None,
        inputs: Tensor,
        grads: Tensor,
        ptr: Tensor,
        order: Tensor | None,
    ) -> None:
        segments, stretches = out.shape[0], inputs.shape[0] >> shift
        partials = out.new_empty((2 * stretches, k, n), dtype=summed)
        partial_sums = None if sums is None else out.new_empty((2 * stretches, n), dtype=summed)
        tensors = out, sums, partials, partial_sums, inputs, grads, ptr, order
        with scope():
            multiply[((stretches + segments) * tiles,)](*tensors, segments, k, n, shift, **fixed)
            _add_partials(out, partials, ptr, stretches, shift)
            if sums is not None and partial_sums is not None:
                _add_partials(sums, partial_sums, ptr, stretches, shift)

    return run
