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

from opsdispatch.backends.cuda.compiler import Variant, architecture_for, compile_variant

_MAX_ARGUMENT_BYTES = 32764
_MAX_BLOCKS = 2**31 - 1


class Chip(NamedTuple):
    """What the choice of tiles depends on."""

    multiprocessors: int
    shared_bytes: int
    """The most that one block can have, which is about what one multiprocessor has."""


class _ArgumentBuffer(threading.local):
    """One for each thread, since a launch lets go of the GIL."""

    def __init__(self) -> None:
        self.data = ctypes.create_string_buffer(_MAX_ARGUMENT_BYTES)
        self._pointer = ctypes.c_void_p(ctypes.addressof(self.data))
        self.address = ctypes.addressof(self._pointer)


_arguments = _ArgumentBuffer()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _checked(result: tuple[Any, ...], action: str) -> Any:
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
        _checked(self.driver.cuInit(0), "start the CUDA driver")
        self._device = _checked(self.driver.cuDeviceGet(index), f"find GPU {index}")
        self.context = _checked(self.driver.cuDevicePrimaryCtxRetain(self._device), "get a context")
        self.architecture = architecture_for(*torch.cuda.get_device_capability(index))
        self.chip = Chip(
            multiprocessors=self._attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._modules: dict[Variant, Any] = {}
        self._lock = threading.Lock()

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        result = self.driver.cuDeviceGetAttribute(attribute, self._device)
        return int(_checked(result, f"read {name}"))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """A fresh thread has no context, and any thread may have another GPU's."""
        _checked(self.driver.cuCtxPushCurrent(self.context), "enter the GPU's context")
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

    def function(self, variant: Variant, name: str, layout: str) -> "Function":
        """A kernel whose one argument is a struct with the given `struct` layout."""
        try:
            return Function(self, self._load(variant, name), name, layout)
        except torch.OutOfMemoryError:
            if torch.cuda.is_current_stream_capturing():  # when nothing may be freed
                raise
        # The driver puts code outside torch's allocator, whose idle blocks may fill the card.
        torch.cuda.empty_cache()
        return Function(self, self._load(variant, name), name, layout)

    def _load(self, variant: Variant, name: str) -> Any:
        driver, attributes = self.driver, self.driver.CUfunction_attribute
        with self._lock, self.current():
            if variant not in self._modules:
                code = compile_variant(variant, self.architecture)
                self._modules[variant] = _checked(driver.cuModuleLoadData(code), f"load {name}")
            found = driver.cuModuleGetFunction(self._modules[variant], name.encode())
            handle = _checked(found, f"find {name}")
            static = driver.cuFuncGetAttribute(
                attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle
            )
            most = self.chip.shared_bytes - _checked(static, f"inspect {name}")
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(handle, limit, most), f"give {name} shared memory")
        return handle


class Function:
    """A loaded kernel."""

    def __init__(self, gpu: Gpu, handle: Any, name: str, layout: str) -> None:
        self._gpu, self._handle, self._name = gpu, handle, name
        self._context = int(gpu.context)
        self._pack = struct.Struct(layout).pack_into

    def launch(
        self, blocks: int, threads: int, shared_bytes: int, values: tuple[Any, ...], depth: int = 1
    ) -> None:
        """Queues a grid of `blocks` x `depth` blocks."""
        gpu = self._gpu
        if int(gpu.driver.cuCtxGetCurrent()[1]) != self._context:
            with gpu.current():
                return self.launch(blocks, threads, shared_bytes, values, depth)
        if blocks > _MAX_BLOCKS:
            raise RuntimeError(f"{self._name} needs {blocks} blocks, more than a launch can have")
        self._pack(_arguments.data, 0, *values)
        stream = torch._C._cuda_getCurrentRawStream(gpu.index)
        result = gpu.driver.cuLaunchKernel(
            self._handle,
            blocks,
            depth,
            1,
            threads,
            1,
            1,
            shared_bytes,
            stream,
            _arguments.address,
            0,
        )
        if result[0]:
            _checked(result, f"launch {self._name}")


@functools.cache
def open_gpu(index: int) -> Gpu:
    return Gpu(index)


if hasattr(os, "register_at_fork"):
    # A child has no use of its parent's context, and could wait for ever for a lock.
    os.register_at_fork(after_in_child=open_gpu.cache_clear)
