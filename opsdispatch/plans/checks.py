"""The operators that build plans. Whatever comes in, what comes out is safe to give a kernel."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.core.operator import define, is_plain, is_recording
from opsdispatch.dispatch import select
from opsdispatch.dispatch.request import AUTO
from opsdispatch.plans import bounds

ANY_ROWS = -1

# A captured copy reads its source again at every replay, and torch does not say when a graph dies.
# So this has no bound, but it grows only during a capture.
_held_for_graphs: list[Tensor] = []


def as_int64(vector: Tensor) -> Tensor:
    return (vector if vector.dtype == torch.int64 else vector.long()).contiguous()


def one_segment(rows: int, device: torch.device) -> Tensor:
    """The offsets `[0, rows]`, made on the device."""
    if is_recording() or rows == 0:
        return torch.arange(2, device=device) * rows
    return torch.arange(0, 2 * rows, rows, device=device)  # one kernel less


def segments_at(ptr: Tensor, positions: Tensor) -> Tensor:
    """The segment of each position; for a leftover one, the number of segments."""
    # Not in `ptr[1:]`: on a GPU, torch 2.11's inductor searches a slice from the start of its base.
    return torch.searchsorted(ptr, positions, right=True) - 1


def require_plan_tensors(inputs: Tensor, *vectors: Tensor | None) -> None:
    """A pytree map or a traced program can hand over a plan that no kernel could read."""
    device = inputs.device
    for vector in vectors:
        if vector is None:
            continue
        if vector.dtype != torch.int64 or vector.device != device or not vector.is_contiguous():
            raise TypeError(
                f"a plan must hold contiguous int64 tensors on {device}, "
                f"got {vector.dtype} with strides {list(vector.stride())} on {vector.device}"
            )


def is_plain_vector(value: Any, length: int, device: torch.device) -> bool:
    """Whether a plan's kernel could take it as it is."""
    return (
        is_plain(value)
        and value.dtype is torch.int64
        and value.shape == (length,)
        and value.device == device
        and value.is_contiguous()
    )


def _checked_ptr_shape(ptr: Tensor, rows: int, label: str) -> Tensor:
    return ptr.new_empty(ptr.shape[0], dtype=torch.int64)


def _check_ptr(ptr: Tensor, rows: int, label: str) -> Tensor:
    ptr = as_int64(ptr)
    out = torch.empty_like(ptr)
    choice = select(AUTO, "check_ptr", ptr, 0, 0, 0, ptr.shape[0] - 1)
    bounds.run_checked(choice.run, label, out, ptr, rows)
    return out


def _checked_index_shapes(index: Tensor, ptr: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return ptr.new_empty(index.shape[0]), ptr.new_empty(ptr.shape[0] - 1, dtype=torch.bool)


def _check_index(index: Tensor, ptr: Tensor, rows: int, label: str) -> tuple[Tensor, Tensor]:
    index = as_int64(index)
    require_plan_tensors(index, ptr)
    out, spoiled = _checked_index_shapes(index, ptr)
    choice = select(AUTO, "check_index", index, 0, 0, index.shape[0], spoiled.shape[0])
    bounds.run_checked(choice.run, label, out, spoiled, index, ptr, rows, follows_check=True)
    return out, spoiled


def _groups_shape(keys: Tensor, count: int, label: str) -> tuple[Tensor, Tensor]:
    ptr = keys.new_empty(count + 1, dtype=torch.int64)
    return ptr, ptr.new_empty(keys.shape[0])


def _group_by_key(keys: Tensor, count: int, label: str) -> tuple[Tensor, Tensor]:
    keys = as_int64(keys)
    ptr, order = _groups_shape(keys, count, label)
    choice = select(AUTO, "group_by_key", keys, 0, 0, keys.shape[0], count)
    bounds.run_checked(choice.run, label, ptr, order, keys)
    return ptr, order


def _upload(vector: Tensor, where: str) -> Tensor:
    device = torch.device(where)
    if device.type != "cuda":
        return vector.to(device)
    capturing = torch.cuda.is_current_stream_capturing()
    if capturing and torch.__version__ < "2.11":  # its pinned allocator would spoil the capture
        raise RuntimeError(
            f"while a CUDA graph is captured, torch {torch.__version__} needs offsets, types and "
            f"indices to be on {device}, not on the host"
        )
    # A copy from pageable memory would wait for the GPU.
    pinned = torch.empty_like(vector, pin_memory=True).copy_(vector)
    if capturing:
        _held_for_graphs.append(pinned)
    return pinned.to(device, non_blocking=True)


check_ptr = define(
    "check_ptr(Tensor ptr, SymInt rows, str label) -> Tensor", _check_ptr, _checked_ptr_shape
)
check_index = define(
    "check_index(Tensor index, Tensor ptr, SymInt rows, str label) -> (Tensor, Tensor)",
    _check_index,
    _checked_index_shapes,
)
group_by_key = define(
    "group_by_key(Tensor keys, SymInt count, str label) -> (Tensor, Tensor)",
    _group_by_key,
    _groups_shape,
)
upload = define(
    # As a string, since `torch.jit.trace` cannot record a device.
    "upload(Tensor vector, str device) -> Tensor",
    _upload,
    lambda vector, device: torch.empty_like(vector, device=device),
)


def on_device(vector: Tensor, device: torch.device) -> Tensor:
    """Moves a host tensor of a plan to `device`, without waiting for it."""
    moved: Tensor = vector if vector.device == device else upload(vector, str(device))
    return moved
