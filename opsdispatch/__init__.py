"""Ragged operations for graph networks in PyTorch, on any hardware."""

from typing import TypeVar

import torch

from opsdispatch.dispatch import BackendError, explain, use_backend
from opsdispatch.ops import (
    Edges,
    Segments,
    edge_dot,
    edge_sum,
    gated_delta_scan,
    grouped_matmul,
    linear_scan,
    scan,
    segment_matmul,
    segment_sum,
    typed_matmul,
)
from opsdispatch.plugin import hookimpl

__all__ = [
    "BackendError",
    "Edges",
    "Segments",
    "accelerate",
    "edge_dot",
    "edge_sum",
    "explain",
    "gated_delta_scan",
    "grouped_matmul",
    "hookimpl",
    "linear_scan",
    "scan",
    "segment_matmul",
    "segment_sum",
    "typed_matmul",
    "use_backend",
]

_Model = TypeVar("_Model", bound=torch.nn.Module)


def accelerate(model: _Model) -> _Model:
    """Turns the PyG layers within `model` into ours, in place, and returns it."""
    from opsdispatch import nn  # only now, since it imports PyG

    return nn.accelerate(model)
