"""Uninitialised tensors for calls that are so small that `torch.empty` is much of their time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def allocator(device: torch.device) -> Allocate:
    """Returns `allocate(sizes, strides, dtype)`, for use where no mode or transform is active."""

    def anywhere(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    # What torch.compile's programs use. It skips the dispatcher, and so the poisoning of memory.
    native: Any = torch._C
    directly = getattr(native._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or directly is None:
        return anywhere
    index, poisons = device.index, native._get_deterministic_algorithms

    def on_gpu(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if native._cuda_getDevice() != index or poisons():
            return anywhere(sizes, strides, dtype)
        made: Tensor = directly(sizes, strides, dtype)
        return made

    return on_gpu


def workspace_allocator(device: torch.device) -> Callable[[int, torch.dtype], Tensor]:
    """Returns `allocate(count, dtype)`, which gives a kernel a vector of scratch memory."""
    allocate = allocator(device)
    return lambda count, dtype: allocate((count,), (1,), dtype)
