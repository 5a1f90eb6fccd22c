"""Tensors that stay on the device from call to call, and their transfers."""

import collections
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.runtime import queues, staging
from opsdispatch.backends.vulkan.runtime.api import Handle, VulkanError, ffi, lib
from opsdispatch.backends.vulkan.runtime.gpu import Gpu
from opsdispatch.backends.vulkan.runtime.memory import LASTING_SHARE, Buffer

_ALIGNMENT = 64
_THREADED_BYTES = 256 << 10  # a smaller copy is not worth a call into torch


class Block:
    """A buffer that goes back to the pool when the last copy in it dies."""

    def __init__(self, gpu: Gpu, buffer: Buffer) -> None:
        self.gpu, self.buffer = gpu, buffer

    def __del__(self) -> None:
        self.gpu.memory.give_back_later(self.buffer)


class Copy(NamedTuple):
    block: Block
    offset: int

    @property
    def address(self) -> int:
        return self.block.buffer.address + self.offset


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def pack(gpu: Gpu, sizes: Sequence[int]) -> tuple[list[tuple[int, int]], list[int]]:
    """Puts so many bytes each into few buffers: each one's buffer and offset, and their sizes."""
    most = 1 << min(gpu.adapter.max_buffer_bytes, gpu.memory.capacity // 2).bit_length() - 1
    places, totals = [], [0] * bool(sizes)
    for size in sizes:
        if size > most:
            raise VulkanError(f"hold {size:,} bytes at once", lib.VK_ERROR_OUT_OF_DEVICE_MEMORY)
        if totals[-1] + size > most:
            totals.append(0)
        places.append((len(totals) - 1, totals[-1]))
        totals[-1] += _aligned(size)
    return places, totals


def allocate(gpu: Gpu, sizes: Sequence[int]) -> list[Copy]:
    """They share buffers, since drivers are slow to allocate and may stop at 4,096."""
    places, totals = pack(gpu, sizes)
    if totals and gpu.memory.bytes_in_use() + sum(totals) > LASTING_SHARE * gpu.memory.capacity:
        raise VulkanError(f"keep {sum(totals):,} more bytes", lib.VK_ERROR_OUT_OF_DEVICE_MEMORY)
    blocks = [Block(gpu, gpu.memory.take(total, on_host=False)) for total in totals]
    return [Copy(blocks[block], offset) for block, offset in places]


class _Chunk:
    """What passes through one staging buffer."""

    def __init__(self) -> None:
        self.size = 0
        self.parts: list[tuple[int, int, int]] = []
        """Each one's address on the host, offset in the staging buffer, and size."""
        self.regions: list[tuple[Buffer, int, int, int]] = []
        """Each one's buffer and offset on the device, and then as for a part."""

    def add(self, address: int, buffer: Buffer, offset: int, size: int) -> None:
        self.parts.append((address, self.size, size))
        region = buffer, offset, self.size, size
        if self.regions:  # neighbours go as one, with the gap between them
            last, start, staged, _ = self.regions[-1]
            if last is buffer and offset - start == self.size - staged:
                region = buffer, start, self.regions.pop()[2], offset + size - start
        self.regions.append(region)
        self.size += _aligned(size)

    def commands(self, stage: Buffer, goes_up: bool) -> Callable[[Handle], None]:
        def record(commands: Handle) -> None:
            queues.barrier(commands)
            for buffer, offset, staged, size in self.regions:
                ends = [(stage.handle, staged), (buffer.handle, offset)]
                (source, start), (target, end) = ends if goes_up else ends[::-1]
                region = ffi.new("VkBufferCopy *", (start, end, size))
                lib.vkCmdCopyBuffer(commands, source, target, 1, region)
            queues.barrier(commands)

        return record

    def copy_on_host(self, stage: Buffer, goes_up: bool) -> None:
        start = int(ffi.cast("uintptr_t", ffi.from_buffer(stage.mapped)))
        for address, staged, size in self.parts:
            target, source = (start + staged, address) if goes_up else (address, start + staged)
            if size < _THREADED_BYTES:
                ctypes.memmove(target, source, size)
            else:
                _bytes_at(target, size).copy_(_bytes_at(source, size))


def _bytes_at(address: int, size: int) -> Tensor:
    return torch.frombuffer(ffi.buffer(ffi.cast("char *", address), size), dtype=torch.uint8)


def _chunks(copies: Sequence[Copy], tensors: Sequence[Tensor]) -> Iterator[_Chunk]:
    chunk, room = _Chunk(), tuning.STAGED_BYTES
    for (block, offset), tensor in zip(copies, tensors, strict=True):
        address, size, done = tensor.data_ptr(), tensor.nbytes, 0
        while done < size:
            step = min(size - done, room - chunk.size)
            chunk.add(address + done, block.buffer, offset + done, step)
            done += step
            if chunk.size >= room:
                yield chunk
                chunk = _Chunk()
    if chunk.size:
        yield chunk


def transfer(gpu: Gpu, copies: Sequence[Copy], tensors: Sequence[Tensor], goes_up: bool) -> None:
    """While the bus moves one chunk, the host copies another to or from its staging buffer."""
    queue = gpu.uploads if goes_up else gpu.downloads
    pending = collections.deque[tuple[_Chunk, Buffer, int]]()

    def finish_one() -> None:
        chunk, stage, ticket = pending[0]
        queue.wait(ticket)
        if not goes_up:
            chunk.copy_on_host(stage, False)
        gpu.memory.give_back([pending.popleft()[1]])

    for tensor in () if goes_up else tensors:
        staging.prefer_huge_pages(tensor)
    try:
        for chunk in _chunks(copies, tensors):
            if len(pending) == queues.IN_FLIGHT:
                finish_one()
            stage = gpu.memory.take(chunk.size, on_host=True)
            if goes_up:
                chunk.copy_on_host(stage, True)
            ticket = queue.submit([chunk.commands(stage, goes_up)], gpu.shaders)
            pending.append((chunk, stage, ticket))
        while pending:
            finish_one()
    except VulkanError:  # the device may stay open, and must be done with the copies by then
        if lib.vkDeviceWaitIdle(gpu.device) == lib.VK_SUCCESS:
            gpu.memory.give_back([stage for _, stage, _ in pending])
        raise
