"""Tells the scans' shaders where segments start, with a bit for each row."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opsdispatch.backends.vulkan.ops.splits import Integers

_WORD_BITS = 32


class Restarts(NamedTuple):
    rows: Integers
    """Rising, and counted from the first row that was asked about."""
    states: Integers
    """For each, its row of `initial` taken as `[segments * batches, width]`."""


class Segmentation:
    """The rows at which a scan restarts, when its batches are laid end to end."""

    def __init__(self, ptr: Integers, batches: int, reverse: bool) -> None:
        self._batches, self._length = batches, int(ptr[-1])
        (self._used,) = np.diff(ptr).nonzero()
        self._firsts = ptr[self._used + 1] - 1 if reverse else ptr[self._used]

    def _count_before(self, row: int) -> int:
        batch, position = divmod(row, self._length)
        return batch * len(self._firsts) + int(self._firsts.searchsorted(position))

    def within(self, rows: slice) -> Restarts:
        numbers = np.arange(self._count_before(rows.start), self._count_before(rows.stop))
        batch, place = np.divmod(numbers, len(self._firsts))
        return Restarts(
            batch * self._length + self._firsts[place] - rows.start,
            self._used[place] * self._batches + batch,
        )


def _words(rows: int) -> int:
    return rows // _WORD_BITS + 2  # a shader reads two at a time


def as_bits(marked: Integers, rows: int) -> Tensor:
    flags = np.zeros(_words(rows) * _WORD_BITS, dtype=np.bool_)
    flags[marked] = True
    return torch.from_numpy(np.packbits(flags, bitorder="little").view(np.int32)).view(-1, 1)


def counts_before_words(marked: Integers, rows: int) -> Tensor:
    counts = np.bincount(marked // _WORD_BITS + 1, minlength=_words(rows))
    return torch.from_numpy(counts.cumsum(dtype=np.int32)).view(-1, 1)


def last_in_runs(marked: Integers, rows: int, run_rows: int, reverse: bool) -> tuple[Tensor, int]:
    """In the order of the scan: each run's last marked row, or else its first row, and how many
    rows of the runs come before those."""
    tops = np.arange(0, rows, run_rows)
    firsts = np.minimum(tops + run_rows, rows) - 1 if reverse else tops
    lasts = firsts.copy()
    (np.minimum if reverse else np.maximum).at(lasts, marked // run_rows, marked)
    return torch.from_numpy(lasts), int(np.abs(lasts - firsts).sum())
