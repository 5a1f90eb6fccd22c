"""The arithmetic of a layer's attention terms: from features to a message for each pair.

A term either multiplies its sources first and attends over the products, or has every head attend
over the sources themselves and multiplies once a pair. For that, a dot product's key weight is
moved over to the query. GAT's vectors are folded into their weights, so its scores never need the
products. Each step takes all terms at once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.core.buffers import recompute_later
from opsdispatch.nn.fusion.matrices import Gather, Matrices
from opsdispatch.ops.attention.composed import Span
from opsdispatch.ops.attention.typed import TypedAttention, typed_attention
from opsdispatch.ops.grouped_add import grouped_add
from opsdispatch.ops.matmul.heads import INPUTS, OUTPUTS, head_product
from opsdispatch.ops.matmul.linear import grouped_linear
from opsdispatch.plugin import sum_dtype
from opsdispatch.reference.attention import Form, Operands


class Tensors(NamedTuple):
    """What a conv's attention is made of, besides the features and the weight of the values."""

    query_weight: Any = None
    query_bias: Any = None
    key_weight: Any = None
    """None if the values' weight serves."""
    key_bias: Any = None
    value_bias: Any = None
    source_vector: Any = None
    """GAT's, or GATv2's only one."""
    target_vector: Any = None
    edge_vector: Any = None
    edge_weight: Any = None
    edge_attr: Any = None
    mask: Any = None
    """`[E, H]` in `sum_dtype`: `-inf` for an edge that does not count, and otherwise 0."""


PARAMETERS = Tensors._fields[:-2]


class Method(NamedTuple):
    """How a term is computed."""

    form: Form
    """It `is_shared` if the term sums first."""
    width: int
    """That of the rows that it attends over."""
    copies_sources: bool
    """It has so few edges that it takes a row for each, and leaves the other sources alone."""
    copies_targets: bool
    """Likewise it takes its pairs' rows before it makes queries of them, and not after."""
    leaves_out: bool
    repeats_scores: bool = False
    """The backward pass makes GAT's numbers for each node again, so the host has fewer to keep."""


class Steps:
    """One term on its way.

    `values` has the latest form of each of its operands and results, by name. `kept` gathers all
    that a backward pass may need of them.
    """

    def __init__(
        self,
        method: Method,
        tensors: Tensors,
        weight: Tensor,
        ends: tuple[Gather, Gather | None],
        first_edge: int,
        scale: float,
    ) -> None:
        self.method, self.form, self.own, self.weight = method, method.form, tensors, weight
        self.sources, self.targets = ends
        self.first_edge, self.scale = first_edge, scale
        self.values: dict[str, Any] = {
            "source": self.sources.x,
            "target": None if self.targets is None else self.targets.x,
            "query weight": tensors.query_weight,
            "key weight": tensors.key_weight,
            "edge weight": tensors.edge_weight,
            "query bias": tensors.query_bias,
            "key bias": tensors.key_bias,
        }
        self.kept = [x for x in (weight, *tensors[: len(PARAMETERS)]) if x is not None]

    def folds_keys(self) -> bool:
        return self.form.is_shared and self.form.score == "dot"

    def has_value_bias_apart(self) -> bool:
        return self.form.is_shared and self.own.value_bias is not None


Job = tuple[Steps, str, Any]
"""A term, the name of the value to make, and what it is made from."""


_PASSED_ON = "query by target", "value bias", "spread bias", "message"
"""The values that no backward pass needs, so that the program may free them early."""


def _run(
    step: Callable[[list[Any]], Sequence[Tensor]], jobs: Sequence[Job], again: bool = False
) -> None:
    """With `again`, the backward pass repeats the step in place of keeping its results."""
    if not jobs:
        return
    for (term, name, _), made in zip(jobs, step([job[2] for job in jobs]), strict=True):
        term.values[name] = made
        if again:
            recompute_later(made)
        elif name not in _PASSED_ON:
            term.kept.append(made)


def messages(matrices: Matrices, terms: Sequence[Steps]) -> list[Tensor]:
    """Each term's messages, as `[pairs, H * D]`."""
    backend, shared = matrices.backend, [term for term in terms if term.form.is_shared]
    _fold_vectors(terms, backend)
    jobs: list[Job] = [(t, "source", t.sources) for t in terms if t.method.copies_sources]
    _run(matrices.copy_sources, jobs)
    others = [term for term in terms if not term.folds_keys()]
    for again in False, True:
        _project([term for term in others if term.method.repeats_scores == again], matrices, again)
    # A query that has taken in the keys' weight is as wide as the sources for each head. Making
    # such queries again costs little, and spares most of what these terms would keep.
    dots = [term for term in terms if term.folds_keys()]
    _project(dots, matrices, again=True)
    jobs = [(term, "query", (term.own.key_weight, term.values["query"])) for term in dots]
    _run(_by_head(INPUTS, jobs, backend), jobs, again=True)
    _run_kernels(terms, matrices)
    jobs = [(term, "message", (term.values["sums"], term.weight)) for term in shared]
    _run(_by_head(OUTPUTS, jobs, backend), jobs)
    _add_biases_and_scale(terms, backend)
    return [term.values["message"] for term in terms]


def _by_head(unknown: int, jobs: Sequence[Job], backend: str) -> Any:
    heads = [job[0].form.heads for job in jobs]
    return lambda given: head_product(unknown, given, heads, backend)


def _linear(backend: str) -> Any:
    def multiply(given: Sequence[Any]) -> list[Tensor]:
        inputs, weights, biases = ([own[kind] for own in given] for kind in range(3))
        return grouped_linear(inputs, weights, biases, backend)

    return multiply


def _fold_vectors(terms: Sequence[Steps], backend: str) -> None:
    jobs: list[Job] = []
    for term in terms:
        own = term.own
        folds = [
            ("key weight", term.weight, own.source_vector),
            ("query weight", own.query_weight, own.target_vector),
            ("edge weight", own.edge_weight, own.edge_vector),
            ("key bias", own.value_bias, own.source_vector),
            ("query bias", own.query_bias, own.target_vector),
        ]
        if term.form.score == "additive":
            jobs += [(term, name, (w, vector)) for name, w, vector in folds if w is not None]
    _run(_by_head(INPUTS, jobs, backend), jobs, again=True)


def _project(terms: Sequence[Steps], matrices: Matrices, again: bool) -> None:
    """The products that give a number for each head are far thinner, and launched apart.

    With `again`, the backward pass repeats what leads to the scores.
    """
    jobs: list[Job] = [(t, "target", t.targets) for t in terms if t.method.copies_targets]
    _run(matrices.copy_targets, jobs, again)
    thin: list[Job] = []
    wide: list[Job] = []
    for term in terms:
        own, values, form = term.own, term.values, term.form
        source, is_additive = values["source"], form.score == "additive"
        scoring = thin if is_additive else wide
        if term.targets is None:  # a product of no terms gives zeros
            pairs, like = term.sources.numbers.pairs, term.sources.x
            nothing = like.new_empty(pairs, 0), like.new_empty(form.heads, 0), None
            scoring.append((term, "query", nothing))
        else:
            given = values["target"], values["query weight"], values["query bias"]
            scoring.append(
                (term, "query" if term.method.copies_targets else "query by target", given)
            )
        if is_additive or (form.score == "dot" and not form.is_shared):
            scoring.append((term, "key", (source, values["key weight"], values["key bias"])))
        if own.edge_attr is not None:
            name = "bias" if is_additive else "edge"
            scoring.append((term, name, (own.edge_attr, values["edge weight"], None)))
        if form.is_shared:
            values["value"] = source
        else:
            wide.append((term, "value", (source, term.weight, own.value_bias)))
    _run(_linear(matrices.backend), thin, again)
    _run(_linear(matrices.backend), wide, again and not thin)
    jobs = []
    for place, term in enumerate(t for t in terms if "query by target" in t.values):
        assert term.targets is not None
        queries = term.targets._replace(key=place, x=term.values["query by target"])
        jobs.append((term, "query", queries))
    _run(matrices.copy_targets, jobs, again)


def _run_kernels(terms: Sequence[Steps], matrices: Matrices) -> None:
    dtype = terms[0].sources.x.dtype
    if (wide := sum_dtype(dtype)) != dtype:
        _run(_added(wide), [(t, "bias", [t.values["bias"]]) for t in terms if "bias" in t.values])
    masked = [term for term in terms if term.own.mask is not None]
    sums = [(t, "bias", [t.values["bias"], t.own.mask]) for t in masked if "bias" in t.values]
    _run(_added(wide), sums)
    by_kind: dict[Any, list[Job]] = {}
    for term in terms:
        values, form = term.values, term.form
        vector = term.own.source_vector if form.score == "gatv2" else None
        bias, edge = values.get("bias", term.own.mask), values.get("edge")
        own = Operands(values["query"], values.get("key"), values["value"], vector, bias, edge)
        method = term.method
        kind = form, method.width, method.copies_sources, bias is None, edge is None
        name = "sums" if form.is_shared else "message"
        by_kind.setdefault(kind, []).append((term, name, own))
    for jobs in by_kind.values():
        _run(_kernel([job[0] for job in jobs], matrices), jobs)


def _kernel(terms: Sequence[Steps], matrices: Matrices) -> Any:
    form, _, has_copies, _, leaves_out, _ = terms[0].method
    spans = []
    for term in terms:
        own = term.sources.numbers
        first_source = term.first_edge if has_copies else own.first_source
        spans.append(Span(own.type, first_source, term.first_edge, own.edges))
    plan, seed = matrices.attention_plan(has_copies), matrices.extra.seed if form.dropout else None
    rest = spans, plan, seed, leaves_out, matrices.backend
    return lambda given: typed_attention(TypedAttention(form, given, *rest))


def _added(dtype: torch.dtype) -> Any:
    return lambda given: grouped_add(given, [1.0] * len(given), dtype)


def _add_biases_and_scale(terms: Sequence[Steps], backend: str) -> None:
    """A pair's weights add up to one, so a term that has summed first adds the values' bias once.

    A dot product's key bias shifts all of a pair's scores alike. It comes as zeros, for the
    gradient of zeros that PyG gives it.
    """
    dtype = terms[0].sources.x.dtype
    biased = [term for term in terms if term.has_value_bias_apart()]
    keyed = [term for term in biased if term.own.key_bias is not None]
    jobs: list[Job] = [(t, "value bias", [t.own.value_bias, t.own.key_bias]) for t in keyed]
    _run(_added(dtype), jobs)
    jobs = []
    for term in biased:  # a product of no terms spreads it over the rows
        bias, pairs = term.values.get("value bias", term.own.value_bias), term.sources.numbers.pairs
        nothing = bias.new_empty(pairs, 0), bias.new_empty(bias.shape[0], 0)
        term.kept += nothing
        jobs.append((term, "spread bias", (*nothing, bias)))
    _run(_linear(backend), jobs)
    jobs = [
        (
            term,
            "message",
            [term.values[name] for name in ("message", "spread bias") if name in term.values],
        )
        for term in terms
        if term.scale != 1 or term.has_value_bias_apart()
    ]
    _run(lambda given: grouped_add(given, [job[0].scale for job in jobs], dtype), jobs)
