"""The operators that build plans. Whatever comes in, what comes out is safe to give a kernel."""

import torch
from torch import Tensor

from opsdispatch.dispatch import select
from opsdispatch.dispatch.request import AUTO
from opsdispatch.ops import bounds
from opsdispatch.ops.operator import define

ANY_ROWS = -1

# A captured copy reads its source again at every replay.
_held_for_graphs: list[Tensor] = []


def as_int64(vector: Tensor) -> Tensor:
    return (vector if vector.dtype == torch.int64 else vector.long()).contiguous()


def _checked_ptr_shape(ptr: Tensor, rows: int, label: str) -> Tensor:
    return ptr.new_empty(ptr.shape[0], dtype=torch.int64)


def _check_ptr(ptr: Tensor, rows: int, label: str) -> Tensor:
    ptr = as_int64(ptr)
    out = torch.empty_like(ptr)
    choice = select(AUTO, "check_ptr", ptr, 0, 0, 0, ptr.shape[0] - 1)
    bounds.run_checked(choice.run, label, out, ptr, rows)
    return out


def _groups_shape(keys: Tensor, count: int, label: str) -> tuple[Tensor, Tensor]:
    ptr = keys.new_empty(count + 1, dtype=torch.int64)
    return ptr, ptr.new_empty(keys.shape[0])


def _group_by_key(keys: Tensor, count: int, label: str) -> tuple[Tensor, Tensor]:
    keys = as_int64(keys)
    ptr, order = _groups_shape(keys, count, label)
    choice = select(AUTO, "group_by_key", keys, 0, 0, keys.shape[0], count)
    bounds.run_checked(choice.run, label, ptr, order, keys)
    return ptr, order


def _upload(vector: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return vector.to(device)
    # A copy from pageable memory would wait for the GPU.
    pinned = torch.empty_like(vector, pin_memory=True).copy_(vector)
    if torch.cuda.is_current_stream_capturing():
        _held_for_graphs.append(pinned)
    return pinned.to(device, non_blocking=True)


check_ptr = define(
    "check_ptr(Tensor ptr, SymInt rows, str label) -> Tensor", _check_ptr, _checked_ptr_shape
)
group_by_key = define(
    "group_by_key(Tensor keys, SymInt count, str label) -> (Tensor, Tensor)",
    _group_by_key,
    _groups_shape,
)
upload = define(
    "upload(Tensor vector, Device device) -> Tensor",
    _upload,
    lambda vector, device: torch.empty_like(vector, device=device),
)


def on_device(vector: Tensor, device: torch.device) -> Tensor:
    """Moves a host vector of integers to `device`, without waiting for it."""
    moved: Tensor = vector if vector.device == device else upload(vector, device)
    return moved
