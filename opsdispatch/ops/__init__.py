"""The public functions: argument checks, autograd and registration with torch."""

from opsdispatch.ops.matmul import segment_matmul, typed_matmul
from opsdispatch.ops.segments import Segments

__all__ = ["Segments", "segment_matmul", "typed_matmul"]
