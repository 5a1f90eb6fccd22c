"""The host's time for a small call without gradients, beside that of torch.mm.

The clock stops without waiting for a GPU. On a CPU the product is in the time, so it is tiny.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from opsdispatch.bench.harness.comparison import Case, Comparison, Job, compare
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites import gather
from opsdispatch.bench.suites.products import Forward
from opsdispatch.bench.workloads import graphs
from opsdispatch.bench.workloads.ragged import (
    AUTOCAST,
    FLOAT32,
    MINI_BATCH,
    Precision,
    Workload,
    squares,
    zipf,
)

TINY = replace(zipf("tiny", rows=64, types=4), shapes=squares(16))


def jobs(settings: Settings) -> Iterator[Job]:
    usual = [TINY] if settings.device.type == "cpu" else [TINY, MINI_BATCH]
    for workload, k, n, precision in settings.cases(usual):
        yield partial(measure, workload, k, n, precision, settings)
        if precision is FLOAT32 and settings.device.type != "cpu":
            yield partial(measure, workload, k, n, AUTOCAST, settings)
    if settings.device.type != "cpu":
        yield partial(measure_edge_sum, settings)


def measure_edge_sum(settings: Settings) -> Comparison:
    graph = graphs.synthetic("small", MINI_BATCH.rows, (4 * MINI_BATCH.rows,))
    return gather.measure_edge_sum(graph, 64, FLOAT32, settings, wait=False)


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
    with torch.autocast(settings.device.type, torch.bfloat16, enabled=precision is AUTOCAST):
        return compare(Case(workload, precision, k, n), contenders, settings, wait=False)
