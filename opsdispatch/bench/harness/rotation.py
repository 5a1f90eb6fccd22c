"""Copies of small inputs, used in turn, so that no call finds its input in the cache."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor

MAX_COPIES = 256
ASSUMED_CACHE_BYTES = 64 << 20


@functools.cache
def cache_bytes(device: torch.device) -> int:
    """The size of the last-level cache."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    try:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) for file in files) << 10
    except (OSError, ValueError):
        return ASSUMED_CACHE_BYTES


def copies(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Enough equal sets to fill the cache twice, the given one first.

    All contenders draw from one `itertools.cycle` of them, which costs each some 30 ns a call.
    """
    wanted = 2 * cache_bytes(tensors[0].device) / sum(each.nbytes for each in tensors)
    more = range(min(math.ceil(wanted), MAX_COPIES) - 1)
    return [tensors, *(tuple(map(_copy, tensors)) for _ in more)]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
