"""Each Vulkan tier's shaders by the GPU's own clock, beside a copy of as many bytes."""

import dataclasses
import sys
from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

from opsdispatch import Segments, segment_matmul
from opsdispatch.backends.vulkan.ops import tiling
from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.bench.harness.comparison import Case, Comparison, Contender, Job, Row, first_call
from opsdispatch.bench.harness.floors import COPY_BYTES
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.harness.timing import ROUNDS, Timing
from opsdispatch.bench.oracles import products as oracle
from opsdispatch.bench.workloads.ragged import (
    BFLOAT16,
    FB15K_237,
    FLOAT16,
    FLOAT32,
    Precision,
    Workload,
)
from opsdispatch.plugin import Device, Unavailable

HOST = torch.device("cpu")


def jobs(settings: Settings) -> Iterator[Job]:
    if device := real_gpu():
        for precision, width in settings.sweep((128,), (FLOAT16, BFLOAT16, FLOAT32)):
            if is_supported(precision):
                yield partial(measure, FB15K_237, width, width, precision, device)


def real_gpu() -> Device | None:
    """The best Vulkan device, unless it is software. If there is none, it says so."""
    try:
        device = probe.probe()[0]
        if "software" not in device.features:
            return device
        reason = f"{device.name} is a software device"
    except Unavailable as error:
        reason = str(error)
    print(f"\nSkipping a Vulkan suite: {reason}", file=sys.stderr)
    return None


def is_supported(precision: Precision) -> bool:
    return precision in (FLOAT32, FLOAT16, BFLOAT16)


def measure(workload: Workload, k: int, n: int, precision: Precision, device: Device) -> Comparison:
    from opsdispatch.backends.vulkan.runtime import stopwatch  # it loads the driver

    inputs, grads = (torch.randn(workload.rows, width).to(precision.dtype) for width in (k, n))
    weights = torch.randn(workload.types, k, n).to(precision.dtype).requires_grad_()
    plan, types = Segments.from_ptr(workload.offsets), workload.sorted_types(HOST)
    product = cache(lambda: oracle.product(inputs, types, weights.detach()))
    outer = cache(lambda: oracle.outer(inputs, types, grads, workload.types))

    def timed(contender: Contender) -> Row:
        with stopwatch.timing(device.index, ROUNDS) as samples:
            row = first_call(contender, precision, HOST)
        return dataclasses.replace(row, timing=row.timing and Timing(tuple(samples)))

    def gradient(out: Tensor) -> Tensor:
        return torch.autograd.grad(out, weights, grads)[0]

    share = (inputs.nbytes + grads.nbytes + weights.nbytes) / (2 * COPY_BYTES)
    copies = stopwatch.copy_seconds(device.index, COPY_BYTES, ROUNDS)
    copy = Timing(tuple(seconds * share for seconds in copies))
    rows = [Row(f"copy at {2 * COPY_BYTES * share / copy.median / 1e9:,.0f} GB/s", (), None, copy)]
    for tier in tiling.tiers(probe.adapters()[device.index], precision.dtype):
        backend = f"vulkan:{device.index}/{tier}"
        forward = partial(segment_matmul, inputs, plan, weights, backend=backend)
        rows.append(timed(Contender(f"{tier}, forward", forward, product)))
        rows.append(
            timed(Contender(f"{tier}, weight gradient", partial(gradient, forward()), outer))
        )
    return Comparison(Case(f"{workload}, shader time on {device.name}", precision, k, n), rows)
