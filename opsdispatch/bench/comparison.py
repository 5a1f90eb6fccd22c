"""What a suite is given and what it yields, and the usual way between: check, then time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opsdispatch import explain
from opsdispatch.bench import oracle
from opsdispatch.bench.graphs import Graph
from opsdispatch.bench.memory import peak_bytes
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
    graph: Graph | None = None  # None: a synthetic one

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
    k: int | None = None  # None where it differs from group to group
    n: int | None = None


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[], Tensor | Sequence[Tensor]]
    # Asked for only after the first call, which it would otherwise warm up. None for a baseline
    # that computes something else.
    expected: Callable[[], Tensor | Sequence[Tensor]] | None
    error: Callable[[Sequence[Tensor], Sequence[Tensor]], float] = oracle.worst_error


@dataclass(frozen=True)
class Row:
    name: str
    kernels: Sequence[str]  # each `backend/kernel` that ran; empty for a peer
    error: float | None
    timing: Timing | None  # None if the result was wrong
    peak_bytes: int | None = None  # of the first call, which builds any plan


@dataclass(frozen=True)
class Comparison:
    case: Case
    rows: Sequence[Row]  # the first is the baseline
    floor: float | None = None
    plain_torch: Sequence[str] = ()  # the rows that are rival ways to write one baseline

    @property
    def best_plain_torch(self) -> Row | None:
        rivals = [row for row in self.rows if row.name in self.plain_torch and row.timing]
        return min(rivals, key=lambda row: row.timing.median if row.timing else 0, default=None)

    def ratio(self, seconds: float | None) -> float | None:
        baseline = self.rows[0].timing
        return None if seconds is None or baseline is None else seconds / baseline.median


def compare(
    case: Case,
    contenders: Sequence[Contender],
    settings: Settings,
    floor: float | None = None,
    memory: bool = False,
) -> Comparison:
    """Checks every contender, then times those that are right. The first is the baseline."""
    device = settings.device
    with case.precision.applied():
        checked = [first_call(each, case.precision, device, memory) for each in contenders]
        repeated = {
            contender.name: contender.call
            for contender, row in zip(contenders, checked, strict=True)
            if row.timing and (device.type != "cpu" or row.timing.median < LONG_CPU_CALL_SECONDS)
        }
        timings = interleave(repeated, device, settings.budget)
    rows = [replace(row, timing=timings.get(row.name, row.timing)) for row in checked]
    return Comparison(case, rows, floor)


def first_call(
    contender: Contender, precision: Precision, device: torch.device, memory: bool = False
) -> Row:
    """Runs a contender once, and notes its kernels, its error, its time and perhaps its memory."""
    results: list[Tensor] = []
    kernels: list[str] = []
    seconds: list[float] = []

    def run() -> None:
        dispatches = explain(lambda: results.extend(_tensors(contender.call())))
        kernels.extend(dict.fromkeys(f"{entry.backend}/{entry.kernel}" for entry in dispatches))

    def timed() -> None:
        seconds.append(time_batch(run, device))

    peak = None
    if memory:
        peak = peak_bytes(timed, device)
    else:
        timed()
    timing = Timing(tuple(seconds))
    if contender.expected is None:
        return Row(contender.name, kernels, None, timing, peak)
    error = contender.error([got.detach() for got in results], _tensors(contender.expected()))
    right = error <= precision.tolerance
    return Row(contender.name, kernels, error, timing if right else None, peak)


def _tensors(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result
