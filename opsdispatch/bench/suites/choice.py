"""The selector's choice beside every other kernel that could have run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from opsdispatch.bench.harness import backends
from opsdispatch.bench.harness.comparison import Case, Comparison, Job, against_best_kernel, compare
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites.products import Forward, Product, WeightGradient
from opsdispatch.bench.workloads.ragged import Precision, Workload

# Each one's primitive, its product, and whether the types are shuffled.
VARIANTS: dict[str, tuple[str, type[Product], bool]] = {
    "forward": ("segment_matmul", Forward, False),
    "weight gradient": ("segment_outer", WeightGradient, False),
    "shuffled forward": ("segment_matmul", Forward, True),
    "shuffled weight gradient": ("segment_outer", WeightGradient, True),
}


def jobs(settings: Settings) -> Iterator[Job]:
    for variant in filter(settings.wants, VARIANTS):
        yield from (partial(measure, variant, *case, settings) for case in settings.cases())


def measure(
    variant: str, workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    op, kind, is_shuffled = VARIANTS[variant]
    product = kind(workload, k, n, precision, settings.device)
    contender = product.shuffled if is_shuffled else product.in_order
    kernels = backends.kernels(settings.device, op)
    contenders = [contender(request, request) for request in (settings.backend or "auto", *kernels)]
    contenders[0] = replace(contenders[0], name="chosen")
    case = Case(workload, precision, k, n, variant)
    comparison = compare(case, contenders, settings, rivals=kernels)
    return replace(comparison, ratios=against_best_kernel(*comparison.rows))
