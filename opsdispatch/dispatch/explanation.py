"""`explain`: which kernels a piece of code runs, and why not the others."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from opsdispatch.dispatch.selector import Choice


class _Listeners(threading.local):
    logs: tuple[list[Choice], ...] = ()


_listeners = _Listeners()
_lock = threading.Lock()


class Listening:
    """How many threads are in `explain`. While there are none, a call need not `record`."""

    count = 0


class Explanation(tuple[Choice, ...]):
    """One entry for each dispatch, in call order."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no kernel was dispatched"

    __repr__ = __str__


def record(*choices: Choice) -> None:
    """Shows dispatches to any `explain` under way on this thread."""
    for log in _listeners.logs:
        log.extend(choices)


def explain(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> Explanation:
    """Runs `fn(*args, **kwargs)` and lists its dispatches, those of backward passes included.

    Each entry has the strings `op`, `backend` and `kernel`, and `rejected`, which maps every other
    `backend/kernel` to its reasons. Building a plan is left out.
    """
    log: list[Choice] = []
    outer = _listeners.logs
    _listeners.logs = (*outer, log)
    with _lock:
        Listening.count += 1
    try:
        # Keeps a GPU's backward pass on this thread, where it is heard.
        with torch.autograd.set_multithreading_enabled(False):
            fn(*args, **kwargs)
    finally:
        _listeners.logs = outer
        with _lock:
            Listening.count -= 1
    return Explanation(log)
