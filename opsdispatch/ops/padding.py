"""Copies many tensors into buffers with spare rows, and back, in one launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from opsdispatch.core.prepared import Prepared
from opsdispatch.core.recording import launch
from opsdispatch.plans.checks import select_for_plan


class EdgeCopy(NamedTuple):
    """One edge index, as the primitive `pad_batch` takes it."""

    padded: Tensor
    masked: Tensor
    edge_index: Tensor
    first_mark: int
    sources: int
    targets: int
    spare_sources: int
    spare_targets: int


def _pad(repeats: bool, count: int, *operands: Any) -> None:
    outs, inputs = list(operands[:count]), [x.contiguous() for x in operands[count : 2 * count]]
    (tally, *rest), step = operands[2 * count :], len(EdgeCopy._fields)
    copies = [EdgeCopy(*rest[first : first + step]) for first in range(0, len(rest), step)]
    graphs = [tuple(each._replace(edge_index=each.edge_index.long())) for each in copies]
    choice = select_for_plan("pad_batch", outs[0], 0, max(count, len(graphs)))
    launch(choice, outs, inputs, repeats, graphs, tally)


def _cut(count: int, *operands: Any) -> list[Tensor]:
    inputs, rows = operands[:count], operands[count:]
    outs = [x.new_empty((n, *x.shape[1:])) for x, n in zip(inputs, rows, strict=True)]
    _pad(False, count, *outs, *inputs, None)
    return outs


_padding = Prepared("pad_batch", _pad, _pad)
_cutting = Prepared("cut_rows", _cut, _cut)


def pad_batch(
    outs: Sequence[Tensor], inputs: Sequence[Tensor], graphs: Sequence[EdgeCopy], tally: Tensor
) -> None:
    """The spare rows repeat the given ones, so they hold values that the model can take."""
    edges = [value for graph in graphs for value in graph]
    _padding.directly((True, len(outs)), [*outs, *inputs, tally.zero_(), *edges])


def pad_with_zeros(outs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    _padding.directly((False, len(outs)), [*outs, *inputs, None])


def cut_rows(inputs: Sequence[Tensor], rows: Sequence[int]) -> list[Tensor]:
    """A new tensor of so many of the first rows of each."""
    return _cutting.directly((len(inputs),), [*inputs, *rows]) if inputs else []
