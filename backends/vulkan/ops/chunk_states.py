"""The pass over each sequence's chunks; see kernels/delta/chunk_states.comp."""

from torch import Tensor

from opsdispatch.backends.vulkan.ops import delta_tiling
from opsdispatch.backends.vulkan.ops.sequences import Operand, Sequences
from opsdispatch.backends.vulkan.runtime import devices, probe
from opsdispatch.plugin import Device, Problem, Run


def build(problem: Problem, device: Device) -> Run:
    teams = delta_tiling.teams(problem, probe.adapters()[device.index])
    variant, reverse = teams.variant("chunk_states"), "reverse" in problem.flags

    def run(
        states: Tensor,
        updates: Tensor,
        final: Tensor,
        reads: Tensor,
        writes: Tensor,
        values: Tensor,
        decay: Tensor,
        extra: Tensor | None,
        ptr: Tensor,
        initial: Tensor | None,
    ) -> None:
        _, heads, rows, k = reads.shape
        numbers = k, values.shape[3], heads, rows, reverse
        with devices.streaming(device.index, states, updates, final) as stream:
            sequences = Sequences(stream, ptr, initial, final, reverse)
            results = [Operand(stream, each) for each in (states, updates)]
            sources = [
                None if each is None else Operand(stream, each)
                for each in (reads, writes, values, extra)
            ]
            chunk_bytes = sum(each.position_bytes for each in (*results, *sources) if each)
            for span in sequences.spans(chunk_bytes + 4 * heads):
                with stream.batch() as batch:
                    part, at = sequences.part(batch, span), span.positions
                    addresses = (
                        part.upload(batch),
                        *(each.write(batch, at) for each in results),
                        *(each.read(batch, at) if each else 0 for each in sources),
                        batch.upload(decay[at], pad=False),
                    )
                    batch.dispatch(variant, part.groups(problem, teams.width), addresses, numbers)

    devices.prepare(device.index, [variant])
    return run
