"""The right answers, in float64 and with no code of ours, and the distance from them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_MAX_BLOCK_ROWS = 2048


def _chunk_elements(device: torch.device) -> int:
    return 1 << (20 if device.type == "cpu" else 26)


def _blocks(
    type_vec: Tensor, types: int, k: int, n: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Cuts each type's rows into equal blocks, so that one batched product takes many types.

    Yields some blocks at a time: their types, their rows, and which of those are padding, which
    repeats the type's last row.
    """
    device = type_vec.device
    keys, order = type_vec.sort()
    ptr = torch.searchsorted(keys, torch.arange(types + 1, device=device))
    size = min(len(type_vec) // types + 1, _MAX_BLOCK_ROWS)
    counts = (ptr.diff() + size - 1) // size
    kinds = torch.repeat_interleave(counts)
    ranks = torch.arange(len(kinds), device=device) - (counts.cumsum(0) - counts)[kinds]
    places = (ptr[kinds] + ranks * size)[:, None] + torch.arange(size, device=device)
    last = ptr[kinds + 1, None] - 1
    rows, padding = order[torch.minimum(places, last)], places > last
    step = max(1, _chunk_elements(device) // (size * (k + n) + k * n))
    return zip(kinds.split(step), rows.split(step), padding.split(step), strict=True)


def product(
    inputs: Tensor, type_vec: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Computed in float64. To save memory it is kept in float32, unless the inputs are wider."""
    types, k, n = weights.shape
    out = inputs.new_empty(len(inputs), n, dtype=torch.promote_types(inputs.dtype, torch.float32))
    for kinds, rows, _ in _blocks(type_vec, types, k, n):
        exact = inputs[rows].double() @ weights[kinds].double()
        if bias is not None:
            exact += bias[kinds, None]
        out[rows] = exact.to(out.dtype)
    return out


def outer(inputs: Tensor, type_vec: Tensor, grads: Tensor, types: int) -> Tensor:
    k, n = inputs.shape[1], grads.shape[1]
    out = inputs.new_zeros(types, k, n, dtype=torch.float64)
    for kinds, rows, padding in _blocks(type_vec, types, k, n):
        left = inputs[rows].masked_fill_(padding[:, :, None], 0).double()
        out.index_add_(0, kinds, left.mT @ grads[rows].double())
    return out


def worst_product_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest error of any row, relative to itself or, if more, to its matrix's typical row.

    For products of random operands, whose rows are of one size but for chance: among millions of
    narrow rows, some cancel to almost nothing.
    """
    worst = []
    for ours, right in zip(got, expected, strict=True):
        if ours.shape != right.shape:
            return torch.inf
        step = max(1, _chunk_elements(right.device) // right[0].numel())
        pairs = zip(ours.split(step), right.split(step), strict=True)
        errors = torch.cat([(a - b).norm(dim=-1) for a, b in pairs])
        own = right.norm(dim=-1)
        size = own.maximum(own.square().mean(-1, keepdim=True).sqrt())
        worst.append((errors / size.clamp_min(torch.finfo(size.dtype).tiny)).max().double())
    return float(torch.stack(worst).max().nan_to_num(nan=torch.inf, posinf=torch.inf))


def worst_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(worst_row_error(*pair) for pair in zip(got, expected, strict=True))


def worst_row_error(got: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row; a global norm would hide a wrong short segment."""
    if got.shape != expected.shape:
        return torch.inf
    size = expected.norm(dim=-1).clamp_min(torch.finfo(expected.dtype).tiny)
    errors = (got - expected).norm(dim=-1) / size
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())
