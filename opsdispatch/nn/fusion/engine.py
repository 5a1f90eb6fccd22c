"""Plans a layer's terms, chooses the order of each, and runs the program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch._compat import modes
from opsdispatch.dispatch import requested_backend
from opsdispatch.nn.fusion import program, tuning
from opsdispatch.nn.fusion.program import MULTIPLY_FIRST, SUM_FIRST, SUM_ONLY
from opsdispatch.nn.fusion.term import Term
from opsdispatch.nn.fusion.turns import cut_into_turns
from opsdispatch.ops import edge_sum
from opsdispatch.plans.graph import GraphPlan, find_plan
from opsdispatch.plans.pairs import Graph
from opsdispatch.plugin import sum_dtype


class Output(NamedTuple):
    """`scale` times the sum of terms that have the same targets."""

    terms: Sequence[Term]
    scale: float


def kind_of(term: Term) -> tuple[Any, ...]:
    """What the terms of one program have in common."""
    stored = term.dtype if term.weight is None else term.weight.dtype
    return term.source.device, term.dtype, stored


def run_outputs(label: str, outputs: Sequence[Output]) -> list[Tensor]:
    """`label` has a line for the layer, and one for each term, which errors name them by."""
    terms = [term for output in outputs for term in output.terms]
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
    # Under `vmap`, a tensor does not say that it needs a gradient.
    goes_back = has_grad and (modes.is_traced() or any(t.source.requires_grad for t in terms))
    plan = find_plan(label, [term.edge_index for term in terms], None, graph, goes_back)

    edges = [term.edge_index.shape[1] for term in terms]
    if is_counted := plan.has_values():
        pairs = plan.pair_counts()
        orders = [_cheaper_order(*each, has_grad) for each in zip(terms, pairs, edges, strict=True)]
    else:
        pairs = [min(n, term.targets) for term, n in zip(terms, edges, strict=True)]
        orders = [_order_by_widths(term, has_grad) for term in terms]
    goes_back = goes_back or (has_grad and MULTIPLY_FIRST in orders)
    weightings = [term.is_mean + 2 * (term.edge_weight is not None) - 1 for term in terms]
    shared = _shared_operands(plan, terms, weightings, goes_back)
    if has_grad and MULTIPLY_FIRST in orders:
        for i, term in enumerate(terms):
            if orders[i] == MULTIPLY_FIRST and not term.multiplies_first:
                terms[i] = _with_used_sources(term, plan.by_source(False).ptr, spans[4 * i])

    rows = [
        (term, orders[i], weightings[i], (i, spans[4 * i], spans[4 * i + 2], pairs[i], edges[i]))
        for i, term in enumerate(terms)
    ]
    turns = [slice(None)]
    if is_counted:
        turns = cut_into_turns(rows, sum([each.terms[0].targets for each in outputs]), has_grad)
    outs = _run_in_turns((requested_backend(None), dtypes), shared, outputs, rows, turns)
    return outs if is_counted else [plan.spoil_if_faulty(out) for out in outs]


def _order_by_widths(term: Term, has_grad: bool) -> int:
    if term.weight is None:
        return SUM_ONLY
    n, k = term.weight.shape
    may_multiply = term.multiplies_first or not has_grad
    return MULTIPLY_FIRST if may_multiply and k >= tuning.NARROWING * n else SUM_FIRST


def _cheaper_order(term: Term, pairs: int, edges: int, has_grad: bool) -> int:
    if term.weight is None:
        return SUM_ONLY
    (n, k), source = term.weight.shape, term.source
    sources, device = source.shape[0], "cpu" if source.is_cpu else "gpu"
    keeps_copy = has_grad and not term.multiplies_first  # in place of a row for each target
    if (n >= k and sources >= pairs) or (keeps_copy and sources > 2 * term.targets):
        return SUM_FIRST
    goes_back, gather = has_grad and source.requires_grad, tuning.GATHER_COST[device]
    product = (1 + has_grad + goes_back) * k * n
    summing = (1 + goes_back) * edges * gather * k + pairs * product
    copying = keeps_copy * (1 + goes_back) * gather * k
    saving = summing - (1 + has_grad) * edges * gather * n - sources * (product + copying)
    is_worth_it = saving > tuning.LEAST_SAVING[device] and 3 * saving > summing
    return MULTIPLY_FIRST if is_worth_it else SUM_FIRST


def _with_used_sources(term: Term, ptr: Tensor, first: int) -> Term:
    """For a term that multiplies first where PyG does not, a copy of the sources that have an edge.

    A NaN in another row would spoil the weight's gradient, and the caller may write to its own.
    """
    is_unused = ptr[first : first + term.source.shape[0] + 1].diff() == 0
    return term._replace(source=term.source.masked_fill(is_unused[:, None], 0))


def _shared_operands(
    plan: GraphPlan, terms: Sequence[Term], weightings: list[int], goes_back: bool
) -> list[Any]:
    """The weightings are the mean's shares, the caller's weights, and their product."""
    pairs = plan.pairs
    csc = plan.by_source(with_places=max(weightings) > 0) if goes_back else None
    operands = [pairs.type_ptr, pairs.target_ptr, pairs.target_pairs, pairs.unit_ptr]
    operands += [pairs.pair_target, pairs.pair_ptr, pairs.edge_source]
    back: list[Any] = [None, None] if csc is None else [csc.ptr, csc.index]
    columns: list[Any] = [None] * (2 * program.WEIGHTINGS)
    if 0 in weightings:
        columns[:2] = pairs.inverse_degree, None if csc is None else csc.values
    if max(weightings) > 0:
        given = _edge_weights(terms, pairs.inverse_degree).index_select(0, pairs.edge_order)
        for kind in 1, 2:
            if kind in weightings:
                column = given * pairs.inverse_degree if kind == 2 else given
                columns[2 * kind] = column
                columns[2 * kind + 1] = None if csc is None else column.index_select(0, csc.order)
    return operands + back + columns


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


class _Features:
    """Casts or packs each tensor of features at most once."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._made: list[tuple[Tensor, Tensor]] = []

    def ready(self, x: Tensor) -> Tensor:
        if x.dtype == self._dtype and (torch.compiler.is_compiling() or x.is_contiguous()):
            return x
        for given, made in self._made:
            if given is x:
                return made
        self._made.append((x, x.to(self._dtype).contiguous()))
        return self._made[-1][1]


def _place_among(tensors: list[Tensor], x: Tensor) -> int:
    for place, each in enumerate(tensors):
        if each is x:
            return place
    tensors.append(x)
    return len(tensors) - 1


def _part(rows: Sequence[Any], scale: float, features: _Features) -> tuple[Any, list[Any]]:
    """One output's `program.Layout`, as a plain tuple, and its operands."""
    xs: list[Tensor] = []
    operands: list[Any] = []
    target, layouts = None, []
    for term, order, weighting, numbers in rows:
        if term.root is not None and target is None:
            target = _place_among(xs, term.target)
        has = term.root is not None, term.bias is not None
        layouts.append((_place_among(xs, term.source), order, weighting, *has))
        operands += term.weight, term.root, term.bias, *numbers
    heights = [x.shape[0] for x in xs]
    operands = [*[features.ready(x) for x in xs], *heights, rows[0][0].targets, *operands]
    return (len(xs), target, scale, tuple(layouts)), operands


def _run_in_turns(
    options: Any, shared: list[Any], outputs: Sequence[Output], rows: Any, turns: list[slice]
) -> list[Tensor]:
    owners = [place for place, output in enumerate(outputs) for _ in output.terms]
    features = _Features(options[1][0])
    outs: dict[int, Tensor] = {}
    for turn in turns:
        by_owner: dict[int, list[Any]] = {}
        for owner, row in zip(owners[turn], rows[turn], strict=True):
            by_owner.setdefault(owner, []).append(row)
        parts = [_part(own, outputs[owner].scale, features) for owner, own in by_owner.items()]
        found = program.convolve.with_a_node_each(options, shared, parts)
        for owner, out in zip(by_owner, found, strict=True):
            outs[owner] = outs[owner].add_(out) if owner in outs else out
    return list(outs.values())


def has_learnable_edges(term: Term) -> bool:
    """Whether the edges' weights may need a derivative, which the program does not have."""
    weight = term.edge_weight
    if weight is None:
        return False
    is_needed = weight.requires_grad and torch.is_grad_enabled()
    return is_needed or modes.is_transforming() or modes.in_forward_mode()


def run_alone(term: Term) -> Tensor:
    """One term on `edge_sum`."""
    linear, x, weight = torch.nn.functional.linear, term.source, term.weight
    if weight is not None and term.multiplies_first:
        x, weight = linear(x, weight), None
    scale = None if term.edge_weight is None else term.edge_weight.to(sum_dtype(x.dtype)).flatten()
    reduce = "mean" if term.is_mean else "sum"
    out = edge_sum(x, term.edge_index, scale, reduce=reduce, num_targets=term.targets)
    out = out if weight is None else linear(out, weight)
    out = out if term.root is None else out + linear(term.target, term.root)  # type: ignore[arg-type]
    return out if term.bias is None else out + term.bias.to(out.dtype)
