"""Checks what a primitive that computes values has written."""

from collections.abc import Callable, Sequence

from torch import Tensor

from opsdispatch.conformance.harness.judge import Truth, require_close, require_equal
from opsdispatch.conformance.harness.memory import Arena

Expected = tuple[str, Tensor, Truth]


def check_outputs(
    arena: Arena, launch: Callable[[], None], outputs: Sequence[Expected], tf32: bool = False
) -> None:
    """Launches twice, over different poisons: first for the values, then for the same bits."""
    arena.call(launch, nan_poison=True)
    for name, output, truth in outputs:
        require_close(name, output, truth, tf32)
    firsts = [output.clone() for _, output, _ in outputs]
    arena.call(launch)
    for (name, output, _), first in zip(outputs, firsts, strict=True):
        require_equal(name, output, first, " on a second run")
