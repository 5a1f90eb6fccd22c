"""Turns SPIR-V into pipelines, once for each variant."""

from opsdispatch.backends.vulkan.runtime import api, cache
from opsdispatch.backends.vulkan.runtime.api import NULL, Handle, ffi, lib, struct
from opsdispatch.backends.vulkan.runtime.device_query import PhysicalDevice
from opsdispatch.backends.vulkan.runtime.shaders import BINARIES
from opsdispatch.backends.vulkan.runtime.variant import Variant

_PUSH_CONSTANT_BYTES = 128  # the most that every device allows
_ENTRY_POINT = ffi.new("char[]", b"main")


class Pipelines:
    """All share one layout, since buffers are passed by address in the push constants."""

    def __init__(self, physical: PhysicalDevice, device: Handle) -> None:
        self._device = device
        self._pins_subgroup_size = physical.pins_subgroup_size
        self._built: dict[Variant, Handle] = {}
        core = physical.core
        driver = bytes(core.pipelineCacheUUID).hex()
        self._key = f"{core.vendorID:x}-{core.deviceID:x}-{driver}.pipelines"
        self._saved_bytes = 0
        self.layout = self._cache = NULL

    def open(self) -> None:
        arguments = ffi.new(
            "VkPushConstantRange *", (lib.VK_SHADER_STAGE_COMPUTE_BIT, 0, _PUSH_CONSTANT_BYTES)
        )
        info = struct(
            "PipelineLayoutCreateInfo", pushConstantRangeCount=1, pPushConstantRanges=arguments
        )
        self.layout = self._create("PipelineLayout", info)
        kept = ffi.from_buffer(cache.load(self._key))
        info = struct("PipelineCacheCreateInfo", initialDataSize=len(kept), pInitialData=kept)
        self._cache = self._create("PipelineCache", info)
        self._saved_bytes = len(kept)

    def _create(self, kind: str, info: Handle) -> Handle:
        return api.create(kind, getattr(lib, f"vkCreate{kind}"), self._device, info, NULL)

    def __getitem__(self, variant: Variant) -> Handle:
        if variant not in self._built:
            self._built[variant] = self._compile(variant)
            self._save()
        return self._built[variant]

    def _compile(self, variant: Variant) -> Handle:
        binary = (BINARIES / f"{variant.shader}.spv").read_bytes()
        code = ffi.from_buffer("uint32_t[]", binary)
        values = ffi.new("uint32_t[]", [int(value) for value in variant.constants])
        entries = ffi.new("VkSpecializationMapEntry[]", [(i, 4 * i, 4) for i in range(len(values))])
        constants = ffi.new(
            "VkSpecializationInfo *", (len(entries), entries, ffi.sizeof(values), values)
        )
        stage = struct(
            "PipelineShaderStageCreateInfo",
            stage=lib.VK_SHADER_STAGE_COMPUTE_BIT,
            pName=_ENTRY_POINT,
            pSpecializationInfo=constants,
        )
        size = struct(
            "PipelineShaderStageRequiredSubgroupSizeCreateInfo",
            requiredSubgroupSize=variant.subgroup_size,
        )
        if variant.subgroup_size:
            stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            stage.pNext = size if self._pins_subgroup_size else NULL
        module = struct("ShaderModuleCreateInfo", codeSize=len(binary), pCode=code)
        stage.module = self._create("ShaderModule", module)
        try:
            info = struct("ComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
            arguments = self._device, self._cache, 1, info, NULL
            return api.create("Pipeline", lib.vkCreateComputePipelines, *arguments)
        finally:
            lib.vkDestroyShaderModule(self._device, stage.module, NULL)

    def _save(self) -> None:
        size = ffi.new("size_t *")
        failed = lib.vkGetPipelineCacheData(self._device, self._cache, size, NULL)
        if failed or size[0] == self._saved_bytes:
            return
        data = ffi.new("char[]", size[0])
        if not lib.vkGetPipelineCacheData(self._device, self._cache, size, data):
            cache.store(self._key, ffi.buffer(data, size[0])[:])
            self._saved_bytes = size[0]

    def close(self) -> None:
        for pipeline in self._built.values():
            lib.vkDestroyPipeline(self._device, pipeline, NULL)
        lib.vkDestroyPipelineCache(self._device, self._cache, NULL)
        lib.vkDestroyPipelineLayout(self._device, self.layout, NULL)
