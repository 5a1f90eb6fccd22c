"""Runs a call as a series of batches, so that copying on the host, transfers and shaders overlap.

A device that shares the host's memory needs no transfers: its shaders work on the staged copies,
or on the tensors themselves.
"""

import collections
import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.runtime import queues, staging
from opsdispatch.backends.vulkan.runtime.api import Handle, ffi, lib
from opsdispatch.backends.vulkan.runtime.gpu import Gpu
from opsdispatch.backends.vulkan.runtime.memory import Buffer
from opsdispatch.backends.vulkan.runtime.queues import Command, Queue
from opsdispatch.backends.vulkan.runtime.variant import Variant, padded


def _copying(source: Buffer, target: Buffer, size: int) -> Command:
    region = ffi.new("VkBufferCopy *", (0, 0, size))
    return lambda commands: lib.vkCmdCopyBuffer(commands, source.handle, target.handle, 1, region)


class Batch:
    """Collects one submission. The addresses that it gives are good for its own shaders."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._transfers = not gpu.adapter.shares_host_memory
        self._uploads: list[Command] = []
        self._work: list[Command] = []
        self._downloads: list[Command] = []
        self._unpacking: list[Callable[[], None]] = []
        self._done: tuple[Queue, int] | None = None
        self.buffers: list[Buffer] = []

    def _take(self, size: int, on_host: bool) -> Buffer:
        self.buffers.append(self._gpu.memory.take(size, on_host))
        return self.buffers[-1]

    def scratch(self, size: int) -> Buffer:
        return self._take(size, on_host=False)

    def upload(self, tensor: Tensor, index: Tensor | None = None, pad: bool = True) -> int:
        """The address of a copy of `tensor[index]`, or 0 if that is empty."""
        pitch = padded(tensor.shape[-1]) if pad else tensor.shape[-1]
        if not (size := staging.size_of(tensor, index, pitch)):
            return 0
        staged = self._take(size, on_host=True)
        staging.pack(staged.mapped, tensor, index, pitch)
        if not self._transfers:
            return staged.address
        local = self.scratch(size)
        self._uploads.append(_copying(staged, local, size))
        return local.address

    def upload_index(self, index: Tensor) -> int:
        return self.upload(index.to(torch.int32).view(-1, 1), pad=False)

    def download(self, tensor: Tensor, index: Tensor | None = None, pad: bool = True) -> int:
        """The address at which the shaders are to leave `tensor[index]`, or 0 if that is empty."""
        pitch = padded(tensor.shape[-1]) if pad else tensor.shape[-1]
        if not (size := staging.size_of(tensor, index, pitch)):
            return 0
        staged = self._take(size, on_host=True)
        unpack = functools.partial(staging.unpack, staged.mapped, tensor, index, pitch)
        self._unpacking.append(unpack)
        if not self._transfers:
            return staged.address
        local = self.scratch(size)
        self._downloads.append(_copying(local, staged, size))
        return local.address

    def barrier(self) -> None:
        """Later shaders see all that has been written so far."""
        if self._work[-1:] != [queues.barrier]:
            self._work.append(queues.barrier)

    def copy(self, source: Buffer, target: Buffer, size: int) -> None:
        self._work += [_copying(source, target, size), queues.barrier]

    def dispatch(
        self, variant: Variant, groups: int, addresses: Sequence[int], numbers: Sequence[int]
    ) -> None:
        """The shader's push constants are the addresses, the numbers, and its `first_group`."""
        self.start(variant, groups, addresses, numbers)
        self.barrier()

    def start(
        self, variant: Variant, groups: int, addresses: Sequence[int], numbers: Sequence[int]
    ) -> None:
        """As `dispatch`, but later shaders may run beside it until the next barrier."""
        pipeline, layout = self._gpu.pipelines[variant], self._gpu.pipelines.layout
        form, most = f"{len(addresses)}Q{len(numbers) + 1}I", self._gpu.adapter.max_groups

        def record(commands: Handle) -> None:
            lib.vkCmdBindPipeline(commands, lib.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
            for first in range(0, groups, most):
                values = ffi.from_buffer(struct.pack(form, *addresses, *numbers, first))
                stage = lib.VK_SHADER_STAGE_COMPUTE_BIT
                lib.vkCmdPushConstants(commands, layout, stage, 0, len(values), values)
                lib.vkCmdDispatch(commands, min(most, groups - first), 1, 1)

        if groups:
            self._work.append(record)

    def submit(self) -> None:
        gpu = self._gpu
        work, after = self._work, gpu.uploads if self._transfers else None
        if self._uploads:
            gpu.uploads.submit(self._uploads)
        if gpu.stopwatch:
            gpu.stopwatch.warm_up(work, after)
            work = [gpu.stopwatch.around(work)]
        self._done = gpu.shaders, gpu.shaders.submit(work, after)
        if self._downloads:
            ticket = gpu.downloads.submit([*self._downloads, queues.barrier], gpu.shaders)
            self._done = gpu.downloads, ticket

    def finish(self) -> None:
        assert self._done is not None
        queue, ticket = self._done
        queue.wait(ticket)
        for unpack in self._unpacking:
            unpack()
        if self._gpu.stopwatch:
            self._gpu.stopwatch.read()


class Stream:
    """The batches of one call, and the buffers that they share."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._pending: collections.deque[Batch] = collections.deque()
        self._shared: list[Buffer] = []
        self.max_buffer_bytes = min(gpu.adapter.max_buffer_bytes, gpu.memory.capacity // 8)
        adapter = gpu.adapter
        self._imports = adapter.shares_host_memory and "host_import" in adapter.features

    def budget(self, least: int = 0) -> int:
        """How many bytes a batch should move, if it would like at least `least`."""
        most = self.max_buffer_bytes // 2
        return most if self.gpu.stopwatch else min(max(tuning.BATCH_BYTES, least), most)

    @contextlib.contextmanager
    def batch(self) -> Iterator[Batch]:
        self._drain(0 if self.gpu.stopwatch else queues.IN_FLIGHT - 1)
        batch = Batch(self.gpu)
        self._pending.append(batch)
        yield batch
        batch.submit()

    def scratch(self, size: int) -> Buffer:
        self._shared.append(self.gpu.memory.take(size, on_host=False))
        return self._shared[-1]

    def borrow(self, tensor: Tensor) -> int:
        """The address of the tensor itself, or 0 if it is better staged, or has to be."""
        fits = tuning.MIN_IMPORT_BYTES <= tensor.nbytes <= self.max_buffer_bytes // 2
        if not (self._imports and fits and staging.is_aligned(tensor)):
            return 0
        if (buffer := self.gpu.memory.borrow(tensor)) is None:
            return 0
        self._shared.append(buffer)
        return buffer.address

    def keep(self, batch: Batch, tensor: Tensor) -> int:
        """Uploads the tensor with this batch, for the later ones too."""
        first = len(batch.buffers)
        address = batch.upload(tensor)
        self._shared += batch.buffers[first:]
        del batch.buffers[first:]
        return address

    def _drain(self, left: int) -> None:
        while len(self._pending) > left:
            self._pending[0].finish()
            self.gpu.memory.give_back(self._pending.popleft().buffers)

    def finish(self) -> None:
        self._drain(0)

    def release(self) -> None:
        memory = self.gpu.memory
        if self._pending:  # after an error, the device may still be writing to the tensors
            result = lib.vkDeviceWaitIdle(self.gpu.device)
            if result not in (lib.VK_SUCCESS, lib.VK_ERROR_DEVICE_LOST):
                return  # the buffers stay out of use until the device is closed
        for batch in self._pending:
            memory.give_back(batch.buffers)
        memory.give_back(self._shared)
        memory.trim()
