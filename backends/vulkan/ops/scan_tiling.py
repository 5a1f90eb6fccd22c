"""Divides a scan among workgroups; see kernels/scan/scan_tile.glsl."""

from typing import NamedTuple

import torch

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.runtime.adapter import Adapter
from opsdispatch.backends.vulkan.runtime.variant import ceil_div, padded

_STRIP_COLUMNS = 32  # a cache line of float32
_QUAD = 4


def is_padded(width: int) -> bool:
    """Narrow rows are not, since that would multiply their bytes."""
    return width > _STRIP_COLUMNS


def pitch_of(width: int) -> int:
    return padded(width) if is_padded(width) else width


class Tiling(NamedTuple):
    threads: int
    items: int
    columns: int
    run_tiles: int = 1

    @property
    def teams(self) -> int:
        teams = self.threads // self.columns
        return teams - teams % _QUAD if self.columns % _QUAD else teams  # tiles start at quads

    @property
    def run_rows(self) -> int:
        return self.teams * self.items * self.run_tiles


class Tiler:
    """On an H100 a dispatch takes as long as copying 10 MB, so this tries to need only three."""

    def __init__(self, adapter: Adapter, carried: torch.dtype) -> None:
        self._items = tuning.SCAN_ITEMS[carried]
        shared_bytes = self._items * carried.itemsize + 2 * (carried.itemsize + 8)  # `joined` too
        most = min(
            tuning.SCAN_MOST_THREADS, adapter.max_threads, adapter.shared_bytes // shared_bytes
        )
        self._most_threads = 1 << (most.bit_length() - 1)

    def usual(self, width: int) -> Tiling:
        return Tiling(tuning.SCAN_THREADS, self._items, min(width, _STRIP_COLUMNS))

    def _single_tiles(self, width: int) -> list[Tiling]:
        """The shapes for a matrix that is one tile high, the lowest first."""
        strips = [
            tuning.SCAN_THREADS >> step
            for step in range((tuning.SCAN_THREADS // _QUAD).bit_length())
        ]
        choices = [each for each in strips if each < 2 * width] if is_padded(width) else [width]
        tallest = Tiling(self._most_threads, self._items, choices[-1])
        return [
            *(Tiling(tuning.SCAN_THREADS, self._items, columns) for columns in choices),
            tallest,
        ]

    def choose(self, rows: int, width: int, may_be_tall: bool) -> Tiling:
        """Tall tiles read memory badly, so they are for the effects, which lie in the cache."""
        usual, singles = self.usual(width), self._single_tiles(width)
        for single in singles:
            if rows <= single.run_rows and (may_be_tall or single.run_rows <= usual.run_rows):
                return single
        run_tiles = ceil_div(ceil_div(rows, usual.run_rows), singles[-1].run_rows)
        looping = usual._replace(run_tiles=run_tiles)
        groups = ceil_div(rows, looping.run_rows) * ceil_div(width, usual.columns)
        return (
            looping
            if groups >= tuning.SCAN_LEAST_GROUPS and run_tiles <= tuning.SCAN_MOST_RUN_TILES
            else usual
        )
