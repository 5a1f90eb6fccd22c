"""Every private name of torch and PyG that opsdispatch uses, and nothing else.

A release that lacks one switches off a shortcut, or gives an error that names it at the point of
use. It never breaks the import, and `opsdispatch info` says what was lost.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, NoReturn

USED: dict[str, str] = {}
"""Each name that was looked up, with what happens without it."""
MISSING: dict[str, str] = {}
"""Those of them that the installed release lacks."""


def find(path: str, loss: str, otherwise: Any = None, *, on: object = None) -> Any:
    """The object at `module:attribute`. With `on`, the attribute is that instance's."""
    USED[path] = loss
    try:
        return pkgutil.resolve_name(path) if on is None else getattr(on, path.rpartition(".")[2])
    except (ImportError, AttributeError):
        MISSING[path] = loss
        return otherwise


def refusal(path: str, purpose: str) -> Callable[..., Any]:
    """A function that raises, to stand in for one that needs the missing name."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"opsdispatch needs {path} {purpose}, and this release lacks it; "
            "upgrade opsdispatch, or go back to an earlier torch"
        )

    return refuse


def require(path: str, purpose: str) -> Callable[..., Any]:
    """A function that has no substitute. If it is missing, the error comes when it is called."""
    found: Callable[..., Any] = find(path, f"it is an error {purpose}", refusal(path, purpose))
    return found
