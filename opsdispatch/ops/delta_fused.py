"""The gated delta scan's first derivatives in one call, where its backend has a kernel for that."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.dispatch import BackendError, Choice, record, select
from opsdispatch.dispatch.selector import Memo
from opsdispatch.ops import bounds
from opsdispatch.ops.operator import Args, Needs, is_plain_eager
from opsdispatch.ops.products import precision_flags

_choices = Memo()  # the selector does not remember that it found no kernel


def scan_choice(args: Args, op: str = "gated_delta_scan", request: str | None = None) -> Choice:
    _, k, v, _, beta, initial, ptr, _, backend = args
    tokens, heads, width = v.shape
    options = {
        "beta": beta is not None,
        "initial": initial is not None,
        "zero_leftover": bounds.mode() == "warn",
    }
    flags = *filter(options.get, options), *precision_flags(v)
    sizes = k.shape[2], width, tokens, ptr.shape[0] - 1
    return select(request or backend, op, v, *sizes, flags, heads)


def fused_choice(args: Args, d_out: Any, d_final: Any) -> Choice | None:
    """None if there is no such kernel, or the gradients are to be differentiated in turn."""
    if torch.is_grad_enabled() or not is_plain_eager(*args[:7], d_out, d_final):
        return None
    scan = scan_choice(args)
    key = scan.backend, scan.problem
    if (choice := _choices.get(key, scan)) is scan:
        try:
            choice = scan_choice(args, "gated_delta_gradients", scan.backend)
        except BackendError:
            choice = None
        _choices.keep(key, choice)
    found: Choice | None = choice
    return found


def fused_gradients(
    choice: Choice, args: Args, needs_grad: Needs, d_out: Any, d_final: Any, scale: float
) -> list[Tensor | None]:
    q, k, v, g, beta, initial, ptr, _, _ = args
    (tokens, heads, width), (_, key_heads, keys) = v.shape, k.shape
    grads: list[Any] = [
        *(k.new_empty((tokens, heads, keys)) for _ in (q, k)),
        *(None if x is None else x.new_empty(x.shape) for x in (v, g, beta)),
        g.new_empty((ptr.shape[0] - 1, heads, keys, width)),
    ]
    d_out = torch.zeros_like(v) if d_out is None else d_out
    operands = q, k, v, g, beta, ptr, initial, d_out, d_final
    record(choice).run(*grads, *(None if x is None else x.contiguous() for x in operands), scale)
    if heads != key_heads:
        grads[:2] = (grad.unflatten(1, (key_heads, -1)).sum(2) for grad in grads[:2])
    return [grad if is_needed else None for grad, is_needed in zip(grads, needs_grad, strict=False)]
