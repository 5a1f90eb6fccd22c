"""The ragged products, one `torch.mm` for each segment."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """In at least float32, so that no setting of torch's lets it be summed in less."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _mm(left: Tensor, right: Tensor) -> Tensor:
    left, right = widened(left), widened(right)
    # With `out`, autocast leaves the call alone.
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


def _segment_rows(ptr: Tensor, order: Tensor | None) -> Iterator[tuple[int, Tensor | slice]]:
    for segment, (start, end) in enumerate(itertools.pairwise(ptr.tolist())):
        if end > start:
            yield segment, slice(start, end) if order is None else order[start:end]


def segment_matmul(
    out: Tensor,
    inputs: Tensor,
    ptr: Tensor,
    order: Tensor | None,
    other: Tensor,
    bias: Tensor | None,
) -> None:
    for segment, rows in _segment_rows(ptr, order):
        product = _mm(inputs[rows], other[segment])
        if bias is not None:
            product += bias[segment]
        out[rows] = product.to(out.dtype)


def segment_outer(
    out: Tensor,
    sums: Tensor | None,
    inputs: Tensor,
    grads: Tensor,
    ptr: Tensor,
    order: Tensor | None,
) -> None:
    out.zero_()
    if sums is not None:
        sums.zero_()
    for segment, rows in _segment_rows(ptr, order):
        segment_grads = widened(grads[rows])
        out[segment] = _mm(inputs[rows].T, segment_grads)
        if sums is not None:
            sums[segment] = segment_grads.sum(0)
