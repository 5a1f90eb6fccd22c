"""The weight gradient beside the dense x.T @ dy, a loop of torch.mm and the floor."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from opsdispatch import Segments
from opsdispatch.bench import oracle, peers
from opsdispatch.bench.comparison import Case, Comparison, Contender, Settings, compare
from opsdispatch.bench.floors import product_floor
from opsdispatch.bench.workloads import FB15K_237, Precision, Workload
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.products import outer


def run(settings: Settings) -> Iterator[Comparison]:
    for precision, width in settings.sweep(widths=(64, 128, 256)):
        yield measure(FB15K_237, width, width, precision, settings)


def measure(
    workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    device, offsets = settings.device, workload.offsets
    inputs = torch.randn(workload.rows, k, dtype=precision.dtype, device=device)
    grads = torch.randn(workload.rows, n, dtype=precision.dtype, device=device)
    types = workload.shuffled_types(device)
    in_order = cache(
        lambda: oracle.outer(inputs, workload.sorted_types(device), grads, workload.types)
    )
    shuffled = cache(lambda: oracle.outer(inputs, types, grads, workload.types))
    by_ptr = _weight_gradient(inputs, grads, Segments.from_ptr(offsets).to(device))
    by_type = _weight_gradient(inputs, grads, Segments.from_types(types, workload.types))
    contenders = [
        Contender("dense x.T @ dy", lambda: torch.mm(inputs.T, grads), None),
        Contender("sorted rows, plan reused", by_ptr, in_order),
        Contender("shuffled types, plan reused", by_type, shuffled),
        Contender("loop of torch.mm", lambda: peers.loop_outer(inputs, offsets, grads), in_order),
    ]
    floor = product_floor(workload, k, n, precision, device)
    return compare(Case(str(workload), precision, k, n), contenders, settings, floor)


def _weight_gradient(inputs: Tensor, grads: Tensor, plan: Segments) -> Callable[[], Tensor]:
    """The call that the backward pass makes. Like the peers, it runs without autograd's engine."""
    ptr, order, backend = plan.ptr, plan.order, requested_backend(None)

    @torch.no_grad()
    def call() -> Tensor:
        gradient: Tensor = outer(inputs, grads, ptr, order, False, backend)[0]
        return gradient

    return call
