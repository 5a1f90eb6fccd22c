"""Gets the rows of a tensor to the shaders, a range of positions at a time."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from opsdispatch.backends.vulkan.ops.splits import Integers
from opsdispatch.backends.vulkan.runtime.variant import padded

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.stream import Batch, Stream


class Window(NamedTuple):
    """Position p of a batch is row `indices[p]` of `data`, or row p if `indices` is 0."""

    data: int
    indices: int = 0


class Rows:
    """`tensor[index]`, or the tensor itself.

    If the device has the whole tensor, because it is imported or because its rows repeat so that
    it is less to upload, the shader follows the index. If not, the staging copy does.
    """

    def __init__(
        self, stream: "Stream", tensor: Tensor, index: Tensor | None, follows_index: bool = True
    ) -> None:
        self._stream, self._tensor, self._index = stream, tensor, index
        self._row_bytes = padded(tensor.shape[1]) * tensor.itemsize
        self._whole = stream.borrow(tensor) if index is None or follows_index else 0
        repeats = index is not None and len(index) > len(tensor)
        fits = 0 < len(tensor) * self._row_bytes <= stream.max_buffer_bytes
        self._kept = follows_index and repeats and fits

    @property
    def position_bytes(self) -> int:
        """What a position costs a batch. Imported rows count, to keep each dispatch short."""
        return 4 if self._kept else self._row_bytes + 4

    def read(self, batch: "Batch", positions: slice) -> Window:
        if self._kept and not self._whole:
            self._whole = self._stream.keep(batch, self._tensor)
        if self._whole:
            return self._in_place(batch, positions)
        return Window(batch.upload(*self._part(positions)))

    def write(self, batch: "Batch", positions: slice) -> Window:
        if self._whole:
            return self._in_place(batch, positions)
        return Window(batch.download(*self._part(positions)))

    def _in_place(self, batch: "Batch", positions: slice) -> Window:
        if self._index is None:
            return Window(self._whole + positions.start * self._row_bytes)
        return Window(self._whole, batch.upload_index(self._index[positions]))

    def _part(self, positions: slice) -> tuple[Tensor, Tensor | None]:
        if self._index is None:
            return self._tensor[positions], None
        return self._tensor, self._index[positions]


def select(tensor: Tensor, rising: Integers) -> tuple[Tensor, Tensor | None]:
    """The arguments that move `tensor[rising]`: with no index if those are neighbours."""
    first, last = int(rising[0]), int(rising[-1])
    if last - first + 1 == len(rising):
        return tensor[first : last + 1], None
    return tensor, torch.from_numpy(rising)
