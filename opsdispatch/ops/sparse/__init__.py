"""Sums and dot products of gathered rows: SpMM and SDDMM."""

from opsdispatch.ops.sparse.functions import segment_sum

__all__ = ["segment_sum"]
