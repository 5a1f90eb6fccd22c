"""The sparse matrices of a layer, which take rows of nodes to rows of pairs and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from opsdispatch.ops.attention.composed import AttentionPlan
from opsdispatch.ops.sparse.typed import UNWEIGHTED, Block, TypedCsr, TypedSum, typed_sum

WEIGHTINGS = 3
"""The kinds of weight that an edge can have. Each has a column in the plan, if a term uses it."""
OPERANDS = 9 + 2 * WEIGHTINGS
"""How many operands `Matrices` takes, besides attention's."""


class Numbers(NamedTuple):
    """Where an edge type lies in the plan."""

    type: int
    first_source: int
    first_target: int
    pairs: int
    """At least the true number. The spare ones are zeros."""
    edges: int


class Gather(NamedTuple):
    """One term's input. Those with the same key are the same tensor."""

    key: Any
    x: Tensor
    rows: int
    numbers: Numbers
    weighting: int = UNWEIGHTED


class ForAttention(NamedTuple):
    """The shared operands that only a layer with attention has."""

    seed: Tensor | None
    edge_order: Tensor
    source_order: Tensor | None
    edge_type_ptr: Any = None
    """Cuts the sorted edges by type. With the rest, it serves terms that copy a row for each."""
    edge_ptr: Any = None
    """0, 1, ... up to the number of edges."""
    edge_places: Any = None
    """Likewise, as an index."""
    edge_pair: Any = None


class Matrices:
    """Takes its operands from the front of `given`."""

    def __init__(self, given: Any, backend: str, attends: bool) -> None:
        self.backend, self._type_ptr = backend, next(given)
        self._pairs_of_targets, self._targets_of_pairs, sources, pairs = (
            TypedCsr(next(given), next(given)) for _ in range(4)
        )
        columns = [(next(given), next(given)) for _ in range(WEIGHTINGS)]
        used = [place for place, (column, _) in enumerate(columns) if column is not None]
        self._weights = {kind: place for place, kind in enumerate(used)}
        self._sources_of_pairs = sources._replace(weights=[columns[kind][0] for kind in used])
        self._pairs_of_sources: TypedCsr | None = None
        if pairs.ptr is not None:
            self._pairs_of_sources = pairs._replace(weights=[columns[kind][1] for kind in used])
        if attends:
            self.extra = ForAttention(*[next(given) for _ in ForAttention._fields])

    def sum_sources(self, gathers: Sequence[Gather]) -> list[Tensor]:
        """For each pair, the sum of its sources' rows."""
        spans = [(n.first_source, n.pairs, n.edges) for n in (each.numbers for each in gathers)]
        matrices = self._sources_of_pairs, self._pairs_of_sources
        return self._gather(gathers, spans, self._type_ptr, matrices, False)

    def copy_targets(self, gathers: Sequence[Gather]) -> list[Tensor]:
        """For each pair, its target's row."""
        spans = [(n.first_target, n.pairs, n.pairs) for n in (each.numbers for each in gathers)]
        matrices = self._targets_of_pairs, self._pairs_of_targets
        return self._gather(gathers, spans, self._type_ptr, matrices, True)

    def copy_sources(self, gathers: Sequence[Gather]) -> list[Tensor]:
        """For each sorted edge, its source's row."""
        spans = [(n.first_source, n.edges, n.edges) for n in (each.numbers for each in gathers)]
        extra, back = self.extra, self._pairs_of_sources
        if back is not None:
            back = TypedCsr(back.ptr, extra.source_order)  # type: ignore[arg-type]
        matrices = TypedCsr(extra.edge_ptr, self._sources_of_pairs.index), back
        return self._gather(gathers, spans, extra.edge_type_ptr, matrices, False)

    def attention_plan(self, has_copies: bool) -> AttentionPlan:
        """Over the sources, or over the rows of `copy_sources`."""
        extra, (ptr, index, _), back = self.extra, self._sources_of_pairs, self._pairs_of_sources
        if has_copies:
            transposed = extra.edge_ptr, extra.edge_pair, extra.edge_places
            index = extra.edge_places
        else:
            transposed = (None,) * 3 if back is None else (back.ptr, back.index, extra.source_order)
        return AttentionPlan(ptr, index, extra.edge_order, self._type_ptr, *transposed)

    def into_targets(
        self,
        terms: Sequence[tuple[int, Numbers]],
        messages: list[Tensor],
        addends: list[Any],
        rows: list[int],
    ) -> list[Tensor]:
        """Each output's addend plus its messages. A term is the place of its output and its own."""
        call = TypedSum(
            inputs=messages,
            addends=addends,
            input_rows=[own.pairs for _, own in terms],
            output_rows=rows,
            blocks=[
                Block(output, place, UNWEIGHTED, own.type, own.first_target, own.pairs)
                for place, (output, own) in enumerate(terms)
            ],
            type_ptr=self._type_ptr,
            matrix=self._pairs_of_targets,
            transposed=self._targets_of_pairs,
            to_pairs=False,
            unit=True,
            backend=self.backend,
        )
        return typed_sum(call)

    def _gather(
        self, gathers: Sequence[Gather], spans: Any, type_ptr: Tensor, matrices: Any, unit: bool
    ) -> list[Tensor]:
        """A span is the first node, the number of rows to make, and that of entries."""
        distinct = {each.key: each for each in gathers}
        places = {key: place for place, key in enumerate(distinct)}
        blocks = []
        for output, (each, (first, _, entries)) in enumerate(zip(gathers, spans, strict=True)):
            weight = self._weights.get(each.weighting, UNWEIGHTED)
            blocks.append(
                Block(output, places[each.key], weight, each.numbers.type, first, entries)
            )
        call = TypedSum(
            inputs=[each.x for each in distinct.values()],
            addends=[None] * len(gathers),
            input_rows=[each.rows for each in distinct.values()],
            output_rows=[rows for _, rows, _ in spans],
            blocks=blocks,
            type_ptr=type_ptr,
            matrix=matrices[0],
            transposed=matrices[1],
            to_pairs=True,
            unit=unit,
            backend=self.backend,
        )
        return typed_sum(call)
