"""Environment variables that are read at every call."""

import os
from collections.abc import Callable
from typing import Any


def reader(name: str) -> Callable[[], str]:
    """Returns a function that gives the variable's present value, or "" if it is unset."""
    environment: Any = os.environ
    # `os.environ.get` raises and catches an exception for an unset name, which costs a microsecond.
    values, key = getattr(environment, "_data", None), os.fsencode(name)
    if values is None or not os.supports_bytes_environ:
        return lambda: os.environ.get(name, "")
    return lambda: os.environ.get(name, "") if key in values else ""
