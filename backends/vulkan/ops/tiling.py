"""Chooses a product's tile from what the device lists, for each of the three tiers."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.backends.vulkan.runtime.adapter import INTEL, Adapter
from opsdispatch.backends.vulkan.runtime.variant import TYPES, Variant, name_of, padded
from opsdispatch.plugin import Device, Problem

_HALVES = (torch.float16, torch.bfloat16)
# Each one's name, rank, features and dtypes. They outrank the CPU's kernels, so under `auto` it is
# the cost that decides.
TIERS = [
    ("coopmat2", 100, ["coopmat2.workgroup"], _HALVES),
    ("coopmat", 98, ["coopmat.f16"], _HALVES),
    ("tiled", 96, [], tuple(TYPES)),
]

_MAX_SUMS_PER_THREAD = 128  # more would not stay in registers
_MAX_KEPT_DEPTH = 128  # likewise for a weight
_MAX_SUMS_ON_INTEL = 1024  # of a subgroup, which has 8 KB of registers on Xe2 whatever its size


class Tile(NamedTuple):
    height: int
    width: int
    depth: int
    threads: int
    tuning: tuple[int, ...]
    """The tier's own constants, in the order of kernels/matmul/tier_*.glsl."""
    stacked: int = 1
    """How many tiles, one below the other, a workgroup takes."""


class Tiling(NamedTuple):
    tier: str
    dtype: torch.dtype
    tile: Tile
    subgroup_size: int

    @property
    def follows_index(self) -> bool:
        return self.tier != "coopmat2"

    def variant(
        self,
        op: str,
        *,
        a_transposed: bool = False,
        b_transposed: bool = False,
        indexed: bool = False,
        has_bias: bool = False,
    ) -> Variant:
        height, width, depth, threads, tuning, _ = self.tile
        shader = op if self.tier == "tiled" else f"{op}.{self.tier}.{name_of(self.dtype)}"
        options = a_transposed, b_transposed, indexed, has_bias
        constants = threads, TYPES[self.dtype], height, width, depth, *options, *tuning
        return Variant(shader, constants, self.subgroup_size)


def _tiled(adapter: Adapter, problem: Problem) -> Iterator[Tile]:
    for threads in (256, 128):
        yield Tile(64, 64, 16, threads, tuning=(16,))


def _coopmat(adapter: Adapter, problem: Problem) -> Iterator[Tile]:
    shapes = adapter.shapes_for("coopmat", name_of(problem.dtype))
    subgroup = adapter.subgroup_size
    depth, rows, columns = 32, 2, 2  # the subgroups form a square
    if rows * columns > adapter.max_subgroups:
        return
    shapes.sort(key=lambda it: it.m * it.n * it.k, reverse=True)
    for height, width in ((128, 128), (64, 64), (32, 32)):
        for _, m, n, k, _ in shapes:
            # Fragments start on whole vectors of 8 elements.
            if height % (rows * m) or width % (columns * n) or depth % k or (m | n | k) % 8:
                continue
            operands = 2 * (height + width) * (depth + 8)
            results = 4 * rows * m * (width + 4 * columns)
            if max(operands, results) <= adapter.shared_bytes:
                tuning = columns, subgroup, m, n, k
                yield Tile(height, width, depth, rows * columns * subgroup, tuning)


def _coopmat2(adapter: Adapter, problem: Problem) -> Iterator[Tile]:
    tiles = [Tile(128, 128, 32, 256, (False, False)), Tile(64, 64, 32, 128, (False, False))]
    if problem.op == "segment_matmul" and 0 < problem.k <= _MAX_KEPT_DEPTH:
        depth = max(32, 1 << (problem.k - 1).bit_length())
        tiles[:0] = [Tile(32, width, depth, width, (True, True), stacked=16) for width in (128, 64)]
    shapes = adapter.shapes_for("coopmat2", name_of(problem.dtype))
    for tile in tiles:
        height, width, depth, threads, (_, via_shared), _ = tile
        shared_bytes = adapter.reserved_shared_bytes + via_shared * 2 * height * (width + 8)
        is_listed = any(
            each.threads == threads
            and not (height % each.m or width % each.n or depth % each.k)
            and not width % each.k  # a bfloat16 result is stored as a left operand
            for each in shapes
        )
        is_small = max(height, width, depth) <= adapter.max_matrix_side
        if is_listed and is_small and shared_bytes <= adapter.shared_bytes:
            yield tile


_CANDIDATES = {"tiled": _tiled, "coopmat": _coopmat, "coopmat2": _coopmat2}


def _tiles(tier: str, problem: Problem, adapter: Adapter) -> list[Tile]:
    """The best first, for a wide result."""
    most = _MAX_SUMS_PER_THREAD
    if adapter.vendor == INTEL:
        most = _MAX_SUMS_ON_INTEL // adapter.subgroup_size
    return [
        tile
        for tile in _CANDIDATES[tier](adapter, problem)
        if tile.threads <= adapter.max_threads and tile.height * tile.width <= most * tile.threads
    ]


def tiers(adapter: Adapter, dtype: torch.dtype) -> list[str]:
    """Those that the device has for this dtype, the best first."""
    matrix_tiers = [
        tier for tier in ("coopmat2", "coopmat") if adapter.shapes_for(tier, name_of(dtype))
    ]
    return [*matrix_tiers, "tiled"]


def choose(tier: str, problem: Problem, device: Device) -> Tiling:
    adapter = probe.adapters()[device.index]
    tiles = _tiles(tier, problem, adapter)
    narrowest = min(problem.k, problem.n) if problem.op == "segment_outer" else problem.n
    # The best that is more than half used, where 64 wide always counts as that.
    tile = next((each for each in tiles if each.width <= max(2 * narrowest - 1, 64)), tiles[-1])
    if adapter.kind == "software" and tier == "coopmat":
        tile = tiles[-1]  # lavapipe takes ten seconds and more to compile a large one
    return Tiling(tier, problem.dtype, tile, adapter.subgroup_size if tier == "coopmat" else 0)


def cannot(tier: str, problem: Problem, device: Device) -> Iterator[str]:
    adapter = probe.adapters()[device.index]
    has_tier = tier == "tiled" or adapter.shapes_for(tier, "float16")
    is_half = problem.dtype in _HALVES
    if has_tier and is_half and not _tiles(tier, problem, adapter):
        yield f"{device.name} lists no {name_of(problem.dtype)} matrices that suit it"


def column_blocks(k: int, n: int, max_buffer_bytes: int) -> Iterator[slice]:
    """Ranges of N for which a float32 K x N matrix is a small part of the largest buffer."""
    step = max(8, max_buffer_bytes // 8 // (4 * padded(k + 1)) // 8 * 8)
    for left in range(0, n, step):
        yield slice(left, left + step)
