"""Attention edge by edge in float64, with autograd's derivatives. It shares no code with a backend.

A result's magnitude is the same formula on absolute values, in which each weight of the softmax
counts for more the further rounding can move it. So a sum that cancels is judged by its terms.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opsdispatch.conformance.harness.judge import Truth

Operands = Mapping[str, Tensor]
"""Those that are given, as `[rows, H, width]`. A shared `value` has one head, `bias` has the width
1, and `vector` has a row for each term."""

_JUDGED_EPSILONS = 16  # what the judge allows for each unit of a magnitude


class Formula(NamedTuple):
    score: str
    scale: float
    slope: float
    rows: Mapping[str, Tensor]
    """For each operand, the row that each position reads."""
    factors: Tensor
    """What dropout multiplies each weight by, as `[positions, H, 1]`."""
    summed: torch.dtype
    """The precision that a kernel computes in."""
    has_equal_terms: bool = False
    """Then the rounding errors of a long sum add up, where they would mostly cancel."""


def split_mix_64(seed: int, numbers: Tensor) -> Tensor:
    """The top 32 bits of the generator's outputs, whose numbers start at 0."""
    steps = numbers.numpy().astype(np.uint64) + np.uint64(1)
    state = np.uint64(seed % 2**64) + steps * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return torch.from_numpy((state >> np.uint64(32)).astype(np.int64))


def dropout_factors(seed: int, positions: Tensor, heads: int, dropout: float) -> Tensor:
    numbers = positions[:, None] * heads + torch.arange(heads, device="cpu")
    is_kept = split_mix_64(seed, numbers) >= math.floor(dropout * 2**32)
    return is_kept.double()[:, :, None] / (1 - dropout or 1)  # with 1, none is kept


def _leaves(operands: Operands) -> dict[str, Tensor]:
    return {name: each.double().clone().requires_grad_() for name, each in operands.items()}


def _scores_and_messages(
    formula: Formula, operands: Operands, leaky: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    taken = {name: each.index_select(0, formula.rows[name]) for name, each in operands.items()}
    q, v, b, e = taken["query"], taken["value"], taken.get("bias", 0), taken.get("edge", 0)
    k = taken.get("key", v)
    if formula.score == "dot":
        return formula.scale * (q * (k + e)).sum(2, keepdim=True) + b, v + e
    if formula.score == "additive":
        return leaky(q + k + b), v
    return (taken["vector"] * leaky(q + k + e)).sum(2, keepdim=True) + b, v


class Attention:
    """All terms of a call, as one graph."""

    def __init__(self, formula: Formula, operands: Operands) -> None:
        self._formula, self._targets = formula, formula.rows["query"]
        self._height = len(operands["query"])
        self._exact = _leaves(operands)
        scores, messages = _scores_and_messages(
            formula, self._exact, lambda x: torch.where(x > 0, x, formula.slope * x)
        )
        weights = self._softmax(scores)
        self._out = self._sum(weights * formula.factors * messages)

        # Only finite results have a tolerance, and a score of -inf has no error.
        self._sizes = _leaves({name: x.nan_to_num(0, 0, 0).abs() for name, x in operands.items()})
        self._score_sizes, self._message_sizes = _scores_and_messages(
            formula._replace(scale=abs(formula.scale)),
            self._sizes,
            lambda x: max(1, abs(formula.slope)) * x,
        )
        underflow = torch.finfo(formula.summed).smallest_normal ** 0.5
        self._weights = weights.detach() + underflow * (scores != -math.inf).double()
        # A score's absolute error is its weight's relative one, and it moves the row's total too.
        errors = (4 + operands["query"].shape[2] ** 0.5) * self._score_sizes.detach()
        lengths = self._row_total(torch.ones_like(errors))
        errors += self._mean(errors) + (lengths / 4 if formula.has_equal_terms else lengths.sqrt())
        self._doubts = 1 + errors / _JUDGED_EPSILONS

    def output(self) -> Truth:
        sizes = self._weights * self._doubts * self._formula.factors * self._message_sizes.detach()
        return Truth(self._out.detach(), self._sum(sizes), 0)

    def gradients(self, d_out: Tensor) -> dict[str, Truth]:
        formula, d_out = self._formula, d_out.double()
        values = torch.autograd.grad(self._out, list(self._exact.values()), d_out)
        d_sizes = d_out.abs()[self._targets] * formula.factors
        d_weights = (d_sizes * self._message_sizes).sum(2, keepdim=True)
        # The softmax's derivative subtracts the row's mean, and the two may all but cancel.
        own = d_weights.detach()
        d_scores = self._doubts * (own + self._mean(own)) + self._mean(self._doubts * own)
        magnitudes = torch.autograd.grad(
            [self._score_sizes, d_weights],
            list(self._sizes.values()),
            [self._weights * d_scores, self._weights * self._doubts],
        )
        truths = {}
        for name, value, magnitude in zip(self._exact, values, magnitudes, strict=True):
            readers = formula.rows[name].bincount(minlength=len(value)).double()[:, None, None]
            # The length of a target's sum is among the doubts already.
            truths[name] = Truth(value, magnitude, 0 if name == "query" else readers)
        return truths

    def _softmax(self, scores: Tensor) -> Tensor:
        peaks = scores.new_full((self._height, *scores.shape[1:]), -math.inf)
        peaks.scatter_reduce_(
            0, self._targets[:, None, None].expand_as(scores), scores.detach(), "amax"
        )
        is_blank = (peaks == -math.inf)[self._targets]
        powers = torch.exp(scores - torch.where(is_blank, 0, peaks[self._targets]))
        return powers / torch.where(is_blank, 1, self._row_total(powers))

    def _sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._height, *values.shape[1:]).index_add(0, self._targets, values)

    def _row_total(self, values: Tensor) -> Tensor:
        return self._sum(values).index_select(0, self._targets)

    def _mean(self, values: Tensor) -> Tensor:
        return self._row_total(self._weights * values)
