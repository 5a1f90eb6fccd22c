"""Opens devices at first use, lets one thread at a time use each, and closes them.

Nothing here loads Vulkan until a kernel of this backend has been chosen.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from opsdispatch.backends.vulkan.runtime import probe, staging
from opsdispatch.backends.vulkan.runtime.variant import Variant

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.gpu import Gpu
    from opsdispatch.backends.vulkan.runtime.stream import Stream

_open: dict[int, "Gpu"] = {}
_locks: dict[int, threading.RLock] = {}
_inherited: list["Gpu"] = []
_opened_by: int | None = None  # a process id

FORKED = (
    "cannot be used in a fork of a process that has used it; start workers with the 'spawn' method"
)


def is_forked() -> bool:
    return _opened_by not in (None, os.getpid())


def _lock(index: int) -> threading.RLock:
    """Unlike a defaultdict, this gives threads that race to it the same one."""
    return _locks.get(index) or _locks.setdefault(index, threading.RLock())


@contextlib.contextmanager
def using(index: int) -> Iterator["Gpu"]:
    from opsdispatch.backends.vulkan.runtime.api import VulkanError
    from opsdispatch.backends.vulkan.runtime.gpu import Gpu

    global _opened_by
    if is_forked():
        raise RuntimeError(f"Vulkan {FORKED}")
    _opened_by = os.getpid()
    adapter = probe.adapters()[index]
    with _lock(index):
        try:
            if index not in _open:
                _open[index] = Gpu(adapter)
            yield _open[index]
        except VulkanError as error:
            if error.is_out_of_memory:
                raise torch.OutOfMemoryError(f"{adapter.name}: {error}") from error
            close(index)
            what = "was lost" if error.is_device_lost else "failed"
            raise RuntimeError(
                f"{adapter.name} {what}, and the next call will open it afresh. {error}"
            ) from error
        except BaseException:
            # A signal's handler can raise anything anywhere: in the middle of recording, or
            # between a submission and the note of it, so that the next wait would end early.
            close(index)
            raise


@contextlib.contextmanager
def streaming(index: int, *outputs: torch.Tensor) -> Iterator["Stream"]:
    """One call's work. When the block ends, its results are on the host."""
    from opsdispatch.backends.vulkan.runtime.stream import Stream

    for output in outputs:
        staging.prefer_huge_pages(output)
    with using(index) as gpu:
        stream = Stream(gpu)
        try:
            yield stream
            stream.finish()
        finally:
            stream.release()


def prepare(index: int, variants: Iterable[Variant]) -> None:
    """Compiles while a failure can still make the selector choose another kernel."""
    with using(index) as gpu:
        for variant in variants:
            gpu.pipelines[variant]


def is_open(gpu: "Gpu") -> bool:
    return gpu in _open.values()


def has_stopwatch(index: int) -> bool:
    return getattr(_open.get(index), "stopwatch", None) is not None


def close(index: int) -> None:
    with _lock(index):
        if gpu := _open.pop(index, None):
            gpu.close()


@atexit.register
def close_all() -> None:
    for index in list(_open):
        close(index)


def _disown() -> None:
    """A forked child may neither use its parent's devices nor destroy them."""
    _inherited.extend(_open.values())
    _open.clear()
    _locks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
