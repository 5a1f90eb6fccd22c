"""Weighted sums of gathered rows; see kernels/sparse/segment_sum.comp."""

from torch import Tensor

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.ops import splits
from opsdispatch.backends.vulkan.ops.reduction import Reduction, add_rows, sum_variant
from opsdispatch.backends.vulkan.ops.rows import Rows
from opsdispatch.backends.vulkan.runtime import devices
from opsdispatch.plugin import Device, Problem, Run


def build(problem: Problem, device: Device) -> Run:
    dtypes = problem.dtype, problem.dtype

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        index: Tensor | None,
        weight: Tensor | None,
        spoiled: Tensor | None,
    ) -> None:
        width, heads = out.shape[1], 1 if weight is None else weight.shape[1]
        with devices.streaming(device.index, out) as stream:
            sources, sums = Rows(stream, inputs, index), Reduction(stream, out, tuning.SUMMED_ROWS)
            position_bytes = sources.position_bytes + sums.position_bytes + 4 * heads
            budget = stream.budget()
            for span in splits.spans(ptr.numpy(), position_bytes, sums.segment_bytes, budget):
                with stream.batch() as batch, sums.over(batch, span) as targets:
                    rows = sources.read(batch, span.positions)
                    weights = 0
                    if weight is not None:
                        weights = batch.upload(weight[span.positions], pad=False)
                    add_rows(batch, targets, dtypes, rows, width, weights, heads)

    devices.prepare(device.index, [sum_variant(*dtypes)])
    return run
