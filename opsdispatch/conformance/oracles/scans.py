"""The scans in float64, a segment at a time. They share no code with any backend."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from opsdispatch.conformance.harness.judge import Truth

_STEPS = 24
_RUNNING: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.cumsum(2),
    "prod": lambda x: x.cumprod(2),
    "max": lambda x: x.cummax(2).values,
    "min": lambda x: x.cummin(2).values,
    "logsumexp": lambda x: x.logcumsumexp(2),
}


def _walks(ptr: Tensor, reverse: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """The segments of each length `[G]`, and their rows `[G, length]` in the order of the scan."""
    sizes = ptr.diff()
    for size in sizes[sizes > 0].unique().tolist():
        segments = (sizes == size).nonzero()[:, 0]
        rows = ptr[segments, None] + torch.arange(size, device=ptr.device)
        yield segments, rows.flip(1) if reverse else rows


def _depths(ptr: Tensor, reverse: bool) -> Tensor:
    """How many elements each inclusive result has joined, as a column."""
    owners = torch.repeat_interleave(ptr.diff())
    rows = torch.arange(len(owners), device=ptr.device)
    return (ptr[owners + 1] - rows if reverse else rows + 1 - ptr[owners]).double()[:, None]


def running(x: Tensor, ptr: Tensor, op: str, exclusive: bool, reverse: bool) -> Tensor:
    """The values of `scan`: exact for int64, and otherwise in float64."""
    x = x.double() if x.is_floating_point() else x
    least, most = (-math.inf, math.inf) if x.is_floating_point() else (-(2**63), 2**63 - 1)
    identity = {"sum": 0, "prod": 1, "min": most}.get(op, least)
    out = torch.full_like(x, identity)
    for _, rows in _walks(ptr, reverse):
        sources, targets = (rows[:, :-1], rows[:, 1:]) if exclusive else (rows, rows)
        out[:, targets] = _RUNNING[op](x[:, sources])
    return out


def scan(x: Tensor, ptr: Tensor, op: str, exclusive: bool, reverse: bool) -> Truth:
    """The truth of `scan` on floats."""
    value, depths = running(x, ptr, op, exclusive, reverse), _depths(ptr, reverse)
    if op == "sum":
        return Truth(value, running(x.abs(), ptr, op, exclusive, reverse), depths)
    if op == "prod":  # in any order, each factor adds a rounding of the whole
        return Truth(value, value.abs(), depths**2)
    if op == "logsumexp":
        return Truth(value, value.abs() + 1, depths)
    return Truth(value, torch.zeros_like(value), 0)


def _recur(a: Tensor, b: Tensor) -> Tensor:
    """Along the first dimension, whose first gate is not read: step by step, in short pieces."""
    length = len(b)
    if length <= _STEPS:
        h = b.clone()
        for t in range(1, length):
            h[t].addcmul_(a[t], h[t - 1])
        return h

    def cut(x: Tensor) -> Tensor:
        padding = x.new_zeros((-length % _STEPS, *x.shape[1:]))
        return torch.cat([x, padding]).view(-1, _STEPS, *x.shape[1:]).transpose(0, 1).contiguous()

    gates = cut(a)
    h, decay = _recur(gates, cut(b)), torch.cumprod(gates, 0)
    h[:, 1:].addcmul_(decay[:, 1:], _recur(decay[-1], h[-1])[:-1])
    return h.transpose(0, 1).flatten(0, 1)[:length]


def linear_scan(a: Tensor, b: Tensor, ptr: Tensor, initial: Tensor | None, reverse: bool) -> Truth:
    """The truth of `linear_scan`."""
    a = a.double().repeat_interleave(b.shape[2] // a.shape[2], dim=2).transpose(0, 1)
    b = b.double().transpose(0, 1)
    value, magnitude = torch.empty_like(b), torch.empty_like(b)
    for segments, rows in _walks(ptr, reverse):
        gates, inputs = a[rows.T], b[rows.T]
        sizes = inputs.abs()
        if initial is not None:
            inputs[0] += gates[0] * initial[segments]
            sizes[0] += (gates[0] * initial[segments]).abs()
        value[rows.T], magnitude[rows.T] = _recur(gates, inputs), _recur(gates.abs(), sizes)
    return Truth(value.transpose(0, 1), magnitude.transpose(0, 1), _depths(ptr, reverse))
