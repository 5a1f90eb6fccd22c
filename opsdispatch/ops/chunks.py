"""Cuts sequences into chunks of one size, on the device and with no look at their offsets."""

import torch
from torch import Tensor


def _chunk_size(tokens: int, sequences: int) -> int:
    """A chunk costs a state, and a sequence up to a chunk of padding."""
    return 64 if tokens >= 128 * sequences else 32 if tokens >= 32 * sequences else 16


class Chunks:
    """Moves `[tokens, heads, ...]` to and from `[chunks * heads, size, ...]`.

    Each sequence gets room for its tokens and `size - 1` more, so the count is known on the host.
    Padding repeats its sequence's last token: that takes no pass to clear, and brings in no other
    sequence's NaN. An empty sequence has none to repeat, so it must be kept apart by the caller.
    """

    def __init__(self, ptr: Tensor, tokens: int, heads: int) -> None:
        sequences, self._device, self._heads = ptr.shape[0] - 1, ptr.device, heads
        self.size = size = _chunk_size(tokens, sequences)
        count = (tokens + sequences * (size - 1)) // size
        bounds = self._range(sequences + 1)
        self.ptr = ((ptr + bounds * (size - 1)) // size).masked_fill(bounds == sequences, count)
        """Each sequence's first chunk."""
        shifts = self.ptr * size - ptr

        owners = torch.searchsorted(self.ptr[1:], self._range(count), right=True)[:, None, None]
        rows = self._range(count * size).view(count, 1, size) - shifts[owners]
        ends = ptr[1:][owners]
        self.is_token = (rows < ends).expand(count, heads, size).flatten(0, 1)
        self._rows = rows.minimum(ends - 1).clamp(min=0)
        self._sources = self._sources_among(heads)

        # After a bad `ptr` the tokens have no sequence, and land in the last one's padding.
        positions = self._range(tokens)
        places = positions + shifts[torch.searchsorted(ptr[1:-1], positions, right=True)]
        firsts = places + places // size * (size * (heads - 1))
        self._places = (firsts[:, None] + self._range(heads) * size).flatten()

    def _range(self, end: int) -> Tensor:
        return torch.arange(end, device=self._device)

    def _sources_among(self, heads: int) -> Tensor:
        own = self._range(self._heads) // (self._heads // heads)
        return (self._rows * heads + own[:, None]).flatten()

    def cut(self, x: Tensor) -> Tensor:
        """If `x` has fewer heads, each serves a group."""
        heads, rest = x.shape[1], x.shape[2:]
        sources = self._sources if heads == self._heads else self._sources_among(heads)
        rows = x.reshape(x.shape[0] * heads, *rest).index_select(0, sources)
        return rows.view(*self.is_token.shape, *rest)

    def cut_with_zeros(self, x: Tensor) -> Tensor:
        """For `[tokens, heads]`, with zeros as padding."""
        return torch.where(self.is_token, self.cut(x), 0)

    def by_head(self, x: Tensor) -> Tensor:
        """`[chunks, heads, ...]`."""
        return x.reshape(self._rows.shape[0], self._heads, *x.shape[1:])

    def as_batch(self, x: Tensor) -> Tensor:
        """Undoes `by_head`."""
        return x.reshape(self.is_token.shape[0], *x.shape[2:])

    def join(self, x: Tensor, like: Tensor) -> Tensor:
        """The tokens' rows in the shape and dtype of `like`, summed over any group of heads."""
        tokens, heads, *rest = like.shape
        rows = x.reshape(x.shape[0] * self.size, *rest).index_select(0, self._places)
        if heads != self._heads:
            rows = rows.view(tokens, heads, self._heads // heads, *rest).sum(2)
        return rows.view(like.shape).to(like.dtype)
