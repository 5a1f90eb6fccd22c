"""Plans a layer's terms, chooses the order of each, and runs the program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch._compat import modes
from opsdispatch.dispatch import requested_backend
from opsdispatch.nn.fusion import orders, program
from opsdispatch.nn.fusion.attention import Method
from opsdispatch.nn.fusion.matrices import WEIGHTINGS, ForAttention, Numbers
from opsdispatch.nn.fusion.program import ATTEND, MULTIPLY_FIRST
from opsdispatch.nn.fusion.semantic import Semantic
from opsdispatch.nn.fusion.term import Term
from opsdispatch.nn.fusion.turns import Row, starts_of_turns
from opsdispatch.ops.attention.typed import draw_seed
from opsdispatch.plans.graph import GraphPlan, find_plan
from opsdispatch.plans.pairs import Graph
from opsdispatch.plugin import sum_dtype


class Output(NamedTuple):
    """`scale` times the sum of terms that have the same targets."""

    terms: Sequence[Term]
    scale: float
    semantic: Semantic | None = None
    """With it, the terms are activated and weighed as HAN's are. A layer has only one."""


def kind_of(term: Term) -> tuple[Any, ...]:
    """What the terms of one program have in common."""
    stored = term.dtype if term.weight is None else term.weight.dtype
    return term.source.device, term.dtype, stored


def run_outputs(label: str, outputs: Sequence[Output]) -> list[list[Tensor]]:
    """For each output a list that starts with its rows, and then the weights if it is semantic.

    `label` has a line for the layer, and one for each term, which errors name them by.
    """
    return _PlannedLayer(label, [term for output in outputs for term in output.terms]).run(outputs)


class _PlannedLayer:
    """The plan of some terms, and how each is to be computed."""

    def __init__(self, label: str, terms: list[Term]) -> None:
        dtypes = kind_of(terms[0])[1:]
        # Each edge type has its own range of sources and of targets, so any of them can run alone.
        spans: list[int] = []
        sources = targets = 0
        for term in terms:
            count = term.source.shape[0]
            spans += sources, count, targets, term.targets
            sources, targets = sources + count, targets + term.targets
        graph = Graph(len(terms), sources, targets, tuple(spans), False, sum_dtype(dtypes[0]))
        has_grad = torch.is_grad_enabled()
        attends = any(term.attention is not None for term in terms)
        # Under `vmap`, a tensor does not say that it needs a gradient.
        goes_back = has_grad and (
            attends or modes.is_traced() or any(t.source.requires_grad for t in terms)
        )
        indices = [term.edge_index for term in terms]
        owners = [
            term.edge_index if term.given_index is None else term.given_index for term in terms
        ]
        self._plan = plan = find_plan(label, indices, None, graph, goes_back, owners)

        edges = [each.shape[1] for each in indices]
        self._is_counted = is_counted = plan.has_values() or plan.most_pairs is not None
        if is_counted:
            pairs = plan.pair_counts()
        else:
            pairs = [min(n, term.targets) for term, n in zip(terms, edges, strict=True)]
        leaves_out = attends and not (
            plan.has_values() and len(plan.pairs.edge_order) == sum(edges)
        )
        self._rows: list[Row] = []
        first_edge = 0
        for i, term in enumerate(terms):
            how: Any
            if term.attention is None:
                how = term.is_mean + 2 * (term.edge_weight is not None) - 1
                if is_counted:
                    order = orders.cheaper_order(term, pairs[i], edges[i], has_grad)
                else:
                    order = orders.order_by_widths(term, has_grad)
            elif is_counted:
                order, how = ATTEND, orders.cheaper_method(term, pairs[i], edges[i], leaves_out)
            else:
                order, how = ATTEND, orders.plain_method(term)
            goes_back = goes_back or (has_grad and order == MULTIPLY_FIRST)
            numbers = Numbers(i, spans[4 * i], spans[4 * i + 2], pairs[i], edges[i])
            self._rows.append(Row(term, order, how, numbers, first_edge))
            first_edge += edges[i]

        weightings = [row.how for row in self._rows if row.order != ATTEND]
        self._shared = _shared_operands(plan, terms, weightings, goes_back, attends)
        if attends:
            methods = [row.how for row in self._rows if row.order == ATTEND]
            # The compiler of torch 2.11 cannot add a named tuple to a list.
            self._shared += list(_for_attention(plan, methods, goes_back))
        for i, row in enumerate(self._rows):
            if has_grad and row.order == MULTIPLY_FIRST and not row.term.multiplies_first:
                term = _with_used_sources(row.term, plan.by_source(False).ptr, spans[4 * i])
                self._rows[i] = row._replace(term=term)
        self._options = requested_backend(None), dtypes, attends

    def run(self, outputs: Sequence[Output]) -> list[list[Tensor]]:
        """Their terms are the layer's, in order."""
        rows, starts = self._rows, [0]
        owners = [place for place, output in enumerate(outputs) for _ in output.terms]
        if self._is_counted:
            results = sum([each.terms[0].targets for each in outputs])
            starts = starts_of_turns(rows, results, torch.is_grad_enabled())
        # A semantic output needs all its terms at once.
        starts = [
            at
            for at in starts
            if outputs[owners[at]].semantic is None or owners.index(owners[at]) == at
        ]
        _, dtypes, attends = self._options
        features = _Features(dtypes[0], attends and _has_frozen_weights(rows))
        outs: dict[int, list[Tensor]] = {}
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
            by_owner: dict[int, list[Any]] = {}
            for owner, row in zip(owners[start:end], rows[start:end], strict=True):
                by_owner.setdefault(owner, []).append(row)
            parts = [_part(own, outputs[owner], features) for owner, own in by_owner.items()]
            found = program.convolve.with_a_node_each(self._options, self._shared, parts)
            for owner, made in zip(by_owner, found, strict=True):
                outs[owner] = [outs[owner][0].add_(made[0])] if owner in outs else made[:2]
        return [[self._plan.spoil_if_faulty(out), *rest] for out, *rest in outs.values()]


def _with_used_sources(term: Term, ptr: Tensor, first: int) -> Term:
    """For a term that multiplies first where PyG does not, a copy of the sources that have an edge.

    A NaN in another row would spoil the weight's gradient, and the caller may write to its own.
    """
    is_unused = ptr[first : first + term.source.shape[0] + 1].diff() == 0
    return term._replace(source=term.source.masked_fill(is_unused[:, None], 0))


def _shared_operands(
    plan: GraphPlan, terms: Sequence[Term], weightings: list[int], goes_back: bool, attends: bool
) -> list[Any]:
    """The weightings are the mean's shares, the caller's weights, and their product."""
    pairs, is_weighted = plan.pairs, 1 in weightings or 2 in weightings
    csc = plan.by_source(with_places=is_weighted or attends) if goes_back else None
    operands = [pairs.type_ptr, pairs.target_ptr, pairs.target_pairs, pairs.unit_ptr]
    operands += [pairs.pair_target, pairs.pair_ptr, pairs.edge_source]
    back: list[Any] = [None, None] if csc is None else [csc.ptr, csc.index]
    columns: list[Any] = [None] * (2 * WEIGHTINGS)
    if 0 in weightings:
        columns[:2] = pairs.inverse_degree, None if csc is None else csc.values
    if is_weighted:
        given = _edge_weights(terms, pairs.inverse_degree).index_select(0, pairs.edge_order)
        for kind in 1, 2:
            if kind in weightings:
                column = given * pairs.inverse_degree if kind == 2 else given
                columns[2 * kind] = column
                columns[2 * kind + 1] = None if csc is None else column.index_select(0, csc.order)
    return operands + back + columns


def _for_attention(plan: GraphPlan, methods: Sequence[Method], goes_back: bool) -> ForAttention:
    pairs = plan.pairs
    drops = any(each.form.dropout for each in methods)
    seed = draw_seed(pairs.type_ptr.device) if drops else None
    common = seed, pairs.edge_order, plan.by_source().order if goes_back else None
    if not any(each.copies_sources for each in methods):
        return ForAttention(*common)
    return ForAttention(*common, *plan.edges_as_rows(), pairs.edge_pair)


def _edge_weights(terms: Sequence[Term], like: Tensor) -> Tensor:
    """A column for all the edges. Those of a term without weights are never read."""
    parts = []
    for term in terms:
        weight = term.edge_weight
        if weight is None:
            weight = like.new_empty(term.edge_index.shape[1])
        elif weight.dtype != like.dtype or weight.dim() != 1:
            weight = weight.to(like.dtype).flatten()
        parts.append(weight)
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).unsqueeze(1)


def _has_frozen_weights(rows: Sequence[Row]) -> bool:
    """Attention may keep the features even then. PyG does not, so its callers may write to them."""
    if not torch.is_grad_enabled() or modes.needs_operators():
        return False
    for term, *_ in rows:
        if term.attention is not None:
            own = term.attention.tensors
            for weight in term.weight, own.query_weight, own.edge_weight:
                if weight is not None and not weight.requires_grad:
                    return True
    return False


class _Features:
    """Casts, packs or copies each tensor of features at most once."""

    def __init__(self, dtype: torch.dtype, copies: bool) -> None:
        self._dtype, self._copies = dtype, copies
        self._made: list[tuple[Tensor, Tensor]] = []

    def ready(self, x: Tensor) -> Tensor:
        is_ready = x.dtype == self._dtype and (torch.compiler.is_compiling() or x.is_contiguous())
        if is_ready and not self._copies:
            return x
        for given, made in self._made:
            if given is x:
                return made
        self._made.append((x, x.clone() if is_ready else x.to(self._dtype).contiguous()))
        return self._made[-1][1]


def _place_among(tensors: list[Tensor], x: Tensor) -> int:
    for place, each in enumerate(tensors):
        if each is x:
            return place
    tensors.append(x)
    return len(tensors) - 1


def _part(rows: Sequence[Any], output: Output, features: _Features) -> tuple[Any, list[Any]]:
    """One output's `program.Layout`, as a plain tuple, and its operands."""
    xs: list[Tensor] = []
    operands: list[Any] = []
    target, layouts = None, []
    for term, order, how, numbers, first_edge in rows:
        if target is None and term.reads_target():
            target = _place_among(xs, term.target)
        has = term.root is not None, term.bias is not None
        layouts.append((_place_among(xs, term.source), order, how, *has))
        operands += term.weight, term.root, term.bias, *numbers
        if order == ATTEND:
            *parameters, edge_attr, mask = term.attention.tensors
            edge_attr = None if edge_attr is None else features.ready(edge_attr)
            operands += first_edge, *parameters, edge_attr, mask
    heights = [x.shape[0] for x in xs]
    first = [*[features.ready(x) for x in xs], *heights, rows[0].term.targets]
    first += list(output.semantic or ())
    layout = len(xs), target, output.scale, output.semantic is not None, tuple(layouts)
    return layout, first + operands
