"""The two products of a sparse pattern, each the other's derivative.

`weighted_sum` multiplies a sparse matrix by dense rows. `gathered_dot` is a dense product, taken
only where that matrix has entries.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.core.operator import Args, Needs, add_terms, define
from opsdispatch.dispatch import record, select
from opsdispatch.plans import bounds
from opsdispatch.plans.checks import group_by_key, require_plan_tensors, segments_at
from opsdispatch.plugin import sum_dtype


class Links(NamedTuple):
    """A checked sparse pattern: position `j` of a segment of `ptr` links it to row `index[j]`.

    The other fields spare a backward pass the work of finding them.
    """

    ptr: Tensor
    index: Tensor | None  # type: ignore[assignment]
    owner: Tensor | None = None
    """The segment of each position."""
    back_ptr: Tensor | None = None
    """With `back_index`, the same links grouped by row."""
    back_index: Tensor | None = None
    back_order: Tensor | None = None
    """The position of each of those links, unless it is the same or they carry no weights."""

    def owners(self, rows: int) -> Tensor:
        if self.owner is not None:
            return self.owner
        count = rows if self.index is None else self.index.shape[0]
        positions = torch.arange(count, device=self.ptr.device)
        # Even the positions that a bad `ptr` left out get a segment.
        return segments_at(self.ptr, positions).clamp(max=torch.sym_max(self.ptr.shape[0] - 2, 0))

    def backwards(self, rows: int, weight: Tensor | None) -> tuple["Links", Tensor | None]:
        """The links from rows to segments, and their weights."""
        ptr, index, order = self.back_ptr, self.back_index, self.back_order
        if ptr is None:
            index = self.owners(rows)
            if self.index is None:
                ptr = torch.arange(rows + 1, device=index.device)
            else:
                # A bad index has become 0, even where there is no such row.
                ptr, order = group_by_key(self.index, torch.sym_max(rows, 1), "segment_sum:index")
                ptr, index = ptr[: rows + 1], index[order]
        if weight is not None and order is not None:
            weight = weight.index_select(0, order)
        return Links(ptr, index), weight


def weighted_sum(
    inputs: Tensor, weight: Tensor | None, links: Links, backend: str, spoiled: Tensor | None = None
) -> Tensor:
    """`[rows, width]` to `[segments, width]`. `weight` is `[positions, heads]`, in `sum_dtype`."""
    out: Tensor = sum_operator(inputs, weight, spoiled, inputs.shape[0], backend, *links)
    return out


def gathered_dot(left: Tensor, right: Tensor, heads: int, links: Links, backend: str) -> Tensor:
    """For each link and head, its segment's row of `left` times its row of `right`."""
    known = links._replace(owner=links.owners(right.shape[0]))
    out: Tensor = _dot(left, right, heads, backend, *known)
    return out


def _sum_shape(inputs: Tensor, *args: Any) -> Tensor:
    return inputs.new_empty((args[4].shape[0] - 1, inputs.shape[1]))


def run_sum(
    inputs: Tensor,
    weight: Tensor | None,
    spoiled: Tensor | None,
    rows: int,
    backend: str,
    ptr: Tensor,
    index: Tensor | None,
    *_: Tensor | None,
) -> Tensor:
    require_plan_tensors(inputs, ptr, index)
    segments, (rows, width) = ptr.shape[0] - 1, inputs.shape
    positions, heads = rows if index is None else index.shape[0], 1
    flags: tuple[str, ...] = () if index is None else ("index",)
    if weight is not None:
        expected = positions, sum_dtype(inputs.dtype), inputs.device
        if (given := (weight.shape[0], weight.dtype, weight.device)) != expected:
            raise ValueError(f"segment_sum: weight must match {expected}, got {given}")
        weight, heads, flags = weight.contiguous(), weight.shape[1], (*flags, "weight")
    if spoiled is not None and bounds.mode() == "warn":
        flags += ("zero_leftover",)
    choice = record(
        select(backend, "segment_sum", inputs, 0, width, positions, segments, flags, heads)
    )
    out = inputs.new_empty(segments, width)
    has_terms = rows > 0 or positions == 0
    if not has_terms:
        out.zero_()
    elif segments and width:
        choice.run(out, inputs.contiguous(), ptr, index, weight, spoiled)
    if spoiled is None or (has_terms and choice.fills_leftover):
        return out
    if not out.is_cpu or spoiled.any():
        out.masked_fill_(spoiled[:, None], choice.problem.leftover)
    return out


def _dot_shape(left: Tensor, right: Tensor, heads: int, backend: str, *links: Any) -> Tensor:
    return left.new_empty((links[2].shape[0], heads), dtype=sum_dtype(left.dtype))


def _run_dot(
    left: Tensor,
    right: Tensor,
    heads: int,
    backend: str,
    ptr: Tensor,
    index: Tensor | None,
    owner: Tensor,
    *_: Tensor | None,
) -> Tensor:
    require_plan_tensors(left, owner, index)
    positions, (segments, width) = owner.shape[0], left.shape
    expected = width, left.dtype, left.device
    if (given := (right.shape[1], right.dtype, right.device)) != expected:
        raise ValueError(f"gathered_dot: right must match {expected}, got {given}")
    flags = () if index is None else ("index",)
    choice = record(
        select(backend, "gathered_dot", left, 0, width, positions, segments, flags, heads)
    )
    out = left.new_empty((positions, heads), dtype=sum_dtype(left.dtype))
    if not (segments and right.shape[0]):  # only bad input has positions but no rows
        return out.zero_()
    if positions:
        choice.run(out, left.contiguous(), owner, right.contiguous(), index)
    return out


class _SumDerivatives:
    def unused(self, needs_grad: Needs) -> list[int]:
        return [] if needs_grad[1] else [0]

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        inputs, weight, spoiled, rows, backend = args[:5]
        links = Links(*args[5:])
        grad = grad.contiguous() if spoiled is None else grad.masked_fill(spoiled[:, None], 0)
        d_inputs = d_weight = lost = None
        if spoiled is not None and weight is not None:
            # A zero gradient is not enough where it meets an infinity or a NaN.
            links = links._replace(owner=(owner := links.owners(rows)))
            lost = torch.cat([spoiled, spoiled.new_ones(1)]).index_select(0, owner)[:, None]
            weight = weight.masked_fill(lost, 0) if needs_grad[0] else weight
        if needs_grad[0]:
            back, back_weight = links.backwards(rows, None if weight is None else weight.conj())
            d_inputs = weighted_sum(grad, back_weight, back, backend)
        if needs_grad[1]:
            d_weight = gathered_dot(grad, inputs.conj(), weight.shape[1], links, backend)
            d_weight = d_weight if lost is None else d_weight.masked_fill(lost, 0)
        return d_inputs, d_weight

    def jvp(self, args: Args, d_inputs: Any, d_weight: Any, *_: None) -> Any:
        inputs, weight, *rest = args
        return add_terms(
            None if d_inputs is None else sum_operator(d_inputs, weight, *rest),
            None if d_weight is None else sum_operator(inputs, d_weight, *rest),
        )


class _DotDerivatives:
    def unused(self, needs_grad: Needs) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        left, right, _, backend = args[:4]
        links = Links(*args[4:])
        d_left = d_right = None
        if needs_grad[0]:
            d_left = weighted_sum(right.conj(), grad, links, backend)
        if needs_grad[1]:
            back, weight = links.backwards(right.shape[0], grad)
            d_right = weighted_sum(left.conj(), weight, back, backend)
        return d_left, d_right

    def jvp(self, args: Args, d_left: Any, d_right: Any, *_: None) -> Any:
        left, right, *rest = args
        return add_terms(
            None if d_left is None else _dot(d_left, right, *rest),
            None if d_right is None else _dot(left, d_right, *rest),
        )


_LINKS = "Tensor ptr, " + ", ".join(f"Tensor? {name}" for name in Links._fields[1:])

sum_operator = define(
    "weighted_sum(Tensor inputs, Tensor? weight, Tensor? spoiled, SymInt rows, str backend, "
    f"{_LINKS}) -> Tensor",
    run_sum,
    _sum_shape,
    _SumDerivatives(),
)
_dot = define(
    f"gathered_dot(Tensor left, Tensor right, int heads, str backend, {_LINKS}) -> Tensor",
    _run_dot,
    _dot_shape,
    _DotDerivatives(),
)
