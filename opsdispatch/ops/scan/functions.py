"""`scan` and `linear_scan`."""

import math
import operator

import torch
from torch import Tensor

from opsdispatch._compat.modes import is_traced, is_tracing
from opsdispatch.core import arguments
from opsdispatch.core.arguments import Integers
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.scan.primitives import linear_operator, scan_operator
from opsdispatch.plans.bounds import begin_call
from opsdispatch.plans.segments import Segments, safe_ptr, unpack_ptr
from opsdispatch.plugin import SCAN_OPS

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def scan(
    x: Tensor,
    ptr: Integers | Segments | None = None,
    *,
    op: str = "sum",
    exclusive: bool = False,
    reverse: bool = False,
    dim: int = 0,
    backend: str | None = None,
) -> Tensor:
    """The running sum, product, maximum, minimum or log-sum-exp, restarted at each segment.

    Args:
        x: floats or integers. Integer sums and products come back as int64.
        ptr: offsets that rise from 0 to `x.shape[dim]`, or a `Segments`; None for one segment.
        op: "sum", "prod", "max", "min" or "logsumexp".
        exclusive: leaves each element out of its own result, so a segment starts at the identity.
        reverse: runs from each segment's end to its start.
        dim: the dimension to run along.
        backend: as OPSDISPATCH_BACKEND, which it overrides.
    """
    request = requested_backend(backend)
    begin_call()
    arguments.require_tensor("scan", "x", x)
    if op not in SCAN_OPS:
        raise ValueError(f"scan: op must be one of {', '.join(SCAN_OPS)}, got {op!r}")
    is_integer, keeps_dtype = x.dtype in _INTEGERS, op in ("max", "min")
    if not (is_integer or x.is_floating_point() or x.is_complex()):
        raise TypeError(
            f"scan: an integer x must be int64, int32, int16, int8, uint8 or bool, got {x.dtype}"
        )
    if not is_integer:
        arguments.require_values("scan", "x", x)
    if (is_integer and op == "logsumexp") or (x.is_complex() and op not in ("sum", "prod")):
        raise TypeError(f"scan: op '{op}' does not take x of {x.dtype}")
    dim = _dimension("scan", "x", x, dim)
    rows = _as_rows(x.long() if is_integer else x, dim)
    offsets = safe_ptr("scan", *unpack_ptr("scan", ptr), x, rows.shape[1])
    out: Tensor = scan_operator(rows, offsets, op, bool(exclusive), bool(reverse), request)
    if is_integer and keeps_dtype and x.dtype != torch.int64:
        limits = (
            (0, 1)
            if x.dtype == torch.bool
            else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
        out = out.clamp(*limits).to(x.dtype)  # the identity was that of int64
    return _reshaped(out, x.shape)


def linear_scan(
    a: Tensor,
    b: Tensor,
    ptr: Integers | Segments | None = None,
    *,
    initial: Tensor | None = None,
    reverse: bool = False,
    dim: int = 0,
    backend: str | None = None,
) -> Tensor:
    """Every state of the recurrence `h[t] = a[t] * h[t - 1] + b[t]`, restarted at each segment.

    Args:
        a: the gates, which broadcast to `b`.
        b: the inputs.
        ptr: offsets that rise from 0 to `b.shape[dim]`, or a `Segments`; None for one segment.
        initial: each segment's state before its start: `[S, ...]`, with the dimensions of `b` other
            than `dim`. Without it a segment's first state is `b`, whatever `a` holds there.
        reverse: runs `h[t] = a[t] * h[t + 1] + b[t]` from each segment's end.
        dim: the dimension to run along.
        backend: as OPSDISPATCH_BACKEND, which it overrides.
    """
    request = requested_backend(backend)
    begin_call()
    arguments.require_tensor("linear_scan", "b", b)
    arguments.require_values("linear_scan", "b", b)
    _require_like_b("a", a, b)
    dim = _dimension("linear_scan", "b", b, dim)
    rows = _as_rows(b, dim)
    gates = _as_rows(_expand_gates(a, b, dim), dim)
    offsets = safe_ptr("linear_scan", *unpack_ptr("linear_scan", ptr), b, rows.shape[1])
    if initial is not None:
        _require_like_b("initial", initial, b)
        shape = [offsets.shape[0] - 1, *b.shape[:dim], *b.shape[dim + 1 :]]
        if not is_tracing() and list(initial.shape) != shape:
            raise ValueError(
                f"linear_scan: initial must be {shape}, a state for each segment of b "
                f"{list(b.shape)}, got {list(initial.shape)}"
            )
        initial = initial.expand(shape) if is_tracing() else initial  # a check that is recorded
        initial = initial.reshape(initial.shape[0], rows.shape[0], rows.shape[2])
    out: Tensor = linear_operator(gates, rows, initial, offsets, bool(reverse), request)
    return _reshaped(out, b.shape)


def _require_like_b(name: str, tensor: Tensor, b: Tensor) -> None:
    arguments.require_tensor("linear_scan", name, tensor)
    arguments.require_like("linear_scan", name, tensor, b, "b")


def _dimension(function: str, name: str, x: Tensor, dim: int) -> int:
    if not hasattr(dim, "__index__"):
        raise TypeError(f"{function}: dim must be an integer, got {type(dim).__name__}")
    dim, count = operator.index(dim), max(x.dim(), 1)
    if not -count <= dim < count:
        raise ValueError(
            f"{function}: dim must be from {-count} to {count - 1} for {name} {list(x.shape)}, "
            f"got {dim}"
        )
    return dim % count


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Even a view that changes nothing costs the host as much as a launch."""
    return x if not is_traced() and x.shape == shape else x.reshape(shape)


def _as_rows(x: Tensor, dim: int) -> Tensor:
    """`[batches, length, width]`."""
    shape = tuple(x.shape)
    length = shape[dim] if shape else 1
    return _reshaped(x, (math.prod(shape[:dim]), length, math.prod(shape[dim + 1 :])))


def _expand_gates(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """To the shape of `b`, but for any last dimensions that one gate serves: kernels share it."""
    if is_tracing():  # a trace would keep the choice for gates of any other shape
        return a.expand_as(b)
    if not is_traced() and a.shape == b.shape:
        return a
    shape = [1] * (b.dim() - a.dim()) + list(a.shape)
    pairs = zip(shape, b.shape, strict=False)
    if a.dim() > b.dim() or any(own != 1 and own != size for own, size in pairs):
        raise ValueError(f"linear_scan: a must broadcast to b {list(b.shape)}, got {list(a.shape)}")
    kept = b.dim()
    while kept > dim + 1 and shape[kept - 1] == 1:
        kept -= 1
    return a.expand([*b.shape[:kept], *shape[kept:]])
