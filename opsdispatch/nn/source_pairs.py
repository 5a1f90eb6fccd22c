"""Attention whose keys and values have a row for each pair of an edge type and a source.

Such a layer plans the reversed graph. So the plan's "targets" are the nodes that send, and its view
by "source" is the one by the nodes that attend.
"""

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


def attend(plan: GraphPlan, form: Form, term: Operands, backend: str) -> Tensor:
    """Each node attends over its edges of all types."""
    seed = draw_seed(term.value.device) if form.dropout else None
    spans, leaves_out = [Span(0, 0, 0, plan.pairs.edge_order.shape[0])], plan.counts is not None
    call = TypedAttention(form, [term], spans, attention_plan(plan), seed, leaves_out, backend)
    return typed_attention(call)[0]
