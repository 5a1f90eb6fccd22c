"""The public functions: argument checks, autograd and registration with torch."""

from opsdispatch.ops.delta import gated_delta_scan
from opsdispatch.ops.grouped import grouped_matmul
from opsdispatch.ops.matmul import segment_matmul, typed_matmul
from opsdispatch.ops.scans import linear_scan, scan
from opsdispatch.ops.segment_sum import segment_sum
from opsdispatch.ops.segments import Segments

__all__ = [
    "Segments",
    "gated_delta_scan",
    "grouped_matmul",
    "linear_scan",
    "scan",
    "segment_matmul",
    "segment_sum",
    "typed_matmul",
]
