"""The Vulkan delta scan: each kernel's shaders by the GPU's own clock, then the whole call.

The right answers are computed on `--device`. If that is a GPU, the CUDA kernel gets a row too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opsdispatch import Segments, gated_delta_scan
from opsdispatch.bench.harness.comparison import (
    REUSED,
    Case,
    Comparison,
    Contender,
    Job,
    Row,
    against_best_kernel,
    compare,
    first_call,
)
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.harness.timing import ROUNDS, Timing
from opsdispatch.bench.suites.vulkan_kernels import HOST, is_supported, real_gpu
from opsdispatch.bench.workloads.delta_inputs import Inputs, Shape, worst_error
from opsdispatch.bench.workloads.ragged import BFLOAT16, Precision
from opsdispatch.plugin import Device

KERNELS = "coopmat2", "coopmat", "recurrent"
HEADS = 32
LARGE = (1, 8192), (16, 512)  # sequences, and the tokens of each
SHORT = (16, 64), (16, 16), (16, 8), (16, 1), (4, 24), (4, 16), (1, 48), (1, 32)


def jobs(settings: Settings) -> Iterator[Job]:
    if device := real_gpu():
        for precision, width in settings.sweep((128,), (BFLOAT16,)):
            if is_supported(precision):
                for size in (*LARGE, *SHORT):
                    yield partial(measure, Shape(*size, HEADS, width), precision, device, settings)
                for size in LARGE:
                    shape = Shape(*size, HEADS, width)
                    yield partial(measure_with_transfers, shape, precision, settings)


def _contender(request: str, inputs: Inputs, where: torch.device) -> Contender:
    def error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        return worst_error([each.to(expected[0].device) for each in got], expected)

    q, k, v, g, beta = (each.to(where) for each in inputs.operands)
    plan = Segments.from_ptr(inputs.ptr.to(where))
    call = partial(gated_delta_scan, q, k, v, g, beta, plan, backend=request)
    return Contender(request, call, lambda: inputs.expected, error, plan=REUSED)


def measure(shape: Shape, precision: Precision, device: Device, settings: Settings) -> Comparison:
    from opsdispatch.backends.vulkan.runtime import stopwatch  # it loads the driver

    inputs, backend = Inputs(shape, precision.dtype, settings.device), f"vulkan:{device.index}"
    case = Case(f"{shape}, shader time on {device.name}", precision, shape.width, shape.width)

    def timed(name: str, request: str) -> Row:
        with stopwatch.timing(device.index, ROUNDS) as samples:
            row = first_call(_contender(request, inputs, HOST), precision, HOST)
        return replace(row, name=name, timing=row.timing and Timing(tuple(samples)))

    chosen = timed("chosen", backend)
    others = [name for name in KERNELS if f"vulkan/{name}" not in chosen.kernels]
    rows = [chosen, *(timed(name, f"{backend}/{name}") for name in others)]
    ratios = against_best_kernel(*rows)
    if settings.device.type == "cuda":
        rows += compare(case, [_contender("cuda", inputs, settings.device)], settings).rows
    return Comparison(case, rows, ratios=ratios)


def measure_with_transfers(shape: Shape, precision: Precision, settings: Settings) -> Comparison:
    inputs = Inputs(shape, precision.dtype, settings.device)
    contenders = [_contender(name, inputs, HOST) for name in ("cpu", "vulkan", "auto")]
    case = Case(f"{shape}, from and to the host", precision, shape.width, shape.width)
    return compare(case, contenders, replace(settings, device=HOST))
