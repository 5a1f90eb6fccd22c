"""The matrix-state scans in float64, one step at a time. They share no code with any backend.

Sums of absolute values would grow without bound here, so errors are measured against lengths: the
greatest that each column of the state has had, as far as it has not decayed since.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from opsdispatch.conformance.harness.judge import Truth, tolerance

# How many roundings of a product's operands a result may be off by.
_ROUNDINGS = 4


def _steps(ptr: Tensor, reverse: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    """The sequences that have not ended, and the position of each."""
    sizes = ptr.diff()
    for step in range(int(sizes.max())):
        active = (sizes > step).nonzero()[:, 0]
        yield active, ptr[active + 1] - 1 - step if reverse else ptr[active] + step


def _length(x: Tensor, dim: int) -> Tensor:
    return x.square().sum(dim, keepdim=True).sqrt_()


def _first_states(initial: Tensor | None, ptr: Tensor, *shape: int) -> Tensor:
    if initial is None:
        return ptr.new_zeros((len(ptr) - 1, *shape), dtype=torch.float64)
    return initial.to(torch.float64, copy=True)


def gated_delta_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    ptr: Tensor,
    initial: Tensor | None,
    scale: float,
) -> tuple[Truth, Truth]:
    """The truths of `out` and `final`."""
    q, k = (x.double().repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    v, decay = v.double()[:, :, None], g.double().exp()[..., None, None]
    states = _first_states(initial, ptr, v.shape[1], k.shape[2], v.shape[3])
    lengths = _length(states, 2)
    out, magnitude = torch.empty_like(v), torch.empty_like(v)
    for active, t in _steps(ptr):
        state, key, update = states[active] * decay[t], k[t], v[t]
        if beta is not None:
            update = beta[t, :, None, None] * (update - (key * state).sum(2, keepdim=True))
        states[active] = state.addcmul_(key, update)
        out[t] = (q[t] * state).sum(2, keepdim=True)
        magnitude[t] = lengths[active] = (lengths[active] * decay[t]).maximum(_length(state, 2))
    magnitude *= abs(scale) * _length(q, 2)
    terms = k.shape[2] + int(ptr.diff().max())
    return (
        Truth(scale * out[:, :, 0], magnitude[:, :, 0], terms),
        Truth(states, lengths.expand_as(states), terms),
    )


@torch.enable_grad()
def gated_delta_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    ptr: Tensor,
    initial: Tensor | None,
    d_out: Tensor,
    d_final: Tensor | None,
    scale: float,
) -> tuple[Tensor, ...]:
    """Of `q` and `k` for each value head, `v`, `g`, and `beta` and `initial` if given."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    first = _first_states(initial, ptr, v.shape[1], k.shape[2], v.shape[2])
    given = (x for x in (q, k, v, g, beta, first) if x is not None)
    leaves = [x.to(torch.float64, copy=True).requires_grad_() for x in given]
    q, k, v, g, *rates, states = leaves
    total = states.new_zeros(())
    for active, t in _steps(ptr):
        state, key, update = states[active] * g[t, :, None, None].exp(), k[t, :, :, None], v[t]
        if rates:
            update = rates[0][t, :, None] * (update - (key * state).sum(2))
        state = state + key * update[:, :, None]
        states = states.index_copy(0, active, state)
        total = total + scale * ((q[t, :, :, None] * state).sum(2) * d_out[t]).sum()
    if d_final is not None:
        total = total + (states * d_final).sum()
    return torch.autograd.grad(total, leaves[:-1] if initial is None else leaves)


def chunk_states(
    reads: Tensor,
    writes: Tensor,
    values: Tensor,
    decay: Tensor,
    extra: Tensor | None,
    ptr: Tensor,
    initial: Tensor | None,
    reverse: bool,
) -> tuple[Truth, Truth, Truth]:
    """The truths of `states`, `updates` and `final`."""
    reads, writes, updates = reads.double(), writes.double(), values.to(torch.float64, copy=True)
    running = _first_states(initial, ptr, reads.shape[1], reads.shape[3], values.shape[3])
    lengths = _length(running, 2)
    states = running.new_empty((len(reads), *running.shape[1:]))
    lengths_before = torch.empty_like(states[:, :, :1])
    for active, c in _steps(ptr, reverse):
        states[c], lengths_before[c] = running[active], lengths[active]
        updates[c] += reads[c] @ states[c]
        kept = decay[c, :, None, None]
        state = kept * states[c] + writes[c].mT @ updates[c] + (0 if extra is None else extra[c])
        largest_terms = (writes[c].square().mT @ updates[c].square()).sum(2, keepdim=True).sqrt()
        running[active] = state
        lengths[active] = (kept * lengths[active]).maximum(_length(state, 2)).maximum(largest_terms)
    terms = sum(reads.shape[2:]) + int(ptr.diff().max())
    return (
        Truth(states, lengths_before.expand_as(states), terms),
        Truth(updates, values.abs() + _length(reads, 3) * lengths_before, terms),
        Truth(running, lengths.expand_as(running), terms),
    )


def with_rounded_operands(truth: Truth, dtype: torch.dtype, tf32: bool, directions: int) -> Truth:
    """Allows for the operands of matrix cores. Errors spread over the keys' `directions`."""
    if dtype.itemsize > 2 and not tf32:
        return truth
    operands = torch.finfo(torch.bfloat16 if tf32 else dtype)
    step = 2**-9 if tf32 else operands.eps  # TF32 may be cut off rather than rounded
    allowed = _ROUNDINGS * step * (directions**-0.5 + 1 / 8) * truth.magnitude
    allowed += _ROUNDINGS * operands.eps * operands.smallest_normal
    zero = truth.value.new_zeros(())
    per_magnitude = tolerance(Truth(zero, zero + 1, truth.terms), torch.float32)
    return truth._replace(magnitude=truth.magnitude + allowed / per_magnitude)
