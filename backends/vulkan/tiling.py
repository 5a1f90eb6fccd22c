"""Chooses a product's tile from what the device lists, for each of the three tiers."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from opsdispatch.backends.vulkan import probe
from opsdispatch.backends.vulkan.adapter import Adapter
from opsdispatch.backends.vulkan.variant import TYPES, Variant, padded
from opsdispatch.plugin import Device, Problem

_MAX_SUMS_PER_THREAD = 128  # more would not stay in registers


class Tile(NamedTuple):
    height: int
    width: int
    depth: int
    threads: int
    tuning: tuple[int, ...]
    """The tier's own constants, in the order of kernels/tier_*.glsl."""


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
        height, width, depth, threads, tuning = self.tile
        shader = op if self.tier == "tiled" else f"{op}.{self.tier}.{_name(self.dtype)}"
        options = a_transposed, b_transposed, indexed, has_bias
        constants = threads, TYPES[self.dtype], height, width, depth, *options, *tuning
        return Variant(shader, constants, self.subgroup_size)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _tiled(adapter: Adapter, problem: Problem) -> Iterator[Tile]:
    for height, width, threads, columns in ((128, 128, 256, 16), (64, 64, 128, 16)):
        depth = 16
        if 4 * (height + width) * (depth + 1) <= adapter.shared_bytes:
            yield Tile(height, width, depth, threads, (columns,))


def _coopmat(adapter: Adapter, problem: Problem) -> Iterator[Tile]:
    shapes = adapter.shapes_for("coopmat", _name(problem.dtype))
    subgroup = adapter.subgroup_size
    for height, width, rows, columns in ((128, 128, 2, 2), (64, 64, 2, 2), (32, 32, 1, 1)):
        depth = 32
        for _, m, n, k, _ in sorted(shapes, key=lambda it: it.m * it.n * it.k, reverse=True):
            # Fragments start on whole vectors of 8 elements.
            if height % (rows * m) or width % (columns * n) or depth % k or (m | n | k) % 8:
                continue
            operands = 2 * (height + width) * (depth + 8)
            results = 4 * rows * m * (width + 4 * columns)
            if max(operands, results) <= adapter.shared_bytes:
                tuning = columns, subgroup, m, n, k
                yield Tile(height, width, depth, rows * columns * subgroup, tuning)


def _coopmat2(adapter: Adapter, problem: Problem) -> Iterator[Tile]:
    shapes = adapter.shapes_for("coopmat2", _name(problem.dtype))
    for height, width, threads in ((128, 128, 256), (64, 64, 128)):
        depth, unroll = 32, 2
        if max(height, width) <= adapter.max_matrix_side and any(
            each.threads == threads and not (height % each.m or width % each.n or depth % each.k)
            for each in shapes
        ):
            yield Tile(height, width, depth, threads, (unroll, 0))


_CANDIDATES = {"tiled": _tiled, "coopmat": _coopmat, "coopmat2": _coopmat2}


def _tiles(tier: str, problem: Problem, adapter: Adapter) -> list[Tile]:
    """The largest first."""
    return [
        tile
        for tile in _CANDIDATES[tier](adapter, problem)
        if tile.threads <= adapter.max_threads
        and tile.height * tile.width <= _MAX_SUMS_PER_THREAD * tile.threads
    ]


def tiers(adapter: Adapter, dtype: torch.dtype) -> list[str]:
    """Those that the device has for this dtype, the best first."""
    matrix_tiers = [
        tier for tier in ("coopmat2", "coopmat") if adapter.shapes_for(tier, _name(dtype))
    ]
    return [*matrix_tiers, "tiled"]


def choose(tier: str, problem: Problem, device: Device) -> Tiling:
    adapter = probe.adapters()[device.index]
    tiles = _tiles(tier, problem, adapter)
    narrowest = min(problem.k, problem.n) if problem.op == "segment_outer" else problem.n
    # The largest that is more than half used; none below 64 wide unless nothing else fits.
    tile = next((each for each in tiles if each.width <= max(2 * narrowest - 1, 64)), tiles[-1])
    return Tiling(tier, problem.dtype, tile, adapter.subgroup_size if tier == "coopmat" else 0)


def cannot(tier: str, problem: Problem, device: Device) -> Iterator[str]:
    adapter = probe.adapters()[device.index]
    has_tier = tier == "tiled" or adapter.shapes_for(tier, "float16")
    is_half = problem.dtype in (torch.float16, torch.bfloat16)
    if has_tier and is_half and not _tiles(tier, problem, adapter):
        yield f"{device.name} lists no {_name(problem.dtype)} matrices that suit it"


def column_blocks(k: int, n: int, max_buffer_bytes: int) -> Iterator[slice]:
    """Ranges of N for which a float32 K x N matrix is a small part of the largest buffer."""
    step = max(8, max_buffer_bytes // 16 // (4 * padded(k + 1)) // 8 * 8)
    for left in range(0, n, step):
        yield slice(left, left + step)
