"""Wall time per call, the host's overhead included."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Call = Callable[[], object]

ROUNDS = 15
MIN_ROUNDS = 3


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # seconds per call

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def time_batch(call: Call, device: torch.device, calls: int = 1) -> float:
    """Seconds per call. A GPU is waited for only after the last, as in a training loop."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def interleave(calls: Mapping[str, Call], device: torch.device, budget: float) -> dict[str, Timing]:
    """Times calls that have run before, in turns, so that drift in the machine hits all alike.

    Each gets about `budget` seconds, and a slow one drops out of the later rounds.
    """
    samples: dict[str, list[float]] = {}
    batch: dict[str, int] = {}
    rounds: dict[str, int] = {}
    for name, call in calls.items():
        once = time_batch(call, device)
        batch[name] = max(1, int(budget / ROUNDS / once))
        if once > MIN_ROUNDS * budget:  # too slow to throw a call away
            samples[name], rounds[name] = [once], MIN_ROUNDS - 1
        else:
            samples[name], rounds[name] = [], max(MIN_ROUNDS, int(budget / once))
    for turn in range(ROUNDS):
        for name, call in calls.items():
            if turn < rounds[name]:
                samples[name].append(time_batch(call, device, batch[name]))
    return {name: Timing(tuple(seconds)) for name, seconds in samples.items()}
