"""The gated delta scan's first derivatives in one call, where its backend has a kernel for that."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.core.operator import Args, Needs, is_plain_eager
from opsdispatch.dispatch import BackendError, Choice, record, select
from opsdispatch.dispatch.request import AUTO
from opsdispatch.dispatch.selector import Memo
from opsdispatch.ops.matmul.ragged import precision_flags
from opsdispatch.plans import bounds

_choices = Memo()  # the selector does not remember that it found no kernel


def scan_choice(args: Args) -> Choice:
    return _select(args[8], "gated_delta_scan", args)


def _select(request: str, op: str, args: Args, d_final: Tensor | None = None) -> Choice:
    _, k, v, _, beta, initial, ptr, _, _ = args
    tokens, heads, width = v.shape
    options = {
        "beta": beta is not None,
        "initial": initial is not None,
        "d_final": d_final is not None,
        "zero_leftover": bounds.mode() == "warn",
    }
    flags = *filter(options.get, options), *precision_flags(v)
    return select(request, op, v, k.shape[2], width, tokens, ptr.shape[0] - 1, flags, heads)


def _beside(scan: Choice, args: Args, d_final: Tensor | None) -> Choice | None:
    """On the scan's backend and device, and bound by what the request said of kernels."""
    named = f"/{scan.entry.kernel}" if scan.entry.kernel else ""
    request = f"{scan.backend}:{scan.device_index}{named}"
    try:
        choice = _select(request, "gated_delta_gradients", args, d_final)
    except BackendError:
        return None
    return None if choice.is_doubted and scan.entry.backend == AUTO else choice


def fused_choice(args: Args, d_out: Any, d_final: Any) -> Choice | None:
    """None if there is no such kernel, or the gradients are to be differentiated in turn."""
    v, ptr = args[2], args[6]
    if torch.is_grad_enabled() or not is_plain_eager(*args[:7], d_out, d_final):
        return None
    scan = scan_choice(args)
    key = scan.entry, scan.backend, scan.device_index, scan.problem, d_final is None
    if (choice := _choices.get(key, scan)) is scan:
        _choices.keep(key, choice := _beside(scan, args, d_final))
    found: Choice | None = choice
    return None if found and v.is_cpu and ptr[-1] != v.shape[0] else found


def fused_gradients(
    choice: Choice, args: Args, needs_grad: Needs, d_out: Any, d_final: Any, scale: float
) -> list[Tensor | None]:
    q, k, v, g, beta, initial, ptr, _, _ = args
    (tokens, heads, _), (_, key_heads, keys) = v.shape, k.shape
    grads: list[Any] = [
        *(k.new_empty((tokens, heads, keys)) for _ in (q, k)),
        *(None if x is None else x.new_empty(x.shape) for x in (v, g, beta, initial)),
    ]
    d_out = torch.zeros_like(v) if d_out is None else d_out
    operands = q, k, v, g, beta, ptr, initial, d_out, d_final
    record(choice).run(*grads, *(None if x is None else x.contiguous() for x in operands), scale)
    if not (v.is_cpu or choice.fills_leftover):
        is_bad, leftover = ptr[-1] != tokens, choice.problem.leftover
        grads = [None if grad is None else grad.masked_fill_(is_bad, leftover) for grad in grads]
    if heads != key_heads:
        grads[:2] = (grad.unflatten(1, (key_heads, -1)).sum(2) for grad in grads[:2])
    return [grad if is_needed else None for grad, is_needed in zip(grads, needs_grad, strict=False)]
