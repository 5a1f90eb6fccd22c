"""How a pass of attention spreads a head over lanes, and rows and heads over blocks.

It is the Python side of `columns.cuh` and `walk.cuh` in `kernels/attention/`.
"""

import enum
import math
from typing import NamedTuple

from opsdispatch.backends.cuda import tuning
from opsdispatch.backends.cuda.ops.tiling import VECTOR_BYTES, WARP_SIZE, ceil_div
from opsdispatch.plugin import Problem, sum_dtype

SUMMARY_WORDS = 4
"""The sums that the pass by target leaves for each target and head."""

_REGISTER_BYTES = 4
_REGISTERS = 2**16  # of a multiprocessor
_MOST_THREADS = 1024  # that every multiprocessor can have at once
_MOST_SLOTS = 8  # more would take long to compile


class Pass(enum.Enum):
    FORWARD = enum.auto()
    BY_TARGET = enum.auto()
    BY_SOURCE = enum.auto()
    SHARED_BY_SOURCE = enum.auto()
    """A team takes all heads of a shared value."""


class Shape(NamedTuple):
    lanes: int
    """Of a team."""
    slots: int
    """The vectors that a lane holds of one row."""
    length: int
    """The columns of a vector."""
    is_tiled: bool
    """A team holds less than a head."""
    tiles: int
    in_flight: int
    state_words: int
    """At least as many as a thread's state has sums."""
    min_blocks: int
    """How many should fit on a multiprocessor, which caps their registers."""
    block_rows: int
    block_heads: int
    depth: int
    """Of the grid."""

    @property
    def split_words(self) -> int:
        """The sums that one split leaves in the workspace."""
        return self.depth * self.block_heads * self.lanes * self.state_words


def gradient_passes(problem: Problem) -> list[Pass]:
    if "shared" not in problem.flags:
        return [Pass.BY_TARGET, Pass.BY_SOURCE]
    if "additive" in problem.flags:
        return [Pass.BY_TARGET, Pass.BY_SOURCE, Pass.SHARED_BY_SOURCE]
    return [Pass.BY_TARGET, Pass.SHARED_BY_SOURCE]


class _Rows(NamedTuple):
    """How many rows of a head's width a team has in registers."""

    own: int
    gathered: int
    """For each position in flight."""
    sums: int


def _rows(problem: Problem, kind: Pass) -> _Rows:
    flags = problem.flags
    query, edge, vector = "additive" not in flags, "edge" in flags, "gatv2" in flags
    source = 1 + (query and "keyless" not in flags)
    if kind is Pass.FORWARD:
        return _Rows(query + vector, source + edge, 1)
    if kind is Pass.BY_TARGET:
        return _Rows(query + 1 + vector, source + edge, 2 * query)
    if "shared" in flags and "additive" in flags:
        return _Rows(0, 1, 1)
    return _Rows(source + vector, query + 1 + edge, source + vector)


def choose(problem: Problem, kind: Pass, is_aligned: bool) -> Shape:
    """Passes that take the same dot product get the same team, and so the same bits."""
    is_additive, is_shared = "additive" in problem.flags, "shared" in problem.flags
    widths = [problem.n] if is_additive else [problem.k, problem.n]
    if is_shared and kind is Pass.BY_SOURCE:
        widths = [1]  # it makes only d_key and d_bias
    length = math.gcd(VECTOR_BYTES // problem.dtype.itemsize, *widths) if is_aligned else 1
    vectors = max(widths) // length
    usual_slots = ceil_div(tuning.ATTENTION_LANE_COLUMNS, length)
    lanes = max(min(vectors, tuning.ATTENTION_LEAST_LANES), ceil_div(vectors, usual_slots))
    lanes = min(1 << (lanes - 1).bit_length(), WARP_SIZE)

    sum_bytes = sum_dtype(problem.dtype).itemsize
    most_slots = tuning.ATTENTION_SUM_REGISTERS * _REGISTER_BYTES // (length * sum_bytes)
    if is_additive and kind in (Pass.FORWARD, Pass.SHARED_BY_SOURCE):
        most_slots = usual_slots  # with no dot product to repeat, tiles cost next to nothing
    slots = min(ceil_div(vectors, lanes), most_slots, _MOST_SLOTS)
    written = {Pass.FORWARD: problem.n, Pass.BY_TARGET: problem.k}.get(kind, max(widths))
    tiles = ceil_div(written, lanes * slots * length)

    rows = _rows(problem, kind)
    row_registers = slots * ceil_div(length * problem.dtype.itemsize, _REGISTER_BYTES)
    in_flight = tuning.ATTENTION_GATHER_REGISTERS // (rows.gathered * row_registers)
    in_flight = max(1, min(in_flight, tuning.ATTENTION_MOST_IN_FLIGHT))
    # The rows that a team keeps are widened once, outside its loop.
    kept = (rows.own + rows.sums) * slots * length + tuning.ATTENTION_OTHER_REGISTERS
    registers = kept * sum_bytes // _REGISTER_BYTES + in_flight * rows.gathered * row_registers
    if kind in (Pass.BY_SOURCE, Pass.SHARED_BY_SOURCE):
        registers += in_flight * SUMMARY_WORDS * sum_bytes // _REGISTER_BYTES
    threads = min(_REGISTERS // registers, _MOST_THREADS)

    heads = 1 if kind is Pass.SHARED_BY_SOURCE else problem.heads
    teams = tuning.ATTENTION_THREADS // lanes
    head_groups = ceil_div(heads, teams)
    block_heads = ceil_div(heads, head_groups)
    return Shape(
        lanes=lanes,
        slots=slots,
        length=length,
        is_tiled=lanes * slots < vectors,
        tiles=tiles,
        in_flight=in_flight,
        state_words=rows.sums * slots * length + (5 if kind is Pass.BY_TARGET else 2),
        min_blocks=max(threads // tuning.ATTENTION_THREADS, 1),
        block_rows=teams // block_heads,
        block_heads=block_heads,
        depth=head_groups * tiles,
    )
