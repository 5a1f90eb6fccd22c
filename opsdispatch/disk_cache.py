"""Where backends keep what they have compiled."""

import contextlib
import hashlib
import os
import stat
import tempfile
import time
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_DRAFT = ".partial"
_SECONDS_UNTIL_ABANDONED = 600


def cache_dir() -> Path:
    """The folder for compiled kernels. It may not exist, and may be emptied at any time."""
    import platformdirs

    chosen = os.environ.get("OPSDISPATCH_CACHE_DIR")
    if chosen:
        return Path(os.path.expanduser(chosen))
    # For a user without a home, as in many containers, it raises or leaves a "~" in the path.
    with contextlib.suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("opsdispatch")).is_absolute():
            return folder
    return Path(tempfile.gettempdir(), f"opsdispatch-{os.geteuid()}")


class DiskCache:
    """Bytes under file names, in a folder of `cache_dir()` that any number of processes may share.

    It holds code that will be run, so only what the user alone could have written is ever read.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def load(self, key: str) -> bytes | None:
        """None unless the entry is there and whole."""
        try:
            with open(self._folder() / key, "rb") as file:
                # The owner of a folder further up could have swapped ours since it was checked.
                _require_private(os.fstat(file.fileno()), key)
                digest, data = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        return data if digest == _digest(key, data) else None

    def store(self, key: str, data: bytes) -> None:
        """Replaces the entry at one stroke, or raises `OSError` and leaves it as it was."""
        folder = self._folder()
        _remove_abandoned_drafts(folder)
        descriptor, draft = tempfile.mkstemp(dir=folder, suffix=_DRAFT)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, data) + data)
            os.replace(draft, folder / key)
        finally:
            Path(draft).unlink(missing_ok=True)

    def forget(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder() / key).unlink()

    def _folder(self) -> Path:
        folder = cache_dir() / self._name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(folder.stat(), folder)
        return folder


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _require_private(status: os.stat_result, what: object) -> None:
    if hasattr(os, "geteuid") and (
        status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError(f"other users can write to {what}")


def _remove_abandoned_drafts(folder: Path) -> None:
    """By age, since the writer may be a process of another machine."""
    for draft in folder.glob(f"*{_DRAFT}"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                draft.unlink()
