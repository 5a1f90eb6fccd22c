"""Compiled kernels on disk. Anything wrong with the cache costs a compilation and no more."""

import functools
import warnings
from pathlib import Path

from opsdispatch.plugin import DiskCache, cache_dir

_cache = DiskCache("cuda")


def load(key: str) -> bytes | None:
    return _cache.load(f"{key}.cubin")


def store(key: str, code: bytes) -> None:
    try:
        _cache.store(f"{key}.cubin", code)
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
