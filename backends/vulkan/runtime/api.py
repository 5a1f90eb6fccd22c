"""The raw Vulkan calls of the package `vulkan`, whose wrappers are ten times slower.

Importing this opens the Vulkan loader. Like `adapter` and `device_query`, it must not import torch.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import cffi
from vulkan import exception_codes, ffi, lib

__all__ = ["ffi", "lib"]

Handle = Any
NULL = ffi.NULL

# Structures that are newer than the package: the sType, and the fields, all of 32 bits.
_NEWER = {
    "PhysicalDeviceCooperativeMatrix2FeaturesNV": (
        1000593000,
        "workgroupScope flexibleDimensions reductions conversions perElementOperations "
        "tensorAddressing blockLoads",
    ),
    "CooperativeMatrixFlexibleDimensionsPropertiesNV": (
        1000593001,
        "MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope invocations",
    ),
    "PhysicalDeviceCooperativeMatrix2PropertiesNV": (
        1000593002,
        "maxWorkgroupSize maxDimension reservedSharedMemory",
    ),
    "PhysicalDeviceShaderBfloat16FeaturesKHR": (1000141000, "type dotProduct cooperativeMatrix"),
}
_newer_ffi = cffi.FFI()
for _name, (_, _fields) in _NEWER.items():
    _members = "".join(f"uint32_t {field};" for field in _fields.split())
    _newer_ffi.cdef(f"typedef struct {{ uint32_t sType; void *pNext; {_members} }} Vk{_name};")

_OUT_OF_MEMORY = (
    lib.VK_ERROR_OUT_OF_HOST_MEMORY,
    lib.VK_ERROR_OUT_OF_DEVICE_MEMORY,
    lib.VK_ERROR_TOO_MANY_OBJECTS,  # allocations
    lib.VK_ERROR_MEMORY_MAP_FAILED,  # address space
)
_LISTING_ATTEMPTS = 3


class VulkanError(RuntimeError):
    def __init__(self, doing: str, result: int) -> None:
        known = exception_codes.get(result)
        super().__init__(f"Vulkan could not {doing}: {known.__name__ if known else result}")
        self.is_out_of_memory = result in _OUT_OF_MEMORY
        self.is_device_lost = result == lib.VK_ERROR_DEVICE_LOST


def check(result: int, doing: str) -> None:
    if result < 0:
        raise VulkanError(doing, result)


@functools.cache
def _declaration(name: str) -> tuple[Any, int]:
    if name in _NEWER:
        return _newer_ffi, _NEWER[name][0]
    words = re.sub(r"Vulkan(\d)(\d)", r"Vulkan_\1_\2", name)
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[a-z])(?=\d)", "_", words)
    return ffi, getattr(lib, f"VK_STRUCTURE_TYPE_{words.upper()}")


def struct(name: str, /, **fields: Any) -> Any:
    """A pointer to a new `Vk<name>`. The caller keeps alive whatever its fields point to."""
    owner, structure_type = _declaration(name)
    return owner.new(f"Vk{name} *", {"sType": structure_type, **fields})


def chain(structs: Sequence[Any]) -> Any:
    """Links them through pNext, and returns the first."""
    for this, following in zip(structs, [*structs[1:], NULL], strict=True):
        this.pNext = ffi.cast("void *", following)
    return structs[0]


def create(kind: str, function: Any, *arguments: Any) -> Handle:
    """Calls a function that returns a `Vk<kind>` through its last argument."""
    made = ffi.new(f"Vk{kind} *")
    check(function(*arguments, made), f"create a {kind}")
    return made[0]


def listing(kind: str, function: Any, *arguments: Any, typed: bool = False) -> Any:
    """Calls a function that counts and then fills an array of `Vk<kind>`, `typed` if by sType."""
    count = ffi.new("uint32_t *")
    owner, structure_type = _declaration(kind) if typed else (ffi, 0)
    for _ in range(_LISTING_ATTEMPTS):  # the list may grow or shrink between the two calls
        check(function(*arguments, count, NULL) or 0, f"list each {kind}")
        blanks = [{"sType": structure_type}] * count[0] if typed else count[0]
        items = owner.new(f"Vk{kind}[]", blanks)
        result = function(*arguments, count, items) or 0
        check(result, f"list each {kind}")
        if result != lib.VK_INCOMPLETE:
            break
    return owner.new(f"Vk{kind}[]", list(items)[: count[0]])


def extension_function(instance: Handle, name: str, signature: str | None = None) -> Any:
    pointer = lib.vkGetInstanceProcAddr(instance, name.encode())
    if not pointer:
        raise RuntimeError(f"the Vulkan driver lacks {name}, which its extensions promise")
    return ffi.cast(signature or f"PFN_{name}", pointer)


def text(characters: Any) -> str:
    decoded: str = ffi.string(characters).decode(errors="replace")
    return decoded


class Names:
    """An array of C strings."""

    def __init__(self, names: Sequence[str]) -> None:
        self._strings = [ffi.new("char[]", name.encode()) for name in names]
        self.array = ffi.new("char *[]", self._strings)
