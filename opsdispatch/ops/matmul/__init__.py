"""The ragged and grouped matrix products."""

from opsdispatch.ops.matmul.functions import segment_matmul, typed_matmul
from opsdispatch.ops.matmul.grouped_function import grouped_matmul

__all__ = ["grouped_matmul", "segment_matmul", "typed_matmul"]
