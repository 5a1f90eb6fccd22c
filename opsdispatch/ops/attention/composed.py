"""The steps of attention's formulas, on a backend's SpMM and SDDMM.

They have derivatives of any order, no size that depends on the edges, and never wait for a device.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.ops.sparse.products import gathered_dot, weighted_sum
from opsdispatch.plans.checks import segments_at
from opsdispatch.plans.csr import Csr, to_csr
from opsdispatch.plans.pattern import CsrPattern


class AttentionPlan(NamedTuple):
    """The plan's tensors, as `typed_attention` and its gradients take them."""

    ptr: Tensor
    index: Tensor  # type: ignore[assignment]
    order: Any
    type_ptr: Tensor
    back_ptr: Any = None
    """Without the transposed view, a backward pass takes the composed form."""
    back_index: Any = None
    back_order: Any = None


class Span(NamedTuple):
    """One edge type's part of the plan."""

    type: int
    first_source: int
    first_edge: int
    entries: int


def _padded(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])


class SparsePattern:
    """A `Pattern` of `span.entries` positions.

    Those beyond the type's own join a further target, source and edge, whose rows are zeros on the
    way in and are cut off on the way out.
    """

    def __init__(
        self, plan: AttentionPlan, span: Span, targets: int, sources: int, edges: int, backend: str
    ) -> None:
        self._backend, self._sources, self._edges = backend, sources, edges
        device = plan.ptr.device
        first, last = plan.type_ptr[span.type], plan.type_ptr[span.type + 1]
        offsets = plan.ptr[torch.minimum(first + torch.arange(targets + 1, device=device), last)]
        self._each = torch.arange(span.entries + 1, device=device)
        places = torch.arange(span.entries, device=device)
        self._positions = places + offsets[0]
        self._ptr = torch.cat([offsets - offsets[0], offsets.new_full((1,), span.entries)])
        self._ends = {"target": segments_at(self._ptr, places)}
        is_spare = self._ends["target"] == targets
        read = self._positions.masked_fill(is_spare, plan.index.shape[0])
        ends = ("source", plan.index, span.first_source), ("edge", plan.order, span.first_edge)
        for (side, vector, start), count in zip(ends, (sources, edges), strict=True):
            if vector is not None:
                own = torch.cat([vector, vector.new_zeros(1)])[read].long() - start
                self._ends[side] = own.masked_fill(is_spare, count)
        self._csc: Csr | None = None

    def positions(self) -> Tensor:
        return self._positions

    def take(self, side: str, rows: Tensor) -> Tensor:
        if side == "edge":
            return _padded(rows).index_select(0, self._ends[side])
        # Unlike `index_select`, this has a derivative that gives the same bits each time.
        pattern = CsrPattern(self._each, self._ends[side], None, *self._grouped(side))
        return weighted_sum(_padded(rows), None, pattern, self._backend)

    def add(self, side: str, values: Tensor) -> Tensor:
        if side == "edge":
            zeros = values.new_zeros(self._edges + 1, values.shape[1])
            return zeros.index_add(0, self._ends[side], values)[:-1]
        ptr, order = self._grouped(side)
        pattern = CsrPattern(ptr, order, None, self._each, self._ends[side])
        return weighted_sum(values, None, pattern, self._backend)[:-1]

    def gather(self, side: str, weights: Tensor, rows: Tensor) -> Tensor:
        pattern = CsrPattern(self._ptr, self._ends["source"], self._ends["target"])
        if side == "source":
            csc = self._by_source()
            pattern = CsrPattern(csc.ptr, csc.index, csc.owner)
            weights = weights.index_select(0, csc.order)
        return weighted_sum(_padded(rows), weights, pattern, self._backend)[:-1]

    def dot(self, by_target: Tensor, by_source: Tensor, heads: int) -> Tensor:
        pattern = CsrPattern(self._ptr, self._ends["source"], self._ends["target"])
        return gathered_dot(_padded(by_target), _padded(by_source), heads, pattern, self._backend)

    def peaks(self, scores: Tensor) -> Tensor:
        peaks = scores.new_full((self._ptr.shape[0] - 1, scores.shape[1]), -math.inf)
        targets = self._ends["target"][:, None].expand_as(scores)
        return peaks.scatter_reduce(0, targets, scores, "amax")[:-1]

    def _by_source(self) -> Csr:
        if self._csc is None:
            self._csc = to_csr(self._ends["source"], self._sources + 1, self._ends["target"])
        return self._csc

    def _grouped(self, side: str) -> tuple[Tensor, Tensor | None]:
        """The offsets and the order that group the positions by that side."""
        if side == "target":
            return self._ptr, None
        return self._by_source().ptr, self._by_source().order
