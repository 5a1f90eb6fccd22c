"""The ragged products in float64. They share no code with any backend."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opsdispatch.conformance.judge import Truth


def _batches(ptr: Tensor, order: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """The segments of each length `[G]` and their rows `[G, length]`, for one batched product."""
    sizes = ptr.diff()
    for size in sizes[sizes > 0].unique().tolist():
        segments = (sizes == size).nonzero()[:, 0]
        positions = ptr[segments, None] + torch.arange(size, device=ptr.device)
        yield segments, positions if order is None else order[positions]


def product(
    inputs: Tensor, ptr: Tensor, order: Tensor | None, other: Tensor, bias: Tensor | None
) -> Truth:
    """The truth of `segment_matmul`, with zeros in the leftover rows."""
    value = inputs.new_zeros((len(inputs), other.shape[2]), dtype=torch.float64)
    magnitude = torch.zeros_like(value)
    for segments, rows in _batches(ptr, order):
        left, right = inputs[rows].double(), other[segments].double()
        shift = value.new_zeros(()) if bias is None else bias[segments, None].double()
        value[rows] = left @ right + shift
        magnitude[rows] = left.abs() @ right.abs() + shift.abs()
    return Truth(value, magnitude, inputs.shape[1])


def outer(inputs: Tensor, grads: Tensor, ptr: Tensor, order: Tensor | None) -> Truth:
    """The truth of `segment_outer`'s first output."""
    value = inputs.new_zeros((len(ptr) - 1, inputs.shape[1], grads.shape[1]), dtype=torch.float64)
    magnitude = torch.zeros_like(value)
    for segments, rows in _batches(ptr, order):
        left, right = inputs[rows].double().mT, grads[rows].double()
        value[segments] = left @ right
        magnitude[segments] = left.abs() @ right.abs()
    return Truth(value, magnitude, ptr.diff().double()[:, None, None])


def sums(grads: Tensor, ptr: Tensor, order: Tensor | None) -> Truth:
    """The truth of `segment_outer`'s second output."""
    value, magnitude, _ = outer(grads.new_ones(len(grads), 1), grads, ptr, order)
    return Truth(value[:, 0], magnitude[:, 0], ptr.diff().double()[:, None])
