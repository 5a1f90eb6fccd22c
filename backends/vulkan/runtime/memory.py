"""Buffers: pooled ones on the host and on the device, and tensors imported where they lie."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opsdispatch.backends.vulkan.runtime import api
from opsdispatch.backends.vulkan.runtime.api import NULL, Handle, VulkanError, ffi, lib, struct
from opsdispatch.backends.vulkan.runtime.device_query import (
    BUFFER_USAGE,
    HOST_POINTER,
    PhysicalDevice,
)
from opsdispatch.backends.vulkan.runtime.variant import ceil_div

_IDLE_SHARE = 0.25  # of the device's memory
_MAX_SHARED_IDLE_BYTES = 1 << 30  # where that memory is the host's

_MIN_BYTES = 64 << 10
_FINER_BYTES = 64 << 20  # from here on, a power of two would waste too much
# Of the device's memory. Past the first, some drivers would go on in the host's, slowly. The second
# bounds what outlasts a call, which must leave room for calls that work in pieces.
_USABLE_SHARE, LASTING_SHARE = 0.9, 0.7
_MAX_IDLE_BUFFERS = 256  # drivers may stop at 4,096 allocations
_LOCAL = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPABLE = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT  # reading uncached memory is many times slower
_ORDINARY = _LOCAL | _MAPPABLE | _CACHED  # other kinds need features of their own


@dataclass(eq=False)
class Buffer:
    size: int
    on_host: bool
    handle: Handle
    memory: Handle
    address: int = 0
    mapped: Any = None
    imported: Tensor | None = None


def _on_device(buffers: Iterable[Buffer]) -> int:
    return sum([each.size for each in buffers if not each.on_host])


class Memory:
    """Sizes are powers of two or quarter steps between, so changing shapes reuse a few buffers."""

    def __init__(self, physical: PhysicalDevice, device: Handle, families: Sequence[int]) -> None:
        self._physical, self._device = physical, device
        self._families = ffi.new("uint32_t[]", sorted(set(families)))
        properties = ffi.new("VkPhysicalDeviceMemoryProperties *")
        lib.vkGetPhysicalDeviceMemoryProperties(physical.handle, properties)
        types = properties.memoryTypes[0 : properties.memoryTypeCount]
        self._types = [
            (each.propertyFlags, properties.memoryHeaps[each.heapIndex].size) for each in types
        ]
        self.capacity: int = max(heap for flags, heap in self._types if flags & _LOCAL)
        self._idle: list[Buffer] = []  # the longest unused first
        self._live: set[Buffer] = set()
        self._released = collections.deque[Buffer]()

    @property
    def allocated_bytes(self) -> int:
        return sum(buffer.size for buffer in self._live)

    def bytes_in_use(self) -> int:
        """On the device."""
        self._collect()
        return _on_device(self._live) - _on_device(self._idle)

    def take(self, size: int, on_host: bool) -> Buffer:
        whole = max(_MIN_BYTES, 1 << (size - 1).bit_length())
        size = whole if whole <= _FINER_BYTES else ceil_div(size, whole // 8) * (whole // 8)
        self._collect()
        for buffer in reversed(self._idle):
            if buffer.size == size and buffer.on_host == on_host:
                self._idle.remove(buffer)
                return buffer
        try:
            return self._allocate(size, on_host)
        except VulkanError as error:
            if not error.is_out_of_memory or not self._idle:
                raise
        self.trim(0)
        return self._allocate(size, on_host)

    def give_back(self, buffers: Sequence[Buffer]) -> None:
        """The device must have finished with them."""
        for buffer in buffers:
            if buffer.imported is None:
                self._idle.append(buffer)
            else:
                self._destroy(buffer)

    def give_back_later(self, buffer: Buffer) -> None:
        """For a finalizer, which may run on any thread and in the middle of any other method."""
        self._released.append(buffer)

    def _collect(self) -> None:
        while self._released:
            self._idle.append(self._released.popleft())

    def trim(self, idle_bytes: int | None = None) -> None:
        if idle_bytes is None:
            idle_bytes = int(_IDLE_SHARE * self.capacity)
            if self._physical.adapter.shares_host_memory:
                idle_bytes = min(idle_bytes, _MAX_SHARED_IDLE_BYTES)
        self._collect()
        excess = sum(buffer.size for buffer in self._idle) - idle_bytes
        while excess > 0 or len(self._idle) > _MAX_IDLE_BUFFERS:
            excess -= self._idle[0].size
            self._destroy(self._idle.pop(0))

    def borrow(self, tensor: Tensor) -> Buffer | None:
        """The tensor's own pages, with `address` at its start. None if the driver refuses them."""
        page = self._physical.adapter.import_alignment
        skipped = tensor.data_ptr() % page
        pointer = ffi.cast("void *", tensor.data_ptr() - skipped)
        size = ceil_div(skipped + tensor.nbytes, page) * page
        ask = api.extension_function(self._physical.instance, "vkGetMemoryHostPointerPropertiesEXT")
        properties = struct("MemoryHostPointerPropertiesEXT")
        if ask(self._device, HOST_POINTER, pointer, properties):
            return None
        source = struct(
            "ImportMemoryHostPointerInfoEXT", handleType=HOST_POINTER, pHostPointer=pointer
        )
        try:
            buffer = self._allocate(size, True, source, properties.memoryTypeBits)
        except VulkanError:
            return None
        buffer.address += skipped
        buffer.imported = tensor
        return buffer

    def _allocate(self, size: int, on_host: bool, source: Any = None, types: int = -1) -> Buffer:
        info = struct("BufferCreateInfo", size=size, usage=BUFFER_USAGE)
        if len(self._families) > 1:
            info.sharingMode = lib.VK_SHARING_MODE_CONCURRENT
            info.queueFamilyIndexCount = len(self._families)
            info.pQueueFamilyIndices = self._families
        if source:
            external = struct("ExternalMemoryBufferCreateInfo", handleTypes=HOST_POINTER)
            info.pNext = external
        handle = api.create("Buffer", lib.vkCreateBuffer, self._device, info, NULL)
        buffer = Buffer(size, on_host, handle, NULL)
        self._live.add(buffer)
        try:
            self._bind(buffer, source, types)
        except BaseException:
            self._destroy(buffer)
            raise
        return buffer

    def _bind(self, buffer: Buffer, source: Any, types: int) -> None:
        device = self._device
        doing = f"allocate {buffer.size:,} bytes on the {'host' if buffer.on_host else 'device'}"
        needs = ffi.new("VkMemoryRequirements *")
        lib.vkGetBufferMemoryRequirements(device, buffer.handle, needs)
        kind = self._memory_type(needs.memoryTypeBits & types, needs.size, buffer.on_host)
        is_full = not buffer.on_host and _on_device(self._live) > _USABLE_SHARE * self.capacity
        if kind is None or is_full or (source and needs.size > buffer.size):
            raise VulkanError(doing, lib.VK_ERROR_OUT_OF_DEVICE_MEMORY)
        infos = [
            struct("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=kind),
            struct("MemoryAllocateFlagsInfo", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT),
            *([source] if source else []),
        ]
        memory = ffi.new("VkDeviceMemory *")
        api.check(lib.vkAllocateMemory(device, api.chain(infos), NULL, memory), doing)
        buffer.memory = memory[0]
        api.check(lib.vkBindBufferMemory(device, buffer.handle, buffer.memory, 0), doing)
        which = struct("BufferDeviceAddressInfo", buffer=buffer.handle)
        buffer.address = lib.vkGetBufferDeviceAddress(device, which)
        if buffer.on_host and not source:
            start = ffi.new("void **")
            api.check(lib.vkMapMemory(device, buffer.memory, 0, buffer.size, 0, start), doing)
            buffer.mapped = ffi.buffer(start[0], buffer.size)

    def _memory_type(self, allowed: int, size: int, on_host: bool) -> int | None:
        """The first that will do, as drivers list the best first."""
        for wanted in (_MAPPABLE | _CACHED, _MAPPABLE) if on_host else (_LOCAL, 0):
            for kind, (flags, heap_bytes) in enumerate(self._types):
                suits = flags & wanted == wanted and not flags & ~_ORDINARY
                if allowed >> kind & 1 and suits and size <= heap_bytes:
                    return kind
        return None

    def _destroy(self, buffer: Buffer) -> None:
        self._live.remove(buffer)
        lib.vkDestroyBuffer(self._device, buffer.handle, NULL)
        lib.vkFreeMemory(self._device, buffer.memory, NULL)

    def close(self) -> None:
        self._idle.clear()
        for buffer in list(self._live):
            self._destroy(buffer)
