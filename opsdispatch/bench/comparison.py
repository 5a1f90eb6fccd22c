"""What a suite is given and what it yields, and the usual way between: check, then time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opsdispatch import explain
from opsdispatch.bench import oracle
from opsdispatch.bench.timing import Timing, interleave, time_batch
from opsdispatch.bench.workloads import Precision, usual_precisions

# Nothing is compiled on a CPU, so a first call this long is not worth repeating.
LONG_CPU_CALL_SECONDS = 5.0


@dataclass(frozen=True)
class Settings:
    device: torch.device
    budget: float  # seconds of timing for each contender
    widths: Sequence[int] = ()  # empty: the suite's own
    precisions: Sequence[Precision] = ()

    def sweep(
        self, widths: Sequence[int], precisions: Sequence[Precision] = ()
    ) -> Iterator[tuple[Precision, int]]:
        """A suite's own precisions and widths, unless others were asked for."""
        chosen = self.precisions or precisions or usual_precisions(self.device)
        return itertools.product(chosen, self.widths or widths)


@dataclass(frozen=True)
class Case:
    workload: str
    precision: Precision
    k: int
    n: int


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[], Tensor | Sequence[Tensor]]
    # Asked for only after the first call, which it would otherwise warm up. None for a baseline
    # that computes something else.
    expected: Callable[[], Tensor | Sequence[Tensor]] | None


@dataclass(frozen=True)
class Row:
    name: str
    kernels: Sequence[str]  # each `backend/kernel` that ran; empty for a peer
    error: float | None
    timing: Timing | None  # None if the result was wrong


@dataclass(frozen=True)
class Comparison:
    case: Case
    rows: Sequence[Row]  # the first is the baseline
    floor: float | None = None

    def ratio(self, seconds: float | None) -> float | None:
        baseline = self.rows[0].timing
        return None if seconds is None or baseline is None else seconds / baseline.median


def compare(
    case: Case, contenders: Sequence[Contender], settings: Settings, floor: float | None = None
) -> Comparison:
    """Checks every contender, then times those that are right. The first is the baseline."""
    device = settings.device
    with case.precision.applied():
        checked = [first_call(each, case.precision, device) for each in contenders]
        repeated = {
            contender.name: contender.call
            for contender, row in zip(contenders, checked, strict=True)
            if row.timing and (device.type != "cpu" or row.timing.median < LONG_CPU_CALL_SECONDS)
        }
        timings = interleave(repeated, device, settings.budget)
    rows = [replace(row, timing=timings.get(row.name, row.timing)) for row in checked]
    return Comparison(case, rows, floor)


def first_call(contender: Contender, precision: Precision, device: torch.device) -> Row:
    """Runs a contender once, and notes its kernels, its error and its time."""
    results: list[Tensor] = []
    kernels: list[str] = []

    def run() -> None:
        dispatches = explain(lambda: results.extend(_tensors(contender.call())))
        kernels.extend(dict.fromkeys(f"{entry.backend}/{entry.kernel}" for entry in dispatches))

    timing = Timing((time_batch(run, device),))
    if contender.expected is None:
        return Row(contender.name, kernels, None, timing)
    pairs = zip(results, _tensors(contender.expected()), strict=True)
    error = max(oracle.worst_row_error(got.detach(), expected) for got, expected in pairs)
    return Row(contender.name, kernels, error, timing if error <= precision.tolerance else None)


def _tensors(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result
