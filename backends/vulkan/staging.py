"""Copies between tensors and mapped memory, on torch's threads.

The one pass that a transfer needs anyway also pads the rows and applies a permutation.
"""

import math
from typing import Any

import torch
from torch import Tensor


def shape_of(tensor: Tensor, index: Tensor | None, pitch: int) -> tuple[int, ...]:
    return (len(tensor if index is None else index), *tensor.shape[1:-1], pitch)


def size_of(tensor: Tensor, index: Tensor | None, pitch: int) -> int:
    return math.prod(shape_of(tensor, index, pitch)) * tensor.itemsize


def _view(mapped: Any, tensor: Tensor, index: Tensor | None, pitch: int) -> Tensor:
    shape = shape_of(tensor, index, pitch)
    return torch.frombuffer(mapped, dtype=tensor.dtype, count=math.prod(shape)).view(shape)


def pack(mapped: Any, tensor: Tensor, index: Tensor | None, pitch: int) -> None:
    """Writes `tensor[index]`, with zeros from the end of each row up to `pitch`."""
    staged, width = _view(mapped, tensor, index, pitch), tensor.shape[-1]
    if width < pitch:
        staged[..., width:] = 0
        staged = staged[..., :width]
    if index is None:
        staged.copy_(tensor.detach())
    else:
        torch.index_select(tensor.detach(), 0, index, out=staged)


def unpack(mapped: Any, tensor: Tensor, index: Tensor | None, pitch: int) -> None:
    """Fills `tensor[index]`."""
    staged = _view(mapped, tensor, index, pitch)[..., : tensor.shape[-1]]
    if index is None:
        tensor.copy_(staged)
    elif is_aligned(tensor):  # index_copy_ goes element by element, so give it the widest
        tensor.view(torch.complex128).index_copy_(0, index, staged.view(torch.complex128))
    else:
        tensor.index_copy_(0, index, staged)


def is_aligned(tensor: Tensor) -> bool:
    """Whether it already has the layout that the shaders need."""
    starts_aligned = tensor.data_ptr() % 16 == 0 and tensor.storage_offset() % 8 == 0
    return starts_aligned and tensor.shape[-1] % 8 == 0 and tensor.is_contiguous()
