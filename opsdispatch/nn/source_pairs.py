"""Attention whose keys and values have a row for each pair of an edge type and a source.

Such a layer plans the reversed graph. So the plan's "targets" are the nodes that send, and its view
by "source" is the one by the nodes that attend.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.ops.attention.composed import AttentionPlan, Span
from opsdispatch.ops.attention.typed import TypedAttention, draw_seed, typed_attention
from opsdispatch.ops.sparse.fixed import CsrMatrix, spmm
from opsdispatch.plans.checks import one_segment
from opsdispatch.plans.graph import GraphPlan
from opsdispatch.reference.attention import Form, Operands


def attention_plan(plan: GraphPlan) -> AttentionPlan:
    """Its edges are the plan's sorted ones."""

    def build() -> AttentionPlan:
        ptr, index, _, *back = plan.pairs_to_sources()
        one_type = one_segment(plan.sources, ptr)
        return AttentionPlan(ptr, index, plan.by_source().order, one_type, *back)  # type: ignore[arg-type]

    found: AttentionPlan = plan.view("attention", build)
    return found


class Receivers(NamedTuple):
    """The nodes that have an edge to attend over, in order, and a plan with only their rows."""

    nodes: Tensor
    plan: AttentionPlan


def few_receivers(plan: GraphPlan) -> Receivers | None:
    """None unless they are at most half of all nodes. Counting them waits for a GPU once a plan."""

    def build() -> Receivers | None:
        whole = attention_plan(plan)
        has_edges = whole.ptr.diff() > 0
        nodes = has_edges.nonzero().squeeze(1)
        if 2 * nodes.shape[0] > plan.sources:
            return None
        ptr = torch.cat([whole.ptr.index_select(0, nodes), whole.ptr[-1:]])
        places = has_edges.cumsum(0, dtype=whole.back_index.dtype).sub_(1)
        back_index = places.index_select(0, whole.back_index)
        one_type = one_segment(len(nodes), ptr)
        return Receivers(nodes, whole._replace(ptr=ptr, type_ptr=one_type, back_index=back_index))

    found: Receivers | None = plan.view("receivers", build)
    return found


class SourcePairs(NamedTuple):
    """What a program needs of such a plan."""

    type_ptr: Tensor
    unit_ptr: Tensor
    pair_source: Tensor
    source_ptr: Tensor
    source_pairs: Tensor
    seed: Tensor | None
    edges: int
    attention: AttentionPlan

    @staticmethod
    def of(operands: Sequence[Any]) -> "SourcePairs":
        fields: list[Any] = [*operands[:7], AttentionPlan(*operands[7:])]
        return SourcePairs(*fields)

    def copy_sources(self, x: Tensor, backend: str) -> Tensor:
        """For each pair, its source's row."""
        back = CsrMatrix(self.source_ptr, self.source_pairs)
        return spmm(x, CsrMatrix(self.unit_ptr, self.pair_source), back, backend)

    def attend(self, form: Form, term: Operands, leaves_out: bool, backend: str) -> Tensor:
        """Each node attends over its edges of all types."""
        rest = [Span(0, 0, 0, self.edges)], self.attention, self.seed, leaves_out, backend
        return typed_attention(TypedAttention(form, [term], *rest))[0]


def operands(plan: GraphPlan, drops: bool, receivers: Receivers | None = None) -> list[Any]:
    """For `SourcePairs.of`. With `receivers`, only they attend."""
    pairs, rows = plan.pairs, attention_plan(plan) if receivers is None else receivers.plan
    by_pair = (
        pairs.type_ptr,
        pairs.unit_ptr,
        pairs.pair_target,
        pairs.target_ptr,
        pairs.target_pairs,
    )
    seed = draw_seed(pairs.type_ptr.device) if drops else None
    return [*by_pair, seed, pairs.edge_order.shape[0], *rows]
