"""Launches the pass over each sequence's chunks."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opsdispatch.backends.cuda.ops import state_shapes
from opsdispatch.backends.cuda.ops.state_shapes import LaneShape, PassShape
from opsdispatch.backends.cuda.ops.tiling import VECTOR_BYTES, ceil_div
from opsdispatch.backends.cuda.runtime.compiler import Source, Variant
from opsdispatch.backends.cuda.runtime.gpu import Chip, open_gpu
from opsdispatch.backends.cuda.runtime.launches import (
    is_misaligned,
    join,
    run_on_aligned_copies,
)
from opsdispatch.backends.cuda.runtime.structs import (
    INT,
    Struct,
    addresses,
)
from opsdispatch.plugin import Device, Kernel, Problem, Run

_TENSORS = addresses("states updates final reads writes values decay extra ptr initial")
_ARGUMENTS = Struct(
    "ChunkArguments", **_TENSORS, sizes=state_shapes.SIZES, chunk_rows=INT, reverse=INT
)
_SIMT = Source("delta/chunk_states_simt.cu", chunk_states=_ARGUMENTS)
_TENSOR_CORES = Source("delta/chunk_states.cu", chunk_states=_ARGUMENTS)


def _chunk(problem: Problem) -> int:
    return next((size for size in (16, 32) if f"chunk{size}" in problem.flags), 64)


def _stage_bytes(shape: PassShape) -> int:
    """A chunk's operands, a strip of a state, and the decay."""
    state = state_shapes.tile_bytes(shape.keys, shape.strip_width)
    return shape.operand_bytes + state + VECTOR_BYTES


def _fitting_shapes(problem: Problem, chip: Chip) -> Iterator[PassShape]:
    for shape in state_shapes.pass_shapes(problem, chip, _chunk(problem), movers=4, stages=3):
        if shape.stages * _stage_bytes(shape) <= chip.shared_bytes:
            yield shape


def _cannot_on_tensor_cores(problem: Problem, device: Device) -> Iterator[str]:
    yield from state_shapes.cannot_on_tensor_cores(problem, device)
    if not any(_fitting_shapes(problem, open_gpu(device.index).chip)):
        yield f"needs more shared memory for two chunks than {device.name} has"


def variant(
    problem: Problem, chip: Chip, tensor_cores: bool
) -> tuple[Variant, LaneShape | PassShape, int]:
    """With its shape, and the shared memory to launch it with."""
    types = state_shapes.type_macros(problem.dtype)
    if not tensor_cores:
        lanes = state_shapes.lane_shape(problem)
        return (
            _SIMT.variant(**types, **state_shapes.macros(lanes)),
            lanes,
            0,
        )
    shape = next(_fitting_shapes(problem, chip))
    options = {"HAS_EXTRA": int("extra" in problem.flags), "STAGE_BYTES": _stage_bytes(shape)}
    code = _TENSOR_CORES.variant(**types, **state_shapes.macros(shape), **options)
    return code, shape, shape.stages * _stage_bytes(shape)


def _build(problem: Problem, device: Device, tensor_cores: bool) -> Run:
    gpu = open_gpu(device.index)
    code, shape, shared_bytes = variant(problem, gpu.chip, tensor_cores)
    carry = gpu.function(code, "chunk_states")
    strips = ceil_div(problem.n, shape.strip_width)
    options = dict(chunk_rows=_chunk(problem), reverse="reverse" in problem.flags)

    def run(states: Tensor, updates: Tensor, final: Tensor, *inputs: Tensor | None) -> None:
        reads, writes, values, _, extra, _, _ = inputs
        if tensor_cores and is_misaligned(states, updates, reads, writes, values, extra):
            return run_on_aligned_copies(run, (states, updates, final), *inputs)
        segments = final.shape[0]
        tensors = dict(zip(_TENSORS, (states, updates, final, *inputs), strict=True))
        fields = dict(**tensors, sizes=state_shapes.sizes(problem, segments, strips), **options)
        carry.launch(segments * problem.heads * strips, shape.threads, shared_bytes, fields)

    return run


KERNELS = [
    Kernel(
        op="chunk_states",
        name="tensorop",
        rank=90,
        features=["sm80"],
        dtypes=(torch.bfloat16,),
        cannot=_cannot_on_tensor_cores,
        build=partial(_build, tensor_cores=True),
        join=join,
    ),
    Kernel(
        op="chunk_states",
        name="simt",
        rank=60,
        features=["sm70"],
        dtypes=(torch.float64, torch.float32, torch.bfloat16),
        cannot=state_shapes.cannot,
        build=partial(_build, tensor_cores=False),
        join=join,
    ),
]
