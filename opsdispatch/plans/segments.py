"""`Segments`: which rows belong to which segment."""

import operator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.jit._trace import is_tracing
from torch.utils import _pytree as pytree

from opsdispatch.core.arguments import Integers, begin_call, integer_vector, require_reachable
from opsdispatch.core.operator import has_values, is_recording
from opsdispatch.plans.checks import (
    ANY_ROWS,
    check_ptr,
    group_by_key,
    is_plain_vector,
    on_device,
    one_segment,
)


class Segments:
    """A plan, checked and built once, for any number of calls and their backward passes.

    It is immutable and owns its tensors: later writes to what it was built from do not reach it.
    """

    __slots__ = ("_end", "_fits", "_order", "_ptr")

    def __init__(self, *, _ptr: Tensor, _order: Tensor | None = None, _end: Any = None) -> None:
        """Private: use `from_ptr`, `from_sizes` or `from_types`."""
        self._ptr = _ptr
        self._order = _order
        self._end = _end
        # The rows, segments and device of the last product that could take it as it is.
        self._fits: tuple[int, int, torch.device] | None = None

    @staticmethod
    def from_ptr(ptr: "Integers | Segments") -> "Segments":
        """Segment `s` has the rows from `ptr[s]` up to `ptr[s + 1]`."""
        begin_call()
        if isinstance(ptr, Segments):
            return ptr
        return _from_offsets(_offsets("Segments.from_ptr", ptr), "Segments.from_ptr:ptr")

    @staticmethod
    def from_sizes(sizes: Integers) -> "Segments":
        """Segment `s` has the next `sizes[s]` rows."""
        begin_call()
        ends = integer_vector("Segments.from_sizes", "sizes", sizes).cumsum(0, dtype=torch.int64)
        return _from_offsets(torch.cat([ends.new_zeros(1), ends]), "Segments.from_sizes:sizes")

    @staticmethod
    def from_types(type_vec: Integers, num_types: int) -> "Segments":
        """Segment `s` has the rows whose type is `s`, wherever they are."""
        begin_call()
        type_vec = integer_vector("Segments.from_types", "type_vec", type_vec)
        if not isinstance(num_types, (int, torch.SymInt)):
            if not hasattr(num_types, "__index__"):
                raise TypeError(
                    "Segments.from_types: num_types must be an integer, "
                    f"got {type(num_types).__name__}"
                )
            num_types = operator.index(num_types)
        if num_types < 0:
            raise ValueError(f"Segments.from_types: num_types must be 0 or more, got {num_types}")
        with _fit_for_training():
            ptr, order = group_by_key(type_vec, num_types, "Segments.from_types:type_vec")
        return Segments(_ptr=ptr, _order=order)

    @property
    def ptr(self) -> Tensor:
        """A copy of the int64 offsets, one more than there are segments."""
        return self._ptr.clone()

    @property
    def order(self) -> Tensor | None:
        """A copy of the row at each position, sorted stably by type; None if not from types."""
        return None if self._order is None else self._order.clone()

    def to(self, device: torch.device | str | int) -> "Segments":
        """The same plan on another device, which saves a host plan its copy at every call."""
        with _fit_for_training():
            order = None if self._order is None else self._order.to(device)
            return Segments(_ptr=self._ptr.to(device), _order=order, _end=self._end)

    def __repr__(self) -> str:
        order = "" if self._order is None else f", order={self._order}"
        return f"Segments(ptr={self._ptr}{order})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unflatten, (_flatten(self)[0], None)

    def _learns_that_it_fits(self, fit: tuple[int, int, torch.device]) -> bool:
        rows, segments, device = fit
        lengths = [(self._ptr, segments + 1)]
        if self._order is not None:
            lengths.append((self._order, rows))
        elif not self._ends_at(rows):
            return False
        if not all(is_plain_vector(vector, length, device) for vector, length in lengths):
            return False
        self._fits = fit
        return True

    def _ends_at(self, rows: int) -> bool:
        """Whether it is known, without waiting for a GPU, that `ptr[-1] == rows`."""
        if is_recording() or self._end is None:
            return False
        if type(self._end) is int:
            return self._end == rows
        if int(self._end) != rows:
            return False
        self._end = int(self._end)
        return True


def _fit_for_training() -> AbstractContextManager[object]:
    """A plan outlives an evaluation, and autograd cannot save what inference mode has made."""
    if not is_recording() and torch.is_inference_mode_enabled():
        return torch.inference_mode(False)
    return nullcontext()


def _offsets(function: str, ptr: Integers) -> Tensor:
    ptr = integer_vector(function, "ptr", ptr)
    if not is_tracing() and ptr.shape[0] == 0:
        raise ValueError(f"{function}: ptr must start at 0, but is empty")
    return ptr


def _from_offsets(ptr: Tensor, label: str) -> Segments:
    with _fit_for_training():
        ptr = check_ptr(ptr, ANY_ROWS, label)
    if not has_values(ptr):
        return Segments(_ptr=ptr)
    if not ptr.is_cuda:
        return Segments(_ptr=ptr, _end=int(ptr[-1]))
    if torch.cuda.is_current_stream_capturing():
        return Segments(_ptr=ptr)
    # The row count arrives in its own time. Until it has, each call checks it on the GPU.
    end = torch.full((), ANY_ROWS, dtype=torch.int64, device="cpu", pin_memory=True)
    return Segments(_ptr=ptr, _end=end.copy_(ptr[-1], non_blocking=True))


def read_ptr(function: str, ptr: Integers | Segments | None, like: Tensor, rows: int) -> Tensor:
    """A `ptr` argument as a tensor, with all checked that needs no look at its values."""
    if ptr is None:
        return one_segment(rows, like.device)
    if isinstance(ptr, Segments):
        if ptr._order is not None:
            raise ValueError(
                f"{function}: ptr is a Segments built from types, which only typed_matmul takes"
            )
        offsets = ptr._ptr
    else:
        offsets = _offsets(function, ptr)
    require_reachable(function, "ptr", offsets, like.device)
    return offsets


def safe_ptr(label: str, given: object, offsets: Tensor, like: Tensor, rows: int) -> Tensor:
    """What `read_ptr` made of `given`, checked against `rows` and on the device of `like`."""
    if not (given is None or (isinstance(given, Segments) and given._ends_at(rows))):
        offsets = check_ptr(offsets, rows, label)
    return on_device(offsets, like.device)


def _flatten(segments: Segments) -> tuple[list[Tensor], None]:
    return [segments._ptr] + ([] if segments._order is None else [segments._order]), None


def _flatten_with_keys(segments: Segments) -> tuple[list[tuple[Any, Tensor]], None]:
    keys = map(pytree.GetAttrKey, ("_ptr", "_order"))
    return list(zip(keys, _flatten(segments)[0], strict=False)), None


def _unflatten(tensors: Any, context: None) -> Segments:
    ptr, *order = tensors
    return Segments(_ptr=ptr, _order=order[0] if order else None)


pytree.register_pytree_node(
    Segments,
    _flatten,
    _unflatten,
    serialized_type_name="opsdispatch.Segments",
    flatten_with_keys_fn=_flatten_with_keys,
)
