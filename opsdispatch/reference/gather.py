"""Sums and dot products of gathered rows."""

import torch
from torch import Tensor

from opsdispatch.reference.products import widened

_CHUNK_ELEMENTS = 1 << 22  # bounds the gathered copy


def _chunks(positions: int, width: int) -> list[slice]:
    step = max(_CHUNK_ELEMENTS // max(width, 1), 1)
    return [slice(start, min(start + step, positions)) for start in range(0, positions, step)]


def _gather(rows: Tensor, index: Tensor | None, chunk: slice, heads: int) -> Tensor:
    taken = widened(rows[chunk] if index is None else rows[index[chunk]])
    return taken.view(len(taken), heads, rows.shape[1] // heads)


def segment_sum(
    out: Tensor,
    inputs: Tensor,
    ptr: Tensor,
    index: Tensor | None,
    weight: Tensor | None,
    spoiled: Tensor | None,
) -> None:
    # These sums run term by term, so long ones need double precision where the device has it.
    wide = torch.float32 if out.device.type == "mps" else torch.float64
    sums = torch.zeros_like(out, dtype=torch.promote_types(out.dtype, wide))
    owners = torch.repeat_interleave(ptr.diff())
    for chunk in _chunks(len(owners), out.shape[1]):
        terms = _gather(inputs, index, chunk, 1 if weight is None else weight.shape[1])
        if weight is not None:
            terms = terms * weight[chunk, :, None]
        terms = terms.flatten(1).to(sums.dtype)
        if out.is_cpu:
            sums.index_add_(0, owners[chunk], terms)
        else:  # where this one sorts, and `index_add_` races
            sums.index_put_((owners[chunk],), terms, accumulate=True)
    out.copy_(sums)


def gathered_dot(
    out: Tensor, left: Tensor, left_index: Tensor, right: Tensor, right_index: Tensor | None
) -> None:
    positions, heads = out.shape
    for chunk in _chunks(positions, left.shape[1]):
        terms = _gather(left, left_index, chunk, heads) * _gather(right, right_index, chunk, heads)
        out[chunk] = terms.sum(2)
