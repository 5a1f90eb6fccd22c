"""A model's training step behind `graphed`, over many batches, beside the eager ways to run it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from opsdispatch import accelerate, graphed
from opsdispatch.bench.harness import beside_stock, whole_model
from opsdispatch.bench.harness.beside_stock import STOCK
from opsdispatch.bench.harness.comparison import INCLUDED, Case, Comparison, Contender, Job, compare
from opsdispatch.bench.harness.memory import peak_reserved_bytes
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.harness.timing import time_batch
from opsdispatch.bench.harness.whole_model import Inputs, results_of, steps
from opsdispatch.bench.workloads.models import MODELS, Untyped
from opsdispatch.bench.workloads.ragged import FLOAT32, Precision

USUAL_MODELS = "trial-sage", "shop-sage", "mag-sage", "mag-gat"
BATCHES, FIRST_STEPS = 50, 20
BOTH, ACCELERATED, GRAPHED_STOCK = "graphed, accelerated", "only accelerated", "only graphed"
_CHECKED_STEPS = 12  # by the last of them, both passes are replayed


def jobs(settings: Settings) -> Iterator[Job]:
    if settings.device.type == "cuda":
        for precision in settings.precisions or (FLOAT32,):
            for name in settings.names or USUAL_MODELS:
                if name in MODELS and MODELS[name].is_sampled:
                    for width in settings.widths or [0]:
                        yield partial(measure, name, width, precision, settings)


def measure(name: str, width: int, precision: Precision, settings: Settings) -> Comparison:
    """A width of 0 leaves the workload its own."""
    workload, device, dtype = MODELS[name], settings.device, precision.dtype
    widths = [width or usual for usual in workload.widths]
    data = whole_model.data_of(workload, widths[0], dtype, settings, least=BATCHES)
    stock, smooth = whole_model.stock_and_smooth(workload, data.metadata, widths, device, dtype)
    batches, (x, *edges) = data.batches, data.batches[0]
    exact = whole_model.float64_copy(smooth, workload.attends)
    results = partial(results_of, inputs=batches[0], by_conv=workload.attends)
    expected = cache(lambda: results(exact, inputs=(beside_stock.in_float64(x), *edges)))

    def contender(row: str, **options: Any) -> Contender:
        def check() -> list[Tensor]:
            model = _made(row, smooth)
            if row in (BOTH, GRAPHED_STOCK):
                _take(_CHECKED_STEPS, model, batches)
            return results(model)

        step = steps(_made(row, stock), batches)
        return Contender(
            row, step, expected, beside_stock.error, warm_up=FIRST_STEPS, check=check, **options
        )

    twin = Untyped(workload.conv, widths, torch.relu).to(device, dtype)
    contenders = [
        Contender("untyped twin", steps(twin, data.untyped), None, warm_up=FIRST_STEPS),
        contender(BOTH, plan=INCLUDED),
        contender(ACCELERATED, plan=INCLUDED),
        contender(GRAPHED_STOCK),
        contender(STOCK, is_peer=True),
    ]
    precision = replace(precision, tolerance=precision.tolerance * len(widths))
    case = Case(name, precision, widths[0], widths[-1], details=f"{len(batches)} {data.details}")
    comparison = compare(case, contenders, settings, memory=True, least_calls=len(batches))
    seconds = {row.name: row.seconds for row in comparison.rows}
    if not seconds.get(BOTH):
        return comparison
    pairs = {row: (seconds[BOTH], seconds.get(row)) for row in (ACCELERATED, GRAPHED_STOCK)}
    with precision.applied():
        ratios, details = _start_afresh(stock, batches, device)
    case = replace(case, details=f"{case.details}; {details}")
    return replace(comparison, case=case, ratios=beside_stock.quotients(pairs) | ratios)


def _made(row: str, stock: Module) -> Any:
    model = copy.deepcopy(stock)
    model = accelerate(model) if row in (BOTH, ACCELERATED) else model
    return graphed(model) if row in (BOTH, GRAPHED_STOCK) else model


def _take(count: int, model: Module, batches: Sequence[Inputs]) -> None:
    step = steps(model, batches)
    for _ in range(count):
        step()


def _start_afresh(
    stock: Module, batches: Sequence[Inputs], device: torch.device
) -> tuple[dict[str, float], str]:
    """What the captures cost once the kernels are compiled, and how many later batches they fit."""
    model, ratios = _made(BOTH, stock), {}
    seconds = time_batch(partial(_take, FIRST_STEPS, model, batches), device)
    before, later = model.stats.replayed, batches[FIRST_STEPS:]
    _take(len(later), model, later)
    replayed = model.stats.replayed - before
    if device.type == "cuda":
        ours, accelerated, theirs = (
            peak_reserved_bytes(partial(_take, len(batches), _made(row, stock), batches), device)
            for row in (BOTH, ACCELERATED, STOCK)
        )
        ratios = beside_stock.quotients(
            {"reserved/accelerated": (ours, accelerated), "reserved/stock": (ours, theirs)}
        )
    return ratios, (
        f"the first {FIRST_STEPS} steps take {seconds:.2f} s with their captures, "
        f"and {replayed} of the next {len(later)} are replayed"
    )
