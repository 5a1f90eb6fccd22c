"""A linear layer whose heads each have their own input, and its two derivatives.

All three are one form in `inputs [H, rows, K]`, `weight [H * C, K]` and `outputs [rows, H * C]`,
solved for the one that is not given. With a single row, as when GAT's attention vector is folded
into its weight, `inputs` may be `[H, K]` and `outputs` `[1, H, C]`. A bias is folded likewise, as a
`weight` of `[H * C]` with `inputs` of `[H]`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch.core.operator import Args, Needs
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import launch
from opsdispatch.dispatch import select
from opsdispatch.dispatch.request import AUTO
from opsdispatch.ops.matmul import grouped

INPUTS, WEIGHT, OUTPUTS = range(3)


def head_product(unknown: int, given: Sequence[Args], heads: Sequence[int], backend: str) -> Any:
    """For each group, the unknown from the other two, which are given in the order above."""
    if not given:
        return []
    return _product([x for own in given for x in own], list(heads), unknown, backend)


def _groups(operands: Args, unknown: int) -> list[list[Any]]:
    """Each group's three, with None for the unknown."""
    groups = [list(operands[i : i + 2]) for i in range(0, len(operands), 2)]
    return [[*own[:unknown], None, *own[unknown:]] for own in groups]


def _sizes(group: Args, heads: int) -> tuple[Any, Any, Any, bool]:
    """The rows, C, K, and whether it has the shapes for a single row."""
    inputs, weight, outputs = group
    is_single = outputs.dim() == 3 if inputs is None else inputs.dim() < 3
    rows = 1 if is_single else outputs.shape[0] if inputs is None else inputs.shape[1]
    k = 1 if _is_of_bias(group) else (inputs if weight is None else weight).shape[-1]
    if weight is not None:
        return rows, weight.shape[0] // heads, k, is_single
    return rows, outputs.shape[-1] // (1 if is_single else heads), k, is_single


def _is_of_bias(group: Args) -> bool:
    return any(each is not None and each.dim() == 1 for each in group)


def _forms(group: Args, heads: int) -> list[tuple[Any, ...]]:
    rows, c, k, is_single = _sizes(group, heads)
    if _is_of_bias(group):
        return [(heads,), (heads * c,), (1, heads, c)]
    if is_single:
        return [(heads, k), (heads * c, k), (1, heads, c)]
    return [(heads, rows, k), (heads * c, k), (rows, heads * c)]


def _shapes(operands: Args, heads: Args, unknown: int, backend: str) -> list[Tensor]:
    first, outs = operands[0], []
    for group, count in zip(_groups(operands, unknown), heads, strict=True):
        forms = _forms(group, count)
        for x, shape in zip(group, forms, strict=True):
            expected = shape, first.dtype, first.device
            if x is not None and (found := (tuple(x.shape), x.dtype, x.device)) != expected:
                raise ValueError(f"head_product: an operand must match {expected}, got {found}")
        outs.append(first.new_empty(forms[unknown]))
    return outs


def _body(operands: Args, heads: Args, unknown: int, backend: str) -> list[Tensor]:
    outs = _shapes(operands, heads, unknown, backend)
    parts: list[list[Any]] = [[], [], []]
    moves: list[tuple[Any, ...]] = []
    groups = _groups([each.contiguous() for each in operands], unknown)
    for group, count, out in zip(groups, heads, outs, strict=True):
        rows, c, _, is_single = _sizes(group, count)
        group[unknown], c = out, int(c)
        inputs, weight, outputs = (x.unsqueeze(1) if x.dim() == 1 else x for x in group)
        parts[WEIGHT] += [weight[h * c : (h + 1) * c] for h in range(count)]
        if is_single:
            parts[INPUTS] += [inputs[h : h + 1] for h in range(count)]
            parts[OUTPUTS] += [outputs[0][h : h + 1] for h in range(count)]
            continue
        parts[INPUTS] += [inputs[h] for h in range(count)]
        if count == 1:
            parts[OUTPUTS].append(outputs)
            continue
        by_head = outputs.new_empty((count, rows, c))
        parts[OUTPUTS] += [by_head[h] for h in range(count)]
        if unknown == OUTPUTS:
            moves.append((outputs, by_head, (count, rows, c)))
        else:
            moves.append((by_head, outputs, (rows, count, c)))
    inputs, weights, outputs = parts
    if unknown == OUTPUTS:
        grouped.multiply_into(outputs, inputs, [each.mT for each in weights], True, backend)
    if moves:
        choice = select(AUTO, "grouped_transpose", outs[0], 0, 0, 0, len(moves))
        launch(choice, *map(list, zip(*moves, strict=True)))
    if unknown == INPUTS:
        grouped.multiply_into(inputs, outputs, weights, False, backend)
    elif unknown == WEIGHT:
        grouped.outer_into(weights, outputs, inputs, backend)
    return outs


def _in_torch(unknown: int, given: Args, heads: int) -> Tensor:
    """For `is_grads_batched`, whose `vmap` cannot pass an operator lists."""
    (group,) = _groups(given, unknown)
    rows, c, k, _ = _sizes(group, heads)
    shapes = (heads, rows, k), (heads, c, k), (rows, heads, c)
    shaped: Args = [x if x is None else x.reshape(s) for x, s in zip(group, shapes, strict=True)]
    inputs, weight, outputs = shaped
    if unknown == INPUTS:
        out = torch.bmm(outputs.transpose(0, 1), weight)
    elif unknown == WEIGHT:
        out = torch.bmm(outputs.permute(1, 2, 0), inputs)
    else:
        out = torch.bmm(inputs, weight.transpose(1, 2)).transpose(0, 1)
    return out.reshape(_forms(group, heads)[unknown])


class _Derivatives:
    is_recordable = True

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return [place for place in range(len(needs_grad) - 3) if not needs_grad[place ^ 1]]

    def backward(self, args: Args, needs_grad: Needs, *grads: Tensor | None) -> Args:
        *operands, heads, unknown, backend = args
        found: list[Any] = [None] * len(operands)
        for side, wanted in enumerate(kind for kind in range(3) if kind != unknown):
            places = [g for g, d in enumerate(grads) if d is not None and needs_grad[2 * g + side]]
            given = [(grads[g], operands[2 * g + 1 - side]) for g in places]
            if 3 - wanted - unknown < unknown:
                given = [own[::-1] for own in given]
            counts = [heads[g] for g in places]
            if grouped.has_old_batched(grads):
                outs = [_in_torch(wanted, *each) for each in zip(given, counts, strict=True)]
            else:
                outs = head_product(wanted, given, counts, backend)
            for g, out in zip(places, outs, strict=True):
                found[2 * g + side] = out
        return found

    def jvp(self, args: Args, *tangents: Tensor | None) -> Any:
        operands = args[:-3]
        pairs = zip(operands, tangents, strict=False)
        filled = [torch.zeros_like(x) if d is None else d for x, d in pairs]
        terms = [
            _product([(operands, filled)[p % 2 == side][p] for p in range(len(filled))], *args[-3:])
            for side in (0, 1)
        ]
        return tuple(map(torch.add, *terms))


def _flops(operands: Args, heads: Args, unknown: int, *_: object) -> int:
    sizes = (_sizes(*each) for each in zip(_groups(operands, unknown), heads, strict=True))
    return 2 * sum(h * rows * c * k for h, (rows, c, k, _) in zip(heads, sizes, strict=True))


_product = Primitive(
    "head_product(Tensor[] operands, int[] heads, int unknown, str backend) -> Tensor[]",
    _body,
    _shapes,
    _Derivatives(),
    flops=_flops,
)
