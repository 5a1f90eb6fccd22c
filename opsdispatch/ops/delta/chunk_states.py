"""The sequential pass over each sequence's chunks. Its derivatives are passes of the same kind."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.core.operator import Args, Needs, add_terms
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import launch, show
from opsdispatch.core.settings import precision_flags
from opsdispatch.dispatch import select
from opsdispatch.plugin import sum_dtype


def _shapes(
    reads: Tensor,
    writes: Tensor,
    values: Tensor,
    decay: Tensor,
    extra: Tensor | None,
    initial: Tensor | None,
    ptr: Tensor,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    state = reads.shape[1], reads.shape[3], values.shape[3]
    return (
        values.new_empty((reads.shape[0], *state)),
        values.new_empty(values.shape),
        values.new_empty((ptr.shape[0] - 1, *state), dtype=sum_dtype(values.dtype)),
    )


def _run(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    reads, writes, values, decay, extra, initial, ptr, reverse, backend = args
    chunks, heads, size, k = reads.shape
    options = {"reverse": reverse, "extra": extra is not None, "initial": initial is not None}
    flags = f"chunk{int(size)}", *filter(options.get, options), *precision_flags(values)
    sizes = k, values.shape[3], chunks, ptr.shape[0] - 1
    choice = show(select(backend, "chunk_states", values, *sizes, flags, heads))
    outputs, operands = _shapes(*args), (reads, writes, values, decay, extra, ptr, initial)
    launch(choice, *outputs, *(None if each is None else each.contiguous() for each in operands))
    return outputs


class _Derivatives:
    is_recordable = False

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, *grads: Any) -> Args:
        reads, writes, values, decay, _, _, ptr, reverse, backend = args
        d_states, d_updates, d_final = grads
        d_updates = torch.zeros_like(values) if d_updates is None else d_updates
        turned = writes.conj(), reads.conj(), d_updates, decay.conj()
        d_after, d_values, d_initial = chunk_states(
            *turned, d_states, d_final, ptr, not reverse, backend
        )
        states, updates, _ = chunk_states(*args)
        d_decay = (states.conj() * d_after).sum((2, 3), dtype=decay.dtype)
        every = d_values @ states.mH, updates.conj() @ d_after.mT, d_values, d_decay, d_after
        pairs = zip((*every, d_initial), needs_grad, strict=False)
        return [grad if is_needed else None for grad, is_needed in pairs]

    def jvp(self, args: Args, *tangents: Any) -> Any:
        reads, writes, values, decay = args[:4]
        d_reads, d_writes, d_values, d_decay, d_extra, d_initial = tangents[:6]
        states, updates, _ = chunk_states(*args)
        if d_reads is not None:
            d_values = add_terms(d_values, d_reads @ states)
        if d_writes is not None:
            d_extra = add_terms(d_extra, d_writes.mT @ updates)
        if d_decay is not None:
            d_extra = add_terms(d_extra, (d_decay[..., None, None] * states).to(states.dtype))
        d_values = torch.zeros_like(values) if d_values is None else d_values
        return chunk_states(reads, writes, d_values, decay, d_extra, d_initial, *args[6:])


chunk_states = Primitive(
    "chunk_states(Tensor reads, Tensor writes, Tensor values, Tensor decay, Tensor? extra, "
    "Tensor? initial, Tensor ptr, bool reverse, str backend) -> (Tensor, Tensor, Tensor)",
    _run,
    _shapes,
    _Derivatives(),
)
