"""The plans of the last few graphs, each kept for as long as its tensors live.

A tensor's identity and version only say which plan is worth comparing with. The contents decide,
since NumPy and `.data` can write to a tensor without a trace.
"""

import os
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAX_PLANS = 16


class _Entry(NamedTuple):
    versions: list[int]
    contents: Tensor
    plan: Any
    watchers: list[Any]


_entries: dict[Hashable, _Entry] = {}
_lock = threading.RLock()  # a tensor may die, and so take the lock, at any point


def _slot(tensors: Sequence[Tensor], key: Hashable) -> Hashable:
    first = tensors[0]
    # Another stream could read a plan before it is whole.
    stream = torch._C._cuda_getCurrentRawStream(first.device.index) if first.is_cuda else None
    return *map(id, tensors), first.device, stream, key


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def find(tensors: Sequence[Tensor], key: Hashable) -> tuple[Tensor, Any] | None:
    """What these tensors held, which the caller must compare, and the plan that was made of it."""
    slot = _slot(tensors, key)
    with _lock:
        entry = _entries.pop(slot, None)
        if entry is None or entry.versions != _versions(tensors):
            return None
        _entries[slot] = entry  # now the most recent
    return entry.contents, entry.plan


def keep(tensors: Sequence[Tensor], key: Hashable, contents: Tensor, plan: Any) -> None:
    slot, entries, lock = _slot(tensors, key), _entries, _lock

    def forget(_: object) -> None:
        with lock:
            entries.pop(slot, None)

    watchers = [weakref.ref(tensor, forget) for tensor in tensors]
    with lock:
        entries[slot] = _Entry(_versions(tensors), contents, plan, watchers)
        for oldest in list(entries)[:-_MAX_PLANS]:
            entries.pop(oldest, None)


if hasattr(os, "register_at_fork"):
    # In place, since the watchers hold this very lock.
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
