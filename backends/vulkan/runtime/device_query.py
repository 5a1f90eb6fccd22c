"""Asks the drivers what their devices can do: by feature bit and property row, never by name.

The probe runs this in a process of its own, outside the package, hence the relative imports.
"""

import dataclasses
import json
import mmap
from collections.abc import Iterator
from typing import Any

from . import api
from .adapter import Adapter, MatrixShape
from .api import NULL, Handle, ffi, lib, struct

MAX_BUFFER_BYTES = 1 << 31  # a driver may hold an offset in bytes in 32 bits, with a sign
BUFFER_USAGE = (
    lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)
HOST_POINTER = lib.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT

_VULKAN_1_2, _VULKAN_1_3 = 0x402000, 0x403000
_KINDS = {
    lib.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    lib.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    lib.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
_MATRIX_DTYPES = {lib.VK_COMPONENT_TYPE_FLOAT16_KHR: "float16", 1000141000: "bfloat16"}

_COOPMAT, _COOPMAT2 = "VK_KHR_cooperative_matrix", "VK_NV_cooperative_matrix2"
_BFLOAT16, _HOST_IMPORT = "VK_KHR_shader_bfloat16", "VK_EXT_external_memory_host"
_PORTABLE_INSTANCE, _PORTABLE_DEVICE = "VK_KHR_portability_enumeration", "VK_KHR_portability_subset"

# The features that are switched on where a device has them, under the version or extension that
# brings their structure.
_WANTED = {
    "1.1": ("PhysicalDeviceVulkan11Features", "storageBuffer16BitAccess"),
    "1.2": (
        "PhysicalDeviceVulkan12Features",
        "bufferDeviceAddress timelineSemaphore shaderFloat16 vulkanMemoryModel "
        "vulkanMemoryModelDeviceScope",
    ),
    "1.3": (
        "PhysicalDeviceVulkan13Features",
        "subgroupSizeControl computeFullSubgroups maintenance4",
    ),
    _COOPMAT: ("PhysicalDeviceCooperativeMatrixFeaturesKHR", "cooperativeMatrix"),
    _COOPMAT2: (
        "PhysicalDeviceCooperativeMatrix2FeaturesNV",
        "workgroupScope flexibleDimensions conversions perElementOperations tensorAddressing",
    ),
    _BFLOAT16: ("PhysicalDeviceShaderBfloat16FeaturesKHR", "type cooperativeMatrix"),
}
_PROPERTIES = {
    "1.1": "PhysicalDeviceVulkan11Properties",
    "1.2": "PhysicalDeviceVulkan12Properties",
    "1.3": "PhysicalDeviceVulkan13Properties",
    _COOPMAT2: "PhysicalDeviceCooperativeMatrix2PropertiesNV",
    _HOST_IMPORT: "PhysicalDeviceExternalMemoryHostPropertiesEXT",
}


def create_instance() -> Handle:
    offered = api.listing("ExtensionProperties", lib.vkEnumerateInstanceExtensionProperties, NULL)
    # Without this the loader hides MoltenVK.
    portable = any(api.text(each.extensionName) == _PORTABLE_INSTANCE for each in offered)
    names = api.Names([_PORTABLE_INSTANCE] * portable)
    application = struct("ApplicationInfo", apiVersion=_VULKAN_1_3)
    info = struct(
        "InstanceCreateInfo",
        flags=lib.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * portable,
        pApplicationInfo=application,
        enabledExtensionCount=len(names.array),
        ppEnabledExtensionNames=names.array,
    )
    return api.create("Instance", lib.vkCreateInstance, info, NULL)


class PhysicalDevice:
    """A device's description, and the extensions and features to open it with."""

    def __init__(self, instance: Handle, handle: Handle) -> None:
        self.instance, self.handle = instance, handle
        self.core = ffi.new("VkPhysicalDeviceProperties *")
        lib.vkGetPhysicalDeviceProperties(handle, self.core)
        self.families = api.listing(
            "QueueFamilyProperties", lib.vkGetPhysicalDeviceQueueFamilyProperties, handle
        )
        self.extensions = self._useful_extensions()
        versions = {"1.1": _VULKAN_1_2, "1.2": _VULKAN_1_2, "1.3": _VULKAN_1_3}
        parts = [name for name, least in versions.items() if self.core.apiVersion >= least]
        parts += self.extensions
        self.features = {part: struct(_WANTED[part][0]) for part in parts if part in _WANTED}
        self._properties = {
            part: struct(_PROPERTIES[part]) for part in parts if part in _PROPERTIES
        }
        if "1.2" in parts:
            self._query()
        self.adapter = self._describe()

    def _useful_extensions(self) -> list[str]:
        listed = api.listing(
            "ExtensionProperties", lib.vkEnumerateDeviceExtensionProperties, self.handle, NULL
        )
        offered = {api.text(each.extensionName) for each in listed}
        useful = [_HOST_IMPORT, _PORTABLE_DEVICE]
        if self.core.apiVersion >= _VULKAN_1_3 and _COOPMAT in offered:
            useful += [_COOPMAT, _COOPMAT2, _BFLOAT16]
        return [name for name in useful if name in offered]

    def _query(self) -> None:
        properties = [struct("PhysicalDeviceProperties2"), *self._properties.values()]
        lib.vkGetPhysicalDeviceProperties2(self.handle, api.chain(properties))
        features = [struct("PhysicalDeviceFeatures2"), *self.features.values()]
        lib.vkGetPhysicalDeviceFeatures2(self.handle, api.chain(features))
        for part, present in self.features.items():
            name, wanted = _WANTED[part]
            bits = {field: getattr(present, field) for field in wanted.split()}
            self.features[part] = struct(name, **bits)

    def _has(self, *parts: str) -> bool:
        """Whether it has every feature that is wanted of these parts."""
        return all(
            part in self.features and getattr(self.features[part], field)
            for part in parts
            for field in _WANTED[part][1].split()
        )

    def _property(self, part: str, field: str) -> int:
        return int(getattr(self._properties[part], field)) if part in self._properties else 0

    @property
    def pins_subgroup_size(self) -> bool:
        stages = self._property("1.3", "requiredSubgroupSizeStages")
        return bool(stages & lib.VK_SHADER_STAGE_COMPUTE_BIT)

    def _lacks(self) -> Iterator[str]:
        if "1.2" not in self.features:
            yield "Vulkan 1.2"
            return
        for field in ("bufferDeviceAddress", "timelineSemaphore"):
            if not getattr(self.features["1.2"], field):
                yield field
        if not any(family.queueFlags & lib.VK_QUEUE_COMPUTE_BIT for family in self.families):
            yield "a compute queue"

    def _has_known_subgroups(self) -> bool:
        sizes = {self._property("1.3", f"{end}SubgroupSize") for end in ("min", "max")}
        return self._has("1.3") and (self.pins_subgroup_size or len(sizes) == 1)

    def _shuffles(self) -> bool:
        operations = self._property("1.1", "subgroupSupportedOperations")
        return (
            bool(operations & lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT) and self._has_known_subgroups()
        )

    def _shapes(self) -> Iterator[MatrixShape]:
        if not self._has("1.1", "1.2", "1.3", _COOPMAT):
            return
        if self._has_known_subgroups():
            rows = self._rows("CooperativeMatrixPropertiesKHR")
            yield from self._usable(rows, lib.VK_SCOPE_SUBGROUP_KHR)
        if self._has(_COOPMAT2):
            rows = self._rows("CooperativeMatrixFlexibleDimensionsPropertiesNV")
            yield from self._usable(rows, lib.VK_SCOPE_WORKGROUP_KHR)

    def _rows(self, kind: str) -> Any:
        signature = "int (*)(void *, void *, void *)"
        function = api.extension_function(self.instance, f"vkGetPhysicalDevice{kind}", signature)
        return api.listing(kind, function, self.handle, typed=True)

    def _usable(self, rows: Any, scope: int) -> Iterator[MatrixShape]:
        for row in rows:
            dtype = _MATRIX_DTYPES.get(row.AType) if row.AType == row.BType else None
            if dtype is None or (dtype == "bfloat16" and not self._has(_BFLOAT16)):
                continue
            sums_in_float32 = row.CType == row.ResultType == lib.VK_COMPONENT_TYPE_FLOAT32_KHR
            if row.scope != scope or not sums_in_float32 or row.saturatingAccumulation:
                continue
            threads = row.invocations if scope == lib.VK_SCOPE_WORKGROUP_KHR else 0
            # In float16, coopmat2's results and bias pass through an accumulator of that type.
            if not threads or dtype != "float16" or _has_narrow_accumulator(rows, row):
                yield MatrixShape(dtype, row.MSize, row.NSize, row.KSize, threads)

    def _import_alignment(self) -> int:
        alignment = self._property(_HOST_IMPORT, "minImportedHostPointerAlignment")
        # Rounded out to more than a page, a tensor could reach memory that is not mapped.
        if not 0 < alignment <= mmap.PAGESIZE:
            return 0
        asked = struct(
            "PhysicalDeviceExternalBufferInfo", usage=BUFFER_USAGE, handleType=HOST_POINTER
        )
        answer = struct("ExternalBufferProperties")
        lib.vkGetPhysicalDeviceExternalBufferProperties(self.handle, asked, answer)
        bits = answer.externalMemoryProperties.externalMemoryFeatures
        is_importable = bits & lib.VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT
        is_dedicated = bits & lib.VK_EXTERNAL_MEMORY_FEATURE_DEDICATED_ONLY_BIT
        return alignment if is_importable and not is_dedicated else 0

    def _describe(self) -> Adapter:
        name, kind = api.text(self.core.deviceName), _KINDS.get(self.core.deviceType, "virtual")
        if lacks := tuple(self._lacks()):
            return Adapter(name=name, identity="", kind=kind, lacks=lacks)
        limits, identifiers = self.core.limits, self._properties["1.1"]
        buffer_limits = (
            MAX_BUFFER_BYTES,
            self._property("1.1", "maxMemoryAllocationSize"),
            self._property("1.3", "maxBufferSize") or MAX_BUFFER_BYTES,
        )
        packed_dot = "integerDotProduct4x8BitPackedMixedSignednessAccelerated"
        return Adapter(
            name=name,
            identity=bytes([*identifiers.deviceUUID, *identifiers.driverUUID]).hex(),
            kind=kind,
            lacks=(),
            vendor=self.core.vendorID,
            driver=self._property("1.2", "driverID"),
            subgroup_size=self._property("1.1", "subgroupSize"),
            min_subgroup_size=self._property("1.3", "minSubgroupSize"),
            shuffles=self._shuffles(),
            fast_packed_dot=bool(self._property("1.3", packed_dot)),
            max_threads=min(
                limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]
            ),
            max_subgroups=self._property("1.3", "maxComputeWorkgroupSubgroups"),
            max_groups=limits.maxComputeWorkGroupCount[0],
            max_buffer_bytes=min(buffer_limits),
            shared_bytes=limits.maxComputeSharedMemorySize,
            reserved_shared_bytes=self._property(_COOPMAT2, "reservedSharedMemory"),
            max_matrix_side=self._property(_COOPMAT2, "maxDimension"),
            converts_matrices=_COOPMAT2 in self.features
            and self.features[_COOPMAT2].conversions > 0,
            import_alignment=self._import_alignment(),
            shapes=tuple(self._shapes()),
        )


def _has_narrow_accumulator(rows: Any, row: Any) -> bool:
    """Whether an accumulator of the operands' type is listed for all the sizes that `row` is."""
    return any(
        (each.scope, each.invocations) == (row.scope, row.invocations)
        and row.AType in (each.CType, each.ResultType)
        and not (row.MSize % each.MSize or row.NSize % each.NSize)
        for each in rows
    )


def physical_devices(instance: Handle) -> list[PhysicalDevice]:
    handles = api.listing("PhysicalDevice", lib.vkEnumeratePhysicalDevices, instance)
    return [PhysicalDevice(instance, handle) for handle in handles]


def report() -> str:
    """Every adapter, as one line of JSON."""
    instance = create_instance()
    try:
        return json.dumps([dataclasses.asdict(each.adapter) for each in physical_devices(instance)])
    finally:
        lib.vkDestroyInstance(instance, NULL)
