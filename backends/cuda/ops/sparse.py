"""Launches the sums and dot products of gathered rows."""

import torch
from torch import Tensor

from opsdispatch.backends.cuda.ops import tiling
from opsdispatch.backends.cuda.ops.tiling import ELEMENTS, VECTOR_BYTES, WARP_SIZE, ceil_div
from opsdispatch.backends.cuda.runtime.compiler import Source, Variant
from opsdispatch.backends.cuda.runtime.gpu import open_gpu
from opsdispatch.backends.cuda.runtime.launches import (
    is_misaligned,
    join,
    run_on_aligned_copies,
    workspace,
)
from opsdispatch.backends.cuda.runtime.structs import (
    BOOL,
    FLOAT,
    I64,
    INT,
    Struct,
    addresses,
)
from opsdispatch.plugin import FLOAT_DTYPES, Device, Kernel, Problem, Run, sum_dtype

THREADS = 256
CHUNK = 64
_MAX_DEPTH = 65535

_SUM = Struct(
    "SumArguments",
    **addresses("out inputs ptr index weight spoiled owners partials"),
    segments=I64,
    multiples=I64,
    **dict.fromkeys(["width", "heads", "team_shift"], INT),
    leftover=FLOAT,
    skips_spare=BOOL,
)
_DOT = Struct(
    "DotArguments",
    **addresses("out left right left_index right_index"),
    entries=I64,
    **dict.fromkeys(["width", "heads", "team_shift"], INT),
)
_SOURCE = Source("sparse/gather.cu", start_sums=_SUM, finish_sums=_SUM, dot_rows=_DOT)


def macros(dtype: torch.dtype, index32: bool) -> dict[str, object]:
    """Those of `row_sums.cuh`."""
    index = "int" if index32 else "i64"
    return {"ELEMENT": ELEMENTS[dtype], "INDEX": index, "THREADS": THREADS, "CHUNK": CHUNK}


def variant(dtype: torch.dtype, length: int, index32: bool) -> Variant:
    return _SOURCE.variant(**macros(dtype, index32), LENGTH=length)


def _vector_length(problem: Problem) -> int:
    """A lane's columns must lie within one head."""
    length = VECTOR_BYTES // problem.dtype.itemsize
    return length if problem.n // problem.heads % length == 0 else 1


def team_shift(vectors: int) -> int:
    return (min(max(vectors, 1), WARP_SIZE) - 1).bit_length()


def _build_sum(problem: Problem, device: Device) -> Run:
    gpu, length, width = open_gpu(device.index), _vector_length(problem), problem.n
    code = variant(problem.dtype, length, "index32" in problem.flags)
    start, finish = (
        gpu.function(code, f"{name}_sums", overlaps=True) for name in ("start", "finish")
    )
    shift = team_shift(width // length)
    depth = min(ceil_div(width // length, 1 << shift), _MAX_DEPTH)
    partial_bytes = width * sum_dtype(problem.dtype).itemsize

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        index: Tensor | None,
        weight: Tensor | None,
        spoiled: Tensor | None,
    ) -> None:
        if length > 1 and is_misaligned(out, inputs):
            return run_on_aligned_copies(run, (out,), inputs, ptr, index, weight, spoiled)
        segments, entries = out.shape[0], (inputs if index is None else index).shape[0]
        multiples = max(entries - 1, 0) // CHUNK
        owners = workspace(out, multiples * (8 + partial_bytes), torch.uint8)
        fields = dict(
            out=out,
            inputs=inputs,
            ptr=ptr,
            index=index,
            weight=weight,
            spoiled=spoiled,
            owners=owners,
            partials=owners.data_ptr() + 8 * multiples,
            segments=segments,
            multiples=multiples,
            width=width,
            heads=problem.heads,
            team_shift=shift,
            leftover=problem.leftover,
            skips_spare="spare" in problem.flags,
        )
        start.launch(ceil_div(multiples + segments, THREADS >> shift), THREADS, 0, fields, depth)
        if multiples:
            finish.launch(multiples, THREADS, 0, fields, depth)

    return run


def _build_dot(problem: Problem, device: Device) -> Run:
    length, width, heads = _vector_length(problem), problem.n, problem.heads
    kernel = open_gpu(device.index).function(
        variant(problem.dtype, length, "index32" in problem.flags), "dot_rows"
    )
    shift = team_shift(width // heads // length)

    def run(
        out: Tensor, left: Tensor, left_index: Tensor, right: Tensor, right_index: Tensor | None
    ) -> None:
        if length > 1 and is_misaligned(left, right):
            return run_on_aligned_copies(run, (out,), left, left_index, right, right_index)
        fields = dict(
            out=out,
            left=left,
            right=right,
            left_index=left_index,
            right_index=right_index,
            entries=out.shape[0],
            width=width,
            heads=heads,
            team_shift=shift,
        )
        kernel.launch(ceil_div(out.shape[0] * heads, THREADS >> shift), THREADS, 0, fields)

    return run


KERNELS = [
    Kernel(
        op=op,
        name="teams",
        rank=80,
        dtypes=FLOAT_DTYPES,
        cannot=tiling.cannot,
        build=build,
        fills_leftover=True,
        extensions=["index32", "spare"],
        join=join,
    )
    for op, build in [("segment_sum", _build_sum), ("gathered_dot", _build_dot)]
]
