"""Checks how the primitives that build plans report bad input."""

from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

from opsdispatch.conformance.harness.case import Mismatch
from opsdispatch.conformance.harness.memory import Arena

_SITE = 41
_CLEAR = [0, 0, 0, 0, 0]
_TAKEN = [7, 1, 2, 3, 4]


def check_reporting(
    arena: Arena,
    device: torch.device,
    launch: Callable[[Tensor, int], None],
    check_outputs: Callable[[], None],
    expected: Sequence[int] | None,
    alternatives: Container[tuple[int, ...]] = (),
) -> None:
    """Calls `launch(fault, site)` with a clear record, and with one that holds an earlier fault.

    `expected` is `[kind, position, value, bound]`, or None for good input. Any of the
    `alternatives` may be reported in its place.
    """
    records = [arena.output("fault", (len(_CLEAR),), torch.int64)]
    if device.type == "cuda":
        records.append(torch.tensor(_CLEAR, device="cpu").pin_memory())
    reported = _CLEAR if expected is None else [_SITE, *map(int, expected)]
    for fault in records:
        for before, after in ((_CLEAR, reported), (_TAKEN, _TAKEN)):

            def fill_and_launch(fault: Tensor = fault, before: list[int] = before) -> None:
                launch(fault.copy_(torch.tensor(before, device="cpu")), _SITE)

            arena.call(fill_and_launch)
            check_outputs()  # which waits for the device
            site, *found = record = fault.tolist()
            is_alternative = site == after[0] == _SITE and tuple(found) in alternatives
            if record != after and not is_alternative:
                raise Mismatch(f"fault went from {before} to {record}, not to {after}")
