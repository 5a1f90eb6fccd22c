"""What a suite is asked to measure."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from opsdispatch.bench.workloads.graphs import Graph
from opsdispatch.bench.workloads.ragged import (
    ODD_WIDTHS,
    WORKLOADS,
    Precision,
    Workload,
    squares,
    usual_precisions,
)

CPU_BYTES = 300e6
GPU_SHARE = 1 / 7  # a layer's step and its expected results take three times as much

Sized = tuple[Workload, int, int, Precision]


@dataclass(frozen=True)
class Settings:
    device: torch.device
    budget: float  # seconds of timing for each contender
    widths: Sequence[int] = ()  # empty: the suite's own
    precisions: Sequence[Precision] = ()
    workloads: Sequence[Workload] = ()
    names: Sequence[str] = ()  # every workload that was asked for, of whichever suite
    scale: float | None = None  # of the graphs of whole models and of attention
    graph: Graph | None = None  # None: a synthetic one
    backend: str | None = None  # the request that our rows run under
    other_backends: Sequence[str] = ()  # each gets a row more beside the products
    max_bytes: float | None = None  # of a product's input and output
    without: Sequence[str] = ()  # parts of the names of rows to leave out
    slow_peers: bool = False

    def sweep(
        self, widths: Sequence[int], precisions: Sequence[Precision] = ()
    ) -> Iterator[tuple[Precision, int]]:
        """A suite's own precisions and widths, unless others were asked for."""
        chosen = self.precisions or precisions or usual_precisions(self.device)
        return itertools.product(chosen, self.widths or widths)

    def cases(self, workloads: Iterable[Workload] = ()) -> Iterator[Sized]:
        """Each workload, thinned if it is too large, with each K, N and precision."""
        if self.names and not self.workloads:
            return  # only other suites' workloads were asked for
        usual = [each for each in WORKLOADS.values() if not (self.widths and each is ODD_WIDTHS)]
        for precision in self.precisions or usual_precisions(self.device):
            for workload in self.workloads or workloads or usual:
                is_fixed = workload is ODD_WIDTHS or not self.widths
                for k, n in workload.shapes if is_fixed else squares(*self.widths):
                    row_bytes = (k + n) * max(precision.dtype.itemsize, 4)
                    yield workload.thinned_to(self.byte_limit() / row_bytes), k, n, precision

    def wants(self, name: str) -> bool:
        return not any(part.lower() in name.lower() for part in self.without)

    def slow(self, is_slow: bool) -> str:
        """The reason to skip a peer, if there is one."""
        return "too slow; --slow-peers runs it" if is_slow and not self.slow_peers else ""

    def byte_limit(self) -> float:
        if self.max_bytes is not None:
            return self.max_bytes
        if self.device.type == "cpu":
            return CPU_BYTES
        return float(torch.cuda.get_device_properties(self.device).total_memory * GPU_SHARE)
