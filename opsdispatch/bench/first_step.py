"""The first HeteroLinear training step of a process, with an empty and a full kernel cache."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
import torch_geometric.nn

from opsdispatch.bench.comparison import Case, Comparison, Contender, Row, Settings, first_call
from opsdispatch.bench.layer import Batch
from opsdispatch.bench.workloads import FB15K_237, FLOAT32, Precision, Workload
from opsdispatch.nn import HeteroLinear

# In running order: the second fills the cache for the third.
LAYERS = {
    "stock PyG HeteroLinear": torch_geometric.nn.HeteroLinear,
    "HeteroLinear, empty cache": HeteroLinear,
    "HeteroLinear, full cache": HeteroLinear,
}


def run(settings: Settings) -> Iterator[Comparison]:
    for precision, width in settings.sweep(widths=(64,), precisions=(FLOAT32,)):
        yield measure(FB15K_237, width, width, precision, settings)


def measure(
    workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    case = Case(str(workload), precision, k, n)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in LAYERS]
        # The imports, which are not timed, run side by side; the steps run one at a time.
        for started in [process.submit(_use_cache, cache) for process in processes]:
            started.result()
        rows = [
            process.submit(_first_step, name, workload, case, settings.device).result()
            for name, process in zip(LAYERS, processes, strict=True)
        ]
    return Comparison(case, rows)


def _use_cache(folder: str) -> None:
    os.environ["OPSDISPATCH_CACHE_DIR"] = os.path.join(folder, "opsdispatch")
    # NVRTC keeps a cache of its own, which would hide the time to compile.
    os.environ["CUDA_CACHE_PATH"] = os.path.join(folder, "cuda")


def _first_step(name: str, workload: Workload, case: Case, device: torch.device) -> Row:
    torch.manual_seed(0)
    assert case.k is not None and case.n is not None
    dtype = case.precision.dtype
    batch = Batch(workload, case.k, case.n, dtype, device)
    layer = LAYERS[name](case.k, case.n, workload.types).to(device, dtype)
    contender = Contender(name, lambda: batch.step(layer), lambda: batch.expected(layer))
    with case.precision.applied():
        return first_call(contender, case.precision, device)
