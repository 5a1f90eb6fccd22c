"""The forward product beside one dense torch.mm, a loop of torch.mm and the floor."""

from collections.abc import Iterator
from functools import cache

import torch

from opsdispatch import Segments, segment_matmul, typed_matmul
from opsdispatch.bench import oracle, peers
from opsdispatch.bench.comparison import Case, Comparison, Contender, Settings, compare
from opsdispatch.bench.floors import product_floor
from opsdispatch.bench.workloads import FB15K_237, Precision, Workload


def run(settings: Settings) -> Iterator[Comparison]:
    for precision, width in settings.sweep(widths=(64, 128, 256)):
        yield measure(FB15K_237, width, width, precision, settings)


def measure(
    workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    device, offsets = settings.device, workload.offsets
    inputs = torch.randn(workload.rows, k, dtype=precision.dtype, device=device)
    weights = torch.randn(workload.types, k, n, dtype=precision.dtype, device=device)
    one_weight = weights[0]
    ptr = torch.tensor(offsets, device=device)
    plan = Segments.from_ptr(ptr)
    types = workload.shuffled_types(device)
    in_order = cache(lambda: oracle.product(inputs, workload.sorted_types(device), weights))
    shuffled = cache(lambda: oracle.product(inputs, types, weights))
    contenders = [
        Contender("dense torch.mm", lambda: torch.mm(inputs, one_weight), None),
        Contender(
            "segment_matmul, raw ptr", lambda: segment_matmul(inputs, ptr, weights), in_order
        ),
        Contender(
            "segment_matmul, plan reused", lambda: segment_matmul(inputs, plan, weights), in_order
        ),
        Contender(
            "typed_matmul, shuffled types", lambda: typed_matmul(inputs, types, weights), shuffled
        ),
        Contender(
            "loop of torch.mm", lambda: peers.loop_product(inputs, offsets, weights), in_order
        ),
    ]
    floor = product_floor(workload, k, n, precision, device)
    return compare(Case(str(workload), precision, k, n), contenders, settings, floor)
