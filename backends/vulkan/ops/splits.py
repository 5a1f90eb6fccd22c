"""Cuts the positions into spans, one for each batch, and a span's segments into splits.

The offsets are on the host, so a workgroup is told its split and need not search for it.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.stream import Batch

Integers = NDArray[np.int64]

NONE = -1
SPLIT_BYTES = 16


class Span(NamedTuple):
    segments: slice
    positions: slice
    ptr: Integers
    """Of its part of each of its segments, from 0."""
    continues: bool
    """Its first segment began in the span before."""
    unfinished: bool
    """Its last segment goes on in the next."""


def spans(ptr: Integers, position_bytes: int, segment_bytes: int, budget: int) -> Iterator[Span]:
    """Each fits the budget, or is one position. A segment is paid for in each of its spans."""
    count = len(ptr) - 1
    cost_to = ptr * position_bytes + np.arange(count + 1) * segment_bytes
    first = begin = 0
    while first < count:
        limit = begin * position_bytes + first * segment_bytes + budget
        last = max(first, int(cost_to.searchsorted(limit, "right")) - 1)  # those before it fit
        end = max(begin, int(ptr[last]))
        unfinished = False
        if last < count:
            reach = (limit - (last + 1) * segment_bytes) // position_bytes
            if reach > end or last == first:
                end = min(max(reach, end + 1), int(ptr[last + 1]))
                unfinished = end < ptr[last + 1]
                last += 1
        local = ptr[first : last + 1].clip(begin, end) - begin
        yield Span(slice(first, last), slice(begin, end), local, begin > ptr[first], unfinished)
        first, begin = last - int(unfinished), end


class Splits(NamedTuple):
    """The fields of `Piece` in kernels/common.glsl, which is the shaders' name for a split."""

    begin: Integers
    rows: Integers
    segment: Integers
    partial: Integers

    @property
    def total(self) -> int:
        return len(self.begin)

    def longest_first(self) -> "Splits":
        order = np.argsort(-self.rows, kind="stable")
        return Splits(*(field[order] for field in self))

    def upload(self, batch: "Batch") -> int:
        return batch.upload(torch.from_numpy(np.stack(self, axis=1, dtype=np.int32)), pad=False)


def cut(ptr: Integers, most: int) -> Splits:
    """Splits of at most `most` rows, in order. An empty segment gets an empty one."""
    counts = np.maximum(-(-np.diff(ptr) // most), 1)
    segment = np.repeat(np.arange(len(counts)), counts)
    begin = ptr[segment] + (np.arange(len(segment)) - (counts.cumsum() - counts)[segment]) * most
    rows = np.minimum(ptr[segment + 1] - begin, most)
    return Splits(begin, rows, segment, np.full_like(begin, NONE))
