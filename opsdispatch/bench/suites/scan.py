"""`scan` and `linear_scan` in float32, beside a plain pass over the same memory and the peers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opsdispatch import Segments, linear_scan, scan
from opsdispatch.bench.harness import floors
from opsdispatch.bench.harness.comparison import (
    REUSED,
    Case,
    Comparison,
    Contender,
    Job,
    compare,
    prepared,
)
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.peers import scans as scan_peers
from opsdispatch.bench.peers.scans import Call
from opsdispatch.bench.workloads.ragged import FLOAT32
from opsdispatch.bench.workloads.scan_inputs import (
    Inputs,
    Shape,
    skewed,
    time_last,
    worst_difference,
)

DENSE = (
    Shape("sum", 1, 2**27, 1),
    Shape("sum", 1, 2**20, 64),
    Shape("linear_scan", 8, 8192, 1024),
    Shape("linear_scan", 1, 262_144, 128),
)
SKEWED_ELEMENTS = 2**24
SKEWED_WIDTHS = 1, 3, 64
ACCURACY_ELEMENTS = 10**8


def jobs(settings: Settings) -> Iterator[Job]:
    for shape in shapes(settings):
        yield partial(measure, shape, settings)
    if not settings.widths:
        for centred in (False, True):
            yield partial(measure_accuracy, ACCURACY_ELEMENTS, centred, settings)


def shapes(settings: Settings) -> Iterator[Shape]:
    """Only the skewed ones, if widths were asked for."""
    yield from () if settings.widths else DENSE
    for width in settings.widths or SKEWED_WIDTHS:
        shape = skewed("sum", SKEWED_ELEMENTS, width)
        yield from (shape, replace(shape, op="linear_scan"))


def measure(shape: Shape, settings: Settings) -> Comparison:
    inputs, device = Inputs(shape, settings.device), settings.device
    contenders = list(_ours_and_torch(inputs))
    for peer in scan_peers.installable(inputs):
        contender = _checked(peer.name, prepared(peer.prepare, inputs), inputs, peer.is_time_last)
        contenders.append(replace(contender, is_peer=True, skip=settings.slow(peer.is_slow)))
    floor = (2 if inputs.is_sum else 3) * inputs.b.nbytes / floors.copy_bandwidth(device)
    return compare(Case(str(shape), FLOAT32), contenders, settings, floor, memory=True)


def _checked(name: str, call: Call, inputs: Inputs, is_time_last: bool = False) -> Contender:
    def error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        return worst_difference(got[0], expected[0], relative=True)

    return Contender(
        name, call, lambda: inputs.expected.mT if is_time_last else inputs.expected, error
    )


def _ours_and_torch(inputs: Inputs) -> Iterator[Contender]:
    shape, b = inputs.shape, inputs.b
    plan = Segments.from_ptr(inputs.ptr) if shape.segments else None

    def ours(name: str, call: Call, is_time_last: bool) -> Contender:
        return replace(_checked(name, call, inputs, is_time_last), plan=REUSED if plan else "")

    if inputs.is_sum:
        yield Contender("x.clone()", b.clone, None)
    else:
        yield Contender("a * b", partial(torch.mul, inputs.a, b), None)
    for is_time_last in (False, True) if shape.width > 1 else (False,):
        arrange = time_last if is_time_last else Tensor.contiguous
        x, dim, suffix = arrange(b), 1 + is_time_last, ", time last" * is_time_last
        if not inputs.is_sum:
            call = partial(linear_scan, arrange(inputs.a), x, plan, dim=dim)
            yield ours(f"linear_scan{suffix}", call, is_time_last)
            continue
        yield ours(f"scan{suffix}", partial(scan, x, plan, dim=dim), is_time_last)
        # Only a flat tensor is sure to get torch's one-pass kernel.
        flat = x.view(-1) if shape.batches == shape.width == 1 else None
        cumsum = partial(torch.cumsum, x, dim) if flat is None else partial(_flat_cumsum, flat)
        if plan is None:
            peer = _checked(f"torch.cumsum{suffix}", cumsum, inputs, is_time_last)
            yield replace(peer, is_peer=True)
        elif is_time_last or shape.width == 1:  # it knows no segments, so it does less
            yield Contender(f"uncut cumsum{suffix}", cumsum, None)


def _flat_cumsum(x: Tensor) -> Tensor:
    return x.cumsum(0).view(1, -1, 1)


def measure_accuracy(elements: int, centred: bool, settings: Settings) -> Comparison:
    """The largest error of any running sum, as a share of the largest sum."""
    x = (torch.randn if centred else torch.rand)(
        elements, dtype=torch.float32, device=settings.device
    )
    exact = x.double().cumsum_(0)
    largest = float(max(exact.max(), -exact.min()))

    def error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        return worst_difference(got[0], expected[0], relative=False) / largest

    contenders = [
        Contender("torch.cumsum", lambda: x.cumsum(0), lambda: exact, error, is_peer=True),
        Contender("scan", lambda: scan(x), lambda: exact, error),
    ]
    title = f"accuracy of the sum of {elements:,} {'normal' if centred else 'uniform'} values"
    comparison = compare(Case(title, FLOAT32), contenders, settings)
    errors = {row.name: row.error for row in comparison.rows}
    if (theirs := errors.get("torch.cumsum")) and (ours := errors.get("scan")) is not None:
        return replace(comparison, ratios={"error": ours / theirs})
    return comparison
