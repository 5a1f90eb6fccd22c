"""`grouped_matmul`, and the grouped outer product that is its derivative.

The operators take their operands as one list: all of the first kind, then all of the next.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch.core import arguments
from opsdispatch.core.operator import Args, Needs, add_terms, define, is_plain_eager
from opsdispatch.dispatch import Choice, record, requested_backend, select
from opsdispatch.dispatch.registry import once_for_each_group
from opsdispatch.ops.matmul import ragged as products
from opsdispatch.plans.checks import one_segment

Tensors = Sequence[Tensor]

_is_batched_the_old_way = torch._C._functorch.is_legacy_batchedtensor


def grouped_matmul(
    inputs: Tensors,
    others: Tensors,
    biases: Sequence[Tensor | None] | None = None,
    *,
    backend: str | None = None,
) -> list[Tensor]:
    """Multiplies pairs of matrices of any shapes, all at once.

    `out[g] = inputs[g] @ others[g] + biases[g]`

    Args:
        inputs: matrices `[M_g, K_g]`.
        others: matrices `[K_g, N_g]`. A transposed one, such as `linear.weight.T`, is not copied.
        biases: vectors `[N_g]`, or None for a group that has none.
        backend: as OPSDISPATCH_BACKEND, which it overrides.
    """
    request = requested_backend(backend)
    arguments.begin_call()
    inputs = _tensors("inputs", inputs, None)
    others = _tensors("others", others, len(inputs))
    if biases is not None:
        biases = _tensors("biases", biases, len(inputs))
        if all(bias is None for bias in biases):
            biases = None
    if not inputs:
        return []
    operands = [*inputs, *others]
    if biases is not None:
        pairs = zip(biases, others, strict=True)
        operands += [other.new_zeros(other.shape[-1:]) if b is None else b for b, other in pairs]
    if (dtype := arguments.autocast_dtype(inputs[0])) is not None:
        operands = [arguments.autocast(operand, dtype) for operand in operands]
    outs, groups = list(_product(operands, len(inputs), request)), len(inputs)
    if is_plain_eager() and outs[0].requires_grad:  # one node makes them all, frozen ones too
        for group in range(groups):
            if not any(operand.requires_grad for operand in operands[group::groups]):
                outs[group] = outs[group].detach()
    return outs


def _product(operands: Tensors, groups: int, backend: str) -> list[Tensor]:
    op = _biased_product if len(operands) > 2 * groups else _plain_product
    outs: list[Tensor] = op(operands, groups, backend)
    return outs


def _tensors(name: str, given: Any, count: int | None) -> list[Tensor]:
    if isinstance(given, (Tensor, str, dict)) or not hasattr(given, "__len__"):
        raise TypeError(f"grouped_matmul: {name} must be a list, got {type(given).__name__}")
    tensors = list(given)
    if count is not None and len(tensors) != count:
        raise ValueError(
            f"grouped_matmul: inputs has {count} matrices, so {name} must have {count} entries, "
            f"got {len(tensors)}"
        )
    for group, tensor in enumerate(tensors):
        if tensor is not None or name != "biases":
            arguments.require_tensor("grouped_matmul", f"{name}[{group}]", tensor)
    return tensors


def _split(operands: Args, groups: int) -> tuple[Any, Any, Any]:
    return operands[:groups], operands[groups : 2 * groups], operands[2 * groups :]


def _product_shapes(operands: Tensors, groups: int, backend: str) -> list[Tensor]:
    inputs, others, biases = _split(operands, groups)
    first, outs = inputs[0], []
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
        outs.append(first.new_empty((left[0], right[1])))
    return outs


def _choose(backend: str, op: str, inputs: Tensors, matrices: Tensors, *flags: str) -> Choice:
    k, n = map(max, zip(*(matrix.shape for matrix in matrices), strict=True))
    rows, flags = sum(each.shape[0] for each in inputs), products.precision_flags(inputs[0]) + flags
    return select(backend, op, inputs[0], k, n, rows, len(inputs), flags)


def _whole(rows: Tensor) -> Tensor:
    return one_segment(rows.shape[0], rows.device)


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


def _run_product(operands: Tensors, groups: int, backend: str) -> list[Tensor]:
    outs = _product_shapes(operands, groups, backend)
    inputs, others, biases = _split(operands, groups)
    upright, transposed = _by_layout(others)
    for members, flags in (upright, ()), (transposed, ("transposed",)):
        if not members:
            continue
        lefts = [inputs[group].contiguous() for group in members]
        pack = _packed_transposed if flags else Tensor.contiguous
        rights = [pack(others[group]) for group in members]
        addends = [biases[group].contiguous() for group in members] if biases else None
        choice = _choose(backend, "grouped_matmul", lefts, rights, *flags, *["bias"] * bool(biases))
        if choice.run is not once_for_each_group:
            record(choice)
            targets = [outs[group] for group in members]
            if any(map(Tensor.numel, targets)):
                choice.run(targets, lefts, rights, addends)
            continue
        for group in members:
            bias, plan = biases[group][None] if biases else None, _whole(inputs[group])
            outs[group] = products.run_product(
                inputs[group], others[group][None], bias, plan, None, backend
            )
    return outs


def _outer_shapes(operands: Tensors, groups: int, with_sums: bool, backend: str) -> list[Tensor]:
    inputs, grads, _ = _split(operands, groups)
    outs = [x.new_empty((x.shape[1], g.shape[1])) for x, g in zip(inputs, grads, strict=True)]
    return outs + [grad.new_empty(grad.shape[1]) for grad in grads if with_sums]


def _run_outer(operands: Tensors, groups: int, with_sums: bool, backend: str) -> list[Tensor]:
    results = _outer_shapes(operands, groups, with_sums, backend)
    inputs, grads, _ = _split([operand.contiguous() for operand in operands], groups)
    outs, sums = results[:groups], results[groups:]
    choice = _choose(backend, "grouped_outer", inputs, outs, *["bias"] * with_sums)
    if choice.run is not once_for_each_group:
        record(choice)
        if any(map(Tensor.numel, results)):
            choice.run(outs, sums or None, inputs, grads)
        return results
    for group, (left, right) in enumerate(zip(inputs, grads, strict=True)):
        out, total = products.run_outer(left, right, _whole(left), None, with_sums, backend)
        outs[group].copy_(out[0])
        if with_sums:
            sums[group].copy_(total[0])
    return results


def _multiply(operands: Tensors, groups: int, backend: str) -> Tensors:
    """`_product`, even under `is_grads_batched`, whose kind of `vmap` cannot pass it lists."""
    if not any(map(_is_batched_the_old_way, operands)):
        return _product(operands, groups, backend)
    inputs, others, biases = _split(operands, groups)
    outs = list(map(torch.mm, inputs, others))
    return list(map(torch.add, outs, biases)) if biases else outs


def _multiply_outer(operands: Tensors, groups: int, with_sums: bool, backend: str) -> Tensors:
    """Likewise `_outer`."""
    if not any(map(_is_batched_the_old_way, operands)):
        outs: Tensors = _outer(operands, groups, with_sums, backend)
        return outs
    inputs, grads, _ = _split(operands, groups)
    outs = [left.t() @ right for left, right in zip(inputs, grads, strict=True)]
    return [*outs, *(grad.sum(0) for grad in grads if with_sums)]


def _products(terms: Sequence[Args | None], backend: str) -> list[Tensor | None]:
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


def _outers(terms: Sequence[Args | None], with_sums: bool, backend: str) -> list[Tensor | None]:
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
    """A term for `_products` whose matrix may be zero."""
    if right is not None:
        return left, right, bias
    return None if bias is None else (left[:, :0], bias.new_empty((0, bias.shape[0])), bias)


class _ProductDerivatives:
    def __init__(self, operands_per_group: int) -> None:
        self._operands_per_group = operands_per_group

    def unused(self, needs_grad: Needs) -> list[int]:
        groups = (len(needs_grad) - 2) // self._operands_per_group
        for_inputs, for_others, for_biases = _split(needs_grad[:-2], groups)
        read = (*for_others, *for_inputs, *[False] * len(for_biases))
        return [position for position, is_read in enumerate(read) if not is_read]

    def backward(self, args: Args, needs_grad: Needs, *grads: Tensor | None) -> Args:
        *operands, groups, backend = args
        inputs, others, biases = _split(operands, groups)
        for_inputs, for_others, for_biases = _split(needs_grad[:-2], groups)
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
        d_weights = _outers(by_inputs, any(for_biases), backend)
        return [*_products(by_others, backend), *d_weights][: len(operands)]

    def jvp(self, args: Args, *tangents: Tensor | None) -> Any:
        *operands, groups, backend = args
        inputs, others, _ = _split(operands, groups)
        d_inputs, d_others, d_biases = _split(tangents[:-2], groups)
        firsts = _products(list(zip(d_inputs, others, strict=True)), backend)
        terms = map(_affine, inputs, d_others, d_biases or [None] * groups)
        sums = map(add_terms, firsts, _products(list(terms), backend))
        return tuple(
            left.new_zeros((left.shape[0], right.shape[1])) if total is None else total
            for total, left, right in zip(sums, inputs, others, strict=True)
        )


class _OuterDerivatives:
    def unused(self, needs_grad: Needs) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, *grads: Tensor | None) -> Args:
        *operands, groups, _, backend = args
        lefts, rights, _ = _split([operand.conj() for operand in operands], groups)
        d_outs, d_sums, _ = _split(grads, groups)
        for_lefts = [None if d is None else (r, d.mT) for r, d in zip(rights, d_outs, strict=True)]
        for_rights = map(_affine, lefts, d_outs, d_sums or [None] * groups)
        return _products([*for_lefts, *for_rights], backend)

    def jvp(self, args: Args, *tangents: Tensor | None) -> Any:
        *operands, groups, with_sums, backend = args
        pairs = zip(operands, tangents, strict=False)
        filled = [torch.zeros_like(each) if d is None else d for each, d in pairs]
        firsts = _multiply_outer([*filled[:groups], *operands[groups:]], groups, False, backend)
        seconds = _multiply_outer(
            [*operands[:groups], *filled[groups:]], groups, with_sums, backend
        )
        return (*map(torch.add, firsts, seconds), *seconds[groups:])


_plain_product, _biased_product = (
    define(
        f"{name}(Tensor[] operands, int groups, str backend) -> Tensor[]",
        _run_product,
        _product_shapes,
        _ProductDerivatives(operands_per_group),
    )
    for name, operands_per_group in (("grouped_product", 2), ("grouped_biased_product", 3))
)
_outer = define(
    "grouped_outer(Tensor[] operands, int groups, bool with_sums, str backend) -> Tensor[]",
    _run_outer,
    _outer_shapes,
    _OuterDerivatives(),
)
