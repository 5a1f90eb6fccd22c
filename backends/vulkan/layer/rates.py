"""Whether a layer is quicker on the GPU than on the CPU, by rates measured on this machine.

They are measured once for each GPU and number of threads, and kept in the cache.
"""

import functools
import json
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import torch

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.layer.builder import Work
from opsdispatch.backends.vulkan.runtime import cache, probe

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.layer.offload import Offload
    from opsdispatch.backends.vulkan.layer.program import Program


class Costs(NamedTuple):
    """Seconds for each unit of `Work`."""

    multiplied: float
    gathered: float
    attended: float
    written: float

    def of(self, work: Work) -> float:
        return float(sum(cost * getattr(work, name) for name, cost in self._asdict().items()))


class Rates(NamedTuple):
    cpu: Costs
    gpu: Costs
    up: float
    """Seconds for each byte."""
    down: float
    latency: float
    """Seconds for an upload, a run and a download of next to nothing."""


def is_worth_it(
    offload: "Offload",
    programs: Sequence[tuple["Program", Sequence[int]]],
    up: int,
    down: int,
    trains: bool,
) -> bool:
    works = [program.work(numbers) for program, numbers in programs]
    if sum(map(Costs(*tuning.SLOW_CPU_COSTS).of, works)) < tuning.LEAST_LAYER_SECONDS:
        return False
    if (rates := rates_of(offload, torch.get_num_threads())) is None:
        return False
    # A backward pass moves about as much as the forward pass, and does more work.
    work_factor, bus_factor = (tuning.TRAINING_WORK, 2) if trains else (1, 1)
    cpu, gpu = (work_factor * sum(map(costs.of, works)) for costs in (rates.cpu, rates.gpu))
    handled = sum(program.size for program, _ in programs) * tuning.SECONDS_PER_TENSOR
    moving = up * rates.up + down * rates.down + len(programs) * rates.latency + handled
    return gpu + bus_factor * moving < cpu


@functools.lru_cache(maxsize=64)
def rates_of(offload: "Offload", threads: int) -> Rates | None:
    """None if they cannot be measured. Only a process that has to measure opens the device."""
    from opsdispatch.backends.vulkan.layer import calibration

    identity = probe.adapters()[offload.device.index].identity
    key = f"{identity}-{threads}-{calibration.VERSION}.rates"
    if kept := cache.load(key):
        cpu, gpu, *rest = json.loads(kept)
        return Rates(Costs(*cpu), Costs(*gpu), *rest)
    try:
        # On a thread of its own, where none of the caller's modes applies or listens.
        with ThreadPoolExecutor(1) as thread:
            rates = thread.submit(calibration.measure, offload, threads).result()
    except RuntimeError as error:
        message = f"opsdispatch: layers stay on the CPU, since timing the GPU failed: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    cache.store(key, json.dumps(rates).encode())
    return rates
