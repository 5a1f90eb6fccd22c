"""`gated_delta_scan`; see delta_recurrent.comp and delta_chunks.glsl in kernels/delta."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opsdispatch.backends.vulkan.ops import delta_tiling, splits
from opsdispatch.backends.vulkan.ops.sequences import Operand, Part, Sequences
from opsdispatch.backends.vulkan.runtime import devices, probe
from opsdispatch.backends.vulkan.runtime.variant import ceil_div, name_of
from opsdispatch.plugin import Device, Problem, Run

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.stream import Batch


class _Tokens(NamedTuple):
    """The addresses of one batch's share."""

    out: int
    q: int
    k: int
    v: int
    g: int
    beta: int


class _Numbers(NamedTuple):
    k: int
    n: int
    key_heads: int
    heads: int
    scale_bits: int


_Dispatch = Callable[["Batch", Part, _Tokens, _Numbers], None]


def _in_batches(device: Device, dispatch: _Dispatch, chunk: int = 1, chunk_bytes: int = 0) -> Run:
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
        (_, key_heads, depth), (_, heads, width) = k.shape, v.shape
        scale_bits = int(torch.tensor(scale, dtype=torch.float32, device="cpu").view(torch.uint32))
        numbers = _Numbers(depth, width, key_heads, heads, scale_bits)
        with devices.streaming(device.index, out, final) as stream:
            sequences = Sequences(stream, ptr, initial, final)
            results, *sources = operands = [Operand(stream, each) for each in (out, q, k, v)]
            token_bytes = sum(each.position_bytes for each in operands) + 8 * heads
            for span in sequences.spans(token_bytes + ceil_div(chunk_bytes, chunk), chunk_bytes):
                with stream.batch() as batch:
                    at = span.positions
                    tokens = _Tokens(
                        results.write(batch, at),
                        *(each.read(batch, at) for each in sources),
                        *(0 if x is None else batch.upload(x[at], pad=False) for x in (g, beta)),
                    )
                    dispatch(batch, sequences.part(batch, span), tokens, numbers)

    return run


def build_recurrent(problem: Problem, device: Device) -> Run:
    teams = delta_tiling.teams(problem, probe.adapters()[device.index])
    variant = teams.variant("delta_recurrent")

    def dispatch(batch: "Batch", part: Part, tokens: _Tokens, numbers: _Numbers) -> None:
        groups = part.groups(problem, teams.width)
        batch.dispatch(variant, groups, (part.upload(batch), *tokens), numbers)

    devices.prepare(device.index, [variant])
    return _in_batches(device, dispatch)


def build_chunked(tier: str, problem: Problem, device: Device) -> Run:
    chunking = delta_tiling.chunking(tier, problem, probe.adapters()[device.index])
    assert chunking is not None
    preparing, walking = chunking.variants(tier, name_of(problem.dtype))
    records_bytes = problem.heads * chunking.record_bytes

    def dispatch(batch: "Batch", part: Part, tokens: _Tokens, numbers: _Numbers) -> None:
        out, q, k, v, g, beta = tokens
        chunks = splits.cut(part.span.ptr, chunking.chunk)
        records = batch.scratch(chunks.total * records_bytes).address
        batch.dispatch(
            preparing,
            chunks.total * numbers.heads,
            (chunks.upload(batch), records, q, k, g, beta),
            (numbers.k, numbers.key_heads, numbers.heads),
        )
        tasks = part.upload(batch, np.searchsorted(chunks.begin, part.span.ptr[:-1]))
        groups = part.groups(problem, chunking.width)
        batch.dispatch(walking, groups, (tasks, records, out, q, k, v), numbers)

    devices.prepare(device.index, [preparing, walking])
    return _in_batches(device, dispatch, chunking.chunk, records_bytes + splits.SPLIT_BYTES)
