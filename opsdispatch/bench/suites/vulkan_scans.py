"""The Vulkan scans' shaders by the GPU's own clock, beside a copy of as many bytes.

The right answers and `torch.cumsum` are computed on `--device`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opsdispatch import Segments, linear_scan, scan
from opsdispatch.bench.harness.comparison import Case, Comparison, Contender, Job, Row, first_call
from opsdispatch.bench.harness.floors import COPY_BYTES
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.harness.timing import ROUNDS, Timing
from opsdispatch.bench.suites.scan import ACCURACY_ELEMENTS, shapes
from opsdispatch.bench.suites.vulkan_kernels import HOST, real_gpu
from opsdispatch.bench.workloads.ragged import FLOAT32
from opsdispatch.bench.workloads.scan_inputs import Inputs, Shape, worst_difference
from opsdispatch.plugin import Device


def jobs(settings: Settings) -> Iterator[Job]:
    if device := real_gpu():
        copy = copy_seconds_per_byte(device)
        for shape in shapes(settings):
            yield partial(_measure_shape, shape, copy, device, settings.device)
        if not settings.widths:
            for draw in (torch.rand, torch.randn):
                yield partial(_measure_draw, draw, device, settings.device)


def _measure_shape(
    shape: Shape, copy: Sequence[float], device: Device, oracle: torch.device
) -> Comparison:
    return measure(Inputs(shape, oracle), copy, device)


def _measure_draw(draw: Callable[..., Tensor], device: Device, oracle: torch.device) -> Comparison:
    x = draw(ACCURACY_ELEMENTS, dtype=torch.float32, device=oracle)
    return measure_accuracy(x, f"torch.{draw.__name__}", device)


def copy_seconds_per_byte(device: Device) -> list[float]:
    """Samples, for each byte that is read or written."""
    from opsdispatch.backends.vulkan.runtime import stopwatch  # it loads the driver

    samples = stopwatch.copy_seconds(device.index, COPY_BYTES, ROUNDS)
    return [seconds / (2 * COPY_BYTES) for seconds in samples]


def measure(inputs: Inputs, copy: Sequence[float], device: Device) -> Comparison:
    from opsdispatch.backends.vulkan.runtime import stopwatch

    def error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        return worst_difference(got[0].to(expected[0].device), expected[0], relative=True)

    shape = inputs.shape
    operands = [each.cpu() for each in ([inputs.b] if inputs.is_sum else [inputs.a, inputs.b])]
    plan = Segments.from_ptr(inputs.ptr.cpu())
    function: Callable[..., Tensor] = scan if inputs.is_sum else linear_scan
    call = partial(function, *operands, plan, dim=1, backend=f"vulkan:{device.index}")
    with stopwatch.timing(device.index, ROUNDS) as samples:
        row = first_call(Contender(shape.op, call, lambda: inputs.expected, error), FLOAT32, HOST)

    moved = (len(operands) + 1) * inputs.b.nbytes
    floor = Timing(tuple(seconds * moved for seconds in copy))
    rows = [
        Row(f"copy at {moved / floor.median / 1e9:,.0f} GB/s", (), None, floor),
        replace(row, timing=row.timing and Timing(tuple(samples))),
    ]
    return Comparison(Case(f"{shape}, shader time on {device.name}", FLOAT32), rows)


def measure_accuracy(x: Tensor, origin: str, device: Device) -> Comparison:
    """The largest error of any running sum, as a share of the largest sum."""
    exact = x.double().cumsum_(0)
    largest = float(max(exact.max(), -exact.min()))

    def error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        return worst_difference(got[0].to(x.device), expected[0], relative=False) / largest

    calls = {
        f"torch.cumsum on {x.device}": partial(torch.cumsum, x, 0),
        "scan, with transfers": partial(scan, x.cpu(), backend=f"vulkan:{device.index}"),
    }
    theirs, ours = (
        first_call(
            Contender(name, call, lambda: exact, error, is_peer=name.startswith("torch")),
            FLOAT32,
            x.device,
        )
        for name, call in calls.items()
    )
    title = f"accuracy of the sum of {len(x):,} values from {origin}, first calls"
    if theirs.error and ours.error is not None:
        title += f" (our error is {ours.error / theirs.error:.2f} times torch's)"
    return Comparison(Case(title, FLOAT32), [theirs, ours])
