"""Divides a matrix state among workgroups, from what the device lists."""

from collections.abc import Iterator
from typing import NamedTuple

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.runtime.adapter import Adapter
from opsdispatch.backends.vulkan.runtime.variant import (
    PLAIN_THREADS,
    TYPES,
    Variant,
    ceil_div,
    name_of,
)
from opsdispatch.plugin import Problem

MAX_DEPTH = 256  # of a state: more rows would not stay in registers


def _depth(k: int) -> int:
    return max(32, 1 << (k - 1).bit_length())


def _common(problem: Problem, adapter: Adapter) -> tuple[int, bool]:
    return TYPES[problem.dtype], adapter.kind != "software"


def _groups(problem: Problem, width: int) -> int:
    """At least."""
    return problem.segments // 2 * problem.heads * ceil_div(problem.n, width)


class Teams(NamedTuple):
    """The constants of kernels/delta/state_teams.glsl."""

    threads: int
    type: int
    unrolls: bool
    depth: int
    subgroup_size: int
    team: int
    stage: int

    @property
    def width(self) -> int:
        return 4 * self.threads // self.team

    def variant(self, shader: str) -> Variant:
        return Variant(shader, tuple(self), self.subgroup_size)


def teams(problem: Problem, adapter: Adapter) -> Teams:
    depth, subgroup = _depth(problem.k), adapter.subgroup_size
    # Small teams shuffle less, and large ones make more workgroups and need fewer registers.
    is_full = _groups(problem, 64) >= 2 * tuning.DELTA_ENOUGH_GROUPS
    team = min(subgroup, depth // 4, 8 if is_full and depth < MAX_DEPTH else 16)
    threads = max(subgroup, min(PLAIN_THREADS, adapter.max_subgroups * subgroup))
    stage = team
    while stage * (8 * depth + 16 * threads // team + 8) > adapter.shared_bytes:
        stage //= 2
    return Teams(threads, *_common(problem, adapter), depth, subgroup, team, stage)


class Chunking(NamedTuple):
    """The constants of kernels/delta/delta_chunks.glsl and kernels/delta/delta_chunked.comp."""

    threads: int
    type: int
    unrolls: bool
    chunk: int
    subgroup_size: int
    fragment_m: int
    side: int
    depth: int
    width: int
    has_beta: bool

    @property
    def record_bytes(self) -> int:
        return 4 * self.chunk * (self.chunk + 2)

    def shared_bytes(self, tier: str) -> int:
        keys, values = 4 * (self.depth + 8), 4 * (self.width + 4)
        conversions = 0 if tier == "coopmat2" else self.width * (6 * self.side + 32)
        return self.chunk * (keys + values + 32) + self.record_bytes + conversions

    def variants(self, tier: str, dtype: str) -> tuple[Variant, Variant]:
        """To prepare the chunks, and to walk along them."""
        subgroup = self.subgroup_size
        preparing = max(2 * self.chunk, subgroup), *self[1:7]
        return (
            Variant(f"delta_prepare.coopmat.{dtype}", preparing, subgroup),
            Variant(f"delta_chunked.{tier}.{dtype}", tuple(self), subgroup),
        )


def _chunkings(tier: str, problem: Problem, adapter: Adapter) -> Iterator[Chunking]:
    dtype, subgroup, depth = name_of(problem.dtype), adapter.subgroup_size, _depth(problem.k)
    shapes = sorted(adapter.shapes_for("coopmat", dtype), key=lambda it: -it.m * it.n)
    most_threads = min(adapter.max_threads, adapter.max_subgroups * subgroup)
    needs_help = (
        _groups(problem, tuning.DELTA_NARROW) < 2 * tuning.DELTA_ENOUGH_GROUPS or depth == MAX_DEPTH
    )
    least_threads = min(tuning.DELTA_HELPED_THREADS if needs_help else PLAIN_THREADS, most_threads)
    if adapter.kind == "software":
        least_threads = 0  # lavapipe needs every subgroup at a subgroup's barrier
    for chunk in (32, 16):
        for _, m, n, k, _ in shapes:
            if n != k or chunk % n or min(2 * chunk, subgroup) % m or (m | n) % 8:
                continue
            for width in (each for each in tuning.DELTA_WIDTHS if each % m == 0):
                threads = max(width // m * subgroup, least_threads)
                fields = *_common(problem, adapter), chunk, subgroup, m, n, depth, width
                chunking = Chunking(threads, *fields, has_beta="beta" in problem.flags)
                has_room = chunking.shared_bytes(tier) <= adapter.shared_bytes
                if has_room and max(threads, 2 * chunk) <= most_threads:
                    yield chunking


def chunking(tier: str, problem: Problem, adapter: Adapter) -> Chunking | None:
    """The widest block that is more than half used and leaves enough workgroups."""
    fitting = list(_chunkings(tier, problem, adapter))
    for each in fitting:
        is_used = each.width < 2 * problem.n
        if each.width <= tuning.DELTA_NARROW or (
            is_used and _groups(problem, each.width) >= tuning.DELTA_ENOUGH_GROUPS
        ):
            return each
    return None
