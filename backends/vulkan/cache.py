"""Compiled pipelines and the list of devices, on disk. A bad entry is only made again."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from opsdispatch.plugin import cache_dir

MAX_BYTES = 64 << 20

_DIGEST_BYTES = hashlib.sha256().digest_size


def _entry(key: str) -> Path:
    """It holds code that the GPU runs, so nobody else may be able to write there."""
    folder = cache_dir() / "vulkan"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "geteuid") and (
        status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError(f"other users can write to {folder}")
    return folder / key


def load(key: str) -> bytes:
    """Empty unless the entry is whole: drivers trust what they are given."""
    try:
        entry = _entry(key).read_bytes()
    except OSError:
        return b""
    digest, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return data if digest == hashlib.sha256(data).digest() else b""


def forget(key: str) -> None:
    with contextlib.suppress(OSError):
        _entry(key).unlink()


def store(key: str, data: bytes) -> None:
    """Silent on failure, since a pipeline compiles in a moment and most drivers keep their own."""
    if len(data) > MAX_BYTES:  # mostly the shaders of older versions by now
        forget(key)
        return
    with contextlib.suppress(OSError):
        entry = _entry(key)
        descriptor, draft = tempfile.mkstemp(dir=entry.parent, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(draft, entry)
        finally:
            Path(draft).unlink(missing_ok=True)
