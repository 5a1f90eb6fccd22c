"""Launches the gated delta scan's gradients: two passes, with a parallel kernel on either side."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opsdispatch.backends.cuda.ops import delta, state_shapes
from opsdispatch.backends.cuda.ops.state_shapes import PATCH, PassShape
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
    ADDRESS,
    Struct,
    addresses,
)
from opsdispatch.plugin import Device, Kernel, Problem, Run

_PASS = Struct("PassArguments", scan=delta.ARGUMENTS, states=ADDRESS)
_SOURCE = Source(
    "delta/delta_gradients.cu",
    delta_prepare=delta.ARGUMENTS,
    delta_replay=_PASS,
    delta_rewind=_PASS,
    delta_finish=Struct(
        "FinishArguments",
        scan=delta.ARGUMENTS,
        **addresses("states d_states errors d_q d_k d_g d_beta"),
    ),
)


def stage_bytes(problem: Problem, shape: PassShape) -> int:
    state = state_shapes.tile_bytes(shape.keys, shape.strip_width)
    return delta.stage_bytes(problem, shape) + state


def _shapes(problem: Problem, chip: Chip) -> Iterator[PassShape]:
    for chunk in (16,) if delta.mean_length(problem) <= 8 else (32, 16):
        for shape in state_shapes.pass_shapes(problem, chip, chunk, movers=4, stages=3):
            if shape.stages * stage_bytes(problem, shape) <= chip.shared_bytes:
                yield shape


def variant(problem: Problem, chip: Chip) -> tuple[Variant, PassShape]:
    shape = next(_shapes(problem, chip))
    sizes = {
        "STAGE_BYTES": stage_bytes(problem, shape),
        "PREPARED_BYTES": delta.prepared_bytes(problem, shape.chunk),
    }
    return delta.variant(_SOURCE, problem, shape, **sizes), shape


def _build(problem: Problem, device: Device) -> Run:
    gpu, heads = open_gpu(device.index), problem.heads
    code, shape = variant(problem, gpu.chip)
    prepare, replay, rewind, finish = (gpu.function(code, name) for name in _SOURCE.kernels)
    strips, warps = ceil_div(problem.n, shape.strip_width), delta.PREPARE_WARPS
    block = shape.threads, shape.stages * stage_bytes(problem, shape)
    finish_threads = (shape.keys // (2 * PATCH) + 1) * WARP_SIZE
    prepared_words = delta.prepared_bytes(problem, shape.chunk) // 8

    def run(
        d_q: Tensor,
        d_k: Tensor,
        d_v: Tensor,
        d_g: Tensor,
        d_beta: Tensor | None,
        d_initial: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None,
        ptr: Tensor,
        initial: Tensor | None,
        d_out: Tensor,
        d_final: Tensor | None,
        scale: float,
    ) -> None:
        if is_misaligned(d_q, d_k, d_v, q, k, v, d_out):
            outputs = d_q, d_k, d_v, d_g, d_beta, d_initial
            inputs = q, k, v, g, beta, ptr, initial, d_out, d_final, scale
            return run_on_aligned_copies(run, outputs, *inputs)
        segments, state = ptr.shape[0] - 1, problem.k * problem.n
        if d_initial is None:  # the passes write it all the same
            d_initial = workspace(g, segments * heads * state, g.dtype)
        tasks, blocks = (k.shape[0] // shape.chunk + segments) * heads, segments * heads * strips
        prepared = workspace(ptr, tasks * prepared_words, torch.int64)
        errors = workspace(v, v.numel(), v.dtype)
        states, d_states = (workspace(v, tasks * state, v.dtype) for _ in range(2))

        def scan(out: Tensor, values: Tensor, first: Tensor | None) -> Fields:
            """Both passes end in `d_initial`, and the second one's counts."""
            tensors = out, d_initial, q, k, values, g, beta, ptr, first, prepared
            return delta.arguments(problem, strips, scale, *tensors)

        forwards, backwards = scan(errors, v, initial), scan(d_v, d_out, d_final)
        prepare.launch(ceil_div(tasks, warps), warps * WARP_SIZE, 0, forwards)
        replay.launch(blocks, *block, dict(scan=forwards, states=states))
        rewind.launch(blocks, *block, dict(scan=backwards, states=d_states))
        kept = dict(scan=backwards, states=states, d_states=d_states, errors=errors)
        gradients = dict(d_q=d_q, d_k=d_k, d_g=d_g, d_beta=d_beta)
        finish.launch(tasks, finish_threads, 0, kept | gradients)

    return run


KERNELS = [
    Kernel(
        op="gated_delta_gradients",
        name="chunked",
        rank=90,
        features=["sm80"],
        dtypes=(torch.bfloat16,),
        cannot=state_shapes.cannot_on_tensor_cores,
        build=_build,
        fills_leftover=True,
        join=join,
    )
]
