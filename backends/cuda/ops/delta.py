"""Launches the gated delta scan: token by token, or in chunks on tensor cores."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from opsdispatch.backends.cuda.ops import state_shapes
from opsdispatch.backends.cuda.ops.state_shapes import HALF_BYTES, PATCH, LaneShape, PassShape
from opsdispatch.backends.cuda.ops.tiling import VECTOR_BYTES, WARP_SIZE, ceil_div
from opsdispatch.backends.cuda.runtime.compiler import Variant
from opsdispatch.backends.cuda.runtime.gpu import Chip, address, open_gpu, run_on_aligned_copies
from opsdispatch.plugin import FLOAT_DTYPES, Device, Kernel, Problem, Run

LAYOUT = "10Qq4iqdif"
PREPARE_WARPS = 4

# A call in chunks, with its second launch, has taken the H100's hosts from 63 to 79.
_HOST_MICROSECONDS = 68


def variant(source: str, problem: Problem, shape: LaneShape | PassShape, **sizes: int) -> Variant:
    macros = state_shapes.type_macros(problem.dtype) | state_shapes.macros(shape)
    return Variant.of(source, **macros, HAS_BETA=int("beta" in problem.flags), **sizes)


def recurrent_variant(problem: Problem) -> tuple[Variant, LaneShape]:
    shape = state_shapes.lane_shape(problem)
    return variant("delta/delta_recurrent.cu", problem, shape), shape


def _build_recurrent(problem: Problem, device: Device) -> Run:
    gpu, leftover = open_gpu(device.index), problem.leftover
    code, shape = recurrent_variant(problem)
    scan = gpu.function(code, "delta_recurrent", LAYOUT)
    strips, threads = ceil_div(problem.n, shape.strip_width), shape.threads
    sizes = problem.heads, problem.k, problem.n, strips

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
        tensors = map(address, (out, final, q, k, v, g, beta, ptr, initial, None))
        segments, (tokens, key_heads, _) = final.shape[0], k.shape
        arguments = (*tensors, segments, *sizes, tokens, scale, key_heads, leftover)
        scan.launch(segments * problem.heads * strips, threads, 0, arguments)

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
    return variant("delta/delta_chunked.cu", problem, shape, **sizes), shape


def _build_chunked(problem: Problem, device: Device) -> Run:
    gpu, leftover = open_gpu(device.index), problem.leftover
    code, shape = chunked_variant(problem, gpu.chip)
    prepare, scan = (gpu.function(code, name, LAYOUT) for name in ("delta_prepare", "delta_pass"))
    strips, threads = ceil_div(problem.n, shape.strip_width), shape.threads
    sizes = problem.heads, problem.k, problem.n, strips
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
        if (out.data_ptr() | q.data_ptr() | k.data_ptr() | v.data_ptr()) % VECTOR_BYTES:
            inputs = q, k, v, g, beta, ptr, initial, scale
            return run_on_aligned_copies(run, (out, final), *inputs)
        segments, (tokens, key_heads, _) = final.shape[0], k.shape
        tasks = (tokens // shape.chunk + segments) * problem.heads
        workspace = gpu.allocate(tasks * task_bytes, torch.uint8)
        tensors = map(address, (out, final, q, k, v, g, beta, ptr, initial, workspace))
        arguments = (*tensors, segments, *sizes, tokens, scale, key_heads, leftover)
        prepare.launch(ceil_div(tasks, PREPARE_WARPS), PREPARE_WARPS * WARP_SIZE, 0, arguments)
        scan.launch(segments * problem.heads * strips, threads, shared_bytes, arguments)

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
    elif _recurrent_microseconds(problem) <= _HOST_MICROSECONDS:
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
    ),
]
