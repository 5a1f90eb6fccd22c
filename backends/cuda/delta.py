"""Launches the gated delta scan: token by token, or in chunks on tensor cores."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opsdispatch.backends.cuda import state_shapes
from opsdispatch.backends.cuda.compiler import Variant
from opsdispatch.backends.cuda.runtime import Chip, address, open_gpu
from opsdispatch.backends.cuda.state_shapes import HALF_BYTES, PATCH, LaneShape, PassShape
from opsdispatch.backends.cuda.tiling import VECTOR_BYTES, WARP_SIZE, ceil_div
from opsdispatch.plugin import FLOAT_DTYPES, Device, Kernel, Problem, Run

_LAYOUT = "10Qq4iqdif"
_PREPARE_WARPS = 4


def _variant(source: str, problem: Problem, shape: LaneShape | PassShape, **sizes: int) -> Variant:
    macros = state_shapes.type_macros(problem.dtype) | state_shapes.macros(shape)
    return Variant.of(source, **macros, HAS_BETA=int("beta" in problem.flags), **sizes)


def recurrent_variant(problem: Problem, chip: Chip) -> tuple[Variant, LaneShape]:
    shape = state_shapes.lane_shape(problem, chip, most_columns=4)
    return _variant("delta_recurrent.cu", problem, shape), shape


def _build_recurrent(problem: Problem, device: Device) -> Run:
    gpu, leftover = open_gpu(device.index), problem.leftover
    code, shape = recurrent_variant(problem, gpu.chip)
    scan = gpu.function(code, "delta_recurrent", _LAYOUT)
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


def _prepared_bytes(problem: Problem, chunk: int) -> int:
    """One or two lower triangles of patches, and two decays a token."""
    bands, triangles = chunk // PATCH, 1 + ("beta" in problem.flags)
    return triangles * bands * (bands + 1) // 2 * PATCH**2 * HALF_BYTES + 2 * chunk * 4


def stage_bytes(problem: Problem, shape: PassShape) -> int:
    return shape.operand_bytes + _prepared_bytes(problem, shape.chunk)


def _mean_length(problem: Problem) -> float:
    """To within a factor of two."""
    return problem.rows / max(problem.segments, 1)


def _chunked_shape(problem: Problem, chip: Chip) -> PassShape:
    length = _mean_length(problem)
    longest = 16 if length <= 32 else 32 if length <= 128 or problem.k > 128 else 64
    return next(
        shape
        for chunk in (64, 32, 16)
        if chunk <= longest
        for shape in state_shapes.pass_shapes(problem, chip, chunk)
        if shape.stages * stage_bytes(problem, shape) <= chip.shared_bytes
    )


def chunked_variant(problem: Problem, chip: Chip) -> tuple[Variant, PassShape]:
    shape = _chunked_shape(problem, chip)
    sizes = {
        "STAGE_BYTES": stage_bytes(problem, shape),
        "PREPARED_BYTES": _prepared_bytes(problem, shape.chunk),
    }
    return _variant("delta_chunked.cu", problem, shape, **sizes), shape


def _build_chunked(problem: Problem, device: Device) -> Run:
    gpu, leftover = open_gpu(device.index), problem.leftover
    code, shape = chunked_variant(problem, gpu.chip)
    prepare, scan = (gpu.function(code, name, _LAYOUT) for name in ("delta_prepare", "delta_pass"))
    strips, threads = ceil_div(problem.n, shape.strip_width), shape.threads
    sizes = problem.heads, problem.k, problem.n, strips
    shared_bytes = shape.stages * stage_bytes(problem, shape)
    prepared_words = _prepared_bytes(problem, shape.chunk) // 8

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
            return state_shapes.run_on_aligned_copies(run, (out, final), *inputs)
        segments, (tokens, key_heads, _) = final.shape[0], k.shape
        tasks = (tokens // shape.chunk + segments) * problem.heads
        workspace = ptr.new_empty(tasks * prepared_words)
        tensors = map(address, (out, final, q, k, v, g, beta, ptr, initial, workspace))
        arguments = (*tensors, segments, *sizes, tokens, scale, key_heads, leftover)
        prepare.launch(ceil_div(tasks, _PREPARE_WARPS), _PREPARE_WARPS * WARP_SIZE, 0, arguments)
        scan.launch(segments * problem.heads * strips, threads, shared_bytes, arguments)

    return run


def _too_short_for_chunks(problem: Problem, device: Device) -> Iterator[str]:
    if _mean_length(problem) <= 4:
        yield "is slower than going token by token on sequences this short"


KERNELS = [
    Kernel(
        op="gated_delta_scan",
        name="chunked",
        rank=90,
        features=["sm80"],
        dtypes=(torch.float16, torch.bfloat16),
        cannot=state_shapes.cannot_on_tensor_cores,
        should_not=_too_short_for_chunks,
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
