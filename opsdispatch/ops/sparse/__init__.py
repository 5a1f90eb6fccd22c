"""Sums and dot products of gathered rows: SpMM and SDDMM."""

from opsdispatch.ops.sparse.edge_dot import edge_dot
from opsdispatch.ops.sparse.edge_sum import edge_sum
from opsdispatch.ops.sparse.functions import segment_sum

__all__ = ["edge_dot", "edge_sum", "segment_sum"]
