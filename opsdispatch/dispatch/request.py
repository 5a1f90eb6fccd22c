"""What the user asked for: `backend=`, `use_backend` or OPSDISPATCH_BACKEND."""

import contextlib
import re
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from opsdispatch.dispatch.registry import registry

AUTO = "auto"
FROM_ENVIRONMENT = ""

_ENTRY = re.compile(r"([^:/]+)(?::(\d+))?(?:/([^:/]+))?")


class _Scope(threading.local):
    """Not a ContextVar, which torch.compile cannot read."""

    def __init__(self) -> None:
        self.request = FROM_ENVIRONMENT


_scope = _Scope()


class BackendError(RuntimeError):
    """No kernel of the requested backends can run a call."""


class UnknownBackendError(BackendError, ValueError):
    """The request is misspelt."""


class Entry(NamedTuple):
    """One `backend[:device][/kernel]` of a request."""

    backend: str
    device: int | None = None
    kernel: str | None = None


def parse(request: str) -> list[Entry]:
    """Splits a request into its entries, and raises if it names something unknown."""
    texts = "".join(request.lower().split()).split(",")
    return [_parse_entry(text) for text in texts if text] or [Entry(AUTO)]


def _parse_entry(text: str) -> Entry:
    match = _ENTRY.fullmatch(text)
    if match is None or (match[1] == AUTO and text != AUTO):
        raise UnknownBackendError(f"'{text}' is neither auto nor backend[:device][/kernel]")
    name, device, kernel = match.groups()
    known = registry()
    if name not in (AUTO, *known.backends, *known.failures):
        raise UnknownBackendError(
            f"unknown backend '{name}'; the known ones are {', '.join([AUTO, *known.backends])}"
        )
    if kernel and name in known.backends:
        kernels = dict.fromkeys(each.name for each in known.backends[name].kernels)
        if kernel not in kernels:
            raise UnknownBackendError(
                f"unknown kernel '{kernel}'; those of backend '{name}' are {', '.join(kernels)}"
            )
    return Entry(name, None if device is None else int(device), kernel)


def requested_backend(backend: str | Sequence[str] | None) -> str:
    """The request that a call hands to its primitives, those of its backward pass included."""
    if backend is None:
        return _scope.request
    if isinstance(backend, str):
        return backend or AUTO
    if isinstance(backend, (list, tuple)) and all(isinstance(name, str) for name in backend):
        return ",".join(backend) or AUTO
    raise TypeError(f"backend must be a string such as 'cuda,auto', got {type(backend).__name__}")


@contextlib.contextmanager
def use_backend(names: str | Sequence[str]) -> Iterator[None]:
    """Runs this thread's calls, and later their backward passes, on the named backends.

    `names` is written as OPSDISPATCH_BACKEND is, and wins over it.
    """
    request = requested_backend(names)
    if not torch.compiler.is_compiling():
        parse(request)
    outer = requested_backend(None)
    _scope.request = request
    try:
        yield
    finally:
        _scope.request = outer
