"""Takes the sequences of a matrix-state scan to the device in batches.

The shaders' side is in kernels/delta/sequences.glsl.

A sequence that is cut between two batches leaves its state on the device.
"""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.ops import splits
from opsdispatch.backends.vulkan.ops.rows import Rows, select
from opsdispatch.backends.vulkan.runtime.variant import ceil_div, padded
from opsdispatch.plugin import Problem

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.stream import Batch, Stream

Addresses = NDArray[np.uint64]

_ENTRY_BYTES = 32  # of a sequence in the table


def bytes_of_one(tensor: Tensor) -> int:
    """What one entry of the first dimension takes on the device."""
    return math.prod(tensor.shape[1:-1]) * padded(tensor.shape[-1]) * tensor.itemsize


class Operand:
    """A tensor with the positions as its first dimension, and rows as its last."""

    def __init__(self, stream: "Stream", tensor: Tensor) -> None:
        self.position_bytes = bytes_of_one(tensor)
        self._rows = Rows(stream, tensor.flatten(0, -2), None)
        self._rows_of_one = math.prod(tensor.shape[1:-1])

    def _rows_at(self, positions: slice) -> slice:
        return slice(positions.start * self._rows_of_one, positions.stop * self._rows_of_one)

    def read(self, batch: "Batch", positions: slice) -> int:
        return self._rows.read(batch, self._rows_at(positions)).data

    def write(self, batch: "Batch", positions: slice) -> int:
        return self._rows.write(batch, self._rows_at(positions)).data


class Part(NamedTuple):
    """One batch's share of the sequences, none of them empty."""

    span: splits.Span
    before: Addresses
    """The address of each one's first state, or 0 for zeros."""
    after: Addresses

    def groups(self, problem: Problem, block_width: int) -> int:
        return len(self.before) * problem.heads * ceil_div(problem.n, block_width)

    def upload(self, batch: "Batch", first_chunks: splits.Integers | int = 0) -> int:
        """The table of tasks, with the longest first so that none starts late."""
        ptr = self.span.ptr
        table = np.empty((len(self.before), _ENTRY_BYTES // 8), np.int64)
        words, counts = table.view(np.int32), np.diff(ptr)
        words[:, 0], words[:, 1], words[:, 2], words[:, 3] = ptr[:-1], counts, first_chunks, 0
        table[:, 2], table[:, 3] = self.before.view(np.int64), self.after.view(np.int64)
        return batch.upload(torch.from_numpy(table[np.argsort(-counts, kind="stable")]), pad=False)


class Sequences:
    """Moves their states. Those of the empty ones stay on the host."""

    def __init__(
        self,
        stream: "Stream",
        ptr: Tensor,
        initial: Tensor | None,
        final: Tensor,
        reverse: bool = False,
    ) -> None:
        self._stream, self._initial, self._final, self._reverse = stream, initial, final, reverse
        self._state_bytes = bytes_of_one(final)
        self._carries = [0, 0]
        is_empty = ptr.diff() == 0
        (self._used,) = (~is_empty).numpy().nonzero()
        self._ptr = np.append(0, ptr.numpy()[self._used + 1])
        if len(self._used) < len(final):
            final[is_empty] = 0 if initial is None else initial.detach()[is_empty]

    def spans(self, position_bytes: int, sequence_bytes: int = 0) -> Iterator[splits.Span]:
        """In the order of the scan. `sequence_bytes` is what each needs beside its states."""
        sequence_bytes += _ENTRY_BYTES + self._state_bytes * (1 if self._initial is None else 2)
        budget = self._stream.budget(tuning.STATES_PER_BATCH * sequence_bytes)
        found = splits.spans(self._ptr, position_bytes, sequence_bytes, budget)
        return reversed(list(found)) if self._reverse else found

    def part(self, batch: "Batch", span: splits.Span) -> Part:
        """For each span in turn."""
        used = self._used[span.segments]
        starting, ending = slice(int(span.continues), None), slice(len(used) - int(span.unfinished))
        if self._reverse:
            starting, ending = ending, starting
        if (span.continues or span.unfinished) and not self._carries[0]:
            self._carries = [self._stream.scratch(self._state_bytes).address for _ in range(2)]
        self._carries.reverse()  # one sequence may read its carry while another writes the next
        before, after = (np.full(len(used), carry, np.uint64) for carry in self._carries)
        before[starting] = self._move(batch.upload, self._initial, used[starting])
        after[ending] = self._move(batch.download, self._final, used[ending])
        return Part(span, before, after)

    def _move(
        self, move: Callable[..., int], states: Tensor | None, sequences: splits.Integers
    ) -> Addresses:
        if states is None or not len(sequences):
            return np.zeros(len(sequences), np.uint64)
        offsets = np.arange(len(sequences), dtype=np.uint64) * np.uint64(self._state_bytes)
        return offsets + np.uint64(move(*select(states, sequences)))
