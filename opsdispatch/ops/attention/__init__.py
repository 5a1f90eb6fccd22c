"""Attention over a graph's edges."""

from opsdispatch.ops.attention.functions import edge_attention, edge_softmax

__all__ = ["edge_attention", "edge_softmax"]
