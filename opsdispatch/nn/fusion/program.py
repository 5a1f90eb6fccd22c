"""The arithmetic of a layer: for each output, the sum of its edge types' terms.

A term sums the sources of each of its *pairs* (the targets that have an edge of its type) and
multiplies once a pair, or multiplies its sources first. The roots of an output are added up before
they meet the targets. Each step takes all terms of all outputs in one launch.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.core.prepared import Prepared
from opsdispatch.ops.grouped_add import grouped_add
from opsdispatch.ops.matmul.linear import grouped_linear
from opsdispatch.ops.sparse.typed import UNWEIGHTED, Block, TypedCsr, TypedSum, typed_sum

SUM_ONLY, SUM_FIRST, MULTIPLY_FIRST = range(3)
WEIGHTINGS = 3
"""The kinds of weight that an edge can have. Each has a column in the plan, if a term uses it."""


class Layout(NamedTuple):
    """What an output's steps depend on.

    Its operands are its features, their row counts, its own row count, and each term's `_Operands`.
    """

    features: int
    target: int | None
    """The place of the features that the roots multiply."""
    scale: float
    terms: tuple[tuple[int, int, int, bool, bool], ...]
    """The place of the source, the order, the weighting, and whether it has a root and a bias."""


class _Operands(NamedTuple):
    weight: Tensor
    root: Tensor | None
    bias: Tensor | None
    type: int
    first_source: int
    first_target: int
    pairs: int
    """At least the true number. The spare ones are zeros."""
    edges: int


class _Term(NamedTuple):
    output: int
    source: tuple[int, int]
    """The output and the place of its features."""
    order: int
    weighting: int
    own: _Operands


class _Plan:
    """The two sparse matrices of a layer, from the shared operands."""

    def __init__(self, given: Iterator[Any], backend: str) -> None:
        self._backend, self._type_ptr = backend, next(given)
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

    def into_pairs(
        self, terms: Sequence[_Term], keys: Sequence[Any], values: dict[Any, Tensor], rows: Any
    ) -> list[Tensor]:
        """For each term, the sums of `values[key]`, which has `rows[term.source]` rows."""
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        heights = {key: rows[term.source] for key, term in zip(keys, terms, strict=True)}
        blocks = []
        for output, (term, key) in enumerate(zip(terms, keys, strict=True)):
            weight, own = self._weights.get(term.weighting, UNWEIGHTED), term.own
            blocks.append(Block(output, places[key], weight, own.type, own.first_source, own.edges))
        call = TypedSum(
            inputs=[values[key] for key in places],
            addends=[None] * len(terms),
            input_rows=[heights[key] for key in places],
            output_rows=[term.own.pairs for term in terms],
            blocks=blocks,
            type_ptr=self._type_ptr,
            matrix=self._sources_of_pairs,
            transposed=self._pairs_of_sources,
            to_pairs=True,
            unit=False,
            backend=self._backend,
        )
        return typed_sum(call)

    def into_targets(
        self, terms: Sequence[_Term], messages: list[Tensor], addends: list[Any], rows: list[int]
    ) -> list[Tensor]:
        call = TypedSum(
            inputs=messages,
            addends=addends,
            input_rows=[term.own.pairs for term in terms],
            output_rows=rows,
            blocks=[
                Block(t.output, place, UNWEIGHTED, t.own.type, t.own.first_target, t.own.pairs)
                for place, t in enumerate(terms)
            ],
            type_ptr=self._type_ptr,
            matrix=self._pairs_of_targets,
            transposed=self._targets_of_pairs,
            to_pairs=False,
            unit=True,
            backend=self._backend,
        )
        return typed_sum(call)


def added_up(groups: dict[Any, tuple[list[Any], float]], dtype: torch.dtype) -> dict[Any, Tensor]:
    """Each group's parameters, summed, scaled and cast. They are copied only if need be."""
    found = {key: own[0] for key, (own, _) in groups.items() if own}
    keys = [
        k for k in found if len(groups[k][0]) > 1 or groups[k][1] != 1 or found[k].dtype != dtype
    ]
    made = grouped_add([groups[key][0] for key in keys], [groups[key][1] for key in keys], dtype)
    return found | dict(zip(keys, made, strict=True))


def _convolve(
    backend: str, dtypes: tuple[torch.dtype, ...], keeps: bool, layouts: Any, *operands: Any
) -> list[list[Tensor]]:
    """`dtypes` are those of the features and of the parameters."""
    given = iter(operands)
    plan = _Plan(given, backend)
    features: dict[Any, Tensor] = {}
    rows: dict[Any, int] = {}
    targets: list[int] = []
    terms: list[_Term] = []
    groups: dict[Any, tuple[list[Any], float]] = {}
    for output, (count, _, scale, own_terms) in enumerate(layouts):
        features |= {(output, place): next(given) for place in range(count)}
        rows |= {(output, place): next(given) for place in range(count)}
        targets.append(next(given))
        groups["root", output], groups["bias", output] = (roots := [], scale), (biases := [], scale)
        for source, order, weighting, has_root, has_bias in own_terms:
            own = _Operands(*[next(given) for _ in _Operands._fields])
            groups["weight", len(terms)] = [] if order == SUM_ONLY else [own.weight], scale
            terms.append(_Term(output, (output, source), order, weighting, own))
            roots += [own.root] * has_root
            biases += [own.bias] * has_bias
    weights = added_up(groups, dtypes[0])

    def places_of(*orders: int) -> list[int]:
        return [place for place, term in enumerate(terms) if term.order in orders]

    def summed(places: list[int], keys: list[Any], values: dict[Any, Tensor]) -> dict[int, Tensor]:
        found = plan.into_pairs([terms[place] for place in places], keys, values, rows)
        return dict(zip(places, found, strict=True))

    early, late = places_of(SUM_ONLY, SUM_FIRST), places_of(MULTIPLY_FIRST)
    sums = summed(early, [terms[place].source for place in early], features)
    places = places_of(SUM_FIRST, MULTIPLY_FIRST)
    inputs = [sums[place] if place in sums else features[terms[place].source] for place in places]
    own_weights = [weights["weight", place] for place in places]
    found = grouped_linear(inputs, own_weights, [None] * len(places), backend)
    products = dict(zip(places, found, strict=True))
    messages = sums | products | summed(late, late, products)
    addends = _own_parts(layouts, features, targets, weights, backend)
    outs = plan.into_targets(terms, [messages[p] for p in range(len(terms))], addends, targets)

    made = [[out] for out in outs]
    if keeps:
        for place in places:
            own_sums = [sums[place]] if place in sums else []
            made[terms[place].output] += [weights["weight", place], *own_sums]
        for output, kept in enumerate(made):
            kept += [weights["root", output]] if ("root", output) in weights else []
    return made


def _own_parts(
    layouts: Any, features: Any, targets: list[int], weights: dict[Any, Tensor], backend: str
) -> list[Tensor | None]:
    """`target @ root.T + bias` of each output that has either."""
    operands: dict[int, tuple[Any, ...]] = {}
    for output, layout in enumerate(layouts):
        root, bias = weights.get(("root", output)), weights.get(("bias", output))
        if root is not None:
            operands[output] = features[output, layout[1]], root, bias
        elif bias is not None:  # a product of no terms spreads it over the rows
            nothing = bias.new_empty(targets[output], 0), bias.new_empty(bias.shape[0], 0)
            operands[output] = *nothing, bias
    inputs, roots, biases = ([each[kind] for each in operands.values()] for kind in range(3))
    parts = dict(zip(operands, grouped_linear(inputs, roots, biases, backend), strict=True))
    return [parts.get(output) for output in range(len(layouts))]


convolve = Prepared("typed_sums", _convolve, _convolve)
