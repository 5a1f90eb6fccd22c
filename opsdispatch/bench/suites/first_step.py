"""The first HeteroLinear training step of a process, with an empty and a full kernel cache."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch
import torch_geometric.nn

from opsdispatch.bench.harness.comparison import Case, Comparison, Job, Row, first_call
from opsdispatch.bench.harness.settings import Settings, Sized
from opsdispatch.bench.suites.layer import STOCK, Batch, against_stock
from opsdispatch.bench.workloads.ragged import FB15K_237, Precision, Workload, squares
from opsdispatch.nn import HeteroLinear

# In running order: the first fills the cache for the second.
OURS = "empty cache", "full cache"


def jobs(settings: Settings) -> Iterator[Job]:
    usual = replace(FB15K_237, shapes=squares(64))
    return (partial(measure, *case, settings) for case in settings.cases([usual]))


def measure(
    workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    skip = against_stock(workload, k, n, settings)
    names = [name for name in (STOCK, *OURS) if name == OURS[0] or settings.wants(name)]
    rows = []
    if skip and STOCK in names:
        names.remove(STOCK)
        rows.append(Row(STOCK, role="peer", status="skipped", reason=skip))
    spawn, sized = multiprocessing.get_context("spawn"), (workload, k, n, precision)
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in names]
        # The imports, which are not timed, run side by side; the steps run one at a time.
        setup = cache, settings.backend, torch.get_num_threads()
        for started in [process.submit(_set_up, *setup) for process in processes]:
            started.result()
        for name, process in zip(names, processes, strict=True):
            rows.append(process.submit(_first_step, name, sized, settings.device).result())
    return Comparison(Case(workload, precision, k, n), rows)


def _set_up(cache: str, backend: str | None, threads: int) -> None:
    os.environ["OPSDISPATCH_CACHE_DIR"] = os.path.join(cache, "opsdispatch")
    # NVRTC keeps a cache of its own, which would hide the time to compile.
    os.environ["CUDA_CACHE_PATH"] = os.path.join(cache, "cuda")
    if backend is not None:
        os.environ["OPSDISPATCH_BACKEND"] = backend
    torch.set_num_threads(threads)


def _first_step(name: str, sized: Sized, device: torch.device) -> Row:
    torch.manual_seed(0)
    workload, k, n, precision = sized
    batch = Batch(workload, k, n, precision.dtype, device)
    layer = batch.layer(torch_geometric.nn.HeteroLinear if name == STOCK else HeteroLinear)
    contender = replace(batch.contender(name, layer), is_peer=name == STOCK)
    with precision.applied():
        return first_call(contender, precision, device)
