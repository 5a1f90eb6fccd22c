"""The grouped product and the grouped outer product, each the other's derivative.

The operators take their operands as one list: all of the first kind, then all of the next.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.modes import is_old_batched
from opsdispatch.core import arguments
from opsdispatch.core.operator import Args, Needs, add_terms
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import compute, launch, on_tensors, show
from opsdispatch.core.settings import precision_flags
from opsdispatch.dispatch import Choice, select
from opsdispatch.dispatch.registry import once_for_each_group
from opsdispatch.ops.matmul import ragged
from opsdispatch.plans.checks import one_segment

Tensors = Sequence[Tensor]


def grouped_product(operands: Tensors, groups: int, backend: str) -> list[Tensor]:
    op = _biased_product if len(operands) > 2 * groups else _plain_product
    outs: list[Tensor] = op(list(operands), groups, backend)
    return outs


def split(operands: Args, groups: int) -> tuple[Any, Any, Any]:
    return operands[:groups], operands[groups : 2 * groups], operands[2 * groups :]


def check_groups(operands: Tensors, groups: int) -> None:
    inputs, others, biases = split(operands, groups)
    first = inputs[0]
    arguments.require_values("grouped_matmul", "inputs", first)
    kind = first.dtype, first.device
    for place, operand in enumerate(operands):
        if (operand.dtype, operand.device) != kind:
            name = f"{('inputs', 'others', 'biases')[place // groups]}[{place % groups}]"
            arguments.require_like("grouped_matmul", name, operand, first)
    for group in range(groups):
        left, right = inputs[group].shape, others[group].shape
        if len(left) != 2:
            raise ValueError(f"grouped_matmul: inputs[{group}] must be [rows, K], got {list(left)}")
        if len(right) != 2 or right[0] != left[1]:
            raise ValueError(
                f"grouped_matmul: others[{group}] must be [{left[1]}, N] to match inputs[{group}] "
                f"{list(left)}, got {list(right)}"
            )
        if biases and biases[group].shape != right[1:]:
            raise ValueError(
                f"grouped_matmul: biases[{group}] must be [{right[1]}] to match others[{group}] "
                f"{list(right)}, got {list(biases[group].shape)}"
            )


def product_shapes(operands: Tensors, groups: int, backend: str) -> list[Tensor]:
    check_groups(operands, groups)
    inputs, others, _ = split(operands, groups)
    return [x.new_empty((x.shape[0], w.shape[1])) for x, w in zip(inputs, others, strict=True)]


def _choose(backend: str, op: str, inputs: Tensors, matrices: Tensors, *flags: str) -> Choice:
    k, n = map(max, zip(*(matrix.shape for matrix in matrices), strict=True))
    rows, flags = sum(each.shape[0] for each in inputs), precision_flags(inputs[0]) + flags
    return select(backend, op, inputs[0], k, n, rows, len(inputs), flags)


def _whole(rows: Tensor) -> Tensor:
    return one_segment(rows.shape[0], rows)


def _by_layout(others: Tensors) -> tuple[list[int], list[int]]:
    """The groups whose matrix goes to a kernel upright, and those whose goes transposed.

    One that lies both ways, or must be copied anyway, never causes a second launch.
    """
    groups = list(range(len(others)))
    bent = [group for group in groups if not others[group].is_contiguous()]
    transposed = {group for group in bent if others[group].mT.is_contiguous()}
    if not transposed:
        return groups, []
    rest = [group for group in groups if group not in transposed]
    if any(
        others[group].is_contiguous() and not others[group].mT.is_contiguous() for group in rest
    ):
        return rest, sorted(transposed)
    return [], groups


def _packed_transposed(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride() == (1, matrix.shape[0]) else matrix.mT.contiguous().mT


def run_product(operands: Tensors, groups: int, backend: str) -> list[Tensor]:
    outs = product_shapes(operands, groups, backend)
    inputs, others, biases = split(operands, groups)
    upright, transposed = _by_layout(others)
    for members, flags in (upright, ()), (transposed, ("transposed",)):
        if not members:
            continue
        lefts = [inputs[group].contiguous() for group in members]
        rights = [
            _packed_transposed(others[g]) if flags else others[g].contiguous() for g in members
        ]
        addends = [biases[group].contiguous() for group in members] if biases else None
        choice = _choose(backend, "grouped_matmul", lefts, rights, *flags, *["bias"] * bool(biases))
        targets = [outs[group] for group in members]
        if choice.run is not once_for_each_group:
            show(choice)
            if sum(each.numel() for each in targets):
                launch(choice, targets, lefts, rights, addends)
            continue
        found = compute(targets, _product_of_each, lefts, rights, addends, backend)
        for group, out in zip(members, found, strict=True):
            outs[group] = out
    return outs


def _product_of_each(
    inputs: Tensors, others: Tensors, biases: Tensors | None, backend: str
) -> list[Tensor]:
    """One step, or the program would depend on each group's own choice of kernel."""
    rows = [None] * len(inputs) if biases is None else [bias[None] for bias in biases]
    return [
        ragged.product.directly(x, other[None], bias, _whole(x), None, backend)
        for x, other, bias in zip(inputs, others, rows, strict=True)
    ]


def _outer_shapes(operands: Tensors, groups: int, with_sums: bool, backend: str) -> list[Tensor]:
    inputs, grads, _ = split(operands, groups)
    outs = [x.new_empty((x.shape[1], g.shape[1])) for x, g in zip(inputs, grads, strict=True)]
    return outs + [grad.new_empty(grad.shape[1]) for grad in grads if with_sums]


def _run_outer(operands: Tensors, groups: int, with_sums: bool, backend: str) -> list[Tensor]:
    results = _outer_shapes(operands, groups, with_sums, backend)
    inputs, grads, _ = split([operand.contiguous() for operand in operands], groups)
    outs, sums = results[:groups], results[groups:]
    choice = _choose(backend, "grouped_outer", inputs, outs, *["bias"] * with_sums)
    if choice.run is not once_for_each_group:
        show(choice)
        if sum(each.numel() for each in results):
            launch(choice, outs, sums or None, inputs, grads)
        return results
    found: list[Tensor] = compute(results, _outer_of_each, inputs, grads, with_sums, backend)
    return found


def _outer_of_each(inputs: Tensors, grads: Tensors, with_sums: bool, backend: str) -> list[Tensor]:
    found = [
        ragged.outer.directly(left, right, _whole(left), None, with_sums, backend)
        for left, right in zip(inputs, grads, strict=True)
    ]
    return [each[kind][0] for kind in range(1 + with_sums) for each in found]


def multiply_into(
    outs: Tensors, lefts: Tensors, rights: Tensors, is_transposed: bool, backend: str
) -> None:
    """For another primitive's body, whose operands and outputs lie as the kernel takes them."""
    choice = _choose(backend, "grouped_matmul", lefts, rights, *["transposed"] * is_transposed)
    if choice.run is once_for_each_group:
        on_tensors(_copy_from, outs, _product_of_each, lefts, rights, None, backend)
    elif sum(each.numel() for each in outs):
        launch(show(choice), outs, lefts, rights, None)


def outer_into(outs: Tensors, lefts: Tensors, rights: Tensors, backend: str) -> None:
    """Likewise for the outer product."""
    choice = _choose(backend, "grouped_outer", lefts, outs)
    if choice.run is once_for_each_group:
        on_tensors(_copy_from, outs, _outer_of_each, lefts, rights, False, backend)
    elif sum(each.numel() for each in outs):
        launch(show(choice), outs, None, lefts, rights)


def _copy_from(outs: Tensors, function: Any, *args: Any) -> None:
    for out, found in zip(outs, function(*args), strict=True):
        out.copy_(found)


def has_old_batched(operands: Args) -> bool:
    """Whether any comes from `is_grads_batched`, whose `vmap` cannot pass an operator lists."""
    return any(isinstance(each, Tensor) and is_old_batched(each) for each in operands)


def _multiply(operands: Tensors, groups: int, backend: str) -> Tensors:
    """`grouped_product`, even under `is_grads_batched`."""
    if not has_old_batched(operands):
        return grouped_product(operands, groups, backend)
    inputs, others, biases = split(operands, groups)
    outs = list(map(torch.mm, inputs, others))
    return list(map(torch.add, outs, biases)) if biases else outs


def _multiply_outer(operands: Tensors, groups: int, with_sums: bool, backend: str) -> Tensors:
    """Likewise `_outer`."""
    if not has_old_batched(operands):
        outs: Tensors = _outer(operands, groups, with_sums, backend)
        return outs
    inputs, grads, _ = split(operands, groups)
    outs = [left.t() @ right for left, right in zip(inputs, grads, strict=True)]
    return [*outs, *(grad.sum(0) for grad in grads if with_sums)]


def products(terms: Sequence[Args | None], backend: str) -> list[Tensor | None]:
    """`left @ right + bias` for each term, where None stands for zero, even as a whole term."""
    results: list[Tensor | None] = [None] * len(terms)
    given = [[each for each in term or () if each is not None] for term in terms]
    for length in 2, 3:
        present = {place: term for place, term in enumerate(given) if len(term) == length}
        if present:
            flat = [each[kind] for kind in range(length) for each in present.values()]
            for place, out in zip(present, _multiply(flat, len(present), backend), strict=True):
                results[place] = out
    return results


def outers(terms: Sequence[Args | None], with_sums: bool, backend: str) -> list[Tensor | None]:
    """`left.T @ right` for each term that is not None, then the column sums of each `right`."""
    present = {place: term for place, term in enumerate(terms) if term}
    results: list[Tensor | None] = [None] * (2 * len(terms))
    if present:
        flat = [term[kind] for kind in (0, 1) for term in present.values()]
        places = [*present, *(len(terms) + place for place in present if with_sums)]
        outs = _multiply_outer(flat, len(present), with_sums, backend)
        for place, out in zip(places, outs, strict=True):
            results[place] = out
    return results


def _affine(left: Tensor, right: Tensor | None, bias: Tensor | None) -> Args | None:
    """A term for `products` whose matrix may be zero."""
    if right is not None:
        return left, right, bias
    return None if bias is None else (left[:, :0], bias.new_empty((0, bias.shape[0])), bias)


class ProductDerivatives:
    is_recordable = True

    def __init__(self, operands_per_group: int) -> None:
        self._operands_per_group = operands_per_group

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        groups = (len(needs_grad) - 2) // self._operands_per_group
        for_inputs, for_others, for_biases = split(needs_grad[:-2], groups)
        read = (*for_others, *for_inputs, *[False] * len(for_biases))
        return [position for position, is_read in enumerate(read) if not is_read]

    def backward(self, args: Args, needs_grad: Needs, *grads: Tensor | None) -> Args:
        *operands, groups, backend = args
        inputs, others, biases = split(operands, groups)
        for_inputs, for_others, for_biases = split(needs_grad[:-2], groups)
        by_others: list[Args | None] = [None] * groups
        by_inputs: list[Args | None] = [None] * groups
        for group, grad in enumerate(grads):
            if grad is None:  # an output that went unused leaves its weight without a gradient
                continue
            grad = grad.contiguous()
            if for_inputs[group]:
                by_others[group] = grad, others[group].mH
            if for_others[group]:
                by_inputs[group] = inputs[group].conj(), grad
            elif biases and for_biases[group]:
                by_inputs[group] = grad[:, :0], grad
        d_weights = outers(by_inputs, any(for_biases), backend)
        return [*products(by_others, backend), *d_weights][: len(operands)]

    def jvp(self, args: Args, *tangents: Tensor | None) -> Any:
        *operands, groups, backend = args
        inputs, others, _ = split(operands, groups)
        d_inputs, d_others, d_biases = split(tangents[:-2], groups)
        firsts = products(list(zip(d_inputs, others, strict=True)), backend)
        terms = map(_affine, inputs, d_others, d_biases or [None] * groups)
        sums = map(add_terms, firsts, products(list(terms), backend))
        return tuple(
            left.new_zeros((left.shape[0], right.shape[1])) if total is None else total
            for total, left, right in zip(sums, inputs, others, strict=True)
        )


class _OuterDerivatives:
    is_recordable = True

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, *grads: Tensor | None) -> Args:
        *operands, groups, _, backend = args
        lefts, rights, _ = split([operand.conj() for operand in operands], groups)
        d_outs, d_sums, _ = split(grads, groups)
        for_lefts = [None if d is None else (r, d.mT) for r, d in zip(rights, d_outs, strict=True)]
        for_rights = map(_affine, lefts, d_outs, d_sums or [None] * groups)
        return products([*for_lefts, *for_rights], backend)

    def jvp(self, args: Args, *tangents: Tensor | None) -> Any:
        *operands, groups, with_sums, backend = args
        pairs = zip(operands, tangents, strict=False)
        filled = [torch.zeros_like(each) if d is None else d for each, d in pairs]
        firsts = _multiply_outer([*filled[:groups], *operands[groups:]], groups, False, backend)
        seconds = _multiply_outer(
            [*operands[:groups], *filled[groups:]], groups, with_sums, backend
        )
        return (*map(torch.add, firsts, seconds), *seconds[groups:])


def flops(operands: Tensors, groups: int, *_: object) -> int:
    lefts, rights, _ = split(operands, groups)
    return 2 * sum(left.numel() * right.shape[1] for left, right in zip(lefts, rights, strict=True))


_plain_product, _biased_product = (
    Primitive(
        f"{name}(Tensor[] operands, int groups, str backend) -> Tensor[]",
        run_product,
        product_shapes,
        ProductDerivatives(operands_per_group),
        flops=flops,
    )
    for name, operands_per_group in (("grouped_product", 2), ("grouped_biased_product", 3))
)
_outer = Primitive(
    "grouped_outer(Tensor[] operands, int groups, bool with_sums, str backend) -> Tensor[]",
    _run_outer,
    _outer_shapes,
    _OuterDerivatives(),
    flops=flops,
)
