"""The forward product beside one dense torch.mm, the peers and the floor."""

from collections.abc import Iterator
from functools import partial

from opsdispatch.bench.harness.comparison import Comparison, Job
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites.products import Forward
from opsdispatch.bench.workloads.ragged import Precision, Workload


def jobs(settings: Settings) -> Iterator[Job]:
    return (partial(measure, *case, settings) for case in settings.cases())


def measure(
    workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    return Forward(workload, k, n, precision, settings.device).measure(settings)
