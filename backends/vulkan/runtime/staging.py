"""Copies between tensors and mapped memory, on torch's threads.

The one pass that a transfer needs anyway also pads the rows and applies a permutation.
"""

import contextlib
import ctypes
import math
import mmap
import sys
from typing import Any

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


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


def prefer_huge_pages(output: Tensor) -> None:
    """Faulting in a fresh output page by page takes longer than copying to it."""
    skipped = -output.data_ptr() % _HUGE_PAGE
    size = (output.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and size > 0:
        with contextlib.suppress(AttributeError):  # it is only advice
            start = ctypes.c_void_p(output.data_ptr() + skipped)
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
