"""Adds up, scales and casts many small tensors in one launch."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch.core.operator import Args, Needs
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import launch
from opsdispatch.dispatch import select
from opsdispatch.dispatch.request import AUTO
from opsdispatch.ops.matmul.grouped import has_old_batched


def grouped_add(
    groups: Sequence[Sequence[Tensor]], scales: Sequence[float], dtype: torch.dtype
) -> list[Tensor]:
    """Each group's scale times the sum of its tensors, as a new tensor of `dtype`."""
    if not groups:
        return []
    terms, counts = [term for group in groups for term in group], [len(each) for each in groups]
    outs: list[Tensor] = _add(terms, counts, list(scales), terms[0].dtype, dtype)
    return outs


def _grouped(terms: Args, counts: Sequence[int]) -> list[list[Any]]:
    rest = iter(terms)
    return [list(itertools.islice(rest, count)) for count in counts]


def _shapes(
    terms: Args, counts: Sequence[int], scales: Args, source: torch.dtype, dtype: torch.dtype
) -> list[Tensor]:
    groups = _grouped(terms, counts)
    for group in groups:
        for term in group:
            expected = tuple(group[0].shape), source, terms[0].device
            if (given := (tuple(term.shape), term.dtype, term.device)) != expected:
                raise ValueError(f"grouped_add: a term must match {expected}, got {given}")
    return [group[0].new_empty(group[0].shape, dtype=dtype) for group in groups]


def _body(
    terms: Args, counts: Sequence[int], scales: Args, source: torch.dtype, dtype: torch.dtype
) -> list[Tensor]:
    outs = _shapes(terms, counts, scales, source, dtype)
    flag = "from_" + str(source).removeprefix("torch.")
    choice = select(AUTO, "grouped_add", outs[0], 0, 0, 0, len(terms), (flag,))
    launch(choice, outs, _grouped([term.contiguous() for term in terms], counts), list(scales))
    return outs


class _Derivatives:
    is_recordable = True

    def unused(self, needs_grad: Needs, args: Args) -> range:
        return range(len(needs_grad) - 4)

    def backward(self, args: Args, needs_grad: Needs, *grads: Tensor | None) -> Args:
        """Each term gets a gradient of its own, or clipping would scale a shared one twice."""
        counts, scales, source, _ = args[-4:]
        by_group = zip(grads, scales, counts, strict=True)
        by_term = [(grad, scale) for grad, scale, count in by_group for _ in range(count)]
        wanted = {
            place: (grad, scale)
            for place, (grad, scale) in enumerate(by_term)
            if grad is not None and needs_grad[place]
        }
        if has_old_batched(grads):
            found = [(grad * scale).to(source) for grad, scale in wanted.values()]
        else:
            groups = [[grad] for grad, _ in wanted.values()]
            found = grouped_add(groups, [scale for _, scale in wanted.values()], source)
        by_place = dict(zip(wanted, found, strict=True))
        return [by_place.get(place) for place in range(len(by_term))]

    def jvp(self, args: Args, *tangents: Tensor | None) -> Any:
        pairs = zip(args[:-4], tangents, strict=False)
        return tuple(_add([torch.zeros_like(x) if d is None else d for x, d in pairs], *args[-4:]))


_add = Primitive(
    "grouped_add(Tensor[] terms, int[] counts, float[] scales, ScalarType source, "
    "ScalarType dtype) -> Tensor[]",
    _body,
    _shapes,
    _Derivatives(),
)
