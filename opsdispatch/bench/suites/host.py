"""The host's time for a small call without gradients, beside that of torch.mm.

The clock stops without waiting for a GPU. On a CPU the product is in the time, so it is tiny.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from opsdispatch.bench.harness.comparison import Case, Comparison, Job, compare
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites.products import Forward
from opsdispatch.bench.workloads.ragged import MINI_BATCH, Precision, Workload, squares, zipf

TINY = replace(zipf("tiny", rows=64, types=4), shapes=squares(16))


def jobs(settings: Settings) -> Iterator[Job]:
    usual = [TINY] if settings.device.type == "cpu" else [TINY, MINI_BATCH]
    return (partial(measure, *case, settings) for case in settings.cases(usual))


def measure(
    workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    product = Forward(workload, k, n, precision, settings.device)
    product.draw = itertools.repeat(product.draw()).__next__  # a cache miss is not overhead
    contenders = [
        product.dense(),
        product.in_order("prebuilt Segments"),
        product.with_ptr("raw ptr", product.ptr),
    ]
    if settings.device.type != "cpu":
        contenders.append(product.with_ptr("raw ptr on the host", product.ptr.cpu()))
    return compare(Case(workload, precision, k, n), contenders, settings, wait=False)
