"""The gated delta scan and its pass over chunks. Each step takes a chunk of every sequence."""

import functools

import torch
from torch import Tensor

from opsdispatch._compat.modes import without_autocast
from opsdispatch.plugin import Device, Problem, Run
from opsdispatch.reference.precision import widest

_CHUNK = 32


def _first_states(final: Tensor, initial: Tensor | None) -> Tensor:
    return widest(torch.zeros_like(final) if initial is None else initial.clone())


def _advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The unscaled outputs of a chunk `[..., tokens, width]`, and the state after it."""
    # `between[i, j]` is the decay after token j up to token i. No sum is taken from another.
    logs = g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2)
    between = logs.exp().tril()
    # Not `g.cumsum`: on a GPU, a lone sequence's bits would depend on torch's deterministic mode.
    since_start = (g[..., :1, :] + logs[..., :1]).exp()
    if beta is not None:
        errors = beta * (v - since_start * (k @ state))
        overlaps = (beta * between * (k @ k.mT)).tril(-1)
        v = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    out = since_start * (q @ state) + (between * (q @ k.mT)) @ v
    return out, since_start[..., -1:, :] * state + (between[..., -1:, :] * k.mT) @ v


def gated_delta_scan(
    out: Tensor,
    final: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    ptr: Tensor,
    initial: Tensor | None,
    scale: float,
) -> None:
    if ptr[-1] != len(v):
        return
    q, k = (each.repeat_interleave(v.shape[1] // k.shape[1], 1) for each in (q, k))
    operands = [q, k, v, *(each[..., None] for each in (g, beta) if each is not None)]
    states, longest = _first_states(final, initial), int(ptr.diff().max())
    # In a longer chunk a NaN would reach earlier tokens.
    is_finite = all(each.isfinite().all() for each in (q, k, v, g.exp(), *operands[4:], states))
    chunk = min(_CHUNK, longest) if is_finite else 1
    for start in range(0, longest, chunk):
        active = (ptr.diff() > start).nonzero()[:, 0]
        rows = ptr[active, None] + torch.arange(start, start + chunk, device=ptr.device)
        is_token = rows < ptr[active + 1, None]
        parts = [
            widest(each[rows * is_token]).masked_fill(~is_token[..., None, None], 0)
            for each in operands
        ]
        with without_autocast():
            read, states[active] = _advance(states[active], *(p.transpose(1, 2) for p in parts))
        out[rows[is_token]] = (scale * read.transpose(1, 2)[is_token]).to(out.dtype)
    final.copy_(states)


def _chunk_states(
    reverse: bool,
    states: Tensor,
    updates: Tensor,
    final: Tensor,
    reads: Tensor,
    writes: Tensor,
    values: Tensor,
    decay: Tensor,
    extra: Tensor | None,
    ptr: Tensor,
    initial: Tensor | None,
) -> None:
    running = _first_states(final, initial)
    for step in range(int(ptr.diff().max())):
        active = (ptr.diff() > step).nonzero()[:, 0]
        at = ptr[active + 1] - 1 - step if reverse else ptr[active] + step
        state = running[active]
        with without_autocast():
            update = values[at] + widest(reads[at]) @ state
            after = decay[at, :, None, None] * state + widest(writes[at]).mT @ update
        states[at], updates[at] = state.to(states.dtype), update.to(updates.dtype)
        running[active] = after if extra is None else after + extra[at]
    final.copy_(running)


def build_chunk_states(problem: Problem, device: Device) -> Run:
    return functools.partial(_chunk_states, "reverse" in problem.flags)
