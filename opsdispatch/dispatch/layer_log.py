"""Where a layer tells `explain` whether it ran fused, and why not."""

import contextlib
import threading
from collections.abc import Iterator

import torch

Log = list[tuple[torch.nn.Module, str]]


class _Listeners(threading.local):
    logs: tuple[Log, ...] = ()


_listeners = _Listeners()


def note(layer: torch.nn.Module, reason: str) -> None:
    """`reason` is empty if the layer runs fused."""
    if not torch.compiler.is_compiling():
        for log in _listeners.logs:
            log.append((layer, reason))


def is_heard() -> bool:
    return not torch.compiler.is_compiling() and bool(_listeners.logs)


@contextlib.contextmanager
def listening() -> Iterator[Log]:
    log: Log = []
    outer = _listeners.logs
    _listeners.logs = (*outer, log)
    try:
        yield log
    finally:
        _listeners.logs = outer
