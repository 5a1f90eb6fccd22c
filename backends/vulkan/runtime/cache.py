"""Compiled pipelines and the list of devices, on disk. A bad entry is only made again."""

import contextlib

from opsdispatch.plugin import DiskCache

MAX_BYTES = 64 << 20

_cache = DiskCache("vulkan")


def load(key: str) -> bytes:
    """Empty unless the entry is whole: drivers trust what they are given."""
    return _cache.load(key) or b""


def forget(key: str) -> None:
    _cache.forget(key)


def store(key: str, data: bytes) -> None:
    """Silent on failure, since a pipeline compiles in a moment and most drivers keep their own."""
    if len(data) > MAX_BYTES:  # mostly the shaders of older versions by now
        forget(key)
        return
    with contextlib.suppress(OSError):
        _cache.store(key, data)
