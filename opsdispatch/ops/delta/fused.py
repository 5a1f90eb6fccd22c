"""The gated delta scan's first derivatives in one call, where its backend has a kernel for that."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.modes import is_plain_eager
from opsdispatch.core.operator import Args, Needs
from opsdispatch.core.prepared import Prepared
from opsdispatch.core.recording import show
from opsdispatch.core.settings import bounds_mode, precision_flags
from opsdispatch.dispatch import Choice, select
from opsdispatch.dispatch.optional import select_beside
from opsdispatch.ops.scan.leftover import launch_over_sequences


def scan_choice(args: Args) -> Choice:
    return select(args[8], "gated_delta_scan", *_problem(args))


def _problem(args: Args, d_final: Tensor | None = None) -> tuple[Any, ...]:
    _, k, v, _, beta, initial, ptr, _, _ = args
    tokens, heads, width = v.shape
    options = {
        "beta": beta is not None,
        "initial": initial is not None,
        "d_final": d_final is not None,
        "zero_leftover": bounds_mode() == "warn",
    }
    flags = *filter(options.get, options), *precision_flags(v)
    return v, k.shape[2], width, tokens, ptr.shape[0] - 1, flags, heads


def _gradients(scale: float, backend: str, *operands: Any) -> list[Any] | None:
    q, k, v, g, beta, initial, ptr, d_out, d_final = operands
    args = *operands[:7], scale, backend
    choice = select_beside(scan_choice(args), "gated_delta_gradients", *_problem(args, d_final))
    if choice is None:
        return None
    (tokens, heads, _), keys = v.shape, k.shape[2]
    grads = [
        *(k.new_empty((tokens, heads, keys)) for _ in (q, k)),
        *(None if x is None else x.new_empty(x.shape) for x in (v, g, beta, initial)),
    ]
    given = q, k, v, g, beta, ptr, initial, d_out, d_final
    inputs = (None if x is None else x.contiguous() for x in given)
    launch_over_sequences(show(choice), ptr, tokens, len(grads), *grads, *inputs, scale)
    return grads


_fused = Prepared("gated_delta_gradients", _gradients)


def fused_gradients(
    args: Args, needs_grad: Needs, d_out: Any, d_final: Any, scale: float
) -> list[Tensor | None] | None:
    """None if there is no such kernel, or the gradients are to be differentiated in turn."""
    k, v, ptr = args[1], args[2], args[6]
    if torch.is_grad_enabled() or not is_plain_eager(*args[:7], d_out, d_final):
        return None
    if v.is_cpu and ptr[-1] != v.shape[0]:
        return None
    d_out = torch.zeros_like(v) if d_out is None else d_out
    grads = _fused.directly((scale, args[8]), [*args[:7], d_out, d_final])
    if grads is None:
        return None
    if v.shape[1] != k.shape[1]:
        grads[:2] = (grad.unflatten(1, (k.shape[1], -1)).sum(2) for grad in grads[:2])
    return [grad if is_needed else None for grad, is_needed in zip(grads, needs_grad, strict=False)]
