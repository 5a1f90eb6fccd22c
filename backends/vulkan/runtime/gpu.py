"""An open device, and all that is kept from call to call."""

import contextlib
from typing import TYPE_CHECKING

from opsdispatch.backends.vulkan.runtime import api, device_query, probe
from opsdispatch.backends.vulkan.runtime.adapter import Adapter
from opsdispatch.backends.vulkan.runtime.api import NULL, Handle, ffi, lib, struct
from opsdispatch.backends.vulkan.runtime.memory import Memory
from opsdispatch.backends.vulkan.runtime.pipelines import Pipelines
from opsdispatch.backends.vulkan.runtime.queues import Place, Queue, choose_queues

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.stopwatch import Stopwatch


class Gpu:
    """It has an instance of its own, so closing it leaves nothing of the driver behind."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.stopwatch: Stopwatch | None = None
        with contextlib.ExitStack() as undo:
            instance = device_query.create_instance()
            undo.callback(lib.vkDestroyInstance, instance, NULL)
            self.physical = _find(instance, adapter)
            places = choose_queues(self.physical.families)
            self.device = _create_device(self.physical, places)
            undo.callback(lib.vkDestroyDevice, self.device, NULL)
            self.memory = Memory(self.physical, self.device, [place.family for place in places])
            undo.callback(self.memory.close)
            self.pipelines = Pipelines(self.physical, self.device)
            self.uploads, self.shaders, self.downloads = (Queue(self.device, at) for at in places)
            for part in (self.pipelines, self.uploads, self.shaders, self.downloads):
                undo.callback(part.close)
                part.open()
            self._undo = undo.pop_all()

    def close(self) -> None:
        lib.vkDeviceWaitIdle(self.device)  # a lost device says so, and is idle
        self._undo.close()


def _find(instance: Handle, adapter: Adapter) -> device_query.PhysicalDevice:
    for physical in device_query.physical_devices(instance):
        if physical.adapter.identity == adapter.identity:
            return physical
    probe.forget()
    raise RuntimeError(f"Vulkan no longer lists {adapter.name}; a new process will look again")


def _create_device(physical: device_query.PhysicalDevice, places: tuple[Place, ...]) -> Handle:
    counts = {family: queue + 1 for family, queue in sorted(places)}
    priorities = ffi.new("float[]", [1.0] * len(places))
    requests = [
        struct(
            "DeviceQueueCreateInfo",
            queueFamilyIndex=family,
            queueCount=count,
            pQueuePriorities=priorities,
        )
        for family, count in counts.items()
    ]
    queues = ffi.new("VkDeviceQueueCreateInfo[]", [request[0] for request in requests])
    names = api.Names(physical.extensions)
    info = struct(
        "DeviceCreateInfo",
        queueCreateInfoCount=len(queues),
        pQueueCreateInfos=queues,
        enabledExtensionCount=len(names.array),
        ppEnabledExtensionNames=names.array,
    )
    api.chain([info, *physical.features.values()])
    return api.create("Device", lib.vkCreateDevice, physical.handle, info, NULL)
