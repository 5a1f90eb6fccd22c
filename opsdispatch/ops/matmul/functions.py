"""`segment_matmul` and `typed_matmul`."""

from torch import Tensor
from torch.jit._trace import is_tracing

from opsdispatch.core import arguments
from opsdispatch.core.arguments import Integers
from opsdispatch.core.operator import library
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.matmul import direct
from opsdispatch.ops.matmul.ragged import check_operands, check_plan, product
from opsdispatch.plans.checks import group_by_key, is_plain_vector, on_device
from opsdispatch.plans.segments import Segments, read_ptr, safe_ptr


def segment_matmul(
    inputs: Tensor,
    ptr: Integers | Segments | None,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Multiplies each run of rows by its own matrix.

    `out[ptr[s]:ptr[s + 1]] = inputs[ptr[s]:ptr[s + 1]] @ other[s] + bias[s]`

    Args:
        inputs: `[M, K]`.
        ptr: `S + 1` offsets that rise from 0 to M, or a `Segments`; None for one segment.
        other: `[S, K, N]`.
        bias: `[S, N]`.
        backend: as OPSDISPATCH_BACKEND, which it overrides.
    """
    request = requested_backend(backend)
    if known := direct.find("segment_matmul", inputs, other, bias, False, request):
        rows, segments, device = fit = inputs.shape[0], known.segments, known.device
        if type(ptr) is Segments:
            if ptr._order is None and (ptr._fits == fit or ptr._learns_that_it_fits(fit)):
                return known.apply(inputs, other, bias, ptr._ptr, None)
        elif is_plain_vector(ptr, segments + 1, device):
            return known.apply(inputs, other, bias, known.checked(ptr, rows), None)
    inputs, other, bias = _operands("segment_matmul", inputs, other, bias)
    rows = inputs.shape[0]
    offsets = read_ptr("segment_matmul", ptr, inputs, rows)
    if not is_tracing():
        check_plan("segment_matmul", offsets, None, rows, other.shape[0])
    offsets = safe_ptr("segment_matmul:ptr", ptr, offsets, inputs, rows)
    if known and is_plain_vector(offsets, known.segments + 1, known.device):
        return known.apply(inputs, other, bias, offsets, None)
    out: Tensor = product(inputs, other, bias, offsets, None, request)
    return out


def typed_matmul(
    inputs: Tensor,
    type_vec: Integers | Segments,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Multiplies each row by the matrix of its type. The rows may come in any order.

    `out[i] = inputs[i] @ other[type_vec[i]] + bias[type_vec[i]]`

    Args:
        inputs: `[M, K]`.
        type_vec: M types from 0 to `S - 1`, or a `Segments`.
        other: `[S, K, N]`.
        bias: `[S, N]`.
        backend: as OPSDISPATCH_BACKEND, which it overrides.
    """
    request = requested_backend(backend)
    ordered = type(type_vec) is not Segments or type_vec._order is not None
    if known := direct.find("typed_matmul", inputs, other, bias, ordered, request):
        rows, _, device = fit = inputs.shape[0], known.segments, known.device
        if type(type_vec) is Segments:
            if type_vec._fits == fit or type_vec._learns_that_it_fits(fit):
                return known.apply(inputs, other, bias, type_vec._ptr, type_vec._order)
        elif is_plain_vector(type_vec, rows, device):
            return known.apply(inputs, other, bias, *known.grouped(type_vec, rows))
    inputs, other, bias = _operands("typed_matmul", inputs, other, bias)
    ptr, order = _plan_of_types(type_vec, inputs, other.shape[0])
    out: Tensor = product(inputs, other, bias, ptr, order, request)
    return out


def _operands(
    function: str, inputs: Tensor, other: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    arguments.begin_call()
    arguments.require_tensor(function, "inputs", inputs)
    arguments.require_tensor(function, "other", other)
    if bias is not None:
        arguments.require_tensor(function, "bias", bias)
    if (dtype := arguments.autocast_dtype(inputs)) is not None:
        inputs, other = arguments.autocast(inputs, dtype), arguments.autocast(other, dtype)
        bias = None if bias is None else arguments.autocast(bias, dtype)
    if not is_tracing():  # there, sizes are tensors and the operator does the checking
        check_operands(function, inputs, other, bias)
    return inputs, other, bias


def _plan_of_types(
    type_vec: Integers | Segments, inputs: Tensor, types: int
) -> tuple[Tensor, Tensor | None]:
    rows, device = inputs.shape[0], inputs.device
    if isinstance(type_vec, Segments):
        ptr, order = type_vec._ptr, type_vec._order
        arguments.require_reachable("typed_matmul", "type_vec", ptr, device)
        if not is_tracing():
            check_plan("typed_matmul", ptr, order, rows, types)
        if order is None:
            return safe_ptr("typed_matmul:ptr", type_vec, ptr, inputs, rows), None
    else:
        keys = arguments.integer_vector("typed_matmul", "type_vec", type_vec)
        arguments.require_reachable("typed_matmul", "type_vec", keys, device)
        if not is_tracing():
            check_plan("typed_matmul", None, keys, rows, types)
        ptr, order = group_by_key(keys, types, "typed_matmul:type_vec")
    return on_device(ptr, device), on_device(order, device)


# For TorchScript, which cannot compile the function itself.
library.define("typed_matmul(Tensor inputs, Tensor type_vec, Tensor other, Tensor? bias) -> Tensor")
library.impl("typed_matmul", typed_matmul, "CompositeImplicitAutograd")
