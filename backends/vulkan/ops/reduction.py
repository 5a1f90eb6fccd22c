"""Sums over segments of any length, in a fixed order and with no atomics.

A segment of one split is written straight to the output. The splits of any other leave float32
partials, which a second dispatch adds. A segment that goes on in the next batch leaves its sum so
far on the device, to be the first of its partials there.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opsdispatch.backends.vulkan.ops import splits
from opsdispatch.backends.vulkan.ops.rows import Window
from opsdispatch.backends.vulkan.ops.splits import NONE, Span, Splits
from opsdispatch.backends.vulkan.runtime.variant import (
    PLAIN_THREADS,
    TYPES,
    Variant,
    ceil_div,
    padded,
)

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.memory import Buffer
    from opsdispatch.backends.vulkan.runtime.stream import Batch, Stream


class Targets(NamedTuple):
    """The first three arguments of a shader that sums splits, and how many splits there are."""

    addresses: tuple[int, int, int]
    splits: int


def sum_variant(
    dtype: torch.dtype, input_dtype: torch.dtype, indexed: bool = False, weighted: bool = False
) -> Variant:
    constants = PLAIN_THREADS, TYPES[dtype], TYPES[input_dtype], indexed, weighted
    return Variant("segment_sum", constants)


def add_rows(
    batch: "Batch",
    targets: Targets,
    dtypes: tuple[torch.dtype, torch.dtype],
    rows: Window,
    width: int,
    weights: int = 0,
    heads: int = 1,
) -> None:
    """Dispatches kernels/sparse/segment_sum.comp. `dtypes` are the results' and the rows'."""
    variant = sum_variant(*dtypes, indexed=bool(rows.indices), weighted=bool(weights))
    groups = ceil_div(targets.splits * padded(width) // 4, PLAIN_THREADS)
    addresses = *targets.addresses, *rows, weights
    batch.dispatch(variant, groups, addresses, (targets.splits, width, heads))


class Reduction:
    """Fills `out`, which has a row or a matrix for each segment, from the spans in order."""

    def __init__(self, stream: "Stream", out: Tensor, split_rows: int) -> None:
        self._stream, self._out, self._split_rows = stream, out, split_rows
        self._width: int = out.shape[1:-1].numel() * padded(out.shape[-1])
        self._whole = stream.borrow(out)
        self._carries: list[Buffer] = []  # the one to read, and the one to write
        self.segment_bytes = self._width * out.itemsize + splits.SPLIT_BYTES
        # At worst a segment is one row longer than a split, and has two partials.
        self.position_bytes = ceil_div(2 * 4 * self._width + splits.SPLIT_BYTES, split_rows)

    @contextlib.contextmanager
    def over(self, batch: "Batch", span: Span) -> Iterator[Targets]:
        """The block dispatches the shader that sums each split."""
        cut = splits.cut(span.ptr, self._split_rows)
        counts = np.bincount(cut.segment)
        has_partials = counts > 1
        has_partials[0] |= span.continues
        has_partials[-1] |= span.unfinished
        results = self._results(batch, span)
        if not has_partials.any():
            yield Targets((cut.upload(batch), results, 0), cut.total)
            return

        leaves_partial = has_partials[cut.segment]
        slots = leaves_partial.cumsum() - 1 + span.continues
        cut = cut._replace(partial=np.where(leaves_partial, slots, NONE)).longest_first()
        partial_bytes = 4 * self._width
        partials = batch.scratch((int(slots[-1]) + 1) * partial_bytes)
        if span.continues:
            self._carries.reverse()
            batch.copy(self._carries[0], partials, partial_bytes)
        yield Targets((cut.upload(batch), results, partials.address), cut.total)

        counts[0] += span.continues
        (summed,) = has_partials.nonzero()
        terms, to = counts[summed], np.full_like(summed, NONE)
        carry = 0
        if span.unfinished:
            self._carries = self._carries or [self._stream.scratch(partial_bytes) for _ in range(2)]
            to[-1], carry = 0, self._carries[1].address
        totals = Splits(terms.cumsum() - terms, terms, summed, to)
        targets = Targets((totals.upload(batch), results, carry), totals.total)
        dtypes = self._out.dtype, torch.float32
        add_rows(batch, targets, dtypes, Window(partials.address), self._width)

    def _results(self, batch: "Batch", span: Span) -> int:
        first, last = int(span.segments.start), span.segments.stop - span.unfinished
        if self._whole:
            return self._whole + first * self._width * self._out.itemsize
        return batch.download(self._out[first:last])
