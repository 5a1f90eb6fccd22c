"""Host tensors through Vulkan, transfers included, beside the CPU backend and `auto`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from opsdispatch import Segments, segment_matmul
from opsdispatch.bench.harness.comparison import REUSED, Case, Comparison, Contender, Job, compare
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.oracles import products as oracle
from opsdispatch.bench.suites.vulkan_kernels import HOST, is_supported, real_gpu
from opsdispatch.bench.workloads.ragged import FLOAT16, FLOAT32, Precision, Workload, zipf

# FB15k-237's weights alone would be 8 GB at the largest width.
WORKLOAD = zipf("Zipf", rows=50_000, types=16)
WIDTHS = (64, 128, 256, 512, 1024, 2048)


def jobs(settings: Settings) -> Iterator[Job]:
    if real_gpu():
        for precision, width in settings.sweep(WIDTHS, (FLOAT32, FLOAT16)):
            if is_supported(precision):
                yield partial(
                    measure, WORKLOAD, width, width, precision, replace(settings, device=HOST)
                )


def measure(
    workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    inputs = torch.randn(workload.rows, k).to(precision.dtype)
    weights = torch.randn(workload.types, k, n).to(precision.dtype)
    plan = Segments.from_ptr(workload.offsets)

    @cache
    def expected() -> Tensor:
        return oracle.product(inputs, workload.sorted_types(HOST), weights)

    contenders = [
        Contender(
            name,
            partial(segment_matmul, inputs, plan, weights, backend=name),
            expected,
            plan=REUSED,
        )
        for name in ("cpu", "vulkan", "auto")
    ]
    return compare(Case(f"{workload}, from and to the host", precision, k, n), contenders, settings)
