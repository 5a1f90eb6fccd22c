"""`Segments`: which rows belong to which segment."""

import operator
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.autograd import register_pytree
from opsdispatch._compat.modes import has_values, is_traced, is_tracing
from opsdispatch._compat.tensors import version
from opsdispatch.core.arguments import Integers, integer_vector, require_reachable
from opsdispatch.plans.bounds import begin_call
from opsdispatch.plans.checks import (
    ANY_ROWS,
    check_index,
    check_ptr,
    fit_for_training,
    group_by_key,
    is_capturing,
    on_device,
    one_segment,
    require_plan_tensors,
    sent_to_host,
)


class Segments:
    """A plan, checked and built once, for any number of calls and their backward passes.

    It is immutable and owns its tensors: later writes to what it was built from do not reach it.
    """

    __slots__ = ("_end", "_order", "_ptr", "_versions")

    def __init__(
        self, *, _ptr: Tensor, _order: Tensor | None = None, _end: Any = None, _checked: bool = True
    ) -> None:
        """Private: use `from_ptr`, `from_sizes` or `from_types`."""
        self._ptr = _ptr
        self._order = _order
        self._end = _end
        """`ptr[-1]` as a number, or on its way from a GPU, or None."""
        # A pytree map gets the tensors themselves, and may replace them or write to them.
        self._versions = self._present_versions() if _checked else None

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
        with fit_for_training():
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
        with fit_for_training():
            order = None if self._order is None else self._order.to(device)
            is_checked = self._is_checked()
            end = self._end if is_checked else None
            return Segments(_ptr=self._ptr.to(device), _order=order, _end=end, _checked=is_checked)

    def __repr__(self) -> str:
        order = "" if self._order is None else f", order={self._order}"
        return f"Segments(ptr={self._ptr}{order})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unflatten, (_flatten(self)[0], None)

    def _present_versions(self) -> tuple[int, ...]:
        if is_traced():
            return ()
        return version(self._ptr), 0 if self._order is None else version(self._order)

    def _is_checked(self) -> bool:
        """Whether the tensors are still the ones that were checked."""
        if is_traced():  # an exported program will be given other tensors
            return self._versions is not None and not torch.compiler.is_exporting()
        return self._versions in (self._present_versions(), ())

    def _known_end(self) -> int | None:
        """`ptr[-1]`, if it is known without waiting for a GPU."""
        if is_traced() or self._end is None or self._versions != (version(self._ptr), 0):
            return None
        if type(self._end) is not int:
            if int(self._end) < 0:
                return None
            self._end = int(self._end)
        return self._end

    def _with_order(self, function: str) -> tuple[Tensor, Tensor]:
        """The offsets and the order of a plan from types, checked again if that is needed."""
        assert self._order is not None
        if self._is_checked():
            return self._ptr, self._order
        with fit_for_training():
            ptr, order = _check_order(function, self._ptr, self._order)
        if has_values(ptr) and not is_capturing(ptr) and (ptr.is_cuda or ptr[-1] == len(order)):
            self._ptr, self._order = ptr, order
            self._versions = self._present_versions()
        return ptr, order


def _check_order(function: str, ptr: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Copies that are safe to index with. After any fault, all rows are leftover."""
    for name, vector in ("ptr", ptr), ("order", order):
        integer_vector(function, f"the {name} of the Segments", vector)
    require_plan_tensors(ptr, ptr.contiguous(), order.contiguous())
    rows = order.shape[0]
    ptr, whole = check_ptr(_offsets(function, ptr), rows, f"{function}:ptr"), one_segment(rows, ptr)
    order, is_outside = check_index(order, whole, rows, f"{function}:order")
    repeats = torch.full_like(order, -1).scatter_add(0, order, torch.ones_like(order))
    _, is_repeated = check_index(repeats, whole, 1, f"{function}:the order's repeats of row")
    is_bad = is_outside | is_repeated
    return ptr * ~is_bad, torch.where(is_bad, torch.arange(rows, device=ptr.device), order)


def _offsets(function: str, ptr: Integers) -> Tensor:
    ptr = integer_vector(function, "ptr", ptr)
    if not is_tracing() and ptr.shape[0] == 0:
        raise ValueError(f"{function}: ptr must start at 0, but is empty")
    return ptr


def _from_offsets(ptr: Tensor, label: str) -> Segments:
    with fit_for_training():
        ptr = check_ptr(ptr, ANY_ROWS, label)
    if not has_values(ptr) or is_capturing(ptr):
        return Segments(_ptr=ptr)
    # Until a GPU's row count has arrived, each call checks it there.
    return Segments(_ptr=ptr, _end=sent_to_host(ptr[-1]) if ptr.is_cuda else int(ptr[-1]))


def unpack_ptr(function: str, ptr: Integers | Segments | None) -> tuple[Tensor | None, int | None]:
    """A `ptr` argument as a tensor, and its last entry if it has been checked already."""
    if ptr is None or isinstance(ptr, Tensor):
        return ptr, None
    if not isinstance(ptr, Segments):
        return integer_vector(function, "ptr", ptr), None
    if ptr._order is not None:
        raise ValueError(
            f"{function}: ptr is a Segments built from types, which only typed_matmul takes"
        )
    return ptr._ptr, ptr._known_end()


def read_ptr(function: str, ptr: Tensor | None, like: Tensor, rows: int) -> Tensor:
    """What `unpack_ptr` gave, with all checked that needs no look at its values."""
    if ptr is None:
        return one_segment(rows, like)
    require_reachable(function, "ptr", _offsets(function, ptr), like.device)
    return ptr


def safe_ptr(function: str, ptr: Tensor | None, end: int | None, like: Tensor, rows: int) -> Tensor:
    """What `unpack_ptr` gave, checked against `rows` and on the device of `like`."""
    offsets = read_ptr(function, ptr, like, rows)
    if ptr is not None and (end is None or end != rows):
        offsets = check_ptr(offsets, rows, f"{function}:ptr")
    return on_device(offsets, like.device)


def _flatten(segments: Segments) -> tuple[list[Tensor], None]:
    return [segments._ptr] + ([] if segments._order is None else [segments._order]), None


def _unflatten(tensors: Any, context: None) -> Segments:
    ptr, *order = tensors
    return Segments(_ptr=ptr, _order=order[0] if order else None, _checked=False)


register_pytree(Segments, ("_ptr", "_order"), _flatten, _unflatten)
