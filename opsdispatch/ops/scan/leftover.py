"""After a bad `ptr`, all of a scan's outputs are leftover."""

from typing import Any

from torch import Tensor

from opsdispatch.core.recording import launch, on_tensors
from opsdispatch.dispatch import Choice
from opsdispatch.plugin import Run


def launch_over_sequences(
    choice: Choice, ptr: Tensor, length: int, outputs: int, *args: Any
) -> None:
    """Launches the kernel, whose first `outputs` arguments are filled if `ptr` falls short."""
    leftover = choice.problem.leftover
    if ptr.is_cpu:  # where a kernel is promised a whole `ptr`
        on_tensors(_run_if_whole, choice.run, ptr, length, leftover, outputs, *args)
        return
    launch(choice, *args)
    if not choice.fills_leftover:
        on_tensors(fill_if_short, ptr, length, leftover, *args[:outputs])


def _run_if_whole(
    run: Run, ptr: Tensor, length: int, leftover: float, outputs: int, *args: Any
) -> None:
    if ptr[-1] == length:
        run(*args)
    else:
        fill_if_short(ptr, length, leftover, *args[:outputs])


def fill_if_short(ptr: Tensor, length: int, leftover: float, *outputs: Tensor | None) -> None:
    is_short = ptr[-1] != length
    for out in outputs:
        if out is not None:
            out.masked_fill_(is_short, leftover)
