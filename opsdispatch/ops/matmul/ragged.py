"""The ragged product and the ragged outer product, each the other's derivative."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.core.arguments import require_like, require_values
from opsdispatch.core.operator import Args, Needs, add_terms
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import launch, on_tensors, show
from opsdispatch.core.settings import bounds_mode, precision_flags
from opsdispatch.dispatch import select
from opsdispatch.plans.checks import require_plan_tensors


class Names(NamedTuple):
    """What the caller calls itself and the operands, for its errors."""

    function: str
    inputs: str = "inputs"
    other: str = "other"


def check_operands(names: Names, inputs: Tensor, other: Tensor, bias: Tensor | None) -> None:
    function, shape, weights = names.function, inputs.shape, other.shape
    if len(shape) != 2:
        raise ValueError(f"{function}: {names.inputs} must be [rows, K], got {list(shape)}")
    if len(weights) != 3 or weights[1] != shape[1]:
        raise ValueError(
            f"{function}: {names.other} must be [segments, {shape[1]}, N] to match {names.inputs} "
            f"{list(shape)}, got {list(weights)}"
        )
    require_values(function, names.inputs, inputs)
    require_like(function, names.other, other, inputs, names.inputs)
    if bias is not None:
        if bias.shape != (weights[0], weights[2]):
            raise ValueError(
                f"{function}: bias must be {[weights[0], weights[2]]} to match {names.other} "
                f"{list(weights)}, got {list(bias.shape)}"
            )
        require_like(function, "bias", bias, inputs, names.inputs)


def check_plan(
    names: Names, ptr: Tensor | None, order: Tensor | None, rows: int, segments: int
) -> None:
    if ptr is not None and ptr.shape[0] != segments + 1:
        raise ValueError(
            f"{names.function}: {names.other} has {segments} matrices, so ptr must have "
            f"{segments + 1} entries, got {ptr.shape[0]}"
        )
    if order is not None and order.shape[0] != rows:
        raise ValueError(
            f"{names.function}: {names.inputs} has {rows} rows, so type_vec must have {rows} "
            f"entries, got {order.shape[0]}"
        )


def _flags(inputs: Tensor, has_bias: bool, order: Tensor | None) -> tuple[str, ...]:
    return precision_flags(inputs) + ("order",) * (order is not None) + ("bias",) * has_bias


def _fill_leftover(out: Tensor, ptr: Tensor, order: Tensor | None, value: float) -> None:
    rows = out.shape[0]
    if out.is_cpu:
        if (grouped := int(ptr[-1])) < rows:
            out[slice(grouped, None) if order is None else order[grouped:]] = value
        return
    leftover = torch.arange(rows, device=out.device) >= ptr[-1]
    if order is not None:
        leftover = torch.empty_like(leftover).scatter_(0, order, leftover)
    out.masked_fill_(leftover[:, None], value)


def _product_shape(inputs: Tensor, other: Tensor, *_: Any) -> Tensor:
    return inputs.new_empty((inputs.shape[0], other.shape[2]))


def _product(
    has_spare_rows: bool,
    inputs: Tensor,
    other: Tensor,
    bias: Tensor | None,
    ptr: Tensor,
    order: Tensor | None,
    backend: str,
) -> Tensor:
    # A traced program comes without the checks of the public functions.
    check_operands(Names("segment_matmul"), inputs, other, bias)
    rows, (segments, k, n) = inputs.shape[0], other.shape
    check_plan(Names("segment_matmul"), ptr, order, rows, segments)
    require_plan_tensors(inputs, ptr, order)
    flags = _flags(inputs, bias is not None, order)
    if not other.is_contiguous() and other.mT.is_contiguous():
        flags += ("transposed",)
    else:
        other = other.contiguous()
    flags += ("zero_leftover",) * (bounds_mode() == "warn") + ("spare",) * has_spare_rows
    choice = show(select(backend, "segment_matmul", inputs, k, n, rows, segments, flags))
    out = _product_shape(inputs, other)
    if rows and n:
        bias = None if bias is None else bias.contiguous()
        launch(choice, out, inputs.contiguous(), ptr, order, other, bias)
        if not (choice.fills_leftover or has_spare_rows):
            on_tensors(_fill_leftover, out, ptr, order, choice.problem.leftover)
    return out


def _outer_shapes(
    inputs: Tensor, grads: Tensor, ptr: Tensor, order: Tensor | None, with_sums: bool, backend: str
) -> tuple[Tensor, Tensor]:
    segments, k, n = ptr.shape[0] - 1, inputs.shape[1], grads.shape[1]
    return inputs.new_empty(segments, k, n), inputs.new_empty(segments, n if with_sums else 0)


def _outer(
    inputs: Tensor, grads: Tensor, ptr: Tensor, order: Tensor | None, with_sums: bool, backend: str
) -> tuple[Tensor, Tensor]:
    require_plan_tensors(inputs, ptr, order)
    require_like("segment_outer", "grads", grads, inputs)
    out, sums = _outer_shapes(inputs, grads, ptr, order, with_sums, backend)
    rows, (segments, k, n) = inputs.shape[0], out.shape
    flags = _flags(inputs, with_sums, order)
    choice = show(select(backend, "segment_outer", inputs, k, n, rows, segments, flags))
    if out.numel() or sums.numel():
        wanted = sums if with_sums else None
        launch(choice, out, wanted, inputs.contiguous(), grads.contiguous(), ptr, order)
    return out, sums


class _ProductDerivatives:
    is_recordable = True

    def __init__(self, has_spare_rows: bool) -> None:
        self._has_spare_rows = has_spare_rows

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return [2] + [operand for operand in (0, 1) if not needs_grad[1 - operand]]

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        inputs, other, _, ptr, order, backend = args
        for_inputs, for_other, for_bias = needs_grad[:3]
        grad = grad.contiguous()  # once, for both kernels
        d_inputs = d_other = d_bias = None
        if for_inputs:
            multiply = spare_product if self._has_spare_rows else product
            d_inputs = multiply(grad, other.mH, None, ptr, order, backend)
        if for_other or for_bias:
            left = inputs.conj() if for_other else grad[:, :0]
            d_other, d_bias = outer(left, grad, ptr, order, for_bias, backend)
        return d_inputs, d_other if for_other else None, d_bias if for_bias else None

    def jvp(self, args: Args, d_inputs: Any, d_other: Any, d_bias: Any, *_: None) -> Any:
        inputs, other, _bias, *plan = args
        if d_other is None:
            if d_inputs is None:
                return product(inputs[:, :0], other[:, :0], d_bias, *plan)
            return product(d_inputs, other, d_bias, *plan)
        by_inputs = None if d_inputs is None else product(d_inputs, other, None, *plan)
        return add_terms(by_inputs, product(inputs, d_other, d_bias, *plan))


class _OuterDerivatives:
    is_recordable = True

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, d_out: Any, d_sums: Any) -> Args:
        inputs, grads, ptr, order, with_sums, backend = args
        plan = ptr, order, backend
        d_inputs = d_grads = None
        if needs_grad[0] and d_out is not None:
            d_inputs = product(grads.conj(), d_out.mT, None, *plan)
        if needs_grad[1]:
            if d_out is None:
                inputs, d_out = inputs[:, :0], grads.new_empty(ptr.shape[0] - 1, 0, grads.shape[1])
            d_grads = product(inputs.conj(), d_out, d_sums if with_sums else None, *plan)
        return d_inputs, d_grads

    def jvp(self, args: Args, d_inputs: Any, d_grads: Any, *_: None) -> Any:
        inputs, grads, ptr, order, with_sums, backend = args
        d_out = None
        if d_inputs is not None:
            d_out, _sums = outer(d_inputs, grads, ptr, order, False, backend)
        if d_grads is None:
            return d_out, grads.new_zeros(ptr.shape[0] - 1, grads.shape[1] if with_sums else 0)
        by_grads, d_sums = outer(inputs, d_grads, ptr, order, with_sums, backend)
        return add_terms(d_out, by_grads), d_sums


def _define_product(name: str, has_spare_rows: bool) -> Primitive:
    return Primitive(
        f"{name}(Tensor inputs, Tensor other, Tensor? bias, Tensor ptr, Tensor? order, str backend)"
        " -> Tensor",
        partial(_product, has_spare_rows),
        _product_shape,
        _ProductDerivatives(has_spare_rows),
        flops=lambda inputs, other, *_: 2 * inputs.numel() * other.shape[2],
    )


product = _define_product("product", has_spare_rows=False)
# For a buffer with room to spare: nobody reads the rows past `ptr[-1]`, so they stay unwritten.
spare_product = _define_product("spare_product", has_spare_rows=True)
outer = Primitive(
    "outer(Tensor inputs, Tensor grads, Tensor ptr, Tensor? order, bool with_sums, str backend)"
    " -> (Tensor, Tensor)",
    _outer,
    _outer_shapes,
    _OuterDerivatives(),
    flops=lambda inputs, grads, *_: 2 * inputs.numel() * grads.shape[1],
)
