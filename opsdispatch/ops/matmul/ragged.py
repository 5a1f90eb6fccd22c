"""The ragged product and the ragged outer product, each the other's derivative."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.core.arguments import require_like, require_values
from opsdispatch.core.operator import Args, Needs, add_terms, define, is_recording
from opsdispatch.dispatch import record, select
from opsdispatch.plans import bounds
from opsdispatch.plans.checks import require_plan_tensors


def check_operands(function: str, inputs: Tensor, other: Tensor, bias: Tensor | None) -> None:
    shape, weights = inputs.shape, other.shape
    if len(shape) != 2:
        raise ValueError(f"{function}: inputs must be [rows, K], got {list(shape)}")
    if len(weights) != 3 or weights[1] != shape[1]:
        raise ValueError(
            f"{function}: other must be [segments, {shape[1]}, N] to match inputs "
            f"{list(shape)}, got {list(weights)}"
        )
    require_values(function, "inputs", inputs)
    require_like(function, "other", other, inputs)
    if bias is not None:
        if bias.shape != (weights[0], weights[2]):
            raise ValueError(
                f"{function}: bias must be {[weights[0], weights[2]]} to match other "
                f"{list(weights)}, got {list(bias.shape)}"
            )
        require_like(function, "bias", bias, inputs)


def check_plan(
    function: str, ptr: Tensor | None, order: Tensor | None, rows: int, segments: int
) -> None:
    if ptr is not None and ptr.shape[0] != segments + 1:
        raise ValueError(
            f"{function}: other has {segments} matrices, so ptr must have {segments + 1} entries, "
            f"got {ptr.shape[0]}"
        )
    if order is not None and order.shape[0] != rows:
        raise ValueError(
            f"{function}: inputs has {rows} rows, so type_vec must have {rows} entries, "
            f"got {order.shape[0]}"
        )


def precision() -> str:
    """`torch.backends.cuda.matmul.fp32_precision`. The older getters raise once that is set."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul")


def precision_flags(inputs: Tensor) -> tuple[str, ...]:
    allowed = inputs.dtype == torch.float32 and inputs.is_cuda and precision() == "tf32"
    return ("tf32",) if allowed else ()


def outer_flags(inputs: Tensor, bias: bool, ordered: bool) -> tuple[str, ...]:
    return precision_flags(inputs) + ("order",) * ordered + ("bias",) * bias


def matmul_flags(inputs: Tensor, other: Tensor, bias: bool, ordered: bool) -> tuple[str, ...]:
    """`other` or its transpose must be contiguous."""
    flags = outer_flags(inputs, bias, ordered)
    if not other.is_contiguous():
        flags += ("transposed",)
    return (*flags, "zero_leftover") if bounds.mode() == "warn" else flags


def fill_leftover(out: Tensor, ptr: Tensor, order: Tensor | None, value: float) -> None:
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


def guard_product(
    inputs: Tensor, other: Tensor, bias: Tensor | None, ptr: Tensor, order: Tensor | None, _: str
) -> None:
    check_operands("segment_matmul", inputs, other, bias)
    check_plan("segment_matmul", ptr, order, inputs.shape[0], other.shape[0])


def run_product(
    inputs: Tensor,
    other: Tensor,
    bias: Tensor | None,
    ptr: Tensor,
    order: Tensor | None,
    backend: str,
) -> Tensor:
    rows, (segments, k, n) = inputs.shape[0], other.shape
    require_plan_tensors(inputs, ptr, order)
    if not (other.is_contiguous() or other.mT.is_contiguous()):
        other = other.contiguous()
    flags = matmul_flags(inputs, other, bias is not None, order is not None)
    choice = record(select(backend, "segment_matmul", inputs, k, n, rows, segments, flags))
    out = inputs.new_empty(rows, n)
    if rows and n:
        bias = None if bias is None else bias.contiguous()
        choice.run(out, inputs.contiguous(), ptr, order, other, bias)
        if not choice.fills_leftover:
            fill_leftover(out, ptr, order, choice.problem.leftover)
    return out


def _outer_shapes(
    inputs: Tensor, grads: Tensor, ptr: Tensor, order: Tensor | None, with_sums: bool, backend: str
) -> tuple[Tensor, Tensor]:
    segments, k, n = ptr.shape[0] - 1, inputs.shape[1], grads.shape[1]
    return inputs.new_empty(segments, k, n), inputs.new_empty(segments, n if with_sums else 0)


def run_outer(
    inputs: Tensor, grads: Tensor, ptr: Tensor, order: Tensor | None, with_sums: bool, backend: str
) -> tuple[Tensor, Tensor]:
    require_plan_tensors(inputs, ptr, order)
    out, sums = _outer_shapes(inputs, grads, ptr, order, with_sums, backend)
    rows, (segments, k, n) = inputs.shape[0], out.shape
    flags = outer_flags(inputs, with_sums, order is not None)
    choice = record(select(backend, "segment_outer", inputs, k, n, rows, segments, flags))
    if out.numel() or sums.numel():
        wanted = sums if with_sums else None
        choice.run(out, wanted, inputs.contiguous(), grads.contiguous(), ptr, order)
    return out, sums


class _ProductDerivatives:
    def unused(self, needs_grad: Needs) -> list[int]:
        return [2] + [operand for operand in (0, 1) if not needs_grad[1 - operand]]

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        inputs, other, _, ptr, order, backend = args
        for_inputs, for_other, for_bias = needs_grad[:3]
        grad = grad.contiguous()  # once, for both kernels
        d_inputs = d_other = d_bias = None
        if for_inputs:
            d_inputs = product(grad, other.mH, None, ptr, order, backend)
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
    def unused(self, needs_grad: Needs) -> list[int]:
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


PRODUCT_DERIVATIVES = _ProductDerivatives()

product = define(
    "product(Tensor inputs, Tensor other, Tensor? bias, Tensor ptr, Tensor? order, str backend)"
    " -> Tensor",
    run_product,
    _product_shape,
    PRODUCT_DERIVATIVES,
    guard=guard_product,
)
outer = define(
    "outer(Tensor inputs, Tensor grads, Tensor ptr, Tensor? order, bool with_sums, str backend)"
    " -> (Tensor, Tensor)",
    run_outer,
    _outer_shapes,
    _OuterDerivatives(),
)


def checked_product(
    inputs: Tensor, other: Tensor, ptr: Tensor, order: Tensor | None, backend: str
) -> Tensor:
    """For a caller that has a sound plan, but operands that nobody has checked."""
    args = inputs, other, None, ptr, order, backend
    if not is_recording():
        guard_product(*args)
    out: Tensor = product(*args)
    return out
