"""Dot products of gathered rows; see kernels/sparse/gathered_dot.comp."""

from torch import Tensor

from opsdispatch.backends.vulkan.ops.rows import Rows
from opsdispatch.backends.vulkan.runtime import devices
from opsdispatch.backends.vulkan.runtime.variant import PLAIN_THREADS, TYPES, Variant, ceil_div
from opsdispatch.plugin import Device, Problem, Run


def build(problem: Problem, device: Device) -> Run:
    variant = Variant("gathered_dot", (PLAIN_THREADS, TYPES[problem.dtype]))

    def run(
        out: Tensor, left: Tensor, left_index: Tensor, right: Tensor, right_index: Tensor | None
    ) -> None:
        (count, heads), width = out.shape, left.shape[1]
        with devices.streaming(device.index, out) as stream:
            lefts, rights = Rows(stream, left, left_index), Rows(stream, right, right_index)
            position_bytes = lefts.position_bytes + rights.position_bytes + 4 * heads
            step = max(1, stream.budget() // position_bytes)
            for begin in range(0, count, step):
                positions = slice(begin, min(begin + step, count))
                size = positions.stop - begin
                with stream.batch() as batch:
                    addresses = (
                        batch.download(out[positions], pad=False),
                        *lefts.read(batch, positions),
                        *rights.read(batch, positions),
                    )
                    groups = ceil_div(size * heads, PLAIN_THREADS)
                    batch.dispatch(variant, groups, addresses, (size, width, heads))

    devices.prepare(device.index, [variant])
    return run
