"""Both products as one `torch.mm` for each segment, for bfloat16 instructions through oneDNN.

The C kernels widen bfloat16 to float32. Where the processor multiplies it directly, at twice that
rate or more, a library call wins once the segments are large enough to hide its overhead.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from opsdispatch.plugin import Device, Problem

_MIN_WIDTH = 64
_MIN_GATHERED_WIDTH = 256  # the rows are copied in and out, which only a wide product repays
_MIN_WORK_PER_SEGMENT = 1 << 24  # multiply-adds


def should_not(problem: Problem, device: Device) -> Iterator[str]:
    if "avx512.bf16" not in device.features or not torch.backends.mkldnn.is_available():
        yield f"gains nothing without bfloat16 instructions, which torch lacks on {device.name}"
    width = _MIN_GATHERED_WIDTH if "order" in problem.flags else _MIN_WIDTH
    if min(problem.k, problem.n) < width:
        yield f"is slow for rows under {width} wide"
    elif problem.rows * problem.k * problem.n < problem.segments * _MIN_WORK_PER_SEGMENT:
        yield "is slow for segments this small"


def _spans(ptr: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(itertools.starmap(slice, itertools.pairwise(ptr.tolist())))


def _rows(tensor: Tensor, order: Tensor | None, span: slice) -> Tensor:
    return tensor[span] if order is None else tensor.index_select(0, order[span])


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
        # With `out`, autocast leaves the calls alone.
        product = out[span] if order is None else out.new_empty(len(rows), out.shape[1])
        if bias is None:
            torch.mm(rows, other[segment], out=product)
        else:
            torch.addmm(bias[segment], rows, other[segment], out=product)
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
        rows = _rows(grads, order, span)
        torch.mm(_rows(inputs, order, span).T, rows, out=out[segment])
        if sums is not None:
            sums[segment] = rows.sum(0, dtype=torch.float32)
