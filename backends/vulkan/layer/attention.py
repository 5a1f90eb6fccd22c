"""Attention over the edges of all types, and its gradients; see kernels/layer/attention*."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.layer import columns
from opsdispatch.backends.vulkan.layer.builder import (
    PARTIALS,
    RESULTS,
    Builder,
    Fields,
    Struct,
    Workspace,
    are_multiples,
    index_words,
)
from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.backends.vulkan.runtime.variant import PLAIN_THREADS, TYPES, Variant, ceil_div
from opsdispatch.plugin import Device, Problem

_OPERANDS = "query", "key", "value", "vector", "bias", "edge"
_GRADIENTS = tuple(f"d_{name}" for name in _OPERANDS)
_SCORES = "dot", "additive", "gatv2"
_PATTERN = "ptr index order type_ptr back_ptr back_index back_order seed"
_MOST_LANES = 8  # a team lies within a subgroup, and none that we take is smaller
_MOST_SLOTS = 4

ATTENTION = Struct(
    "Attention",
    _PATTERN,
    "index_words heads key_width value_width tiles drop_below",
    "kept_factor scale slope",
    read_only=_PATTERN,
)
TERM = Struct(
    "Term",
    " ".join(["result", *_OPERANDS, *_GRADIENTS, "partials summaries"]),
    "targets sources type first_source first_edge splits",
    read_only=" ".join(_OPERANDS),
)
# In the backward passes, `result` is the result's gradient.
_BACKWARD_TERM = TERM._replace(read_only=f"result {TERM.read_only}")


class _Team(NamedTuple):
    """How a head is spread over lanes. All passes have the same, and so the same scores."""

    quads: bool
    lanes: int
    slots: int
    tiles: int


def _team(problem: Problem, terms: Sequence[Fields], subgroup_size: int) -> _Team:
    is_additive = "additive" in problem.flags
    widths = [problem.n] if is_additive else [problem.k, problem.n]
    names = ["value", "vector", "edge", *([] if is_additive else ["query", "key"])]
    names += ["result", *[f"d_{name}" for name in names]]
    quads = are_multiples(4, widths, [term.get(name) for term in terms for name in names])
    vectors = max(widths) // (4 if quads else 1)
    wanted = max(min(vectors, tuning.ATTENTION_LEAST_LANES), vectors // tuning.ATTENTION_SLOTS)
    lanes = min(1 << (wanted - 1).bit_length(), _MOST_LANES, subgroup_size)
    slots = min(ceil_div(vectors, lanes), _MOST_SLOTS)
    return _Team(quads, lanes, slots, ceil_div(vectors, lanes * slots))


class _Call:
    def __init__(
        self,
        problem: Problem,
        device: Device,
        builder: Builder,
        terms: Sequence[Fields],
        rest: Sequence[Any],
    ) -> None:
        *plan, scale, slope, dropout = rest
        self._problem, self._builder = problem, builder
        self._subgroup_size = probe.adapters()[device.index].subgroup_size
        self.team = _team(problem, terms, self._subgroup_size)
        self._header = dict(
            zip(ATTENTION.addresses.split(), plan, strict=True),
            index_words=index_words(plan[1]),
            heads=problem.heads,
            key_width=problem.k,
            value_width=problem.n,
            drop_below=min(math.floor(dropout * 2**32), 2**32 - 1),
            kept_factor=1 / (1 - dropout) if dropout < 1 else 0.0,
            scale=scale,
            slope=slope,
        )

    def walk(
        self, shader: str, terms: Sequence[Fields], state: int, tiles: int, all_heads: bool = False
    ) -> None:
        """One pass. `state` counts the vectors that a lane adds up."""
        problem, builder, team, flags = self._problem, self._builder, self.team, self._problem.flags
        constants = PLAIN_THREADS, TYPES[problem.dtype], team.quads, tuning.SPLIT_POSITIONS
        shape = self._subgroup_size, team.lanes, team.slots, team.tiles > 1
        score = next(place for place, name in enumerate(_SCORES) if name in flags)
        options = score, *[name in flags for name in ("keyless", "shared", "edge")], all_heads
        variant = Variant(shader, (*constants, *shape, *options), self._subgroup_size)
        row_threads = (1 if all_heads else problem.heads) * tiles * team.lanes
        entries = [
            dict(each, partials=Workspace((each["splits"], state * row_threads * 4)))
            for each in terms
        ]
        header = builder.table(ATTENTION, [dict(self._header, tiles=tiles)])
        table = builder.table(TERM if shader == "attention_forward" else _BACKWARD_TERM, entries)
        side = "sources" if shader == "attention_by_source" else "targets"
        for phase, count in (PARTIALS, "splits"), (RESULTS, side):
            groups = [ceil_div(each[count] * row_threads, PLAIN_THREADS) for each in terms]
            builder.dispatch(variant, table, groups, header=header, phase=phase)


def _entry(problem: Problem, builder: Builder, result: Any, term: Sequence[Any]) -> Fields:
    given = dict(zip(_OPERANDS, term[:6], strict=True))
    kind, first_source, first_edge, entries = term[6:]
    passes = 1 if problem.op == "typed_attention" else 2
    builder.work.attended += entries * (passes * problem.heads * problem.n)
    return dict(
        given,
        result=result,
        targets=result.shape[-2],
        sources=given["value"].shape[0],
        type=kind,
        first_source=first_source,
        first_edge=first_edge,
        splits=entries // tuning.SPLIT_POSITIONS,
    )


def forward(problem: Problem, device: Device, builder: Builder, *args: Any) -> None:
    outs, given, *plan, seed, scale, slope, dropout = args
    terms = [_entry(problem, builder, *each) for each in zip(outs, given, strict=True)]
    rest = *plan, None, None, None, seed, scale, slope, dropout
    call = _Call(problem, device, builder, terms, rest)
    call.walk("attention_forward", terms, 1 + call.team.slots, call.team.tiles)
    builder.note_written(outs)


def gradients(problem: Problem, device: Device, builder: Builder, *args: Any) -> None:
    grads, d_outs, given, *rest = args
    terms, vectors = [], []
    for own, d_out, operands in zip(grads, d_outs, given, strict=True):
        term = _entry(problem, builder, d_out, operands) | dict(zip(_GRADIENTS, own, strict=True))
        term["summaries"] = Workspace((term["targets"], problem.heads * 4))
        if term["d_vector"] is not None:
            by_source = Workspace((term["sources"], problem.heads * problem.k))
            vectors.append((term["d_vector"], by_source, columns.Segments(term["sources"])))
            term["d_vector"] = by_source
        terms.append(term)
        builder.note_written(own)
    call = _Call(problem, device, builder, terms, rest)
    (_, _, slots, tiles), flags = call.team, problem.flags
    is_additive, is_shared = "additive" in flags, "shared" in flags
    key_slots, key_tiles = (1, 1) if is_additive else (slots, tiles)
    call.walk("attention_by_target", terms, 1 + 2 * key_slots, key_tiles)
    if is_shared and is_additive:
        call.walk("attention_by_source", terms, 2 * slots, 1)
        terms = [term for term in terms if term["d_value"] is not None]
    call.walk("attention_by_source", terms, 2 * slots, tiles, all_heads=is_shared)
    columns.sum_columns(builder, vectors)
