"""What the launches of both products share."""

import contextlib
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from opsdispatch.plugin import Problem

TILE_SHIFT = 6
TILE = 1 << TILE_SHIFT

_VECTOR_BYTES = 16


def constants(problem: Problem) -> dict[str, object]:
    """Each new set of values is compiled afresh, so K and N count only by their alignment."""
    vector = _VECTOR_BYTES // problem.dtype.itemsize
    return {
        "TILE": TILE,
        "DEPTH": 32 if problem.dtype.itemsize == 2 or "tf32" in problem.flags else 16,
        "VECTOR": vector if problem.k % vector == problem.n % vector == 0 else 1,
        "SUM": tl.float64 if problem.dtype == torch.float64 else tl.float32,
        # Triton's default is TF32 on the devices that have it.
        "PRECISION": None if "tf32" in problem.flags else "ieee",
    }


def count_tiles(size: int) -> int:
    return -(-size // TILE)


def launch_scope(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Makes the contexts to launch in. Raises if Triton has no working driver for the device."""
    if device.type == "cpu":
        return partial(np.errstate, all="ignore")  # the interpreter's NumPy would warn of NaN
    # Triton launches on the current device, wherever the tensors are.
    scope = partial(torch.get_device_module(device).device, device.index)
    with scope():
        triton.runtime.driver.active.get_current_target()
    return scope
