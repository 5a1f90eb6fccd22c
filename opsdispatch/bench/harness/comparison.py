"""The way from contenders to a comparison: check each, then time those that are right."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from opsdispatch import BackendError, explain
from opsdispatch.bench.harness.launches import count_launches
from opsdispatch.bench.harness.memory import peak_bytes
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.harness.timing import Timing, interleave, time_batch
from opsdispatch.bench.oracles import products as oracle
from opsdispatch.bench.peers import pyg_lib
from opsdispatch.bench.workloads.ragged import Precision, Workload
from opsdispatch.core import ration
from opsdispatch.dispatch.registry import describe

# Nothing is compiled on a CPU, so a first call this long is not worth repeating.
LONG_CPU_CALL_SECONDS = 5.0

REUSED = "reused"  # the plan, or a peer's offsets, were made before the clock started
INCLUDED = "included"

Role = Literal["ours", "peer", "baseline"]
Status = Literal["timed", "wrong", "failed", "skipped"]


@dataclass(frozen=True)
class Case:
    workload: Workload | str
    precision: Precision
    k: int | None = None  # None where it differs from group to group
    n: int | None = None
    variant: str = ""
    details: str = ""  # for the title of its table, and not for the summary


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[], Tensor | Sequence[Tensor]]
    # Asked for only after the first call, which it would otherwise warm up. None for a baseline
    # that computes something else.
    expected: Callable[[], Tensor | Sequence[Tensor]] | None
    error: Callable[[Sequence[Tensor], Sequence[Tensor]], float] = oracle.worst_error
    is_peer: bool = False
    plan: str = ""  # REUSED or INCLUDED, where there is one
    skip: str = ""  # why it is not to be run
    warm_up: int = 0  # calls before the one that is checked; they count towards its peak memory
    # Gives the results to check, where those of `call` cannot be compared with float64.
    check: Callable[[], Sequence[Tensor]] | None = None
    known_fault: str = ""  # why a peer may be wrong; it is then marked, but timed all the same

    @property
    def role(self) -> Role:
        return "baseline" if self.expected is None else "peer" if self.is_peer else "ours"


@dataclass(frozen=True)
class Row:
    name: str
    kernels: Sequence[str] = ()  # each `backend/kernel` that ran
    error: float | None = None
    timing: Timing | None = None  # None unless it is right, or has a known fault
    peak_bytes: int | None = None  # of the first call and its warm-up
    launches: int | None = None  # a GPU's kernels, copies and fills in one call
    role: Role = "baseline"
    plan: str = ""
    status: Status = "timed"
    reason: str = ""

    @property
    def seconds(self) -> float | None:
        return self.timing.median if self.timing else None


@dataclass(frozen=True)
class Comparison:
    case: Case
    rows: Sequence[Row]  # ratios are to the first
    floor: float | None = None
    extra_weights: float | None = None  # seconds; see `floors.extra_weights_seconds`
    ratios: Mapping[str, float] = field(default_factory=dict)  # those that only its suite has


Job = Callable[[], Comparison]


def prepared(prepare: Callable[..., Callable[[], Tensor]], *args: Any) -> Callable[[], Tensor]:
    """Leaves a peer's setting up to its first call, where a failure is only its own row's."""
    ready = cache(lambda: prepare(*args))
    return lambda: ready()()


def compare(
    case: Case,
    contenders: Sequence[Contender],
    settings: Settings,
    floor: float | None = None,
    memory: bool = False,
    rivals: Collection[str] = (),
    wait: bool = True,
    launches: bool = False,
    least_calls: int = 0,
    settles: bool = False,
) -> Comparison:
    """The first contender is the baseline. Peers and `rivals` are timed briefly if far behind."""
    device = settings.device
    contenders = [contenders[0], *(each for each in contenders[1:] if settings.wants(each.name))]
    rivals = {*rivals, *(each.name for each in contenders if each.is_peer)}
    # Stock PyG and the float64 answers must not depend on whether pyg-lib is installed.
    with case.precision.applied(), pyg_lib.product(is_available=False):
        checked = [first_call(each, case.precision, device, memory) for each in contenders]
        repeated = {
            contender.name: contender.call
            for contender, row in zip(contenders, checked, strict=True)
            if row.timing and (device.type != "cpu" or row.timing.median < LONG_CPU_CALL_SECONDS)
        }
        timings = interleave(repeated, device, settings.budget, rivals, wait, least_calls, settles)
        # Counted last, since the profiler can leave later launches slower.
        counted = repeated if launches and device.type == "cuda" else {}
        counts = {name: count_launches(call) for name, call in counted.items()}
    rows = [
        replace(row, timing=timings.get(row.name, row.timing), launches=counts.get(row.name))
        for row in checked
    ]
    return Comparison(case, rows, floor)


def against_best_kernel(chosen: Row, *rest: Row) -> dict[str, float]:
    """The ratio of the selector's choice to the best of our kernels; none if it was not timed."""
    if chosen.seconds is None:
        return {}
    # The chosen kernel's second row shows the noise, and is no alternative.
    others = [row for row in rest if row.role == "ours" and row.kernels != chosen.kernels]
    best = min([chosen.seconds, *(row.seconds for row in others if row.seconds)])
    return {"best kernel": chosen.seconds / best}


def first_call(
    contender: Contender, precision: Precision, device: torch.device, memory: bool = False
) -> Row:
    """Warms a contender up, runs it once, and notes its kernels, error, time and perhaps memory."""
    row = Row(contender.name, role=contender.role, plan=contender.plan)
    if contender.skip:
        return replace(row, status="skipped", reason=contender.skip)
    ration.renew_all()  # or earlier contenders would push its recordings into the timed calls
    results: list[Tensor] = []
    kernels: list[str] = []
    seconds: list[float] = []

    def run() -> None:
        dispatches = explain(lambda: results.extend(_tensors(contender.call())))
        kernels.extend(dict.fromkeys(f"{entry.backend}/{entry.kernel}" for entry in dispatches))

    def timed() -> None:
        for _ in range(contender.warm_up):
            contender.call()
        seconds.append(time_batch(run, device))

    try:
        peak = peak_bytes(timed, device) if memory else None
        if not memory:
            timed()
        if contender.check:
            results[:] = contender.check()
    except BackendError as error:
        reasons = str(error).splitlines()[1:-1] or [str(error)]  # between the headline and the hint
        return replace(row, status="skipped", reason=" ".join("; ".join(reasons).split()))
    except Exception as error:
        return replace(row, status="failed", reason=describe(error))
    row = replace(row, kernels=kernels, timing=Timing(tuple(seconds)), peak_bytes=peak)
    if contender.expected is None:
        return row
    distance = contender.error([got.detach() for got in results], _tensors(contender.expected()))
    if distance <= precision.tolerance:
        return replace(row, error=distance)
    if contender.known_fault:
        return replace(row, error=distance, status="wrong", reason=contender.known_fault)
    reason = f"its error is over {precision.tolerance:.0e}"
    return replace(row, error=distance, timing=None, status="wrong", reason=reason)


def _tensors(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result
