"""The arithmetic of a layer: for each output, the sum of its edge types' terms.

A term sums the sources of each of its *pairs* (the targets that have an edge of its type) and
multiplies once a pair, or multiplies its sources first. The roots of an output are added up before
they meet the targets. Each step takes all terms of all outputs in one launch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.core.offload.layer import Offloadable
from opsdispatch.nn.fusion import attention, semantic
from opsdispatch.nn.fusion.matrices import OPERANDS, Gather, Matrices, Numbers
from opsdispatch.ops.grouped_add import grouped_add
from opsdispatch.ops.matmul.linear import grouped_linear

SUM_ONLY, SUM_FIRST, MULTIPLY_FIRST, ATTEND = range(4)


class Layout(NamedTuple):
    """What an output's steps depend on.

    Its operands are its features, their row counts, its own row count and any `Semantic`. Each term
    adds its weight, root, bias and `Numbers`, and one that attends its first edge and `Tensors`.
    """

    features: int
    target: int | None
    """The place of the features that the roots and the queries are made from."""
    scale: float
    is_semantic: bool
    """Its terms are weighed as HAN's are, and their weights are its second result."""
    terms: tuple[tuple[int, int, Any, bool, bool], ...]
    """The place of the source, the order, the weighting or the attention's `Method`, and whether it
    has a root and a bias."""


class _Term(NamedTuple):
    output: int
    order: int
    sources: Gather
    attends: Any
    """Its `Method`, first edge and `Tensors`, or None."""


def added_up(groups: dict[Any, tuple[list[Any], float]], dtype: torch.dtype) -> dict[Any, Tensor]:
    """Each group's parameters, summed, scaled and cast. They are copied only if need be."""
    found = {key: own[0] for key, (own, _) in groups.items() if own}
    keys = [
        k for k in found if len(groups[k][0]) > 1 or groups[k][1] != 1 or found[k].dtype != dtype
    ]
    made = grouped_add([groups[key][0] for key in keys], [groups[key][1] for key in keys], dtype)
    return found | dict(zip(keys, made, strict=True))


class _Layer:
    """The operands, read by their layouts. `groups` has the parameters, for `added_up`."""

    def __init__(self, layouts: Any, given: Any) -> None:
        self.layouts = layouts
        self.features: dict[Any, tuple[Tensor, int]] = {}
        self.targets: list[int] = []
        self.semantic: dict[int, semantic.Semantic] = {}
        self.terms: list[_Term] = []
        self.groups: dict[Any, tuple[list[Any], float]] = {}
        for output, (count, _, scale, is_semantic, own_terms) in enumerate(layouts):
            xs = [next(given) for _ in range(count)]
            self.features |= {(output, place): (x, next(given)) for place, x in enumerate(xs)}
            self.targets.append(next(given))
            if is_semantic:
                self.semantic[output] = semantic.Semantic(next(given), next(given), next(given))
            self.groups["root", output], self.groups["bias", output] = ([], scale), ([], scale)
            for term in own_terms:
                self._read_term(output, scale, term, given)

    def _read_term(self, output: int, scale: float, layout: Any, given: Any) -> None:
        (source, order, how, has_root, has_bias), place = layout, len(self.terms)
        weight, root, bias = next(given), next(given), next(given)
        numbers = Numbers(*[next(given) for _ in Numbers._fields])
        sources, attends = Gather((output, source), *self.features[output, source], numbers), None
        if order == ATTEND:
            first_edge = next(given)
            tensors = attention.Tensors(*[next(given) for _ in attention.Tensors._fields])
            for name, each in zip(attention.PARAMETERS, tensors, strict=False):
                is_zeroed = name == "key_bias" and how.form.is_shared
                self.groups[name, place] = [] if each is None else [each], 0.0 if is_zeroed else 1.0
            attends, scale = (how, first_edge, tensors), 1.0
        else:
            sources = sources._replace(weighting=how)
        self.groups["weight", place] = [] if weight is None else [weight], scale
        self.groups["root", output][0].extend([root] * has_root)
        self.groups["bias", output][0].extend([bias] * has_bias)
        self.terms.append(_Term(output, order, sources, attends))

    def places_of(self, *orders: int) -> list[int]:
        return [place for place, term in enumerate(self.terms) if term.order in orders]


def _convolve(
    backend: str,
    dtypes: tuple[torch.dtype, ...],
    attends: bool,
    keeps: bool,
    layouts: Any,
    *operands: Any,
) -> list[list[Tensor]]:
    """`dtypes` are those of the features and of the parameters."""
    given = iter(operands)
    matrices = Matrices(given, backend, attends)
    layer = _Layer(layouts, given)
    weights = added_up(layer.groups, dtypes[0])
    # The backward pass goes the other way, so attention's scratch is gone before the roots' turn.
    addends = _own_parts(layer, weights, backend) if attends and keeps else None
    found = _sum(layer, matrices, weights) | _attend(layer, matrices, weights)
    messages = [found[place][0] for place in range(len(layer.terms))]
    further = _weigh(layer, messages, keeps)
    terms = [(term.output, term.sources.numbers) for term in layer.terms]
    addends = addends or _own_parts(layer, weights, backend)
    outs = matrices.into_targets(terms, messages, addends, layer.targets)

    made = [[out, *further.get(output, ())] for output, out in enumerate(outs)]
    if keeps:
        for place, term in enumerate(layer.terms):
            made[term.output] += found[place][1:]
        for output, kept in enumerate(made):
            kept += [weights["root", output]] if ("root", output) in weights else []
    return made


def _weigh(layer: _Layer, messages: list[Tensor], keeps: bool) -> dict[int, list[Tensor]]:
    """Replaces the semantic outputs' messages. Gives their weights, then what else they keep."""
    if not layer.semantic:
        return {}
    members = {
        output: [place for place, term in enumerate(layer.terms) if term.output == output]
        for output in layer.semantic
    }
    groups = [[messages[place] for place in places] for places in members.values()]
    nodes, further = [layer.targets[output] for output in members], {}
    found = semantic.weigh(nodes, next(iter(layer.semantic.values())), groups)
    for (output, places), own, (weights, *weighed) in zip(
        members.items(), groups, found, strict=True
    ):
        further[output] = [weights, *own] if keeps else [weights]
        for place, message in zip(places, weighed, strict=True):
            messages[place] = message
    return further


def _sum(layer: _Layer, matrices: Matrices, weights: dict[Any, Tensor]) -> dict[int, list[Tensor]]:
    """For each term that sums, its messages and then what a backward pass needs."""
    sources = [term.sources for term in layer.terms]
    early, late = layer.places_of(SUM_ONLY, SUM_FIRST), layer.places_of(MULTIPLY_FIRST)
    sums = dict(zip(early, matrices.sum_sources([sources[p] for p in early]), strict=True))
    places = layer.places_of(SUM_FIRST, MULTIPLY_FIRST)
    inputs = [sums[place] if place in sums else sources[place].x for place in places]
    own_weights = [weights["weight", place] for place in places]
    found = grouped_linear(inputs, own_weights, [None] * len(places), matrices.backend)
    products = dict(zip(places, found, strict=True))
    gathers = [sources[place]._replace(key=place, x=products[place]) for place in late]
    messages = sums | products | dict(zip(late, matrices.sum_sources(gathers), strict=True))
    made = {place: [message] for place, message in messages.items()}
    for place, weight in zip(places, own_weights, strict=True):
        made[place] += [weight, sums[place]] if place in sums else [weight]
    return made


def _attend(
    layer: _Layer, matrices: Matrices, weights: dict[Any, Tensor]
) -> dict[int, list[Tensor]]:
    """Likewise for each that attends."""
    if not (places := layer.places_of(ATTEND)):
        return {}
    steps = []
    for place in places:
        output, _, sources, (method, first_edge, tensors) = layer.terms[place]
        _, target, scale, *_ = layer.layouts[output]
        cast = [weights.get((name, place)) for name in attention.PARAMETERS]
        tensors = attention.Tensors(*cast, *tensors[len(cast) :])
        targets = None
        if tensors.query_weight is not None:
            targets = Gather((output, target), *layer.features[output, target], sources.numbers)
        own = weights["weight", place], (sources, targets), first_edge
        steps.append(attention.Steps(method, tensors, *own, scale))
    found = zip(places, attention.messages(matrices, steps), steps, strict=True)
    return {place: [message, *own.kept] for place, message, own in found}


def _own_parts(layer: _Layer, weights: dict[Any, Tensor], backend: str) -> list[Tensor | None]:
    """`target @ root.T + bias` of each output that has either."""
    operands: dict[int, tuple[Any, ...]] = {}
    for output, layout in enumerate(layer.layouts):
        root, bias = weights.get(("root", output)), weights.get(("bias", output))
        if root is not None:
            operands[output] = layer.features[output, layout[1]][0], root, bias
        elif bias is not None:  # a product of no terms spreads it over the rows
            nothing = bias.new_empty(layer.targets[output], 0), bias.new_empty(bias.shape[0], 0)
            operands[output] = *nothing, bias
    inputs, roots, biases = ([each[kind] for each in operands.values()] for kind in range(3))
    parts = dict(zip(operands, grouped_linear(inputs, roots, biases, backend), strict=True))
    return [parts.get(output) for output in range(len(layer.layouts))]


convolve = Offloadable("typed_sums", _convolve, _convolve, plan=range(OPERANDS), has_parts=True)
