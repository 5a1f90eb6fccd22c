"""Each family's public functions, primitives and derivatives."""

import sys

from opsdispatch.ops import matmul, sparse
from opsdispatch.ops.attention import edge_attention, edge_softmax
from opsdispatch.ops.delta import gated_delta_scan
from opsdispatch.ops.matmul import grouped_matmul, segment_matmul, typed_matmul
from opsdispatch.ops.scan import linear_scan, scan
from opsdispatch.ops.sparse import edge_dot, edge_sum, segment_sum
from opsdispatch.plans import segments, stored  # noqa: F401 (the second registers an operator)
from opsdispatch.plans.edges import Edges
from opsdispatch.plans.segments import Segments

__all__ = [
    "Edges",
    "Segments",
    "edge_attention",
    "edge_dot",
    "edge_softmax",
    "edge_sum",
    "gated_delta_scan",
    "grouped_matmul",
    "linear_scan",
    "scan",
    "segment_matmul",
    "segment_sum",
    "typed_matmul",
]

# Pickles name a function or a class by its module, and stored ones use these paths.
sys.modules[f"{__name__}.grouped"] = matmul
sys.modules[f"{__name__}.scans"] = sys.modules[f"{__name__}.scan"]
sys.modules[f"{__name__}.segment_sum"] = sparse
sys.modules[f"{__name__}.segments"] = segments
