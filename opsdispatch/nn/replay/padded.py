"""The buffers of a fixed size that a captured model reads its batch from."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.nn.replay.batch import Batch, Layout, flatten
from opsdispatch.nn.replay.model_state import ModelState
from opsdispatch.nn.replay.refusal import Refusal
from opsdispatch.ops.padding import EdgeCopy, pad_batch
from opsdispatch.plans.padding import PaddedEdges, Padding

_SPARE_NODES = 32  # at least, or the spare edges would make hubs of them
_ROOM_STEP = 8


class Pass(NamedTuple):
    """A forward pass on stand-ins for the caller's tensors, so that no hook of theirs is called."""

    structure: Any
    outs: list[Tensor]
    leaves: list[Tensor]
    """The stand-ins for the batch's tensors, and then for `ModelState.tensors`."""


def run_on(model: ModelState, layout: Layout, tensors: list[Tensor]) -> Pass:
    outs = list[Tensor]()
    with model.stand_ins() as own:
        structure = flatten(layout.call(model.module, tensors), outs)
    return Pass(structure, outs, [*tensors, *own])


class PaddedBatch:
    """`bounds` are as `sizes_of` gives them. Spare edges join only spare nodes."""

    def __init__(self, layout: Layout, bounds: Sequence[int]) -> None:
        self.layout, kinds = layout, layout.edge_kinds()
        self._most_counts, self._most_pairs = bounds[: kinds.stop], bounds[kinds.stop :]
        # They all differ, so an output's length says which kind its rows are.
        self.rooms: list[int] = []
        for count in self._most_counts:
            least = -(-(count + _SPARE_NODES) // _ROOM_STEP) * _ROOM_STEP
            free = (n for n in itertools.count(least, _ROOM_STEP) if n not in self.rooms)
            self.rooms.append(next(free))

        def new(shape: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=layout.device)

        self.tensors = [
            new((2, self.rooms[kind])) if row is None else new((self.rooms[kind], *row), dtype)
            for kind, row, dtype, _ in layout.slots
        ]
        self._row_places = [p for p, slot in enumerate(layout.slots) if slot.row is not None]
        self._ends = layout.ends()
        self._masked = [new((2, self.rooms[kind])) for kind in kinds]
        # Each spare target takes a row in our layers, if they cannot skip the padding.
        self._spare_targets = [max(pairs // 4, _SPARE_NODES) for pairs in self._most_pairs]
        marks = [self.rooms[target] for _, target in self._ends]
        *self._first_marks, length = itertools.accumulate(marks, initial=2 * len(kinds))
        self._tally = new((length,), torch.int32)

    def fill(self, batch: Batch) -> list[int] | None:
        """Returns the batch's sizes, or None if it does not fit or has a bad edge. It waits."""
        counts, rooms, given = batch.counts, self.rooms, batch.tensors
        if any(map(operator.gt, counts, self._most_counts)):
            return None
        graphs = []
        for place, (kind, (source, target)) in enumerate(
            zip(self.layout.edge_kinds(), self._ends, strict=True)
        ):
            spare_targets = min(rooms[target] - counts[target], self._spare_targets[place])
            nodes = counts[source], counts[target], rooms[source] - counts[source], spare_targets
            tensors = self.tensors[kind], self._masked[place], given[kind]
            graphs.append(EdgeCopy(*tensors, self._first_marks[place], *nodes))
        outs, inputs = ([each[p] for p in self._row_places] for each in (self.tensors, given))
        pad_batch(outs, inputs, graphs, self._tally)
        found = self._tally[: 2 * len(graphs)].tolist()
        if any(found[::2]) or any(map(operator.gt, found[1::2], self._most_pairs)):
            return None
        return [*counts, *found[1::2]]

    def run(self, model: ModelState) -> Pass:
        """The forward pass on what the buffers hold. Our layers wait for nothing in it."""
        layout = self.layout
        # Through `.data`, refilling the buffers does not count as a write to what autograd keeps.
        tensors = [
            each.data.requires_grad_(slot.requires_grad)
            for each, slot in zip(self.tensors, layout.slots, strict=True)
        ]
        edges: list[PaddedEdges | None] = [None] * len(tensors)
        for place, (kind, ends) in enumerate(zip(layout.edge_kinds(), self._ends, strict=True)):
            pairs = self._most_pairs[place] + self._spare_targets[place]
            sources, targets = (self.rooms[end] for end in ends)
            edges[kind] = PaddedEdges(self._masked[place], sources, targets, pairs)
        with Padding(tensors, edges).active():
            return run_on(model, layout, tensors)

    def kinds_of(self, outs: Sequence[Tensor]) -> list[int]:
        for out in outs:
            if out.shape[0] not in self.rooms or out.device != self.layout.device:
                raise Refusal("one of its results does not have a row for each node of a type")
        return [self.rooms.index(out.shape[0]) for out in outs]
