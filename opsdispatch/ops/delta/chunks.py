"""Cuts sequences into chunks of one size, on the device and with no look at their offsets."""

import torch
from torch import Tensor

from opsdispatch._compat.modes import is_plain_eager
from opsdispatch.plans.checks import segments_at

_WIDEST = torch.complex128


def _chunk_size(tokens: int, sequences: int, head_size: int) -> int:
    """A chunk costs a state and many squares of its size, and a sequence up to one of padding."""
    if tokens >= 128 * sequences and head_size > 32:
        return 64
    return 32 if tokens >= 32 * sequences and head_size > 16 else 16


def _take(x: Tensor, *index: Tensor | slice) -> Tensor:
    """`x[index]`. Its time goes by the number of elements, so whole rows move as the widest."""
    is_followed = torch.is_grad_enabled() or not is_plain_eager(x)
    if x.dim() > len(index) and (x.is_cuda or x.is_cpu) and not is_followed:
        x = x.contiguous()
        offsets = x.data_ptr() | (x.shape[-1] | int(x.storage_offset())) * x.itemsize
        if offsets % _WIDEST.itemsize == 0:
            return x.view(_WIDEST)[index].view(x.dtype)
    return x[index]


class Chunks:
    """Moves `[tokens, heads, ...]` to and from `[chunks * heads, size, ...]`.

    Each sequence gets room for its tokens and `size - 1` more, so the count is known on the host.
    Padding repeats its sequence's last token: that takes no pass to clear, and brings in no other
    sequence's NaN. An empty sequence has none to repeat, so it must be kept apart by the caller.
    """

    def __init__(self, ptr: Tensor, tokens: int, heads: int, head_size: int) -> None:
        sequences, self._heads = ptr.shape[0] - 1, torch.arange(heads, device=ptr.device)[:, None]
        self.size = size = _chunk_size(tokens, sequences, head_size)
        count = (tokens + sequences * (size - 1)) // size
        bounds = torch.arange(sequences + 1, device=ptr.device)
        self.ptr = (ptr.add(bounds, alpha=size - 1) // size).masked_fill(bounds == sequences, count)
        """Each sequence's first chunk."""
        shifts = ptr.sub(self.ptr, alpha=size)

        slots = torch.arange(count * size, device=ptr.device)
        owners = segments_at(self.ptr, slots[:count]).view(count, 1, 1)
        rows, lasts = slots.view(count, 1, size) + shifts[owners], ptr[1:][owners] - 1
        self.is_token = (rows <= lasts).expand(count, heads, size).flatten(0, 1)
        self._rows = rows.minimum(lasts).clamp(min=0)

        # After a bad `ptr` the tokens have no sequence, and land in the last one's padding.
        positions = slots[:tokens]
        places = positions - shifts[segments_at(ptr, positions).clamp(max=sequences - 1)]
        self._places = places // size, slice(None), places % size

    def cut(self, x: Tensor) -> Tensor:
        """If `x` has fewer heads, each serves a group."""
        group = self._heads.shape[0] // x.shape[1]
        heads = self._heads // group if group > 1 else self._heads
        return self.as_batch(_take(x, self._rows, heads))

    def cut_with_zeros(self, x: Tensor) -> Tensor:
        """For `[tokens, heads]`, with zeros as padding."""
        return torch.where(self.is_token, self.cut(x), 0)

    def by_head(self, x: Tensor) -> Tensor:
        """`[chunks, heads, ...]`."""
        return x.reshape(self._rows.shape[0], self._heads.shape[0], *x.shape[1:])

    def as_batch(self, x: Tensor) -> Tensor:
        """Undoes `by_head`."""
        return x.reshape(self.is_token.shape[0], *x.shape[2:])

    def join(self, x: Tensor, like: Tensor) -> Tensor:
        """The tokens' rows in the shape and dtype of `like`, summed over any group of heads."""
        tokens, heads, *rest = like.shape
        rows = _take(self.by_head(x), *self._places)
        if heads != rows.shape[1]:
            rows = rows.reshape(tokens, heads, rows.shape[1] // heads, *rest).sum(2)
        return rows.to(like.dtype)
