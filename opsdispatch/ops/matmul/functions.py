"""`segment_matmul` and `typed_matmul`."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.modes import is_tracing
from opsdispatch.core import arguments
from opsdispatch.core.arguments import Integers, autocast_option
from opsdispatch.core.operator import library
from opsdispatch.core.prepared import Prepared
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.matmul.ragged import Names, check_operands, check_plan, product
from opsdispatch.plans.bounds import begin_call
from opsdispatch.plans.checks import group_by_key, on_device
from opsdispatch.plans.segments import Segments, safe_ptr, unpack_ptr

_SEGMENT_MATMUL, _TYPED_MATMUL = Names("segment_matmul"), Names("typed_matmul")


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
    options = _SEGMENT_MATMUL, requested_backend(backend), autocast_option(inputs), False
    begin_call()
    offsets, end = unpack_ptr("segment_matmul", ptr)
    out: Tensor = _multiply(options, [inputs, other, bias, offsets, end, None, None])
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
    return multiply_by_type(_TYPED_MATMUL, inputs, type_vec, other, bias, backend)


def multiply_by_type(
    names: Names,
    inputs: Tensor,
    type_vec: Integers | Segments,
    other: Tensor,
    bias: Tensor | None,
    backend: str | None = None,
    keeps_dtype: bool = False,
) -> Tensor:
    """`typed_matmul` for a layer. With `keeps_dtype`, autocast's result is converted back."""
    options = names, requested_backend(backend), autocast_option(inputs), keeps_dtype
    begin_call()
    plan: tuple[Any, ...]
    if isinstance(type_vec, Tensor):
        plan = None, None, None, type_vec
    elif not isinstance(type_vec, Segments):
        plan = None, None, None, arguments.integer_vector(names.function, "type_vec", type_vec)
    elif type_vec._order is None:
        plan = *unpack_ptr(names.function, type_vec), None, None
    else:
        ptr, order = type_vec._with_order(names.function)
        plan = ptr, None, order, None
    out: Tensor = _multiply(options, [inputs, other, bias, *plan])
    return out


def _checked_product(
    names: Names,
    backend: str,
    cast: torch.dtype | None,
    keeps_dtype: bool,
    inputs: Tensor,
    other: Tensor,
    bias: Tensor | None,
    ptr: Tensor | None,
    end: int | None,
    order: Tensor | None,
    types: Tensor | None,
) -> Tensor:
    """The plan comes as unchecked `types`, as a checked `ptr` and `order`, or as `unpack_ptr`'s."""
    function, checks = names.function, not is_tracing()  # a trace leaves that to the operator
    arguments.require_tensor(function, names.inputs, inputs)
    arguments.require_tensor(function, names.other, other)
    if bias is not None:
        arguments.require_tensor(function, "bias", bias)
        bias = arguments.autocast(bias, cast)
    dtype, device = inputs.dtype, inputs.device
    inputs, other = arguments.autocast(inputs, cast), arguments.autocast(other, cast)
    if checks:
        check_operands(names, inputs, other, bias)
    rows, segments = inputs.shape[0], other.shape[0]
    if types is not None:
        arguments.integer_vector(function, "type_vec", types)
        arguments.require_reachable(function, "type_vec", types, device)
        if checks:
            check_plan(names, None, types, rows, segments)
        ptr, order = group_by_key(types, segments, f"{function}:type_vec")
    if order is None:
        ptr = safe_ptr(function, ptr, end, inputs, rows)
    else:
        assert ptr is not None
        arguments.require_reachable(function, "type_vec", ptr, device)
        ptr, order = on_device(ptr, device), on_device(order, device)
    if checks:
        check_plan(names, ptr, order, rows, segments)
    out: Tensor = product(inputs, other, bias, ptr, order, backend)
    return out.to(dtype) if keeps_dtype and cast is not None else out


_multiply = Prepared("product", _checked_product)

# For TorchScript, which cannot compile the function itself.
library.define("typed_matmul(Tensor inputs, Tensor type_vec, Tensor other, Tensor? bias) -> Tensor")
library.impl("typed_matmul", typed_matmul, "CompositeImplicitAutograd")
