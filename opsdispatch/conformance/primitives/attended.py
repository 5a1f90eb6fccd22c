"""The graphs and operands that the cases of attention and of its gradients share."""

import enum
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opsdispatch.conformance.primitives.data import Data
from opsdispatch.plugin import sum_dtype

OPERANDS = "query", "key", "value", "vector", "bias", "edge"
SLOPE = 0.2
_SPARE = 3  # segments and positions that the plan has room for, but that nothing uses
_EXTREMES = (0, math.log(3)), (-math.inf, 900), (-900, -900), (-math.inf, -math.inf)


class Term(NamedTuple):
    lengths: Sequence[int]
    """Those of its segments."""
    sources: int
    """They are read at random, but of more than three the last is never read."""
    spare_rows: int = 0
    """Rows of the output beyond the segments."""
    unread_edges: int = 0


class Values(enum.Enum):
    NORMAL = enum.auto()
    PEAKED = enum.auto()
    """Scores that overflow `exp` unless the largest is subtracted."""
    EXTREME = enum.auto()
    """The bias alone gives the scores, which are chosen for the first rows of two positions."""
    MASKED = enum.auto()
    """Most scores are `-inf`, and in long rows so are whole stretches."""
    ALTERNATING = enum.auto()
    """Equal scores, and values of 0 and 6 in turn. Sums in 16 bits stall or overflow."""
    NON_FINITE = enum.auto()
    """In the first term only."""


class Graph(NamedTuple):
    """A plan, and where the terms lie in it. Their operands are stacked in the call's order."""

    plan: dict[str, Tensor]
    numbers: list[tuple[int, int, int, int]]
    """Each term's `type`, `first_source`, `first_edge` and `entries`."""
    starts: dict[str, list[int]]
    """For each operand, the offsets of the terms' rows."""
    positions: Tensor
    """Those of the plan that the terms read."""
    rows: dict[str, Tensor]
    """For each operand, the row that each of those positions reads."""

    def unread(self, name: str) -> Tensor:
        return self.rows[name].bincount(minlength=self.starts[name][-1]) == 0


def _offsets(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


def _vector(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def draw_graph(terms: Sequence[Term], values: Values, random: torch.Generator) -> Graph:
    """A type for each term and two that the call leaves out, one first and the rest in no order."""

    def shuffled(count: int) -> list[int]:
        return torch.randperm(count, generator=random, device="cpu").tolist()

    types = [*terms, Term((2, 1), 2), Term((1, 0, 2), 3, 0, 1)]
    places = [len(types) - 1, *shuffled(len(types) - 1)]
    edge_counts = [sum(each.lengths) + each.unread_edges for each in types]
    type_ptr = _offsets([len(types[g].lengths) for g in places])
    source_starts = _offsets([types[g].sources for g in places])
    edge_starts = _offsets([edge_counts[g] for g in places])
    lengths = _vector([length for g in places for length in types[g].lengths] + [0] * _SPARE)
    ptr = _offsets(lengths.tolist())

    sources, edges = list[int](), list[int]()
    for kind, g in enumerate(places):
        count, read = sum(types[g].lengths), types[g].sources - (types[g].sources > 3)
        drawn = range(count) if values is Values.ALTERNATING else shuffled(count)
        sources += [source_starts[kind] + each % read for each in drawn]
        edges += [edge_starts[kind] + each for each in shuffled(edge_counts[g])[:count]]
    index, order, segments = _vector(sources), _vector(edges), torch.repeat_interleave(lengths)
    back_order = index.argsort(stable=True)
    plan = {"ptr": _vector(ptr), "type_ptr": _vector(type_ptr)}
    plan["back_ptr"] = _vector(_offsets(index.bincount(minlength=source_starts[-1]).tolist()))
    indices = {"index": index, "order": order}
    indices |= {"back_index": segments[back_order], "back_order": back_order}
    plan |= {name: torch.cat([each, each.new_zeros(_SPARE)]) for name, each in indices.items()}

    kinds = [places.index(g) for g in range(len(terms))]
    spans = [(ptr[type_ptr[kind]], ptr[type_ptr[kind + 1]]) for kind in kinds]
    positions = torch.cat([torch.arange(*span, device="cpu") for span in spans])
    owners = torch.repeat_interleave(_vector([last - first for first, last in spans]))
    starts, rows = {"vector": list(range(len(terms) + 1))}, {"vector": owners}
    for names, sizes, ends, firsts in (
        (["query"], [len(each.lengths) + each.spare_rows for each in terms], segments, type_ptr),
        (["key", "value"], [each.sources for each in terms], index, source_starts),
        (["bias", "edge"], edge_counts[: len(terms)], order, edge_starts),
    ):
        shifts = _vector(_offsets(sizes)[:-1]) - _vector(firsts)[kinds]
        starts |= dict.fromkeys(names, _offsets(sizes))
        rows |= dict.fromkeys(names, ends[positions] + shifts[owners])
    numbers = [
        (kind, source_starts[kind], edge_starts[kind], sum(terms[g].lengths) + 100 * (g % 4 == 1))
        for g, kind in enumerate(kinds)
    ]
    return Graph(plan, numbers, starts, positions, rows)


def draw_operands(
    graph: Graph,
    shapes: Mapping[str, tuple[int, int]],
    score: str,
    values: Values,
    dtype: torch.dtype,
    random: torch.Generator,
) -> dict[str, Tensor]:
    """As the oracle takes them. `shapes` has the heads and the width of those that are given."""
    drawn = {
        name: Data.NORMAL.draw(
            random, sum_dtype(dtype) if name == "bias" else dtype, graph.starts[name][-1], *shape
        )
        for name, shape in shapes.items()
    }
    if "vector" in drawn:  # or a single position would take all of a wide row's weight
        drawn["vector"] *= shapes["vector"][1] ** -0.5
    _leave_the_kink(graph, drawn, score)
    if values is Values.PEAKED:
        drawn["vector" if score == "gatv2" else "query"] *= 64
    if values in (Values.EXTREME, Values.ALTERNATING):
        for name in {"dot": ["key"], "additive": ["query", "key"], "gatv2": ["vector"]}[score]:
            drawn[name].zero_()
    if values is Values.EXTREME:
        scores = drawn["bias"].new_tensor(_EXTREMES).view(-1, 1, 1)
        inner = torch.where(scores > 0, scores, scores / SLOPE) if score == "additive" else scores
        drawn["bias"][graph.rows["bias"][: len(scores)]] = inner
    if values is Values.MASKED:
        edges = graph.rows["bias"]
        drawn["bias"][drawn["bias"] < 0.25] = -math.inf
        drawn["bias"][edges[torch.arange(len(edges), device="cpu") % 1500 < 1100]] = -math.inf
    if values is Values.ALTERNATING:
        drawn["value"][0::2], drawn["value"][1::2] = 0, 6
    if values is Values.NON_FINITE:
        _spoil(graph, drawn)
    for name in drawn.keys() - {"vector"}:
        drawn[name][graph.unread(name)] = math.nan
    return drawn


def _leave_the_kink(graph: Graph, drawn: dict[str, Tensor], score: str) -> None:
    """Rounding can flip the sign of a tiny sum of three, and so `leaky`'s slope, but not of two."""
    third = {"additive": "bias", "gatv2": "edge"}.get(score)
    if third in drawn:
        names = "query", "key" if "key" in drawn else "value", third
        inner = torch.stack([drawn[name][graph.rows[name]].double() for name in names]).sum(0)
        drawn[third][graph.rows[third]] += inner.abs() < 1e-4


def _spoil(graph: Graph, drawn: dict[str, Tensor]) -> None:
    """Whole rows, as the contract leaves open how far one bad element spreads within a row."""
    sources, targets = graph.rows["value"], graph.rows["query"]
    drawn["value"][sources[0]] = drawn["query"][targets[1]] = math.nan
    if "key" in drawn:
        drawn["key"][sources[0]] = math.nan
        drawn["value"][sources[3]] = math.inf
