"""The products as one `torch.mm` for each segment or group, where that is the fastest.

The BLAS wins on very wide matrices. And the C kernels widen bfloat16 to float32, so where the
processor multiplies it directly, oneDNN wins once the segments are large enough to hide a call.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from opsdispatch.backends.cpu.grouped import Tensors
from opsdispatch.plugin import Device, Problem, sum_dtype

DTYPES = (torch.float64, torch.float32, torch.bfloat16)

_MIN_WIDTH = 1024
_MIN_SUMMED_ROWS = 256  # in an average segment of an outer product
_MIN_BFLOAT16_WIDTH = 64
_MIN_BFLOAT16_GATHERED_WIDTH = 256  # rows are copied in and out, which only a wide product repays
_MIN_BFLOAT16_WORK = 1 << 24  # multiply-adds in an average segment


def should_not(problem: Problem, device: Device) -> Iterator[str]:
    gathers = "order" in problem.flags
    if problem.dtype == torch.bfloat16:
        if "avx512.bf16" not in device.features or not torch.backends.mkldnn.is_available():
            yield "is slow without oneDNN and bfloat16 instructions"
        width = _MIN_BFLOAT16_GATHERED_WIDTH if gathers else _MIN_BFLOAT16_WIDTH
        rows = _MIN_BFLOAT16_WORK // max(1, problem.k * problem.n)
    else:
        if gathers:
            yield "would copy the rows into order"
        width = _MIN_WIDTH
        rows = _MIN_SUMMED_ROWS if problem.op in ("segment_outer", "grouped_outer") else 0
    if min(problem.k, problem.n) < width:
        yield f"is slower for rows under {width} wide"
    elif problem.rows < rows * problem.segments:
        yield f"is slower for segments of under {rows} rows"


def _spans(ptr: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(itertools.starmap(slice, itertools.pairwise(ptr.tolist())))


def _rows(tensor: Tensor, order: Tensor | None, span: slice) -> Tensor:
    return tensor[span] if order is None else tensor.index_select(0, order[span])


def _multiply(out: Tensor, rows: Tensor, other: Tensor, bias: Tensor | None) -> None:
    # With `out`, autocast leaves the calls alone.
    if bias is None:
        torch.mm(rows, other, out=out)
    else:
        torch.addmm(bias, rows, other, out=out)


def _outer(out: Tensor, total: Tensor | None, inputs: Tensor, grads: Tensor) -> None:
    torch.mm(inputs.T, grads, out=out)
    if total is not None:
        total.copy_(grads.sum(0, dtype=sum_dtype(grads.dtype)))


def segment_matmul(
    out: Tensor,
    inputs: Tensor,
    ptr: Tensor,
    order: Tensor | None,
    other: Tensor,
    bias: Tensor | None,
) -> None:
    for segment, span in _spans(ptr):
        if span.start == span.stop:
            continue
        rows = _rows(inputs, order, span)
        product = out[span] if order is None else out.new_empty(len(rows), out.shape[1])
        _multiply(product, rows, other[segment], None if bias is None else bias[segment])
        if order is not None:
            out.index_copy_(0, order[span], product)


def segment_outer(
    out: Tensor,
    sums: Tensor | None,
    inputs: Tensor,
    grads: Tensor,
    ptr: Tensor,
    order: Tensor | None,
) -> None:
    for segment, span in _spans(ptr):
        total = None if sums is None else sums[segment]
        _outer(out[segment], total, _rows(inputs, order, span), _rows(grads, order, span))


def grouped_matmul(outs: Tensors, inputs: Tensors, others: Tensors, biases: Tensors | None) -> None:
    for group, (out, rows, other) in enumerate(zip(outs, inputs, others, strict=True)):
        _multiply(out, rows, other, None if biases is None else biases[group])


def grouped_outer(outs: Tensors, sums: Tensors | None, inputs: Tensors, grads: Tensors) -> None:
    for group, (out, left, right) in enumerate(zip(outs, inputs, grads, strict=True)):
        _outer(out, None if sums is None else sums[group], left, right)
