"""The ragged outer product and the bias gradient; see kernels/matmul/segment_outer.comp."""

from typing import TYPE_CHECKING

from torch import Tensor

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.ops import splits, tiling
from opsdispatch.backends.vulkan.ops.reduction import Reduction, add_rows
from opsdispatch.backends.vulkan.ops.rows import Rows
from opsdispatch.backends.vulkan.runtime import devices
from opsdispatch.backends.vulkan.runtime.variant import Variant, ceil_div
from opsdispatch.plugin import Device, Problem, Run

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.stream import Stream


def build(tier: str, problem: Problem, device: Device) -> Run:
    chosen = tiling.choose(tier, problem, device)
    k, tile = problem.k, chosen.tile
    split_rows = max(tuning.OUTER_SPLIT_ROWS, 4 * min(k, problem.n))

    def variant(indexed: bool) -> Variant:
        return chosen.variant("segment_outer", a_transposed=True, indexed=indexed)

    def multiply(
        stream: "Stream",
        out: Tensor,
        sums: Tensor | None,
        inputs: Tensor,
        grads: Tensor,
        ptr: splits.Integers,
        order: Tensor | None,
    ) -> None:
        n = grads.shape[1]
        tiles = ceil_div(k, tile.height) * ceil_div(n, tile.width)
        lefts, rights = (
            Rows(stream, rows, order, chosen.follows_index) for rows in (inputs, grads)
        )
        products = Reduction(stream, out, split_rows) if k else None
        totals = None if sums is None else Reduction(stream, sums, tuning.SUMMED_ROWS)
        reductions = [each for each in (products, totals) if each]
        position_bytes = lefts.position_bytes + rights.position_bytes
        position_bytes += sum(each.position_bytes for each in reductions)
        segment_bytes = sum(each.segment_bytes for each in reductions)
        budget = stream.budget(tuning.RESULTS_PER_BATCH * segment_bytes)
        for span in splits.spans(ptr, position_bytes, segment_bytes, budget):
            with stream.batch() as batch:
                left, right = lefts.read(batch, span.positions), rights.read(batch, span.positions)
                if products:
                    with products.over(batch, span) as targets:
                        addresses = *targets.addresses, *left, *right
                        indexed = bool(left.indices or right.indices)
                        batch.dispatch(variant(indexed), targets.splits * tiles, addresses, (k, n))
                if totals:
                    with totals.over(batch, span) as targets:
                        add_rows(batch, targets, (problem.dtype, problem.dtype), right, n)

    def run(
        out: Tensor,
        sums: Tensor | None,
        inputs: Tensor,
        grads: Tensor,
        ptr: Tensor,
        order: Tensor | None,
    ) -> None:
        with devices.streaming(device.index, out) as stream:
            for block in tiling.column_blocks(k, problem.n, stream.max_buffer_bytes):
                part = None if sums is None else sums[:, block]
                multiply(stream, out[..., block], part, inputs, grads[:, block], ptr.numpy(), order)

    devices.prepare(device.index, [variant(indexed=False)])
    return run
