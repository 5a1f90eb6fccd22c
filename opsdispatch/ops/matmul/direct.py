"""The ragged product in plain eager code, where a small call is bound by the host.

The operands' checks and the choice of kernels depend only on a few traits, so they are done once
for each set of those. Whatever is not plain takes the operator in `products.py`.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opsdispatch.allocation import allocator
from opsdispatch.core.operator import Function, is_plain, is_undisturbed
from opsdispatch.core.saved import Form, require_unchanged
from opsdispatch.dispatch import Choice, record, selector
from opsdispatch.dispatch.request import AUTO
from opsdispatch.ops.matmul import ragged as products
from opsdispatch.plans import bounds
from opsdispatch.plugin import Run

_remembered = selector.Memo()
_is_autocasting = torch._C._is_any_autocast_enabled
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def find(
    function: str, inputs: Any, other: Any, bias: Any, ordered: bool, request: str
) -> "Product | None":
    """The product for these operands; None if the call is not plain. Raises if they are bad."""
    if not (is_undisturbed() and is_plain(inputs) and is_plain(other)) or _is_autocasting():
        return None
    if bias is None:
        of_bias = None
    elif is_plain(bias):
        of_bias = bias.dtype, bias.device, bias.shape, bias.is_contiguous()
    else:
        return None
    shape = inputs.shape
    if len(shape) != 2:
        return None
    request = request or selector.default_request()
    traits = (
        inputs.dtype,
        inputs.device,
        shape[0].bit_length(),
        shape[1],
        other.dtype,
        other.device,
        other.shape,
        other.stride(),
        of_bias,
        ordered,
        request,
        bounds.mode(),
        products.precision(),
    )
    bounds.report_pending()
    try:
        found: Product | None = _remembered[traits]
        return found
    except KeyError:
        pass
    products.check_operands(function, inputs, other, bias)
    is_dense = (other.is_contiguous() or other.mT.is_contiguous()) and (not of_bias or of_bias[3])
    takes = is_dense and inputs.is_floating_point() and inputs.numel() and other.numel()
    found = Product(inputs, other, bias, ordered, request) if takes else None
    _remembered.keep(traits, found)
    return found


class Product:
    """The kernels for one set of traits, each chosen when it is first needed."""

    def __init__(
        self, inputs: Tensor, other: Tensor, bias: Tensor | None, ordered: bool, request: str
    ) -> None:
        self.segments, self.k, self.n = self._shape = other.shape
        self.device, self.request, self.precision = inputs.device, request, products.precision()
        self._strides, self.has_bias = other.stride(), bias is not None
        self._like, self._rows = inputs.new_empty(0), inputs.shape[0]
        self._dtype, self._allocate = inputs.dtype, allocator(inputs.device)
        self._flags = products.matmul_flags(inputs, other, self.has_bias, ordered)
        self._back_flags = products.matmul_flags(inputs, other.mT, False, ordered)
        self._outer_flags = products.outer_flags(inputs, self.has_bias, ordered)

    def _select(self, op: str, k: int, n: int, flags: tuple[str, ...]) -> Choice:
        return selector.select(self.request, op, self._like, k, n, self._rows, self.segments, flags)

    def _select_for_plan(self, op: str, rows: int) -> Run:
        return selector.select(AUTO, op, self._like.long(), 0, 0, rows, self.segments).run

    @cached_property
    def _check_ptr(self) -> Run:
        return self._select_for_plan("check_ptr", 0)

    @cached_property
    def _group_by_key(self) -> Run:
        return self._select_for_plan("group_by_key", self._rows)

    @cached_property
    def forward(self) -> Choice:
        return self._select("segment_matmul", self.k, self.n, self._flags)

    @cached_property
    def for_inputs(self) -> Choice:
        return self._select("segment_matmul", self.n, self.k, self._back_flags)

    @cached_property
    def _for_other(self) -> Choice:
        return self._select("segment_outer", self.k, self.n, self._outer_flags)

    def checked(self, ptr: Any, rows: int) -> Tensor:
        out = self._allocate((self.segments + 1,), (1,), torch.int64)
        bounds.run_checked(self._check_ptr, "segment_matmul:ptr", out, ptr, rows)
        return out

    def grouped(self, types: Any, rows: int) -> tuple[Tensor, Tensor]:
        ptr = self._allocate((self.segments + 1,), (1,), torch.int64)
        order = self._allocate((rows,), (1,), torch.int64)
        bounds.run_checked(self._group_by_key, "typed_matmul:type_vec", ptr, order, types)
        return ptr, order

    def apply(
        self, inputs: Tensor, other: Tensor, bias: Tensor | None, ptr: Tensor, order: Tensor | None
    ) -> Tensor:
        """The plan must be sound, and fit the operands."""
        wanted = inputs.requires_grad or other.requires_grad
        wanted = wanted or (bias is not None and bias.requires_grad)
        if wanted and torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            out: Tensor = _record_product(inputs, other, bias, (self, ptr, order))
            return out
        return self.multiply(self.forward, inputs, other, bias, ptr, order)

    def multiply(
        self,
        choice: Choice,
        inputs: Tensor,
        other: Tensor,
        bias: Tensor | None,
        ptr: Tensor,
        order: Tensor | None,
    ) -> Tensor:
        n = record(choice).problem.n
        out = self._allocate((inputs.shape[0], n), (n, 1), self._dtype)
        choice.run(out, inputs.contiguous(), ptr, order, other, bias)
        if not choice.fills_leftover:
            products.fill_leftover(out, ptr, order, choice.problem.leftover)
        return out

    def saved_forms(self, rows: int) -> list[Form]:
        """Of the inputs, the weights, the offsets and the order."""
        values, integers = (self._dtype, self.device), (torch.int64, self.device)
        operands = [((rows, self.k), *values), (self._shape, *values)]
        return [*operands, ((self.segments + 1,), *integers), ((rows,), *integers)]

    def still_takes(self, inputs: Tensor, other: Tensor | None, rows: int) -> bool:
        """For saved operands, whose `.data` may have been set."""
        if other is not None and not (
            self._is(other, self._shape) and other.stride() == self._strides
        ):
            return False
        return self._is(inputs, (rows, self.k))

    def _is(self, tensor: Tensor, shape: tuple[int, ...]) -> bool:
        is_alike = tensor.dtype is self._dtype and tensor.device == self.device
        return is_alike and tensor.shape == shape and is_plain(tensor)

    def outer(
        self, inputs: Tensor, grad: Tensor, ptr: Tensor, order: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the weights and the bias."""
        segments, k, n = self.segments, self.k, self.n
        d_other = self._allocate((segments, k, n), (k * n, n, 1), self._dtype)
        d_bias = self._allocate((segments, n), (n, 1), self._dtype) if self.has_bias else None
        record(self._for_other).run(d_other, d_bias, inputs.contiguous(), grad, ptr, order)
        return d_other, d_bias


class SegmentMatmul(Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, other: Tensor, bias: Tensor | None, rest: Any) -> Any:
        product, ptr, order = rest
        for_inputs, for_other, _, _ = ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            inputs if for_other else None, other if for_inputs else None, ptr, order
        )
        # A hook may put anything in the place of what is saved.
        ctx.product, ctx.is_hooked = product, _saved_tensor_hooks(True) is not None
        return product.multiply(product.forward, inputs, other, bias, ptr, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        product, needs_grad = ctx.product, ctx.needs_input_grad
        inputs, other, ptr, order = saved = ctx.saved_tensors
        rows = grad.shape[0]
        for_inputs, for_other, for_bias, _ = needs_grad
        if (
            torch.is_grad_enabled()  # this pass has derivatives too
            or not (is_undisturbed() and is_plain(grad))
            or not (for_other and for_bias == product.has_bias)
            or products.precision() != product.precision
            or ctx.is_hooked
            or not product.still_takes(inputs, other, rows)
        ):
            require_unchanged("segment_matmul", saved, product.saved_forms(rows))
            args = inputs, other, None, ptr, order, product.request
            return *products.PRODUCT_DERIVATIVES.backward(args, needs_grad, grad), None
        grad, d_inputs = grad.contiguous(), None
        if for_inputs:
            d_inputs = product.multiply(product.for_inputs, grad, other.mT, None, ptr, order)
        return d_inputs, *product.outer(inputs, grad, ptr, order), None


_record_product: Any = SegmentMatmul.apply  # type: ignore[attr-defined]
