"""The products as one `torch.mm` for each segment or group, where that is the fastest.

The BLAS wins on very wide matrices, though on x86 only with few threads. And the C kernels
widen bfloat16 to float32, so where the processor multiplies it directly, oneDNN wins once the
segments are large enough to hide a call.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from opsdispatch.backends.cpu import tuning
from opsdispatch.backends.cpu.ops.grouped import Tensors
from opsdispatch.plugin import Device, Problem, sum_dtype

DTYPES = (torch.float64, torch.float32, torch.bfloat16)

_AMX_TILE_WIDTH = 32  # in bfloat16 elements


def should_not(problem: Problem, device: Device) -> Iterator[str]:
    """The thread count is that of the first call, since the choice is remembered."""
    threads, gathers = torch.get_num_threads(), "order" in problem.flags
    is_outer = problem.op in ("segment_outer", "grouped_outer")
    if problem.dtype == torch.bfloat16:
        if "avx512.bf16" not in device.features or not torch.backends.mkldnn.is_available():
            yield "is slow without oneDNN and bfloat16 instructions"
        cost = tuning.GATHERED_COST if gathers else 1
        # oneDNN's threads divide the result, and an outer product's has only K by N elements.
        width = (
            tuning.MIN_BFLOAT16_WIDTH * cost * (math.isqrt(threads) if is_outer or gathers else 1)
        )
        rows = tuning.MIN_BFLOAT16_WORK_PER_THREAD * cost * threads // max(1, problem.k * problem.n)
    else:
        if gathers:
            yield "would copy the rows into order"
        if "avx2" in device.features and threads > tuning.MAX_X86_THREADS:
            yield f"is slower on more than {tuning.MAX_X86_THREADS} threads"
        is_long = problem.rows > tuning.MAX_AVX512_ROWS * problem.segments
        if "avx512" in device.features and is_long and not is_outer:
            yield f"is slower for segments of over {tuning.MAX_AVX512_ROWS} rows"
        width, rows = tuning.MIN_WIDTH, tuning.MIN_SUMMED_ROWS if is_outer else 0
    if min(problem.k, problem.n) < width:
        yield f"is slower for rows under {width} wide"
    elif problem.rows < rows * problem.segments:
        yield f"is slower for segments of under {rows} rows"


def _spans(ptr: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(itertools.starmap(slice, itertools.pairwise(ptr.tolist())))


def _rows(tensor: Tensor, order: Tensor | None, span: slice) -> Tensor:
    return tensor[span] if order is None else tensor.index_select(0, order[span])


def _mm(out: Tensor, rows: Tensor, other: Tensor, bias: Tensor | None) -> None:
    # With `out`, autocast leaves the calls alone.
    if bias is None:
        torch.mm(rows, other, out=out)
    else:
        torch.addmm(bias, rows, other, out=out)


def _multiply(out: Tensor, rows: Tensor, other: Tensor, bias: Tensor | None) -> None:
    """`_mm`, with a NaN only where exact arithmetic has one.

    With AMX, oneDNN fills a row's last tile from the memory after the row and multiplies that by
    zeros, so a NaN or an infinity there makes the row NaN. Whole tiles avoid it, but looking for a
    NaN costs much less than padding every call.
    """
    _mm(out, rows, other, bias)
    missing = -rows.shape[1] % _AMX_TILE_WIDTH
    if missing and out.dtype == torch.bfloat16 and math.isnan(out.sum().item()):
        _mm(out, pad(rows, (0, missing)), pad(other, (0, 0, 0, missing)), bias)


def _outer(out: Tensor, total: Tensor | None, inputs: Tensor, grads: Tensor) -> None:
    _multiply(out, inputs.T, grads, None)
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
