"""Attention over edges and its derivatives, as formulas over one edge type's `Pattern`.

The reference kernels use them on plain torch. The core uses them on a backend's own sums and dot
products where it has no attention kernel, and for the derivatives that the kernels do not give.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from opsdispatch.plugin import Device, Problem, Run
from opsdispatch.reference.gather import gathered_dot, segment_sum
from opsdispatch.reference.products import widened

SCORES = "dot", "additive", "gatv2"


class Form(NamedTuple):
    """What the terms of one call have in common."""

    score: str
    heads: int
    is_shared: bool = False
    scale: float = 1.0
    slope: float = 0.0
    dropout: float = 0.0


class Operands(NamedTuple):
    """A term's tensors, or their gradients, as `typed_attention` takes them."""

    query: Any
    key: Any
    value: Any
    vector: Any = None
    bias: Any = None
    edge: Any = None


class Pattern(Protocol):
    """One term's positions. All operands have two dimensions, and weights are `[positions, H]`."""

    def positions(self) -> Tensor:
        """Their numbers within the whole plan."""

    def take(self, side: str, rows: Tensor) -> Tensor:
        """Each position's row of a tensor by "target", by "source" or by "edge"."""

    def add(self, side: str, values: Tensor) -> Tensor:
        """The transpose of `take`."""

    def gather(self, side: str, weights: Tensor, rows: Tensor) -> Tensor:
        """For each target or source, the weighted sum of the other side's rows."""

    def dot(self, by_target: Tensor, by_source: Tensor, heads: int) -> Tensor:
        """For each position and head."""

    def peaks(self, scores: Tensor) -> Tensor:
        """Each target's largest score, or `-inf`."""


def _as_int64(number: int) -> int:
    return number - (number >> 63 << 64)


def dropout_factors(
    seed: Tensor, positions: Tensor, heads: int, dropout: float, dtype: torch.dtype
) -> Tensor:
    """SplitMix64, in signed integers that wrap around."""

    def shifted(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & ((1 << 64 - bits) - 1)

    counts = positions.long()[:, None] * heads + torch.arange(1, heads + 1, device=seed.device)
    z = seed + counts * _as_int64(0x9E3779B97F4A7C15)
    z = (z ^ shifted(z, 30)) * _as_int64(0xBF58476D1CE4E5B9)
    z = (z ^ shifted(z, 27)) * _as_int64(0x94D049BB133111EB)
    is_kept = shifted(z ^ shifted(z, 31), 32) >= math.floor(dropout * 2**32)
    return is_kept.to(dtype) * (1 / (1 - dropout) if dropout < 1 else 0.0)


def softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    """Over each target's positions, with zeros where all are `-inf`."""
    peaks = pattern.peaks(scores.detach())
    powers = (scores - pattern.take("target", peaks.masked_fill(peaks == -math.inf, 0))).exp()
    totals = pattern.take("target", pattern.add("target", powers))
    return powers / totals.masked_fill(totals == 0, 1)


def _through_softmax(pattern: Pattern, weights: Tensor, change: Tensor) -> Tensor:
    """The Jacobian is symmetric, so this serves for both directions."""
    return weights * (change - pattern.take("target", pattern.add("target", weights * change)))


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return rows.reshape(rows.shape[0], heads, rows.shape[1] // heads)


def _flat(rows: Tensor) -> Tensor:
    return rows.reshape(rows.shape[0], rows.shape[1] * rows.shape[2])


def _times(weights: Tensor, rows: Tensor) -> Tensor:
    return _flat(weights[:, :, None] * _by_head(rows, weights.shape[1]))


def _total(*terms: Tensor | None) -> Any:
    given = [each for each in terms if each is not None]
    return sum(given[1:], given[0]) if given else None


class Attention:
    """One term. It computes in `sum_dtype`, and with `[rows, H * width]` for every tensor."""

    def __init__(self, pattern: Pattern, form: Form, given: Operands, seed: Tensor | None) -> None:
        self._pattern, self._form, self._given = pattern, form, given
        self._own = own = self._widened(given)
        self._gates: Any = None
        """The slope of `leaky` at each of its inputs."""
        if form.score == "dot":
            scores = _total(form.scale * self._dot(own.query, own.key, own.edge), own.bias)
        else:
            inner = self._inner(own)
            self._gates = torch.full_like(inner, form.slope).masked_fill(inner > 0, 1)
            scores = self._leaked = inner * self._gates
            if form.score == "gatv2":
                scores = _total(self._against(own.vector, scores), own.bias)
        self.weights = softmax(pattern, scores)
        self._factors = None
        if seed is not None:
            numbers = pattern.positions(), form.heads, form.dropout
            self._factors = dropout_factors(seed, *numbers, scores.dtype)
        self.dropped = self._drop(self.weights)

    def output(self) -> Tensor:
        return self._as_output(self._sum(self.dropped, self._own))

    def gradients(self, d_out: Tensor) -> Operands:
        pattern, form, own, given = self._pattern, self._form, self._own, self._given
        d_out = widened(_flat(d_out.transpose(0, 1)) if form.is_shared else d_out)
        d_weights = self._dot(d_out, own.value, own.edge if form.score == "dot" else None)
        d_scores = _through_softmax(pattern, self.weights, self._drop(d_weights))
        d_bias: Any = d_scores
        d_edge: Any
        d_value, d_vector, d_edge = pattern.gather("source", self.dropped, d_out), None, None
        if form.score == "dot":
            scaled = form.scale * d_scores
            d_query = self._sum(scaled, own._replace(value=own.key))
            d_key = pattern.gather("source", scaled, own.query)
            if own.edge is not None:
                d_edge = _times(scaled, pattern.take("target", own.query))
                d_edge = d_edge + _times(self.dropped, pattern.take("target", d_out))
        else:
            if form.score == "additive":
                d_bias = d_inner = d_scores * self._gates
            else:
                d_vector = pattern.add("target", _times(d_scores, self._leaked)).sum(0)
                d_vector = d_vector.reshape(own.vector.shape)
                d_edge = d_inner = _flat(d_scores[:, :, None] * own.vector) * self._gates
            d_query, d_key = pattern.add("target", d_inner), pattern.add("source", d_inner)
        if given.key is None:
            d_value = d_value + d_key
        if form.is_shared:
            d_value = _by_head(d_value, form.heads).sum(1)
            d_query = self._as_output(d_query) if form.score == "dot" else d_query
        d_bias = None if own.bias is None else pattern.add("edge", d_bias)
        d_edge = None if own.edge is None else pattern.add("edge", d_edge)
        found: Any = zip(given, (d_query, d_key, d_value, d_vector, d_bias, d_edge), strict=True)
        return Operands(*[None if x is None else d.to(x.dtype) for x, d in found])

    def tangent(self, tangents: Operands) -> Tensor:
        """Each operand that is given has a tangent."""
        form, own, d = self._form, self._own, self._widened(tangents)
        if form.score == "dot":
            d_scores = self._dot(d.query, own.key, own.edge) + self._dot(own.query, d.key, d.edge)
            d_scores = _total(form.scale * d_scores, d.bias)
        else:
            d_scores = self._inner(d) * self._gates
            if form.score == "gatv2":
                by_vector = self._against(d.vector, self._leaked)
                d_scores = _total(self._against(own.vector, d_scores), by_vector, d.bias)
        d_weights = self._drop(_through_softmax(self._pattern, self.weights, d_scores))
        return self._as_output(self._sum(d_weights, own) + self._sum(self.dropped, d))

    def _widened(self, given: Operands) -> Operands:
        """With a key, and with `bias` and `edge` by position."""
        wide = [x if x is None else widened(x) for x in given]
        query, key, value, vector, bias, edge = Operands(*wide)
        if self._form.is_shared:
            value = value.repeat(1, self._form.heads)
            query = _flat(query.transpose(0, 1)) if self._form.score == "dot" else query
        bias, edge = [x if x is None else self._pattern.take("edge", x) for x in (bias, edge)]
        return Operands(query, value if key is None else key, value, vector, bias, edge)

    def _as_output(self, rows: Tensor) -> Tensor:
        if self._form.is_shared:
            rows = _by_head(rows, self._form.heads).transpose(0, 1).contiguous()
        return rows.to(self._given.value.dtype)

    def _inner(self, own: Operands) -> Tensor:
        """What `leaky` is applied to."""
        take, extra = self._pattern.take, own.bias if self._form.score == "additive" else own.edge
        inner: Tensor = _total(take("target", own.query), take("source", own.key), extra)
        return inner

    def _against(self, vector: Tensor, rows: Tensor) -> Tensor:
        return (_by_head(rows, self._form.heads) * vector).sum(2)

    def _dot(self, by_target: Tensor, by_source: Tensor, edge: Tensor | None) -> Tensor:
        dots = self._pattern.dot(by_target, by_source, self._form.heads)
        if edge is None:
            return dots
        return dots + _by_head(self._pattern.take("target", by_target) * edge, dots.shape[1]).sum(2)

    def _sum(self, weights: Tensor, own: Operands) -> Tensor:
        sums = self._pattern.gather("target", weights, own.value)
        if own.edge is None or self._form.score != "dot":
            return sums
        return sums + self._pattern.add("target", _times(weights, own.edge))

    def _drop(self, weights: Tensor) -> Tensor:
        return weights if self._factors is None else weights * self._factors


class _Listed:
    """A `Pattern` in plain torch."""

    def __init__(self, positions: Tensor, ends: dict[str, Tensor], counts: dict[str, int]) -> None:
        self._positions, self._ends, self._counts = positions, ends, counts

    def positions(self) -> Tensor:
        return self._positions

    def take(self, side: str, rows: Tensor) -> Tensor:
        return rows[self._ends[side]]

    def add(self, side: str, values: Tensor) -> Tensor:
        return self._sum(side, values, torch.arange(len(values), device=values.device), None)

    def gather(self, side: str, weights: Tensor, rows: Tensor) -> Tensor:
        other = self._ends["source" if side == "target" else "target"]
        return self._sum(side, rows, other, weights)

    def dot(self, by_target: Tensor, by_source: Tensor, heads: int) -> Tensor:
        out = by_target.new_empty(len(self._positions), heads)
        gathered_dot(out, by_target, self._ends["target"], by_source, self._ends["source"])
        return out

    def peaks(self, scores: Tensor) -> Tensor:
        peaks = scores.new_full((self._counts["target"], scores.shape[1]), -math.inf)
        targets = self._ends["target"][:, None].expand_as(scores)
        return peaks.scatter_reduce_(0, targets, scores, "amax")

    def _sum(self, side: str, rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
        owners, order = self._ends[side].sort(stable=True)
        ptr = torch.searchsorted(owners, torch.arange(self._counts[side] + 1, device=rows.device))
        out = rows.new_empty(self._counts[side], rows.shape[1])
        segment_sum(out, rows, ptr, index[order], None if weights is None else weights[order], None)
        return out


def _read_term(problem: Problem, term: Sequence[Any], plan: Sequence[Any]) -> tuple[Any, Any]:
    """The term's `Attention`, and the rows of `bias` and `edge` that it reads."""
    ptr, index, order, type_ptr, seed, *numbers = plan
    own, (kind, first_source, first_edge, _) = Operands(*term[:6]), term[6:]
    score = next(each for each in SCORES if each in problem.flags)
    form = Form(score, problem.heads, "shared" in problem.flags, *numbers)
    counts = {"target": own.query.shape[-2], "source": len(own.value)}
    first, last = type_ptr[kind : kind + 2].tolist()
    offsets = ptr[first : min(last, first + counts["target"]) + 1]
    positions = torch.arange(int(offsets[0]), int(offsets[-1]), device=ptr.device)
    ends = {"target": torch.repeat_interleave(offsets.diff())}
    ends["source"] = index[positions] - first_source
    for each in own.bias, own.edge:
        if each is not None:
            ends["edge"], counts["edge"] = order[positions] - first_edge, len(each)
    seed = seed if "dropout" in problem.flags else None
    return Attention(_Listed(positions, ends, counts), form, own, seed), ends.get("edge")


def build_forward(problem: Problem, device: Device) -> Run:
    def run(outs: Sequence[Tensor], terms: Sequence[Any], *plan: Any) -> None:
        for out, term in zip(outs, terms, strict=True):
            out.copy_(_read_term(problem, term, plan)[0].output())

    return run


def build_gradients(problem: Problem, device: Device) -> Run:
    def run(grads: Any, d_outs: Sequence[Tensor], terms: Sequence[Any], *plan: Any) -> None:
        for own, d_out, term in zip(grads, d_outs, terms, strict=True):
            attention, edges = _read_term(problem, term, plan[:4] + plan[7:])
            for name, out, found in zip(Operands._fields, own, attention.gradients(d_out)):  # noqa: B905
                if out is not None:
                    rows = edges if name in ("bias", "edge") else slice(None)
                    out[rows] = found[rows]

    return run
