"""Launches the gated delta scan: token by token, or in chunks on tensor cores."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsdispatch.backends.cuda import tuning
from opsdispatch.backends.cuda.ops import state_shapes
from opsdispatch.backends.cuda.ops.state_shapes import HALF_BYTES, PATCH, LaneShape, PassShape
from opsdispatch.backends.cuda.ops.tiling import WARP_SIZE, ceil_div
from opsdispatch.backends.cuda.runtime.compiler import Source, Variant
from opsdispatch.backends.cuda.runtime.gpu import Chip, open_gpu
from opsdispatch.backends.cuda.runtime.launches import (
    Fields,
    is_misaligned,
    join,
    run_on_aligned_copies,
    workspace,
)
from opsdispatch.backends.cuda.runtime.structs import (
    DOUBLE,
    FLOAT,
    I64,
    INT,
    Struct,
    addresses,
)
from opsdispatch.plugin import FLOAT_DTYPES, Device, Kernel, Problem, Run

PREPARE_WARPS = 4

_TENSORS = addresses("out final q k v g beta ptr initial workspace")
ARGUMENTS = Struct(
    "DeltaArguments",
    **_TENSORS,
    sizes=state_shapes.SIZES,
    tokens=I64,
    scale=DOUBLE,
    key_heads=INT,
    leftover=FLOAT,
)
_RECURRENT = Source("delta/delta_recurrent.cu", delta_recurrent=ARGUMENTS)
_CHUNKED = Source("delta/delta_chunked.cu", delta_prepare=ARGUMENTS, delta_pass=ARGUMENTS)


def variant(
    source: Source, problem: Problem, shape: LaneShape | PassShape, **sizes: int
) -> Variant:
    macros = state_shapes.type_macros(problem.dtype) | state_shapes.macros(shape)
    return source.variant(**macros, HAS_BETA=int("beta" in problem.flags), **sizes)


def arguments(problem: Problem, strips: int, scale: float, *tensors: Any) -> Fields:
    """`tensors` are the pointers of `ARGUMENTS`, in order."""
    fields = dict(zip(_TENSORS, tensors, strict=True))
    tokens, key_heads, _ = fields["k"].shape
    sizes = state_shapes.sizes(problem, fields["ptr"].shape[0] - 1, strips)
    rest = dict(tokens=tokens, scale=scale, key_heads=key_heads, leftover=problem.leftover)
    return dict(**fields, sizes=sizes, **rest)


def recurrent_variant(problem: Problem) -> tuple[Variant, LaneShape]:
    shape = state_shapes.lane_shape(problem)
    return variant(_RECURRENT, problem, shape), shape


def _build_recurrent(problem: Problem, device: Device) -> Run:
    gpu = open_gpu(device.index)
    code, shape = recurrent_variant(problem)
    scan = gpu.function(code, "delta_recurrent")
    strips, threads = ceil_div(problem.n, shape.strip_width), shape.threads

    def run(
        out: Tensor,
        final: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None,
        ptr: Tensor,
        initial: Tensor | None,
        scale: float,
    ) -> None:
        tensors = out, final, q, k, v, g, beta, ptr, initial, None
        blocks = final.shape[0] * problem.heads * strips
        scan.launch(blocks, threads, 0, arguments(problem, strips, scale, *tensors))

    return run


def prepared_bytes(problem: Problem, chunk: int) -> int:
    """One or two lower triangles of patches, and two decays a token."""
    bands, triangles = chunk // PATCH, 1 + ("beta" in problem.flags)
    return triangles * bands * (bands + 1) // 2 * PATCH**2 * HALF_BYTES + 2 * chunk * 4


def stage_bytes(problem: Problem, shape: PassShape) -> int:
    return shape.operand_bytes + prepared_bytes(problem, shape.chunk)


def mean_length(problem: Problem) -> float:
    return problem.least_rows / max(problem.least_segments, 1)


def _chunked_shape(problem: Problem, chip: Chip) -> PassShape:
    """Short sequences spend their time on the first and last states, so their blocks are small."""
    is_short = mean_length(problem) <= 32
    chunk, movers, stages = (16, 1, 2) if is_short else (32, 2, 3)
    return next(
        shape
        for shape in state_shapes.pass_shapes(problem, chip, chunk, movers, stages)
        if shape.stages * stage_bytes(problem, shape) <= chip.shared_bytes
    )


def chunked_variant(problem: Problem, chip: Chip) -> tuple[Variant, PassShape]:
    shape = _chunked_shape(problem, chip)
    sizes = {
        "STAGE_BYTES": stage_bytes(problem, shape),
        "PREPARED_BYTES": prepared_bytes(problem, shape.chunk),
    }
    return variant(_CHUNKED, problem, shape, **sizes), shape


def _build_chunked(problem: Problem, device: Device) -> Run:
    gpu = open_gpu(device.index)
    code, shape = chunked_variant(problem, gpu.chip)
    prepare, scan = (gpu.function(code, name) for name in ("delta_prepare", "delta_pass"))
    strips, threads = ceil_div(problem.n, shape.strip_width), shape.threads
    shared_bytes = shape.stages * stage_bytes(problem, shape)
    task_bytes = prepared_bytes(problem, shape.chunk)

    def run(
        out: Tensor,
        final: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None,
        ptr: Tensor,
        initial: Tensor | None,
        scale: float,
    ) -> None:
        if is_misaligned(out, q, k, v):
            inputs = q, k, v, g, beta, ptr, initial, scale
            return run_on_aligned_copies(run, (out, final), *inputs)
        segments = final.shape[0]
        tasks = (k.shape[0] // shape.chunk + segments) * problem.heads
        prepared = workspace(out, tasks * task_bytes, torch.uint8)
        tensors = out, final, q, k, v, g, beta, ptr, initial, prepared
        fields = arguments(problem, strips, scale, *tensors)
        prepare.launch(ceil_div(tasks, PREPARE_WARPS), PREPARE_WARPS * WARP_SIZE, 0, fields)
        scan.launch(segments * problem.heads * strips, threads, shared_bytes, fields)

    return run


def _recurrent_microseconds(problem: Problem) -> float:
    """Fitted on an H100. The lengths are not known, so the longest is guessed from their number."""
    segments, mean = max(problem.least_segments, 1), mean_length(problem)
    load = segments * problem.heads * (problem.k + 64) * problem.n / (32 * 192 * 128)
    longest = mean * max(1 + math.log(segments / 2), 1)
    return 6 + 0.6 * load + max(0.3 * longest, (0.1 + 0.13 * load) * mean)


def _not_worth_chunks(problem: Problem, device: Device) -> Iterator[str]:
    if mean_length(problem) <= 1:
        yield "gains nothing on sequences of one token"
    elif _recurrent_microseconds(problem) <= tuning.DELTA_HOST_MICROSECONDS:
        yield "gains less on so few tokens than its second launch costs"


KERNELS = [
    Kernel(
        op="gated_delta_scan",
        name="chunked",
        rank=90,
        features=["sm80"],
        dtypes=(torch.float16, torch.bfloat16),
        cannot=state_shapes.cannot_on_tensor_cores,
        should_not=_not_worth_chunks,
        build=_build_chunked,
        fills_leftover=True,
        join=join,
    ),
    Kernel(
        op="gated_delta_scan",
        name="recurrent",
        rank=80,
        features=["sm70"],
        dtypes=FLOAT_DTYPES,
        cannot=state_shapes.cannot,
        build=_build_recurrent,
        fills_leftover=True,
        join=join,
    ),
]
