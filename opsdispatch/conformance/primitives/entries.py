"""The sizes and keys that the primitives over a graph's edges share."""

from collections.abc import Callable

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int32, torch.int64)
INT32_MOST = 2**31 - 2
"""The core uses int32 only if no count is larger."""

_TILES = (32, 256, 1024, 2048, 3072, 4096, 8192, 16_384, 32_768)
SIZES = (0, 1, 2, *(tile + step for tile in _TILES for step in (-1, 0, 1)), 2**17, 2**18 + 1)
MILLION = 2**20 + 3

Arrange = Callable[[Tensor, int], Tensor]
"""Makes keys below a bound out of uniformly random ones."""


def as_drawn(keys: Tensor, bound: int) -> Tensor:
    return keys


ARRANGEMENTS: dict[str, Arrange] = {
    "sorted": lambda keys, bound: keys.sort().values,
    "reversed": lambda keys, bound: keys.sort(descending=True).values,
    "all_first": lambda keys, bound: torch.zeros_like(keys),
    "all_last": lambda keys, bound: torch.full_like(keys, bound - 1),
    "hub": lambda keys, bound: keys.masked_fill(keys % 4 > 0, bound // 2),
    "skewed": lambda keys, bound: (bound - 1) // (keys + 1),
    "empty_runs": lambda keys, bound: (keys % 3 + 1) * bound // 4,
    "ends_only": lambda keys, bound: keys % 2 * (bound - 1),
}


def draw_keys(
    random: torch.Generator,
    size: int,
    bound: int,
    arrange: Arrange = as_drawn,
    negative: float = 0,
) -> Tensor:
    """Keys as `check_edges` leaves them, of which the share `negative` was out of range."""
    if not bound:
        return torch.full((size,), -1, device="cpu")
    keys = torch.randint(bound, (size,), generator=random, device="cpu")
    keys[size // 2 :][:1] = bound - 1  # so that the highest bit is in use
    is_negative = torch.rand(size, generator=random, device="cpu") < negative
    return arrange(keys, bound).masked_fill(is_negative, -1)
