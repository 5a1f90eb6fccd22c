"""Compiled kernels on disk. Anything wrong with the cache costs a compilation and no more."""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
import warnings
from pathlib import Path

from opsdispatch.plugin import cache_dir

_DIGEST_BYTES = hashlib.sha256().digest_size


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _private_folder() -> Path:
    """It holds code that we run, so nobody else may be able to write there."""
    folder = cache_dir() / "cuda"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "geteuid") and (
        status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def load(key: str) -> bytes | None:
    try:
        entry = (_private_folder() / f"{key}.cubin").read_bytes()
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    return code if entry[:_DIGEST_BYTES] == _digest(key, code) else None


def store(key: str, code: bytes) -> None:
    try:
        folder = _private_folder()
        descriptor, draft = tempfile.mkstemp(dir=folder, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(draft, folder / f"{key}.cubin")
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        _warn_once(cache_dir(), error.strerror or str(error))


@functools.lru_cache(maxsize=16)
def _warn_once(folder: Path, cause: str) -> None:
    warnings.warn(
        f"opsdispatch: compiled kernels cannot be kept in {folder} ({cause}), so every process "
        "compiles its own; set OPSDISPATCH_CACHE_DIR to another folder",
        RuntimeWarning,
        stacklevel=2,
    )
