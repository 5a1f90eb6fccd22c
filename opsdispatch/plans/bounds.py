"""Turns the faults that kernels find in offsets, types and indices into errors or warnings."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor

from opsdispatch import environment
from opsdispatch.plugin import Fault

_MODES = ("raise", "strict", "warn")
_RECORD_LENGTH = 5
_MAX_SITES = 4096
_PACKAGE = Path(__file__).parents[1]
_OWN_FOLDERS = [_PACKAGE / name for name in ("core", "plans", "ops", "nn")]
_LIBRARIES = tuple(f"{path}{os.sep}" for path in (*_OWN_FOLDERS, Path(torch.__file__).parent))

_from_environment = environment.reader("OPSDISPATCH_BOUNDS_CHECK")


def mode() -> str:
    """The value of OPSDISPATCH_BOUNDS_CHECK."""
    given = _from_environment()
    if not given:
        return "raise"
    chosen = given.strip().lower() or "raise"
    if chosen not in _MODES:
        raise ValueError(f"OPSDISPATCH_BOUNDS_CHECK must be {', '.join(_MODES)}; got '{given}'")
    return chosen


def run_checked(
    run: Callable[..., None], label: str, *args: Tensor | int, follows_check: bool = False
) -> None:
    """Calls `run(*args, fault, site)`. `label` is `function:argument`; `args[0]` is a tensor.

    A check that follows another of the same call leaves that one's fault for the next call.
    """
    if not follows_check:
        report_pending()
    chosen, first = mode(), args[0]
    assert isinstance(first, Tensor)
    if first.is_cuda and chosen != "strict":
        mailbox = _mailbox or _open_mailbox()
        run(*args, mailbox.tensor, mailbox.site_of(label, warn=chosen == "warn"))
        return
    fault = first.new_zeros(_RECORD_LENGTH, dtype=torch.int64)
    run(*args, fault, 1)
    record = fault.tolist()
    if record[0]:
        _complain(_describe(label, record), warn=chosen == "warn")


def report_pending() -> None:
    """Raises or warns of a fault that a GPU has found since the last call."""
    if _mailbox is not None and _mailbox.record[0] > 0 and (found := _mailbox.take()):
        _complain(*found)


def report_range(label: str, position: int, value: int, bound: int, outcome: str) -> None:
    """Raises or warns of an entry that the host has found to be out of range."""
    message = _describe(label, [0, Fault.RANGE, position, value, bound])
    _complain(message, mode() == "warn", outcome)


def _describe(label: str, record: Sequence[int]) -> str:
    function, argument = label.split(":")
    _, kind, position, value, bound = record
    entry = f"{argument}[{position}] is {value}"
    if kind == Fault.RANGE:
        return f"{function}: {entry}, but must be at least 0 and less than {bound}"
    if kind == Fault.START:
        return f"{function}: {argument} must start at 0, but {entry}"
    if kind == Fault.END:
        return f"{function}: {argument} must end at the number of rows, {bound}, but {entry}"
    if argument == "sizes":  # checked as their running sum
        return f"{function}: sizes[{position - 1}] is {value - bound}, but must not be negative"
    return f"{function}: {argument} must never fall, but {entry} after {bound}"


def _complain(message: str, warn: bool, outcome: str = "the affected rows are zero") -> None:
    if not warn:
        raise ValueError(message)
    _, depth = _user_frame()
    warnings.warn(f"{message}; {outcome}", RuntimeWarning, stacklevel=depth)


def _user_frame(skipped: int = 1) -> tuple[FrameType, int]:
    frame, depth = sys._getframe(skipped), skipped
    while frame.f_code.co_filename.startswith(_LIBRARIES) and (caller := frame.f_back):
        frame, depth = caller, depth + 1
    return frame, depth


class _Mailbox:
    """Pinned host memory that GPUs write a fault to, and the host reads without waiting.

    A fault names its call by a number that stays valid for good, since a CUDA graph replays it.
    """

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.zeros(
                _RECORD_LENGTH, dtype=torch.int64, device="cpu", pin_memory=True
            )
        self.record = (ctypes.c_int64 * _RECORD_LENGTH).from_address(self.tensor.data_ptr())
        self._sites: dict[tuple[str, bool, str, int], int] = {}

    def site_of(self, label: str, warn: bool) -> int:
        frame, _ = _user_frame(2)
        site = label, warn, frame.f_code.co_filename, frame.f_lineno
        if number := self._sites.get(site):
            return number
        with _lock:
            if len(self._sites) >= _MAX_SITES:
                site = label, warn, "an unknown line", 0
            return self._sites.setdefault(site, len(self._sites) + 1)

    def take(self) -> tuple[str, bool] | None:
        with _lock:
            record = list(self.record)
            if record[0] <= 0:
                return None
            self.record[0] = 0
            label, warn, file, line = list(self._sites)[record[0] - 1]
        where = f"{file}:{line}" if line else file
        found = f"found on the GPU after the call at {where} had returned"
        return f"{_describe(label, record)} ({found})", warn


_lock = threading.Lock()
_mailbox: _Mailbox | None = None


def _open_mailbox() -> _Mailbox:
    global _mailbox
    with _lock:
        if _mailbox is None:
            _mailbox = _Mailbox()
        return _mailbox


@atexit.register
def _print_unreported() -> None:
    if _mailbox is None:
        return
    for index in range(torch.cuda.device_count()):
        if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
            with contextlib.suppress(RuntimeError):  # other code may have killed the context
                torch.cuda.synchronize(index)
    if found := _mailbox.take():
        print(f"opsdispatch: unreported bad input: {found[0]}", file=sys.stderr)


def _forget_mailbox() -> None:
    """A forked child has no right to its parent's pinned memory, and faults on reading it."""
    global _mailbox, _lock
    if _mailbox is not None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_mailbox))  # nor may it free that memory
    _mailbox, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_mailbox)
