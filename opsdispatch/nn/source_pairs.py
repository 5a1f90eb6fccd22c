"""Attention whose keys and values have a row for each pair of an edge type and a source.

Such a layer plans the reversed graph. So the plan's "targets" are the nodes that send, and its view
by "source" is the one by the nodes that attend.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opsdispatch.ops.attention.composed import AttentionPlan, Span
from opsdispatch.ops.attention.typed import TypedAttention, draw_seed, typed_attention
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


def attend(
    plan: GraphPlan, form: Form, term: Operands, backend: str, receivers: Receivers | None = None
) -> Tensor:
    """Each node attends over its edges of all types. With `receivers`, only they have a row."""
    seed = draw_seed(term.value.device) if form.dropout else None
    spans, leaves_out = [Span(0, 0, 0, plan.pairs.edge_order.shape[0])], plan.counts is not None
    rows = attention_plan(plan) if receivers is None else receivers.plan
    return typed_attention(TypedAttention(form, [term], spans, rows, seed, leaves_out, backend))[0]
