"""Tensors with guard values around them, which show what a kernel wrote and what it did not."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opsdispatch.conformance.harness.case import Mismatch

_GUARD_ELEMENTS = 1024


def _poison(dtype: torch.dtype) -> int:
    """Exact in its dtype."""
    return 90 if dtype.itemsize == 1 else -7680


def same_bytes(first: Tensor, second: Tensor) -> bool:
    """Several times faster than `torch.equal`, and blind to what NaN means."""
    if not first.numel():
        return True
    return not (first.flatten().view(torch.uint8) ^ second.flatten().view(torch.uint8)).max()


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    """Element by element, with one NaN as good as another."""
    return (first == second) & (first.signbit() == second.signbit()) | (
        first.isnan() & second.isnan()
    )


class Arena:
    """The arguments of one call. With `misaligned`, each starts one element past a boundary."""

    def __init__(self, device: torch.device, misaligned: bool = False) -> None:
        self._device = device
        self._start = _GUARD_ELEMENTS + misaligned
        self._outputs: list[Tensor] = []
        self._constants: list[tuple[str, Tensor, Tensor]] = []

    def _allocate(self, size: int, dtype: torch.dtype, fill: float) -> tuple[Tensor, Tensor]:
        whole = torch.full(
            (self._start + size + _GUARD_ELEMENTS,), fill, dtype=dtype, device=self._device
        )
        return whole, whole[self._start : self._start + size]

    def input(self, name: str, values: Tensor) -> Tensor:
        """A contiguous copy. The NaN around it spoils any sum that reads past its ends."""
        fill = math.nan if values.is_floating_point() else 0
        whole, inner = self._allocate(values.numel(), values.dtype, fill)
        tensor = inner.view(values.shape).copy_(values)
        self._constants.append((f"wrote to its input {name}", whole, whole.clone()))
        return tensor

    def output(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        whole, inner = self._allocate(math.prod(shape), dtype, _poison(dtype))
        before, after = whole[: self._start], whole[-_GUARD_ELEMENTS:]
        self._constants.append((f"wrote before the start of {name}", before, before.clone()))
        self._constants.append((f"wrote past the end of {name}", after, after.clone()))
        self._outputs.append(inner.view(shape))
        return self._outputs[-1]

    def call(self, launch: Callable[[], None], *, nan_poison: bool = False) -> None:
        """Poisons the outputs, launches, and checks that nothing else has changed."""
        for output in self._outputs:
            takes_nan = nan_poison and output.is_floating_point()
            output.fill_(math.nan if takes_nan else _poison(output.dtype))
        launch()
        for complaint, now, before in self._constants:
            if not same_bytes(now, before):
                changed = int((now.view(torch.uint8) != before.view(torch.uint8)).sum())
                raise Mismatch(f"{complaint} ({changed} bytes changed)")
