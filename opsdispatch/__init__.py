"""Ragged operations for graph networks in PyTorch, on any hardware."""

from opsdispatch.dispatch import BackendError, explain, use_backend
from opsdispatch.ops import Segments, segment_matmul, typed_matmul
from opsdispatch.plugin import hookimpl

__all__ = [
    "BackendError",
    "Segments",
    "explain",
    "hookimpl",
    "segment_matmul",
    "typed_matmul",
    "use_backend",
]
