"""The ragged product; see kernels/matmul/segment_matmul.comp."""

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.ops import splits, tiling
from opsdispatch.backends.vulkan.ops.rows import Rows, select
from opsdispatch.backends.vulkan.runtime import devices
from opsdispatch.backends.vulkan.runtime.variant import Variant, ceil_div, padded
from opsdispatch.plugin import Device, Problem, Run

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.stream import Stream


def build(tier: str, problem: Problem, device: Device) -> Run:
    chosen = tiling.choose(tier, problem, device)
    transposed = "transposed" in problem.flags

    def variant(indexed: bool) -> Variant:
        has_bias = "bias" in problem.flags
        return chosen.variant(
            "segment_matmul", b_transposed=transposed, indexed=indexed, has_bias=has_bias
        )

    def multiply(
        stream: "Stream",
        out: Tensor,
        inputs: Tensor,
        ptr: splits.Integers,
        order: Tensor | None,
        other: Tensor,
        bias: Tensor | None,
    ) -> None:
        _, k, n = other.shape
        weights = other.mT if transposed else other
        sources, results = (
            Rows(stream, rows, order, chosen.follows_index) for rows in (inputs, out)
        )
        (used,) = np.diff(ptr).nonzero()  # the weights of empty segments stay on the host
        position_bytes = sources.position_bytes + results.position_bytes
        segment_bytes = padded(k + 1) * padded(n) * other.itemsize
        budget = stream.budget(tuning.WEIGHTS_PER_BATCH * segment_bytes)
        for span in splits.spans(
            np.append(0, ptr[used + 1]), position_bytes, segment_bytes, budget
        ):
            with stream.batch() as batch:
                segments = used[span.segments]
                cut = splits.cut(span.ptr, chosen.tile.height * chosen.tile.stacked)
                source = sources.read(batch, span.positions)
                result = results.write(batch, span.positions)
                addresses = (
                    cut.upload(batch),
                    *result,
                    *source,
                    batch.upload(*select(weights, segments)),
                    0 if bias is None else batch.upload(*select(bias, segments)),
                )
                groups = cut.total * ceil_div(n, chosen.tile.width)
                indexed = bool(source.indices or result.indices)
                batch.dispatch(variant(indexed), groups, addresses, (span.ptr[-1], k, n))

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        order: Tensor | None,
        other: Tensor,
        bias: Tensor | None,
    ) -> None:
        with devices.streaming(device.index, out) as stream:
            for block in tiling.column_blocks(problem.k, problem.n, stream.max_buffer_bytes):
                part = None if bias is None else bias[:, block]
                multiply(stream, out[:, block], inputs, ptr.numpy(), order, other[..., block], part)

    devices.prepare(device.index, [variant(indexed=False)])
    return run
