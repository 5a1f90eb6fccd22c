"""Launches the ragged product."""

from torch import Tensor

from opsdispatch.plugin import Problem, Run
from opsdispatch_triton.kernels.segment_matmul import multiply
from opsdispatch_triton.runtime import TILE_SHIFT, constants, count_tiles, launch_scope


def build(problem: Problem) -> Run:
    k, n, leftover = problem.k, problem.n, problem.leftover
    fixed = constants(problem) | {"TRANSPOSED": "transposed" in problem.flags}
    scope = launch_scope(problem.device)

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        order: Tensor | None,
        other: Tensor,
        bias: Tensor | None,
    ) -> None:
        rows, segments = inputs.shape[0], other.shape[0]
        slots = (rows >> TILE_SHIFT) + segments + 1  # the leftover rows are one more segment
        tensors = out, inputs, ptr, order, other, bias
        with scope():
            launch = multiply[(slots * count_tiles(n),)]
            launch(*tensors, rows, segments, k, n, leftover, SHIFT=TILE_SHIFT, **fixed)

    return run
