"""The settings that are read at every call, and that a prepared call depends on."""

from collections.abc import Hashable

import torch
from torch import Tensor

from opsdispatch import environment
from opsdispatch._compat.modes import matmul_precision

_MODES = ("raise", "strict", "warn")

_backend = environment.reader("OPSDISPATCH_BACKEND")
_bounds_check = environment.reader("OPSDISPATCH_BOUNDS_CHECK")


def current() -> Hashable:
    return _backend(), _bounds_check(), matmul_precision()


def bounds_mode() -> str:
    """The value of OPSDISPATCH_BOUNDS_CHECK."""
    given = _bounds_check()
    if not given:
        return "raise"
    chosen = given.strip().lower() or "raise"
    if chosen not in _MODES:
        raise ValueError(f"OPSDISPATCH_BOUNDS_CHECK must be {', '.join(_MODES)}; got '{given}'")
    return chosen


def precision_flags(inputs: Tensor) -> tuple[str, ...]:
    allowed = inputs.dtype == torch.float32 and inputs.is_cuda and matmul_precision() == "tf32"
    return ("tf32",) if allowed else ()
