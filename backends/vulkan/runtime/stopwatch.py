"""Times shaders by the GPU's own clock, apart from the transfers around them."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from opsdispatch.backends.vulkan.runtime import api, devices
from opsdispatch.backends.vulkan.runtime.api import NULL, Handle, ffi, lib, struct
from opsdispatch.backends.vulkan.runtime.gpu import Gpu
from opsdispatch.backends.vulkan.runtime.queues import Command, Queue
from opsdispatch.backends.vulkan.runtime.variant import PLAIN_THREADS, Variant

WARM_UP_SECONDS = 0.5  # an idle H100 runs at a quarter of its speed for the first 0.25 s

_COPY = Variant("copy", (PLAIN_THREADS,))
_COPIED_BY_A_GROUP = PLAIN_THREADS * 4 * 16  # as in kernels/copy.comp


class Stopwatch:
    """While it is set on a Gpu, a call is one batch if it fits, and its shaders run many times."""

    def __init__(self, gpu: Gpu, repeats: int) -> None:
        self._gpu, self._repeats = gpu, repeats
        self._bits = gpu.physical.families[gpu.shaders.place.family].timestampValidBits
        if not self._bits:
            raise RuntimeError(f"{gpu.adapter.name} has no timestamps")
        info = struct(
            "QueryPoolCreateInfo", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=repeats + 1
        )
        self._stamps = api.create("QueryPool", lib.vkCreateQueryPool, gpu.device, info, NULL)
        self.samples = [0.0] * repeats
        """Seconds in shaders for each repeat, summed over all batches so far."""

    def warm_up(self, commands: Sequence[Command], after: Queue | None) -> None:
        end = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < end:
            self._gpu.shaders.submit([*commands] * self._repeats, after)

    def around(self, commands: Sequence[Command]) -> Command:
        def timed(buffer: Handle) -> None:
            lib.vkCmdResetQueryPool(buffer, self._stamps, 0, self._repeats + 1)
            for stamp in range(self._repeats + 1):
                for command in commands:
                    command(buffer)
                when = lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
                lib.vkCmdWriteTimestamp(buffer, when, self._stamps, stamp)

        return timed

    def read(self) -> None:
        """After a batch has finished, and before the next is submitted."""
        ticks = ffi.new("uint64_t[]", self._repeats + 1)
        flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
        arguments = self._stamps, 0, len(ticks), ffi.sizeof(ticks), ticks, 8, flags
        api.check(lib.vkGetQueryPoolResults(self._gpu.device, *arguments), "read timestamps")
        tick = self._gpu.physical.core.limits.timestampPeriod * 1e-9
        for repeat in range(self._repeats):
            self.samples[repeat] += (ticks[repeat + 1] - ticks[repeat]) % (1 << self._bits) * tick

    def close(self) -> None:
        lib.vkDestroyQueryPool(self._gpu.device, self._stamps, NULL)


@contextlib.contextmanager
def timing(index: int, repeats: int) -> Iterator[list[float]]:
    """Gives the samples of the calls made inside it, on the device of that index."""
    with devices.using(index) as gpu:
        gpu.stopwatch = stopwatch = Stopwatch(gpu, repeats)
        try:
            yield stopwatch.samples
        finally:
            gpu.stopwatch = None
            if devices.is_open(gpu):
                stopwatch.close()


def copy_seconds(index: int, size: int, repeats: int) -> list[float]:
    """Samples of a shader that copies `size` bytes, a multiple of 8 KiB, within the device."""
    with (
        timing(index, repeats) as samples,
        devices.streaming(index) as stream,
        stream.batch() as batch,
    ):
        buffers = [batch.scratch(size).address for _ in range(2)]
        batch.dispatch(_COPY, size // _COPIED_BY_A_GROUP, buffers, ())
    return samples
