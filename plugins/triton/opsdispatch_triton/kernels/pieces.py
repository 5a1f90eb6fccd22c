"""Cuts the segments into pieces of at most 2^shift rows, which a program finds from `ptr` alone.

Segment s owns the slots from (ptr[s] >> shift) + s up to the next segment's. That is enough for its
pieces and wastes at most one slot, so the host can size the grid without reading `ptr`.
"""

import triton
import triton.language as tl


@triton.jit
def find_last(
    ptr: tl.tensor, segments: tl.tensor, shift: tl.tensor, limit: tl.tensor, SPARE: tl.constexpr
) -> tl.tensor:
    """The last s, up to and with `segments`, for which (ptr[s] >> shift) + SPARE * s <= limit."""
    low = tl.zeros((), tl.int64)
    high = low + segments
    while low < high:
        middle = (low + high + 1) >> 1
        within = (tl.load(ptr + middle) >> shift) + SPARE * middle <= limit
        low = tl.where(within, middle, low)
        high = tl.where(within, high, middle - 1)
    return low


@triton.jit
def find_piece(ptr: tl.tensor, segments: tl.tensor, shift: tl.tensor, slot: tl.tensor) -> tl.tuple:
    """A slot's segment, where that begins, and which of its pieces the slot holds.

    The leftover positions, from ptr[segments] on, count as one more segment.
    """
    segment = find_last(ptr, segments, shift, slot, SPARE=1)
    begin = tl.load(ptr + segment)
    return segment, begin, slot - segment - (begin >> shift)


@triton.jit
def rows_at(order: tl.tensor, positions: tl.tensor, present: tl.tensor) -> tl.tensor:
    rows = positions
    if order is not None:
        rows = tl.load(order + positions, present, other=0)
    return rows
