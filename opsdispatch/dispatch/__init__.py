"""Finds the backends and chooses a kernel for each call."""

from opsdispatch.dispatch.request import BackendError, requested_backend, use_backend
from opsdispatch.dispatch.selector import Choice, select

__all__ = [
    "BackendError",
    "Choice",
    "requested_backend",
    "select",
    "use_backend",
]
