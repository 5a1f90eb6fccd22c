"""Keeps `auto` from spending more time on deciding whether to offload than it could gain.

To *weigh* a call is to record it and ask the backend whether it is worth its transfers. That is
slow, so it is skipped for small calls, and for calls like one that was declined before.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.core.ration import Ration
from opsdispatch.dispatch import selector

LEAST_BYTES = 4 << 20  # a call whose operands are smaller is never weighed

_ALIKE = 1.25  # calls whose sizes are within this factor would get the same answer
_FREE_RECORDINGS = 32

_declined = selector.Memo()


class Call(NamedTuple):
    kind: Hashable
    size: int
    """The bytes of its operands."""

    def note_declined(self) -> None:
        _declined.keep(self.kind, (self.size, *_declined.get(self.kind, ())))


class Weighing:
    """Decides which calls of one function are weighed."""

    def __init__(self) -> None:
        self.ration = Ration(_FREE_RECORDINGS)

    def undecided(self, options: Hashable, operands: list[Any]) -> Call | None:
        """The call to weigh, or None if it is small or like one that was declined."""
        dense = [x for x in operands if isinstance(x, Tensor) and x.layout == torch.strided]
        if (size := sum([x.nbytes for x in dense])) < LEAST_BYTES:
            return None
        kind = self, options, tuple([x.shape[1:] for x in dense]), torch.get_num_threads()
        if any(each / _ALIKE <= size <= each * _ALIKE for each in _declined.get(kind, ())):
            return None
        self.ration.credit += 1
        return Call(kind, size)
