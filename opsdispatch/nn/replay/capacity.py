"""Learns from the batches so far how much room the next ones will need."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from opsdispatch.nn.replay.batch import Batch

LEARNING_BATCHES = 8

_DEVIATIONS = 6
_LEAST_SHARE = 0.75  # of the median. A smaller size is taken for an epoch's last batch.
_FIRST_MARGIN, _LAST_MARGIN = 0.04, 0.5  # over the largest size. It doubles at each growth.
_REMEMBERED = 128
_CLOSE_OVERFLOWS = 50  # two within so many batches are too frequent


def sizes_of(batch: Batch) -> list[int]:
    """The count of each kind, and then each edge type's number of distinct targets."""
    targets = [batch.tensors[kind][1].unique() for kind in batch.layout.edge_kinds()]
    return [*batch.counts, *map(len, targets)]


class Capacity:
    def __init__(self) -> None:
        self._seen: deque[Sequence[int]] = deque(maxlen=_REMEMBERED)
        self._margin = _FIRST_MARGIN
        self._since_overflow = math.inf

    def add(self, sizes: Sequence[int]) -> None:
        self._seen.append(sizes)
        self._since_overflow += 1

    def must_grow(self) -> bool:
        """To be asked once for each batch that did not fit."""
        is_frequent = self._since_overflow <= _CLOSE_OVERFLOWS
        self._since_overflow = math.inf if is_frequent else 0
        if is_frequent:
            self._margin = min(2 * self._margin, _LAST_MARGIN)
        return is_frequent

    def bounds(self) -> list[int]:
        return [self._bound(sizes) for sizes in zip(*self._seen, strict=True)]

    def _bound(self, sizes: Sequence[int]) -> int:
        middle, largest = statistics.median(sizes), max(sizes)
        usual = [size for size in sizes if size >= _LEAST_SHARE * middle]
        variance = statistics.fmean((size - middle) ** 2 for size in usual)
        likely = middle + _DEVIATIONS * math.sqrt(variance)
        chance = _DEVIATIONS * math.sqrt(largest + 1)  # few batches may hide a count's variance
        bound = max(min(likely, (1 + _LAST_MARGIN) * largest), (1 + self._margin) * largest)
        return math.ceil(max(bound, middle + chance))
