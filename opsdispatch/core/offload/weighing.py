"""Keeps `auto` from spending more time on weighing a layer than it could gain."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.dispatch import selector

LEAST_BYTES = 4 << 20  # of a call's operands

_ALIKE = 1.25  # calls whose bytes differ by less would get the same answer
_FREE_RECORDINGS = 32  # in a row
_CALLS_FOR_A_RECORDING = 64

_declined = selector.Memo()


class Call(NamedTuple):
    kind: Hashable
    size: int
    """The bytes of its operands."""

    def note_declined(self) -> None:
        _declined.keep(self.kind, (self.size, *_declined.get(self.kind, ())))


class Weighing:
    """For the calls of one function."""

    def __init__(self) -> None:
        self._credit = _FREE_RECORDINGS * _CALLS_FOR_A_RECORDING

    def undecided(self, options: Hashable, operands: list[Any]) -> Call | None:
        """None if the call is small, or like one that was declined."""
        dense = [x for x in operands if isinstance(x, Tensor) and x.layout == torch.strided]
        if (size := sum([x.nbytes for x in dense])) < LEAST_BYTES:
            return None
        kind = self, options, tuple([x.shape[1:] for x in dense]), torch.get_num_threads()
        if any(each / _ALIKE <= size <= each * _ALIKE for each in _declined.get(kind, ())):
            return None
        self._credit = min(self._credit + 1, _FREE_RECORDINGS * _CALLS_FOR_A_RECORDING)
        return Call(kind, size)

    def may_record(self) -> bool:
        """Calls of ever new kinds must not each be recorded."""
        if may := self._credit >= _CALLS_FOR_A_RECORDING:
            self._credit -= _CALLS_FOR_A_RECORDING
        return may
