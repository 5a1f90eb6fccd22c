"""What the scans are timed on, with the right answers in float64 and by no code of ours."""

import random
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from opsdispatch.bench.workloads.ragged import Workload, zipf

MEAN_SEGMENT = 64
# Gates are uniform from 0.5 to 1, so 2**7 of them in a row leave some 1e-17 of a state.
_MEMORY_ROUNDS = 7
_PIECE = 1 << 22


@dataclass(frozen=True)
class Shape:
    op: str  # "sum" or "linear_scan"
    batches: int
    length: int
    width: int
    segments: Workload | None = None

    def __str__(self) -> str:
        cut = f" in {self.segments.types:,} skewed segments" if self.segments else ""
        return f"{self.op} of {self.batches} x {self.length:,} x {self.width}{cut}"


def skewed(op: str, elements: int, width: int) -> Shape:
    length = max(-(-elements // width), 1)
    counts = list(zipf("skewed", length, max(length // MEAN_SEGMENT, 1)).counts)
    random.Random(0).shuffle(counts)
    return Shape(op, 1, length, width, Workload("skewed", tuple(counts)))


def time_last(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous()


class Inputs:
    """float32 `[batches, length, width]`. A sum's terms are whole, so every order is exact."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.is_sum = shape, shape.op == "sum"
        self.ptr = torch.tensor(
            shape.segments.offsets if shape.segments else [0, shape.length], device=device
        )
        self.b = torch.empty(
            shape.batches, shape.length, shape.width, dtype=torch.float32, device=device
        )
        if self.is_sum:
            self.b.random_(-8, 9)
        else:
            self.b.uniform_(0.5, 1)

    @cached_property
    def a(self) -> Tensor:
        gates = torch.empty_like(self.b)
        return gates.fill_(1) if self.is_sum else gates.uniform_(0.5, 1)

    def cut_gates(self) -> Tensor:
        """Zero where a segment starts, for those who know nothing of segments."""
        return self.a.index_fill(1, self.ptr[:-1][self.ptr.diff() > 0], 0)

    @cached_property
    def expected(self) -> Tensor:
        return self._sums() if self.is_sum else self._states()

    def _sums(self) -> Tensor:
        # One flat sum, since torch is slow in any other layout; whole numbers subtract exactly.
        terms = time_last(self.b)
        totals = terms.flatten().double().cumsum_(0).view(terms.shape)
        starts = self.ptr[:-1].clamp(max=self.shape.length - 1)
        before = totals[..., starts] - terms[..., starts]
        if self.shape.segments:
            before = before[..., torch.repeat_interleave(self.ptr.diff())]
        return totals.sub_(before).mT

    def _states(self) -> Tensor:
        gates, states = self.cut_gates().double(), self.b.double()
        for distance in (1 << power for power in range(_MEMORY_ROUNDS)):
            states[:, distance:] += gates[:, distance:] * states[:, :-distance]
            gates[:, distance:] = gates[:, distance:] * gates[:, :-distance]
        return states


def worst_difference(got: Tensor, expected: Tensor, relative: bool) -> float:
    """The largest of any element; if `relative`, to its own size or to 1, whichever is more."""
    if got.shape != expected.shape:
        return torch.inf
    dim = got.shape.index(max(got.shape))
    pieces, worst = got.numel() // _PIECE + 1, []
    for ours, right in zip(got.chunk(pieces, dim), expected.chunk(pieces, dim), strict=True):
        errors = (ours - right).abs_()
        worst.append((errors.div_(right.abs().clamp_(min=1)) if relative else errors).max())
    return float(torch.stack(worst).max().nan_to_num(nan=torch.inf, posinf=torch.inf))
