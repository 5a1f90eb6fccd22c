"""A process's first training step of a layer or a model, with an empty and a full kernel cache."""

import contextlib
import copy
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn import Module

from opsdispatch.bench.harness import beside_stock
from opsdispatch.bench.harness.comparison import (
    INCLUDED,
    Case,
    Comparison,
    Contender,
    Job,
    Row,
    first_call,
)
from opsdispatch.bench.harness.settings import Settings, Sized
from opsdispatch.bench.harness.whole_model import data_of, steps
from opsdispatch.bench.suites.layer import STOCK, Batch, against_stock
from opsdispatch.bench.workloads.models import MODELS
from opsdispatch.bench.workloads.ragged import FB15K_237, FLOAT32, Precision, Workload, squares
from opsdispatch.nn import HeteroLinear, accelerate

# In running order: the first fills the cache for the second.
OURS = "empty cache", "full cache"
USUAL_MODELS = "mag-sage", "mag-gat"


def jobs(settings: Settings) -> Iterator[Job]:
    usual = replace(FB15K_237, shapes=squares(64))
    yield from (partial(measure, *case, settings) for case in settings.cases([usual]))
    for precision in settings.precisions or (FLOAT32,):
        for name in settings.names or USUAL_MODELS:
            if name in MODELS:
                own = MODELS[name].widths
                for widths in [(width,) * len(own) for width in settings.widths] or [own]:
                    yield partial(measure_model, name, widths, precision, settings)


def measure(
    workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    step = partial(_of_layer, (workload, k, n, precision), settings.device)
    rows = _in_new_processes(step, settings, STOCK, against_stock(workload, k, n, settings))
    return Comparison(Case(workload, precision, k, n), rows)


def measure_model(
    name: str, widths: Sequence[int], precision: Precision, settings: Settings
) -> Comparison:
    step = partial(_of_model, name, widths, precision, settings)
    rows = _in_new_processes(step, settings, beside_stock.STOCK)
    return Comparison(Case(name, precision, widths[0], widths[-1]), rows)


def _in_new_processes(
    step: Callable[[str], Row], settings: Settings, stock: str, skip: str = ""
) -> list[Row]:
    """`step` takes the name of a row. `stock` names stock PyG's, which `skip` may rule out."""
    names = [name for name in (stock, *OURS) if name == OURS[0] or settings.wants(name)]
    rows = []
    if skip and stock in names:
        names.remove(stock)
        rows.append(Row(stock, role="peer", status="skipped", reason=skip))
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in names]
        # The imports, which are not timed, run side by side; the steps run one at a time.
        setup = cache, settings.backend, torch.get_num_threads()
        for started in [process.submit(_set_up, *setup) for process in processes]:
            started.result()
        for name, process in zip(names, processes, strict=True):
            rows.append(process.submit(step, name).result())
    return rows


def _set_up(cache: str, backend: str | None, threads: int) -> None:
    os.environ["OPSDISPATCH_CACHE_DIR"] = os.path.join(cache, "opsdispatch")
    # NVRTC keeps a cache of its own, which would hide the time to compile.
    os.environ["CUDA_CACHE_PATH"] = os.path.join(cache, "cuda")
    if backend is not None:
        os.environ["OPSDISPATCH_BACKEND"] = backend
    torch.set_num_threads(threads)


def _of_layer(sized: Sized, device: torch.device, name: str) -> Row:
    torch.manual_seed(0)
    workload, k, n, precision = sized
    batch = Batch(workload, k, n, precision.dtype, device)
    layer = batch.layer(torch_geometric.nn.HeteroLinear if name == STOCK else HeteroLinear)
    contender = replace(batch.contender(name, layer), is_peer=name == STOCK)
    with precision.applied():
        return first_call(contender, precision, device)


def _of_model(
    model: str, widths: Sequence[int], precision: Precision, settings: Settings, name: str
) -> Row:
    torch.manual_seed(0)
    workload, device, dtype = MODELS[model], settings.device, precision.dtype
    metadata, (batch, *_), _, _ = data_of(workload, widths[0], dtype, settings)
    stock = workload.typed(metadata, workload.conv, widths, torch.relu).to(device, dtype)
    is_stock = name == beside_stock.STOCK
    timed = stock if is_stock else accelerate(copy.deepcopy(stock))

    @torch.no_grad()
    def output(module: Module, x: Any) -> list[Tensor]:
        return beside_stock.listed(module.eval()(x, *batch[1:]))[:1]

    contender = Contender(
        name,
        steps(timed, [batch]),
        lambda: output(copy.deepcopy(stock).double(), beside_stock.in_float64(batch[0])),
        beside_stock.error,
        check=lambda: output(timed, batch[0]),  # without dropout
        is_peer=is_stock,
        plan=INCLUDED,
    )
    precision = replace(precision, tolerance=precision.tolerance * len(widths))
    with precision.applied():
        return first_call(contender, precision, device)
