"""Scaled sums of many small tensors; see kernels/grouped_add.h."""

import array
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import DTYPES, vector_entry
from opsdispatch.plugin import Device, Problem, Run


def _source(problem: Problem) -> torch.dtype:
    return next(each for each in DTYPES if str(each).replace("torch.", "from_") in problem.flags)


def cannot(problem: Problem, device: Device) -> Iterator[str]:
    # A build computes in one type, and the one in double has no conversions.
    if (problem.dtype == torch.float64) != (_source(problem) == torch.float64):
        yield "does not convert to or from float64"


def bind(build: str, problem: Problem, device: Device) -> Run:
    entry, source = vector_entry(build, problem), DTYPES.index(_source(problem))

    def run(
        outs: Sequence[Tensor], terms: Sequence[Sequence[Tensor]], scales: Sequence[float]
    ) -> None:
        factors = array.array("d", scales)
        entry(
            torch.get_num_threads(),
            outs,
            [out.numel() for out in outs],
            [*map(len, terms)],
            terms,
            factors.buffer_info()[0],
            len(outs),
            source,
        )

    return run
