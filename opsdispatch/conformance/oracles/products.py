"""The products and gathered sums in float64. They share no code with any backend."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch.conformance.harness.judge import Truth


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
        value[rows] = (left @ right).add_(shift)
        magnitude[rows] = (left.abs_() @ right.abs_()).add_(shift.abs())
    return Truth(value, magnitude, inputs.shape[1])


def outer(inputs: Tensor, grads: Tensor, ptr: Tensor, order: Tensor | None) -> Truth:
    """The truth of `segment_outer`'s first output."""
    value = inputs.new_zeros((len(ptr) - 1, inputs.shape[1], grads.shape[1]), dtype=torch.float64)
    magnitude = torch.zeros_like(value)
    for segments, rows in _batches(ptr, order):
        left, right = inputs[rows].double().mT, grads[rows].double()
        value[segments] = left @ right
        magnitude[segments] = left.abs_() @ right.abs_()
    return Truth(value, magnitude, ptr.diff().double()[:, None, None])


def sums(grads: Tensor, ptr: Tensor, order: Tensor | None) -> Truth:
    """The truth of `segment_outer`'s second output."""
    value, magnitude, _ = outer(grads.new_ones(len(grads), 1), grads, ptr, order)
    return Truth(value[:, 0], magnitude[:, 0], ptr.diff().double()[:, None])


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Truth:
    """The truth of one group of either grouped product."""
    left, right = left.double(), right.double()
    value, magnitude = left @ right, left.abs() @ right.abs()
    if bias is not None:
        value, magnitude = value + bias, magnitude + bias.abs()
    return Truth(value, magnitude, left.shape[1])


def column_sums(grads: Tensor) -> Truth:
    """The truth of one group of `grouped_outer`'s second output."""
    return Truth(grads.double().sum(0), grads.double().abs().sum(0), len(grads))


def weighted_sum(inputs: Tensor, ptr: Tensor, index: Tensor | None, weight: Tensor | None) -> Truth:
    """The truth of `segment_sum` where nothing is spoiled."""
    terms = (inputs if index is None else inputs[index]).double()
    if weight is not None:
        terms = terms * weight.repeat_interleave(inputs.shape[1] // weight.shape[1], dim=1)
    sizes = ptr.diff()
    owners, zeros = torch.repeat_interleave(sizes), terms.new_zeros((len(sizes), inputs.shape[1]))
    terms = terms[: len(owners)]
    value, magnitude = zeros.index_add(0, owners, terms), zeros.index_add(0, owners, terms.abs())
    return Truth(value, magnitude, sizes.double()[:, None])


def gathered_dot(
    left: Tensor, left_index: Tensor, right: Tensor, right_index: Tensor | None, heads: int
) -> Truth:
    """The truth of `gathered_dot`."""
    terms = left.double()[left_index] * (right if right_index is None else right[right_index])
    terms = terms.view(len(terms), heads, left.shape[1] // heads)
    return Truth(terms.sum(2), terms.abs().sum(2), terms.shape[2])


def typed_sum(
    out: Tensor,
    addend: Tensor | None,
    terms: Sequence[tuple[Any, ...]],
    ptr: Tensor,
    index: Tensor,
    type_ptr: Sequence[int],
    to_pairs: bool,
) -> Truth:
    """The truth of one output of `typed_sum`. Only the shape of `out` is read."""
    value = torch.zeros_like(out, dtype=torch.float64)
    if addend is not None:
        value += addend
    magnitude, counts = value.abs(), value.new_ones(len(out), 1)
    for inputs, weight, kind, first, _ in terms:
        start = type_ptr[kind] if to_pairs else first
        rows = min(len(out), type_ptr[kind + 1] - type_ptr[kind]) if to_pairs else len(out)
        row = torch.repeat_interleave(ptr[start : start + rows + 1].diff())
        own = slice(int(ptr[start]), int(ptr[start + rows]))
        added = inputs[index[own] - (first if to_pairs else type_ptr[kind])].double()
        if weight is not None:
            added = added * weight[own]
        value.index_add_(0, row, added)
        magnitude.index_add_(0, row, added.abs())
        counts.index_add_(0, row, counts.new_ones(len(row), 1))
    return Truth(value, magnitude, counts)


def scaled_sum(terms: Tensor, scale: float) -> Truth:
    """The truth of one group of `grouped_add`, whose terms are stacked."""
    scaled = terms.double() * scale
    return Truth(scaled.sum(0), scaled.abs().sum(0), len(terms))
