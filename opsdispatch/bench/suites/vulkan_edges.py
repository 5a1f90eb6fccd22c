"""The shaders of Vulkan's sum and attention by the GPU's own clock.

The right answers are computed on `--device`. If that is a GPU, CUDA's whole call gets a row too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from opsdispatch import Edges, edge_attention, edge_sum
from opsdispatch.bench.harness.comparison import (
    REUSED,
    Case,
    Comparison,
    Contender,
    Job,
    compare,
    first_call,
)
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.harness.timing import ROUNDS, Timing
from opsdispatch.bench.oracles.products import worst_error
from opsdispatch.bench.suites.vulkan_kernels import HOST, is_supported, real_gpu
from opsdispatch.bench.workloads.attention import GRAPHS
from opsdispatch.bench.workloads.ragged import FLOAT32, Precision
from opsdispatch.plugin import Device

HEADS, DEPTH = 4, 32
USUAL_GRAPHS = "hetionet-attention", "mesh-attention"
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "edge_sum": lambda query, key, value, edges, **options: edge_sum(value, edges, **options),
    "edge_attention": edge_attention,
}


def jobs(settings: Settings) -> Iterator[Job]:
    if device := real_gpu():
        for precision in filter(is_supported, settings.precisions or (FLOAT32,)):
            for name in [name for name in settings.names or USUAL_GRAPHS if name in GRAPHS]:
                for function in FUNCTIONS:
                    yield partial(measure, name, function, precision, device, settings)


def measure(
    name: str, function: str, precision: Precision, device: Device, settings: Settings
) -> Comparison:
    from opsdispatch.backends.vulkan.runtime import stopwatch  # it loads the driver

    nodes, edge_index = GRAPHS[name].make(settings.scale or 1, settings.graph)
    operands = [torch.randn(nodes, HEADS, DEPTH).to(precision.dtype) for _ in range(3)]

    def call_on(where: torch.device, dtype: torch.dtype, backend: str) -> Callable[[], Tensor]:
        edges = Edges(edge_index.to(where), (nodes, nodes))
        given = [each.to(where, dtype) for each in operands]
        return partial(FUNCTIONS[function], *given, edges, backend=backend)

    def error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        return worst_error([got[0].to(expected[0].device).flatten(1)], [expected[0].flatten(1)])

    def contender(backend: str, where: torch.device) -> Contender:
        return Contender(
            backend, call_on(where, precision.dtype, backend), exact, error, plan=REUSED
        )

    exact = cache(call_on(settings.device, torch.float64, settings.device.type))
    case = Case(f"{name}, shader time on {device.name}", precision, DEPTH, DEPTH, function)
    with stopwatch.timing(device.index, ROUNDS) as samples:
        row = first_call(contender(f"vulkan:{device.index}", HOST), precision, HOST)
    rows = [replace(row, timing=row.timing and Timing(tuple(samples)))]
    if settings.device.type == "cuda":
        rows[:0] = compare(case, [contender("cuda", settings.device)], settings).rows
    return Comparison(case, rows)
