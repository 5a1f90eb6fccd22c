"""Products and outer products; see kernels/layer/layer_{matmul,outer}.comp.

The groups of a call that take the same tile share a dispatch.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.layer import columns
from opsdispatch.backends.vulkan.layer.builder import Builder, Fields, Struct, are_multiples
from opsdispatch.backends.vulkan.layer.columns import Segments
from opsdispatch.backends.vulkan.ops import tiling
from opsdispatch.backends.vulkan.ops.tiling import Tile
from opsdispatch.backends.vulkan.runtime.variant import Variant, ceil_div
from opsdispatch.plugin import Device, Problem

MATMUL = Struct(
    "Matmul",
    "result inputs weights bias ptr order",
    "segments rows piece_rows k n with_leftover",
    "leftover",
    read_only="inputs weights bias ptr order",
)
OUTER = Struct(
    "Outer",
    "result partials inputs grads ptr order",
    "segments rows piece_rows k n",
    read_only="inputs grads ptr order",
)

# For a number for each head, of which the usual tile would be nearly all padding.
_THIN = 16
_NARROW_TILE, _LOW_TILE = Tile(128, _THIN, 16, 128, (4,)), Tile(_THIN, 128, 16, 128, (32,))


def as_ragged(problem: Problem) -> Problem:
    return replace(problem, op=problem.op.replace("grouped", "segment"))


def _tiled(
    tier: str, problem: Problem, device: Device, entry: Fields, **options: bool
) -> tuple[Tile, Variant]:
    """The matrix tiers leave odd and thin matrices to plain arithmetic."""
    problem, k, n = as_ragged(problem), entry["k"], entry["n"]
    tensors = [entry.get(name) for name in ("result", "inputs", "weights", "grads", "bias")]
    is_outer = problem.op == "segment_outer"
    thin = _NARROW_TILE if n <= _THIN else _LOW_TILE if is_outer and k <= _THIN else None
    if tier != "tiled" and (thin or not (k and are_multiples(8, (k, n), tensors))):
        tier = "tiled"
    chosen = tiling.choose(tier, problem, device)
    chosen = chosen._replace(tile=thin or chosen.tile)
    shader = "layer_outer" if is_outer else "layer_matmul"
    variant = chosen.variant(shader, indexed=entry["order"] is not None, **options)
    if tier == "tiled":
        constants = *variant.constants, are_multiples(4, (k, n), tensors)
        variant = variant._replace(constants=constants)
    return chosen.tile, variant


def _dispatch(builder: Builder, kind: Struct, jobs: Sequence[tuple[Variant, Fields, Any]]) -> None:
    """A job is a variant, an entry and its number of workgroups."""
    for variant in dict.fromkeys(job[0] for job in jobs):
        own = [job for job in jobs if job[0] == variant]
        table = builder.table(kind, [entry for _, entry, _ in own])
        builder.dispatch(variant, table, [groups for _, _, groups in own])
    for _, entry, _ in jobs:
        builder.work.multiplied += entry["rows"] * (entry["k"] * entry["n"])
        builder.note_written([entry["result"]])


def _multiply(
    tier: str, problem: Problem, device: Device, builder: Builder, groups: Sequence[Sequence[Any]]
) -> None:
    jobs, flags = [], problem.flags
    for out, inputs, weights, bias, segments in groups:
        k, n = int(inputs.shape[1]), int(out.shape[1])
        entry = {"result": out, "inputs": inputs, "weights": weights, "bias": bias, "k": k, "n": n}
        options = {"b_transposed": "transposed" in flags, "has_bias": bias is not None}
        tile, variant = _tiled(tier, problem, device, entry | segments._asdict(), **options)
        with_leftover = int(segments.ptr is not None and "spare" not in flags)
        entry |= segments.fields(tile.height * tile.stacked)
        entry |= {"with_leftover": with_leftover, "leftover": problem.leftover}
        pieces = columns.count_pieces(entry) + with_leftover
        jobs.append((variant, entry, pieces * ceil_div(n, tile.width)))
    _dispatch(builder, MATMUL, jobs)


def _outer(
    tier: str, problem: Problem, device: Device, builder: Builder, groups: Sequence[Sequence[Any]]
) -> None:
    jobs, unfinished = [], []
    for out, _, inputs, grads, segments in groups:
        k, n = int(inputs.shape[1]), int(grads.shape[1])
        if not (k and n):
            continue
        least = max(tuning.LEAST_OUTER_ROWS, 4 * min(k, n))
        entry = segments.fields(least + segments.rows // tuning.MOST_OUTER_PIECES)
        entry |= {"result": out, "partials": columns.partials_for(entry, k * n)}
        unfinished.append(dict(entry, width=k * n))
        entry |= {"inputs": inputs, "grads": grads, "k": k, "n": n}
        tile, variant = _tiled(tier, problem, device, entry, a_transposed=True)
        tiles = ceil_div(k, tile.height) * ceil_div(n, tile.width)
        jobs.append((variant, entry, columns.count_pieces(entry) * tiles))
    _dispatch(builder, OUTER, jobs)
    columns.add_partials(builder, unfinished)
    summed = [(sums, grads, segments) for _, sums, _, grads, segments in groups if sums is not None]
    columns.sum_columns(builder, summed)


def segment_matmul(
    tier: str, problem: Problem, device: Device, builder: Builder, *args: Any
) -> None:
    out, inputs, ptr, order, other, bias = args
    group = out, inputs, other, bias, Segments(inputs.shape[0], ptr, order)
    _multiply(tier, problem, device, builder, [group])


def grouped_matmul(
    tier: str, problem: Problem, device: Device, builder: Builder, *args: Any
) -> None:
    outs, inputs, others, biases = args
    segments = [Segments(each.shape[0]) for each in inputs]
    groups = zip(outs, inputs, others, biases or [None] * len(outs), segments, strict=True)
    _multiply(tier, problem, device, builder, list(groups))


def segment_outer(
    tier: str, problem: Problem, device: Device, builder: Builder, *args: Any
) -> None:
    out, sums, inputs, grads, ptr, order = args
    group = out, sums, inputs, grads, Segments(inputs.shape[0], ptr, order)
    _outer(tier, problem, device, builder, [group])


def grouped_outer(
    tier: str, problem: Problem, device: Device, builder: Builder, *args: Any
) -> None:
    outs, sums, inputs, grads = args
    segments = [Segments(each.shape[0]) for each in inputs]
    groups = zip(outs, sums or [None] * len(outs), inputs, grads, segments, strict=True)
    _outer(tier, problem, device, builder, list(groups))
