"""Launches the sums and dot products of gathered rows."""

import torch
from torch import Tensor

from opsdispatch.backends.cuda.ops import tiling
from opsdispatch.backends.cuda.ops.tiling import ELEMENTS, VECTOR_BYTES, WARP_SIZE, ceil_div
from opsdispatch.backends.cuda.runtime.compiler import Variant
from opsdispatch.backends.cuda.runtime.gpu import address, open_gpu, run_on_aligned_copies
from opsdispatch.plugin import FLOAT_DTYPES, Device, Kernel, Problem, Run, sum_dtype

_THREADS = 256
_CHUNK = 64
_MAX_DEPTH = 65535
_SUM_LAYOUT = "8Q2q3if"


def variant(dtype: torch.dtype, length: int) -> Variant:
    return Variant.of(
        "sparse/gather.cu", ELEMENT=ELEMENTS[dtype], LENGTH=length, THREADS=_THREADS, CHUNK=_CHUNK
    )


def _vector_length(problem: Problem) -> int:
    """A lane's columns must lie within one head."""
    length = VECTOR_BYTES // problem.dtype.itemsize
    return length if problem.n // problem.heads % length == 0 else 1


def _team_shift(vectors: int) -> int:
    return (min(max(vectors, 1), WARP_SIZE) - 1).bit_length()


def _build_sum(problem: Problem, device: Device) -> Run:
    gpu, length, width = open_gpu(device.index), _vector_length(problem), problem.n
    code = variant(problem.dtype, length)
    start, finish = (
        gpu.function(code, f"{name}_sums", _SUM_LAYOUT, overlaps=True)
        for name in ("start", "finish")
    )
    shift = _team_shift(width // length)
    depth = min(ceil_div(width // length, 1 << shift), _MAX_DEPTH)
    partial_bytes = width * sum_dtype(problem.dtype).itemsize
    constants = width, problem.heads, shift, problem.leftover

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        index: Tensor | None,
        weight: Tensor | None,
        spoiled: Tensor | None,
    ) -> None:
        if length > 1 and (out.data_ptr() | inputs.data_ptr()) % VECTOR_BYTES:
            return run_on_aligned_copies(run, (out,), inputs, ptr, index, weight, spoiled)
        segments, entries = out.shape[0], (inputs if index is None else index).shape[0]
        multiples = max(entries - 1, 0) // _CHUNK
        workspace = gpu.allocate(multiples * (8 + partial_bytes), torch.uint8)
        owners = workspace.data_ptr()
        tensors = map(address, (out, inputs, ptr, index, weight, spoiled))
        values = (*tensors, owners, owners + 8 * multiples, segments, multiples, *constants)
        start.launch(ceil_div(multiples + segments, _THREADS >> shift), _THREADS, 0, values, depth)
        if multiples:
            finish.launch(multiples, _THREADS, 0, values, depth)

    return run


def _build_dot(problem: Problem, device: Device) -> Run:
    length, width, heads = _vector_length(problem), problem.n, problem.heads
    kernel = open_gpu(device.index).function(variant(problem.dtype, length), "dot_rows", "5Qq3i")
    shift = _team_shift(width // heads // length)

    def run(
        out: Tensor, left: Tensor, left_index: Tensor, right: Tensor, right_index: Tensor | None
    ) -> None:
        if length > 1 and (left.data_ptr() | right.data_ptr()) % VECTOR_BYTES:
            return run_on_aligned_copies(run, (out,), left, left_index, right, right_index)
        entries = out.shape[0]
        tensors = map(address, (out, left, right, left_index, right_index))
        blocks = ceil_div(entries * heads, _THREADS >> shift)
        kernel.launch(blocks, _THREADS, 0, (*tensors, entries, width, heads, shift))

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
    )
    for op, build in [("segment_sum", _build_sum), ("gathered_dot", _build_dot)]
]
