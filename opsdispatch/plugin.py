"""All that a backend's author imports.

A plugin is a module with a function `opsdispatch_backends`, marked with `hookimpl`, that returns
its `Backend`s. It is found through the entry point group `opsdispatch`.

The core allocates the outputs, which come first, and a kernel fills every element of them. All
tensors are on `Problem.device`, and are contiguous unless said otherwise. Offsets and orders are
int64 and have been checked. Any size may be 0, but a call with nothing to write is skipped.

`segment_matmul(out, inputs, ptr, order, other, bias)`
    For each segment `s` and position `p` from `ptr[s]` up to `ptr[s + 1]`, with `r = order[p]`
    (`p` if `order` is None): `out[r] = inputs[r] @ other[s] + bias[s]`. With the flag `transposed`
    it is `other.mT` that is contiguous. `bias` may be None.

`segment_outer(out, sums, inputs, grads, ptr, order)`
    With `r` the rows of segment `s`: `out[s] = inputs[r].T @ grads[r]` and, unless `sums` is None,
    `sums[s] = grads[r].sum(0)`. An empty segment gets zeros. The bits are the same on every run.

After bad input `ptr[-1]` is less than the row count. The positions past it are *leftover*: they are
in no segment, and the core fills their rows of the output (see `Kernel.fills_leftover`).

Two primitives build plans from unchecked input, and describe what is wrong with it in `fault`:

`check_ptr(out, ptr, rows, fault, site)`
    Copies `ptr` to `out` if it starts at 0, never falls and ends at `rows` (anywhere if `rows` is
    negative). If not, fills `out` with zeros and reports the first bad entry.

`group_by_key(ptr, order, keys, fault, site)`
    A stable sort of the positions of `keys` into `len(ptr) - 1` segments. Those whose key is out of
    range come last, as leftover, and the first of them is reported.
"""

import enum
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pluggy
import torch

__all__ = [
    "API_VERSION",
    "FLOAT_DTYPES",
    "PRIMITIVES",
    "Backend",
    "Device",
    "Fault",
    "Kernel",
    "Problem",
    "Run",
    "Unavailable",
    "cache_dir",
    "hookimpl",
]

API_VERSION = 1
PRIMITIVES = ("segment_matmul", "segment_outer", "check_ptr", "group_by_key")
FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

hookimpl = pluggy.HookimplMarker("opsdispatch")

Run = Callable[..., None]


class Unavailable(RuntimeError):
    """Raised by a probe or a build. `remedy` says how to install what is missing, if anything."""

    def __init__(self, reason: str, *, remedy: str | None = None) -> None:
        super().__init__(f"{reason}; {remedy}" if remedy else reason)
        self.reason = reason
        self.remedy = remedy


class Fault(enum.IntEnum):
    """The kinds of bad entry.

    A kernel reports one by writing `[site, kind, position, value, bound]` to the int64 tensor
    `fault`, unless `fault[0]` is not 0. For a GPU, `fault` may be pinned host memory that is read
    without waiting, so `site` is written last.
    """

    START = 1  # the bound is 0
    FALL = 2  # the bound is the entry before
    END = 3  # the bound is the row count
    RANGE = 4  # the bound is the number of keys


@dataclass(frozen=True, kw_only=True)
class Device:
    """Something that a backend can run on."""

    name: str
    index: int = 0
    features: Collection[str] = ()
    """What kernels may ask for. `auto` never picks a device that has `software`."""
    torch_device: torch.device | None = None
    """Set when it takes only tensors that live there, as each GPU of several does."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A class of calls that share one choice of kernel."""

    op: str
    device: torch.device
    dtype: torch.dtype
    k: int = 0
    """The width of an input row."""
    n: int = 0
    """The width of an output row."""
    rows: int = 0
    """A power of two: more than the row count, and at most twice it."""
    segments: int = 0
    """Likewise for the number of segments."""
    flags: frozenset[str] = frozenset()
    """`order`, `bias`, `transposed`, `tf32` (allowed, not demanded) and `zero_leftover`."""

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.op}({dtype}, K={self.k}, N={self.n}, on {self.device})"


def _no_reasons(problem: Problem, device: Device) -> Iterable[str]:
    return ()


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One way to run one primitive. Give it either `run` or `build`."""

    op: str
    name: str
    run: Run | None = None
    build: Callable[[Problem, Device], Run] | None = None
    """Called once for each problem that it is chosen for. If it raises, the next best is tried."""
    dtypes: Collection[torch.dtype] | None = None
    """None for all."""
    features: Collection[str] = ()
    cannot: Callable[[Problem, Device], Iterable[str]] = _no_reasons
    """Further reasons why it cannot run a problem."""
    should_not: Callable[[Problem, Device], Iterable[str]] = _no_reasons
    """Reasons why `auto` should pass it over, such as the cost of moving the data."""
    rank: int = 10
    """The highest wins. The reference has 0, and the built-in kernels have 50 to 100."""
    fills_leftover: bool = False
    """It writes NaN to leftover rows (0 with `zero_leftover`), which saves a pass on a GPU."""

    def __post_init__(self) -> None:
        if (self.run is None) == (self.build is None):
            raise TypeError(f"kernel '{self.name}' for {self.op} needs either run or build")


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A named set of kernels, and the way to find the devices that they run on."""

    name: str
    api_version: int
    probe: Callable[[], Sequence[Device]]
    """Called at most once, when first needed. Raises `Unavailable` if there is no device."""
    kernels: Sequence[Kernel]
    device_types: Collection[str] | None = None
    """The types of torch device whose tensors it takes; None for all. Others do not probe it."""


def cache_dir() -> Path:
    """The folder for compiled kernels. It may not exist, and may be emptied at any time."""
    import platformdirs

    chosen = os.environ.get("OPSDISPATCH_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("opsdispatch")
