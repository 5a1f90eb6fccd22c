"""The ragged products, one `torch.mm` for each segment."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opsdispatch.plugin import sum_dtype


def widened(tensor: Tensor) -> Tensor:
    """In at least float32, so that no setting of torch's lets it be summed in less."""
    return tensor.to(sum_dtype(tensor.dtype))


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


Tensors = Sequence[Tensor]


def grouped_matmul(outs: Tensors, inputs: Tensors, others: Tensors, biases: Tensors | None) -> None:
    for group, out in enumerate(outs):
        product = _mm(inputs[group], others[group])
        out.copy_(product if biases is None else product + biases[group])


def grouped_outer(outs: Tensors, sums: Tensors | None, inputs: Tensors, grads: Tensors) -> None:
    for group, out in enumerate(outs):
        out.copy_(_mm(inputs[group].T, grads[group]))
        if sums is not None:
            sums[group].copy_(widened(grads[group]).sum(0))


def convert(out: Tensor, values: Tensor, addend: Tensor | None) -> None:
    if addend is None:
        out.copy_(values)
    elif out.dtype == values.dtype:
        torch.add(values, addend, out=out)
    else:
        out.copy_(widened(values) + addend)


def grouped_add(
    outs: Sequence[Tensor], terms: Sequence[Sequence[Tensor]], scales: Sequence[float]
) -> None:
    for out, (first, *rest), scale in zip(outs, terms, scales, strict=True):
        total = sum(rest, widened(first))
        out.copy_(total if scale == 1 else widened(total) * scale)


def grouped_transpose(
    outs: Sequence[Tensor], inputs: Sequence[Tensor], shapes: Sequence[tuple[int, int, int]]
) -> None:
    for out, x, (a, b, c) in zip(outs, inputs, shapes, strict=True):
        out.view(b, a, c).copy_(x.view(a, b, c).transpose(0, 1))
