"""The scan operators, on `[batches, length, width]`. All their derivatives are linear scans."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.core.operator import Args, Derivatives, Needs, add_terms
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import show
from opsdispatch.core.settings import bounds_mode
from opsdispatch.dispatch import Choice, select
from opsdispatch.ops.scan.leftover import launch_over_sequences
from opsdispatch.plans.checks import require_plan_tensors, segments_at
from opsdispatch.plugin import sum_dtype


def _choose(backend: str, op: str, x: Tensor, ptr: Tensor, heads: int, **options: bool) -> Choice:
    require_plan_tensors(x, ptr)
    batches, length, width = x.shape
    options["zero_leftover"] = bounds_mode() == "warn" or x.dtype == torch.int64
    flags = tuple(filter(options.get, options))
    return show(select(backend, op, x, 0, width, batches * length, ptr.shape[0] - 1, flags, heads))


def _fill(choice: Choice, x: Tensor, ptr: Tensor, *operands: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel():
        args = out, *(None if each is None else each.contiguous() for each in operands)
        launch_over_sequences(choice, ptr, x.shape[1], 1, *args)
    return out


def _run_scan(x: Tensor, ptr: Tensor, op: str, exclusive: bool, reverse: bool, backend: str) -> Any:
    choice = _choose(backend, "scan", x, ptr, 1, **{op: True}, exclusive=exclusive, reverse=reverse)
    return _fill(choice, x, ptr, x, ptr)


def _check_linear(a: Tensor, b: Tensor, initial: Tensor | None, ptr: Tensor) -> None:
    batches, length, width = b.shape
    fits = a.shape[:2] == (batches, length) and width % max(a.shape[2], 1) == 0
    fits = fits and (a.shape[2] > 0 or width == 0) and (a.dtype, a.device) == (b.dtype, b.device)
    if initial is not None:
        expected = (ptr.shape[0] - 1, batches, width), b.dtype, b.device
        fits = fits and (initial.shape, initial.dtype, initial.device) == expected
    if not fits:
        raise ValueError("linear_scan: a and initial must match b in shape, dtype and device")


def _run_linear(
    a: Tensor, b: Tensor, initial: Tensor | None, ptr: Tensor, reverse: bool, backend: str
) -> Tensor:
    _check_linear(a, b, initial, ptr)
    heads, has_initial = max(a.shape[2], 1), initial is not None
    choice = _choose(backend, "linear_scan", b, ptr, heads, reverse=reverse, initial=has_initial)
    return _fill(choice, b, ptr, a, b, ptr, initial)


class _Track(NamedTuple):
    """The segments, and the direction in which they are walked."""

    ptr: Tensor
    reverse: bool
    backend: str

    def turned(self) -> "_Track":
        return self._replace(reverse=not self.reverse)

    def begins(self, x: Tensor) -> Tensor:
        """Whether each position is the first of its segment, as a column."""
        marks = x.new_zeros(x.shape[1] + 1, dtype=torch.bool).scatter(0, self.ptr, True)
        return (marks[1:] if self.reverse else marks[:-1])[:, None]

    def delayed(self, x: Tensor, first: Tensor | float) -> Tensor:
        """What each position's predecessor holds, or `first` where it has none."""
        return torch.where(self.begins(x), first, x.roll(-1 if self.reverse else 1, 1))

    def spread(self, states: Tensor, x: Tensor) -> Tensor:
        """Each segment's state at all its positions, and zeros at leftover ones."""
        positions = torch.arange(x.shape[1], device=x.device)
        padded = torch.cat([states, states.new_zeros(1, *states.shape[1:])])
        return padded[segments_at(self.ptr, positions)].transpose(0, 1)

    def scan(self, x: Tensor, op: str, exclusive: bool = False) -> Tensor:
        out: Tensor = scan_operator(x, self.ptr, op, exclusive, self.reverse, self.backend)
        return out

    def leading_zeros(self, x: Tensor, exclusive: bool = False) -> Tensor:
        """Whether the segment has held only zeros up to each position."""
        return self.scan((x != 0).to(sum_dtype(x.real.dtype)), "sum", exclusive) == 0

    def recur(self, a: Tensor, b: Tensor, initial: Tensor | None = None) -> Tensor:
        out: Tensor = linear_operator(a, b, initial, *self)
        return out

    def recur_backwards(self, a: Tensor, grad: Tensor) -> Tensor:
        """The transpose of `recur` as a map of `b`. No segment's first gate is read."""
        return self.turned().recur(a.roll(1 if self.reverse else -1, 1).conj(), grad)


def _by_head(x: Tensor, a: Tensor) -> Tensor:
    """`[batches, length, heads, depth]`, for gates `a`."""
    return x.reshape(*x.shape[:2], a.shape[2], x.shape[2] // torch.sym_max(a.shape[2], 1))


def _gated(a: Tensor, x: Tensor) -> Tensor:
    return (a[..., None] * _by_head(x, a)).reshape(x.shape)


class _LinearDerivatives:
    """The states are computed again rather than kept, so the output may be changed in place."""

    is_recordable = False

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return [] if needs_grad[0] else [1, 2]

    def _previous_states(self, a: Tensor, b: Tensor, initial: Any, track: _Track) -> Tensor:
        first = 0 if initial is None else track.spread(initial, b)
        return track.delayed(track.recur(a, b, initial), first)

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        a, b, initial = args[:3]
        track = _Track(*args[3:])
        d_b = track.recur_backwards(a, grad)
        d_a = d_initial = None
        if needs_grad[0]:
            d_a = _by_head(d_b * self._previous_states(a, b, initial, track).conj(), a).sum(3)
            if initial is None:
                d_a = d_a.masked_fill(track.begins(b), 0)
        if needs_grad[2]:
            starts, ends = track.ptr[:-1], track.ptr[1:]
            if grad.shape[1] == 0:
                return d_a, d_b, grad.new_zeros(starts.shape[0], grad.shape[0], grad.shape[2])
            firsts = (ends - 1 if track.reverse else starts).clamp(0, grad.shape[1] - 1)
            reached = _gated(a[:, firsts].conj(), d_b[:, firsts])
            d_initial = reached.masked_fill((starts == ends)[:, None], 0).transpose(0, 1)
        return d_a, d_b, d_initial

    def jvp(self, args: Args, d_a: Any, d_b: Any, d_initial: Any, *_: None) -> Any:
        a, b, initial = args[:3]
        track = _Track(*args[3:])
        if d_a is not None:
            if initial is None:
                d_a = d_a.masked_fill(track.begins(b), 0)
            d_b = add_terms(d_b, _gated(d_a, self._previous_states(a, b, initial, track)))
        return track.recur(a, torch.zeros_like(b) if d_b is None else d_b, d_initial)


def _slopes(x: Tensor, op: str, exclusive: bool, track: _Track) -> tuple[Tensor, ...]:
    """`a` and `c` such that the inclusive scan has `dy[t] = a[t] * dy[t - 1] + c[t] * dx[t]`.

    For a logsumexp, `x` and `-y` follow.
    """
    x = x.to(sum_dtype(x.dtype))
    if exclusive:  # no result depends on a segment's last element, whatever it holds
        x = x.masked_fill(track.turned().begins(x), 1)
    if op == "prod":
        # As a recurrence, where a zero stays zero even if the later factors overflow.
        ones_at_starts = track.begins(x).to(x.dtype).expand(x.shape)
        return x, track.recur(track.delayed(x, 0), ones_at_starts)
    if op == "logsumexp":
        x = x.masked_fill(track.ptr[-1] != x.shape[1], 0)  # leftover results do not bound it
        y = track.scan(x, op)
        y, before = y.masked_fill(y == -math.inf, 0), track.delayed(y, -math.inf)
        # An infinite result follows its latest infinity alone, as a maximum does.
        is_infinite = y == math.inf
        counts = is_infinite & (x == math.inf)
        log_a = (before - y).masked_fill(is_infinite, 0).masked_fill(counts, -math.inf)
        log_c = (x - y).masked_fill(is_infinite, -math.inf).masked_fill(counts, 0)
        return log_a.exp(), log_c.exp(), x, -y
    # As in `torch.cummax`, the latest of equals is the one that counts, and so is the latest NaN.
    counts = (x == track.scan(x.detach(), op)) | x.isnan()
    return (~counts).to(x.dtype), counts.to(x.dtype)


def _finite_where(unused: Tensor, x: Tensor) -> Tensor:
    """`x` without infinities and NaN where it is `unused`: multiplied by zero, they would give NaN.

    Finite values stay, since the derivative with respect to that zero needs them.
    """
    # `nan_to_num` is faster, but has no complex derivative.
    finite = x.where(x.isfinite(), 0) if x.is_complex() else x.nan_to_num(0, 0, 0)
    return torch.where(unused, finite, x)


def _sum_runs(recur: Callable[[Tensor, Tensor], Tensor], a: Tensor, terms: Tensor) -> Tensor:
    """`recur` for gates of 0 and 1, where a 0 must stop infinities and NaN too.

    These are counted apart from the finite terms, with NaN as both infinities.
    """
    rises, falls = ~(terms < math.inf), ~(terms > -math.inf)
    up, down = (recur(a, marks.to(a.dtype)) > 0 for marks in (rises, falls))
    total = recur(a, terms.masked_fill(rises | falls, 0))
    return (
        total.masked_fill(up, math.inf)
        .masked_fill(down, -math.inf)
        .masked_fill(up & down, math.nan)
    )


def _without_drift(
    estimate: Tensor, terms: Tensor, inner: Tensor, outer: Tensor, track: _Track
) -> Tensor:
    """`estimate`, corrected to `exp(outer)` times the running sum of `terms * exp(inner)`.

    A logsumexp's gates lie just below 1, and their rounding adds up along a segment. Log space has
    no such drift, but no derivatives at a term of zero either, so those stay the estimate's.
    """
    if estimate.dtype == torch.float64:
        return estimate
    terms, inner, outer = terms.detach().to(estimate.dtype), inner.detach(), outer.detach()
    positive, negative = (
        (track.scan(part.clamp(min=0).log() + inner, "logsumexp") + outer).exp()
        for part in (terms, -terms)
    )
    return estimate + (positive - negative - estimate.detach()).nan_to_num(0, 0, 0)


class _ScanDerivatives:
    is_recordable = False

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        x, ptr, op, exclusive, reverse, backend = args
        track = _Track(ptr, reverse, backend)
        grad = track.turned().delayed(grad, 0) if exclusive else grad
        if op in ("max", "min"):
            a, c, *logs = _slopes(x, op, exclusive, track)
            d_x = _sum_runs(track.recur_backwards, a, grad.to(a.dtype)).masked_fill(c == 0, 0)
        else:
            unused = track.turned().leading_zeros(grad)  # after the last result with a gradient
            a, c, *logs = _slopes(_finite_where(unused, x), op, exclusive, track)
            c = _finite_where(unused, c)
            carried = track.recur_backwards(a, grad.to(a.dtype))
            # After a zero, the later factors may overflow to no effect.
            d_x = carried.masked_fill((c == 0) & carried.isinf(), 0) * c.conj()
        if logs:
            d_x = _without_drift(d_x, grad, logs[1], logs[0], track.turned())
        if exclusive:
            d_x = d_x.masked_fill(track.turned().begins(x), 0)
        return [d_x.to(x.dtype)]

    def jvp(self, args: Args, d_x: Tensor, *_: None) -> Any:
        x, ptr, op, exclusive, reverse, backend = args
        track = _Track(ptr, reverse, backend)
        a, c, *logs = _slopes(x, op, exclusive, track)
        if op in ("max", "min"):
            d_y = _sum_runs(track.recur, a, d_x.to(a.dtype).masked_fill(c == 0, 0))
        else:
            a = _finite_where(track.leading_zeros(d_x, exclusive=True), a)
            d_y = track.recur(a, _finite_where(d_x == 0, c) * d_x)
        if logs:
            d_y = _without_drift(d_y, d_x, logs[0], logs[1], track)
        return (track.delayed(d_y, 0) if exclusive else d_y).to(x.dtype)


class _SumDerivatives:
    """A sum is linear, so its input need not be kept."""

    is_recordable = True

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return [0]

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        _, ptr, op, exclusive, reverse, backend = args
        return [_sum(grad, ptr, op, exclusive, not reverse, backend)]

    def jvp(self, args: Args, d_x: Tensor, *_: None) -> Any:
        return _sum(d_x, *args[1:])


def _define_scan(name: str, derivatives: Derivatives) -> Callable[..., Any]:
    arguments = "Tensor x, Tensor ptr, str op, bool exclusive, bool reverse, str backend"
    return Primitive(
        f"{name}({arguments}) -> Tensor", _run_scan, lambda x, *_: x.new_empty(x.shape), derivatives
    )


_sum = _define_scan("running_sum", _SumDerivatives())
_scan = _define_scan("scan", _ScanDerivatives())
linear_operator = Primitive(
    "linear_scan(Tensor a, Tensor b, Tensor? initial, Tensor ptr, bool reverse, str backend)"
    " -> Tensor",
    _run_linear,
    lambda a, b, *_: b.new_empty(b.shape),
    _LinearDerivatives(),
)


def scan_operator(x: Tensor, ptr: Tensor, op: str, *options: bool | str) -> Any:
    return (_sum if op == "sum" else _scan)(x, ptr, op, *options)
