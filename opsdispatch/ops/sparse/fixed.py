"""SpMM by a sparse matrix that has no gradient of its own, such as a graph's sum or mean.

Its derivative is the same product by the transposed matrix, which the plan holds ready.
"""

from typing import Any, NamedTuple

from torch import Tensor

from opsdispatch.core.buffers import require_real
from opsdispatch.core.operator import Args, Needs
from opsdispatch.core.primitive import Primitive
from opsdispatch.ops.sparse.products import run_spmm, weighted_sum
from opsdispatch.plans.pattern import CsrPattern


class CsrMatrix(NamedTuple):
    ptr: Tensor
    index: Tensor  # type: ignore[assignment]
    values: Tensor | None = None
    """A column in `sum_dtype`, or None for ones."""


def spmm(
    inputs: Tensor,
    matrix: CsrMatrix,
    transposed: CsrMatrix | None,
    backend: str,
    *,
    spare_inputs: bool = False,
    spare_outputs: bool = False,
) -> Tensor:
    """`matrix @ inputs`. Without `transposed`, a backward pass has to sort the entries itself.

    The flags say that the inputs or the outputs have spare rows at their end, which nobody reads.
    """
    options = inputs.shape[0], spare_inputs, spare_outputs, backend
    out: Tensor = _spmm(inputs, *options, *matrix, *transposed or (None, None, None))
    return out


def _body(inputs: Tensor, rows: int, _: bool, spare: bool, backend: str, *matrix: Any) -> Tensor:
    ptr, index, values = matrix[:3]
    return run_spmm(inputs, ptr, index, values, None, spare, backend)


class _Derivatives:
    is_recordable = True

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return [0]

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        _, rows, spare_inputs, spare_outputs, backend = args[:5]
        matrix, transposed = CsrMatrix(*args[5:8]), CsrMatrix(*args[8:])
        if args[8] is None:
            require_real(grad)
            pattern, values = CsrPattern(matrix.ptr, matrix.index).transposed(rows, matrix.values)
            return [weighted_sum(grad, values, pattern, backend)]
        spare = {"spare_inputs": spare_outputs, "spare_outputs": spare_inputs}
        return [spmm(grad, transposed, matrix, backend, **spare)]

    def jvp(self, args: Args, d_inputs: Tensor, *_: None) -> Any:
        return _spmm(d_inputs, *args[1:])


_spmm = Primitive(
    "spmm(Tensor inputs, SymInt rows, bool spare_inputs, bool spare_outputs, str backend, "
    "Tensor ptr, Tensor index, Tensor? values, Tensor? back_ptr, Tensor? back_index, "
    "Tensor? back_values) -> Tensor",
    _body,
    lambda inputs, *args: inputs.new_empty((args[4].shape[0] - 1, inputs.shape[1])),
    _Derivatives(),
)
