"""Loads compiled kernels into torch's context, and launches them on its current stream."""

import contextlib
import ctypes
import functools
import importlib
import os
import struct
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.backends.cuda.ops.tiling import VECTOR_BYTES
from opsdispatch.backends.cuda.runtime.compiler import Variant, architecture_for, compile_variant
from opsdispatch.plugin import Run, workspace_allocator

_MAX_ARGUMENT_BYTES = 32764
_MAX_BLOCKS = 2**31 - 1
_LAUNCH_CONFIG = "7I4x2QI12x"  # a CUlaunchConfig, padded to 64 bytes
_ENTRY_POINTS_VERSION = 12000
_OVERLAP_VERSION = 12030  # the first driver that can capture an overlapping launch in a graph

# A CUlaunchAttribute that sets CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_OVERLAP = (ctypes.c_int64 * 9)(6, 1)
_OVERLAP_ADDRESS = ctypes.addressof(_OVERLAP)


class Chip(NamedTuple):
    """What the choice of tiles depends on."""

    multiprocessors: int
    shared_bytes: int
    """The most that one block can have, which is about what one multiprocessor has."""


class _Buffers(threading.local):
    """A set for each thread, since a launch lets go of the GIL."""

    def __init__(self) -> None:
        config_bytes = struct.calcsize(_LAUNCH_CONFIG)
        config = ctypes.create_string_buffer(config_bytes + _MAX_ARGUMENT_BYTES)
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(config) + config_bytes)
        self.all = config, arguments, (ctypes.c_void_p * 1)()


_buffers = _Buffers()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def run_on_aligned_copies(run: Run, outputs: tuple[Tensor | None, ...], *inputs: Any) -> None:
    """Calls `run` with a copy in place of each view that starts between two vector boundaries."""

    def aligned(value: Any) -> Any:
        return (
            value.clone() if isinstance(value, Tensor) and address(value) % VECTOR_BYTES else value
        )

    targets = [aligned(each) for each in outputs]
    run(*targets, *map(aligned, inputs))
    for output, target in zip(outputs, targets, strict=True):
        if output is not None and target is not output:
            output.copy_(target)


def checked(result: tuple[Any, ...], action: str) -> Any:
    """The value that a call through cuda-python gave, unless it failed."""
    if result[0]:
        out_of_memory = result[0].name == "CUDA_ERROR_OUT_OF_MEMORY"
        kind = torch.OutOfMemoryError if out_of_memory else RuntimeError
        raise kind(f"opsdispatch could not {action}: {result[0].name}")
    return result[-1]


class Gpu:
    """One device. Its modules stay loaded, since a CUDA graph may hold their kernels.

    They are few, as the variants depend on classes of sizes and never on the sizes themselves.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.driver: Any = importlib.import_module("cuda.bindings.driver")
        checked(self.driver.cuInit(0), "start the CUDA driver")
        self._device = checked(self.driver.cuDeviceGet(index), f"find GPU {index}")
        self.context = checked(self.driver.cuDevicePrimaryCtxRetain(self._device), "get a context")
        self.architecture = architecture_for(*torch.cuda.get_device_capability(index))
        self.chip = Chip(
            multiprocessors=self._attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        version = checked(self.driver.cuDriverGetVersion(), "read the driver's version")
        self.can_overlap = version >= _OVERLAP_VERSION and int(self.architecture[3:]) >= 90
        self.allocate = workspace_allocator(torch.device("cuda", index))
        self._modules: dict[Variant, Any] = {}
        self._lock = threading.Lock()

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        result = self.driver.cuDeviceGetAttribute(attribute, self._device)
        return int(checked(result, f"read {name}"))

    def entry_point(self, name: str, may_wait: bool) -> Any:
        """A driver function without cuda-python's conversions, which cost more than a launch."""
        flags = self.driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
        found = self.driver.cuGetProcAddress(name.encode(), _ENTRY_POINTS_VERSION, flags.value)
        prototype = ctypes.CFUNCTYPE if may_wait else ctypes.PYFUNCTYPE  # which keeps the GIL
        return prototype(ctypes.c_int)(int(checked(found[:2], f"find {name}")))

    def check(self, status: int, action: str) -> None:
        """Raises unless an entry point has succeeded."""
        checked((self.driver.CUresult(status),), action)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """A fresh thread has no context, and any thread may have another GPU's."""
        checked(self.driver.cuCtxPushCurrent(self.context), "enter the GPU's context")
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

    def function(
        self, variant: Variant, name: str, layout: str, overlaps: bool = False
    ) -> "Function":
        """A kernel whose one argument is a struct with the given `struct` layout.

        If it `overlaps`, it may start before the kernel ahead of it has ended, and must call
        `await_previous_kernel` before it touches what that one may be using.
        """
        try:
            return Function(self, self._load(variant, name), name, layout, overlaps)
        except torch.OutOfMemoryError:
            if torch.cuda.is_current_stream_capturing():  # when nothing may be freed
                raise
        # The driver puts code outside torch's allocator, whose idle blocks may fill the card.
        torch.cuda.empty_cache()
        return Function(self, self._load(variant, name), name, layout, overlaps)

    def _load(self, variant: Variant, name: str) -> Any:
        driver, attributes = self.driver, self.driver.CUfunction_attribute
        with self._lock, self.current():
            if variant not in self._modules:
                code = compile_variant(variant, self.architecture + variant.architecture_suffix)
                self._modules[variant] = checked(driver.cuModuleLoadData(code), f"load {name}")
            found = driver.cuModuleGetFunction(self._modules[variant], name.encode())
            handle = checked(found, f"find {name}")
            static = driver.cuFuncGetAttribute(
                attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle
            )
            most = self.chip.shared_bytes - checked(static, f"inspect {name}")
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(handle, limit, most), f"give {name} shared memory")
        return handle


class Function:
    """A loaded kernel."""

    def __init__(self, gpu: Gpu, handle: Any, name: str, layout: str, overlaps: bool) -> None:
        self._gpu, self._handle, self._name = gpu, ctypes.c_void_p(int(handle)), name
        self._context = int(gpu.context)
        self._attributes = int(overlaps and gpu.can_overlap)
        self._pack = struct.Struct(_LAUNCH_CONFIG + layout).pack_into
        self._read_context = gpu.entry_point("cuCtxGetCurrent", may_wait=False)
        self._launch = gpu.entry_point("cuLaunchKernelEx", may_wait=True)

    def launch(
        self, blocks: int, threads: int, shared_bytes: int, values: tuple[Any, ...], depth: int = 1
    ) -> None:
        """Queues a grid of `blocks` x `depth` blocks."""
        config, arguments, context = _buffers.all
        if self._read_context(context) or context[0] != self._context:
            with self._gpu.current():
                return self.launch(blocks, threads, shared_bytes, values, depth)
        if blocks > _MAX_BLOCKS:
            raise RuntimeError(f"{self._name} needs {blocks} blocks, more than a launch can have")
        stream = torch._C._cuda_getCurrentRawStream(self._gpu.index)
        settings = (
            blocks,
            depth,
            1,
            threads,
            1,
            1,
            shared_bytes,
            stream,
            _OVERLAP_ADDRESS,
            self._attributes,
        )
        self._pack(config, 0, *settings, *values)
        if status := self._launch(config, self._handle, arguments, None):
            self._gpu.check(status, f"launch {self._name}")


@functools.cache
def open_gpu(index: int) -> Gpu:
    return Gpu(index)


if hasattr(os, "register_at_fork"):
    # A child has no use of its parent's context, and could wait for ever for a lock.
    os.register_at_fork(after_in_child=open_gpu.cache_clear)
