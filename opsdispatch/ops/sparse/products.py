"""The two products of a sparse pattern, each the other's derivative.

SpMM (`weighted_sum`) multiplies a sparse matrix by dense rows. SDDMM (`gathered_dot`) is a dense
product, sampled only where that matrix has entries.
"""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.core.operator import Args, Needs, add_terms
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import launch, on_tensors, show
from opsdispatch.core.settings import bounds_mode
from opsdispatch.dispatch import Choice, select
from opsdispatch.plans.checks import require_plan_tensors
from opsdispatch.plans.pattern import CsrPattern
from opsdispatch.plugin import sum_dtype


def weighted_sum(
    inputs: Tensor,
    weight: Tensor | None,
    pattern: CsrPattern,
    backend: str,
    spoiled: Tensor | None = None,
) -> Tensor:
    """`[rows, width]` to `[segments, width]`. `weight` is `[positions, heads]`, in `sum_dtype`."""
    out: Tensor = _weighted_sum(inputs, weight, spoiled, inputs.shape[0], backend, *pattern)
    return out


def gathered_dot(
    left: Tensor, right: Tensor, heads: int, pattern: CsrPattern, backend: str
) -> Tensor:
    """For each entry and head, its segment's row of `left` times its row of `right`."""
    known = pattern._replace(owner=pattern.owners(right.shape[0]))
    out: Tensor = _dot(left, right, heads, backend, *known)
    return out


def _index_flags(*indices: Tensor | None) -> tuple[str, ...]:
    """The last of the indices is the optional one."""
    given = [each for each in indices if each is not None]
    is_narrow = bool(given) and all(each.dtype == torch.int32 for each in given)
    return ("index",) * (indices[-1] is not None) + ("index32",) * is_narrow


def _as_taken(choice: Choice, index: Tensor | None) -> Tensor | None:
    return index if index is None or "index32" in choice.problem.flags else index.long()


def _require_heads(function: str, heads: int, width: int) -> None:
    """A traced program may have been given other widths than it was checked for."""
    if width and (heads == 0 or width % heads):
        raise ValueError(f"{function}: a row of {width} cannot be cut into {heads} heads")


def _sum_shape(inputs: Tensor, ptr: Tensor) -> Tensor:
    return inputs.new_empty((ptr.shape[0] - 1, inputs.shape[1]))


def run_spmm(
    inputs: Tensor,
    ptr: Tensor,
    index: Tensor | None,
    weight: Tensor | None,
    spoiled: Tensor | None,
    has_spare_rows: bool,
    backend: str,
) -> Tensor:
    """The body of every operator that is a sum of gathered rows."""
    require_plan_tensors(inputs, ptr)
    require_plan_tensors(inputs, index, is_index=True)
    segments, (rows, width) = ptr.shape[0] - 1, inputs.shape
    positions, heads, flags = rows if index is None else index.shape[0], 1, _index_flags(index)
    if weight is not None:
        expected = positions, sum_dtype(inputs.dtype), inputs.device
        if (given := (weight.shape[0], weight.dtype, weight.device)) != expected:
            raise ValueError(f"segment_sum: weight must match {expected}, got {given}")
        weight, heads, flags = weight.contiguous(), weight.shape[1], (*flags, "weight")
        _require_heads("segment_sum", heads, width)
    flags += ("zero_leftover",) * (spoiled is not None and bounds_mode() == "warn")
    flags += ("spare",) * has_spare_rows
    sizes = 0, width, positions, segments
    choice = show(select(backend, "segment_sum", inputs, *sizes, flags, heads or 1))
    out = _sum_shape(inputs, ptr)
    has_terms = bool(rows > 0 or positions == 0)
    if not has_terms:
        on_tensors(Tensor.zero_, out)
    elif segments and width:
        launch(choice, out, inputs.contiguous(), ptr, _as_taken(choice, index), weight, spoiled)
    if spoiled is not None and not (has_terms and choice.fills_leftover):
        on_tensors(_fill_spoiled, out, spoiled, choice.problem.leftover)
    return out


def _fill_spoiled(out: Tensor, spoiled: Tensor, value: float) -> None:
    if not out.is_cpu or spoiled.any():
        out.masked_fill_(spoiled[:, None], value)


def dot_shape(left: Tensor, heads: int, owner: Tensor) -> Tensor:
    return left.new_empty((owner.shape[0], heads), dtype=sum_dtype(left.dtype))


def run_sddmm(
    left: Tensor, right: Tensor, heads: int, backend: str, owner: Tensor, index: Tensor | None
) -> Tensor:
    """The body of every operator that takes dot products of gathered rows."""
    require_plan_tensors(left, owner, index, is_index=True)
    positions, (segments, width) = owner.shape[0], left.shape
    expected = width, left.dtype, left.device
    if (given := (right.shape[1], right.dtype, right.device)) != expected:
        raise ValueError(f"gathered_dot: right must match {expected}, got {given}")
    _require_heads("gathered_dot", heads, width)
    sizes, flags = (0, width, positions, segments), _index_flags(owner, index)
    choice = show(select(backend, "gathered_dot", left, *sizes, flags, heads or 1))
    out = dot_shape(left, heads, owner)
    if not (segments and right.shape[0]):  # only bad input has positions but no rows
        on_tensors(Tensor.zero_, out)
    elif positions and heads:
        lefts, rights = _as_taken(choice, owner), _as_taken(choice, index)
        launch(choice, out, left.contiguous(), lefts, right.contiguous(), rights)
    return out


class _SumDerivatives:
    is_recordable = False

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return [] if needs_grad[1] else [0]

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        inputs, weight, spoiled, rows, backend = args[:5]
        pattern = CsrPattern(*args[5:])
        if needs_grad[0] and spoiled is not None:
            pattern = pattern.with_transpose(rows)
        grad = grad.contiguous() if spoiled is None else grad.masked_fill(spoiled[:, None], 0)
        d_inputs = d_weight = lost = None
        if spoiled is not None and weight is not None:
            # A zero gradient is not enough where it meets an infinity or a NaN.
            pattern = pattern._replace(owner=(owner := pattern.owners(rows)))
            lost = torch.cat([spoiled, spoiled.new_ones(1)]).index_select(0, owner)[:, None]
            weight = weight.masked_fill(lost, 0) if needs_grad[0] else weight
        if needs_grad[0]:
            back, back_weight = pattern.transposed(rows, None if weight is None else weight.conj())
            d_inputs = weighted_sum(grad, back_weight, back, backend)
        if needs_grad[1]:
            d_weight = gathered_dot(grad, inputs.conj(), weight.shape[1], pattern, backend)
            d_weight = d_weight if lost is None else d_weight.masked_fill(lost, 0)
        return d_inputs, d_weight

    def jvp(self, args: Args, d_inputs: Any, d_weight: Any, *_: None) -> Any:
        inputs, weight, *rest = args
        return add_terms(
            None if d_inputs is None else _weighted_sum(d_inputs, weight, *rest),
            None if d_weight is None else _weighted_sum(inputs, d_weight, *rest),
        )


class _DotDerivatives:
    is_recordable = False

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        left, right, _, backend = args[:4]
        pattern = CsrPattern(*args[4:])
        d_left = d_right = None
        if needs_grad[0]:
            d_left = weighted_sum(right.conj(), grad, pattern, backend)
        if needs_grad[1]:
            back, weight = pattern.transposed(right.shape[0], grad)
            d_right = weighted_sum(left.conj(), weight, back, backend)
        return d_left, d_right

    def jvp(self, args: Args, d_left: Any, d_right: Any, *_: None) -> Any:
        left, right, *rest = args
        return add_terms(
            None if d_left is None else _dot(d_left, right, *rest),
            None if d_right is None else _dot(left, d_right, *rest),
        )


_PATTERN = "Tensor ptr, " + ", ".join(f"Tensor? {name}" for name in CsrPattern._fields[1:])

_weighted_sum = Primitive(
    "weighted_sum(Tensor inputs, Tensor? weight, Tensor? spoiled, SymInt rows, str backend, "
    f"{_PATTERN}) -> Tensor",
    lambda inputs, weight, spoiled, rows, backend, ptr, index, *_: run_spmm(
        inputs, ptr, index, weight, spoiled, False, backend
    ),
    lambda inputs, weight, spoiled, rows, backend, ptr, *_: _sum_shape(inputs, ptr),
    _SumDerivatives(),
)
_dot = Primitive(
    f"gathered_dot(Tensor left, Tensor right, int heads, str backend, {_PATTERN}) -> Tensor",
    lambda left, right, heads, backend, ptr, index, owner, *_: run_sddmm(
        left, right, heads, backend, owner, index
    ),
    lambda left, right, heads, backend, ptr, index, owner, *_: dot_shape(left, heads, owner),
    _DotDerivatives(),
)
