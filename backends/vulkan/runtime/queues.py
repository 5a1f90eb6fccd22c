"""Queues. Uploads, shaders and downloads each get their own where the device has enough."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opsdispatch.backends.vulkan.runtime import api
from opsdispatch.backends.vulkan.runtime.api import NULL, Handle, ffi, lib, struct

IN_FLIGHT = 3  # batches: one going up, one being worked on, one coming down

_WAIT_NANOSECONDS = 100_000_000  # short, so that Ctrl-C is heard
_ALL_STAGES = ffi.new("VkPipelineStageFlags[]", [lib.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT])
_BEGIN = struct("CommandBufferBeginInfo", flags=lib.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
_WRITES_TO_ALL = struct(
    "MemoryBarrier",
    srcAccessMask=lib.VK_ACCESS_MEMORY_WRITE_BIT,
    dstAccessMask=lib.VK_ACCESS_MEMORY_READ_BIT | lib.VK_ACCESS_MEMORY_WRITE_BIT,
)

Command = Callable[[Handle], None]


class Place(NamedTuple):
    family: int
    queue: int


def choose_queues(families: Sequence[Any]) -> tuple[Place, Place, Place]:
    """For uploads, shaders and downloads."""
    compute, graphics = lib.VK_QUEUE_COMPUTE_BIT, lib.VK_QUEUE_GRAPHICS_BIT
    flags = [family.queueFlags for family in families]
    able = [index for index, bits in enumerate(flags) if bits & compute]
    shaders = Place(min(able, key=lambda index: flags[index] & graphics), 0)
    # Copy engines are the families that can do nothing else; video engines can copy too, slowly.
    plain = [
        bits & ~(lib.VK_QUEUE_SPARSE_BINDING_BIT | lib.VK_QUEUE_PROTECTED_BIT) for bits in flags
    ]
    if lib.VK_QUEUE_TRANSFER_BIT not in plain:
        return shaders, shaders, shaders
    copies = plain.index(lib.VK_QUEUE_TRANSFER_BIT)
    return Place(copies, 0), shaders, Place(copies, min(1, families[copies].queueCount - 1))


def barrier(commands: Handle) -> None:
    """Later commands, and the host, see all that earlier ones wrote."""
    before = lib.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT
    after = before | lib.VK_PIPELINE_STAGE_HOST_BIT
    lib.vkCmdPipelineBarrier(commands, before, after, 0, 1, _WRITES_TO_ALL, 0, NULL, 0, NULL)


class Queue:
    """A queue, and a semaphore that counts how many of its submissions have finished."""

    def __init__(self, device: Handle, place: Place) -> None:
        self._device, self.place = device, place
        self._pool = NULL
        self._semaphore = ffi.new("VkSemaphore[1]")
        self._submitted = ffi.new("uint64_t[1]")

    def open(self) -> None:
        device, queue = self._device, ffi.new("VkQueue *")
        lib.vkGetDeviceQueue(device, *self.place, queue)
        self._queue = queue[0]
        timeline = struct("SemaphoreTypeCreateInfo", semaphoreType=lib.VK_SEMAPHORE_TYPE_TIMELINE)
        info = struct("SemaphoreCreateInfo", pNext=timeline)
        self._semaphore[0] = api.create("Semaphore", lib.vkCreateSemaphore, device, info, NULL)
        info = struct(
            "CommandPoolCreateInfo",
            flags=lib.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=self.place.family,
        )
        self._pool = api.create("CommandPool", lib.vkCreateCommandPool, device, info, NULL)
        self._ring = ffi.new("VkCommandBuffer[]", IN_FLIGHT)
        info = struct(
            "CommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=IN_FLIGHT
        )
        api.check(lib.vkAllocateCommandBuffers(device, info, self._ring), "allocate commands")

    def submit(self, commands: Sequence[Command], after: "Queue | None" = None) -> int:
        """Runs the commands once `after` has done all it has been given. Returns a ticket."""
        ticket: int = self._submitted[0] + 1
        if ticket > IN_FLIGHT:
            self.wait(ticket - IN_FLIGHT)  # for its command buffer
        slot = self._ring + ticket % IN_FLIGHT
        api.check(lib.vkBeginCommandBuffer(slot[0], _BEGIN), "record commands")
        for command in commands:
            command(slot[0])
        api.check(lib.vkEndCommandBuffer(slot[0]), "record commands")

        signal = ffi.new("uint64_t[]", [ticket])
        values = struct(
            "TimelineSemaphoreSubmitInfo",
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=signal,
        )
        info = struct(
            "SubmitInfo",
            pNext=values,
            commandBufferCount=1,
            pCommandBuffers=slot,
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphore,
        )
        if after is not None:
            values.waitSemaphoreValueCount, values.pWaitSemaphoreValues = 1, after._submitted
            info.waitSemaphoreCount, info.pWaitSemaphores = 1, after._semaphore
            info.pWaitDstStageMask = _ALL_STAGES
        api.check(lib.vkQueueSubmit(self._queue, 1, info, NULL), "submit work")
        self._submitted[0] = ticket
        return ticket

    def wait(self, ticket: int) -> None:
        value = ffi.new("uint64_t[]", [ticket])
        info = struct(
            "SemaphoreWaitInfo", semaphoreCount=1, pSemaphores=self._semaphore, pValues=value
        )
        result = lib.VK_TIMEOUT
        while result == lib.VK_TIMEOUT:
            result = lib.vkWaitSemaphores(self._device, info, _WAIT_NANOSECONDS)
        api.check(result, "finish its work")
        # The wait may also succeed because the device was lost, so see where the counter stands.
        result = lib.vkGetSemaphoreCounterValue(self._device, self._semaphore[0], value)
        api.check(result, "finish its work")
        if not ticket <= value[0] <= self._submitted[0]:
            raise api.VulkanError("finish its work", lib.VK_ERROR_DEVICE_LOST)

    def close(self) -> None:
        lib.vkDestroyCommandPool(self._device, self._pool, NULL)
        lib.vkDestroySemaphore(self._device, self._semaphore[0], NULL)
