"""The operands of the gated delta scan, and its right answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize
from torch.utils.checkpoint import checkpoint

from opsdispatch.bench.oracles import products as oracle
from opsdispatch.plugin import sum_dtype

_TOKENS_PER_CHECKPOINT = 64


@dataclass(frozen=True)
class Shape:
    sequences: int
    length: int
    heads: int
    width: int

    def __str__(self) -> str:
        return f"{self.sequences} x {self.length:,} tokens, {self.heads} heads"


class Inputs:
    """`q`, `k`, `v`, `g` and `beta`, each `[tokens, heads, ...]`, and the output's gradient."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, size = shape, (shape.sequences * shape.length, shape.heads)
        q, k, v, upstream = torch.randn(4, *size, shape.width, dtype=torch.float32, device=device)
        forget, write = torch.randn(2, *size, dtype=sum_dtype(dtype), device=device)
        vectors = (each.to(dtype, copy=True) for each in (q, normalize(k, dim=2), v))
        self.operands = [*vectors, logsigmoid(forget + 4), write.sigmoid()]
        self.upstream = upstream.to(dtype, copy=True)
        self.ptr = torch.arange(shape.sequences + 1, device=device) * shape.length

    def batched(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """`[sequences, length, heads, ...]`."""
        return [each.unflatten(0, (self.shape.sequences, -1)) for each in operands]

    @property
    def least_bytes(self) -> int:
        """The operands, the output and the final states."""
        shape, (_, _, v, g, _) = self.shape, self.operands
        states = shape.sequences * shape.heads * shape.width**2 * g.itemsize
        return sum(each.nbytes for each in self.operands) + v.nbytes + states

    @cached_property
    def expected(self) -> list[Tensor]:
        """The output and the final states."""
        return list(self._recurrence([each.double() for each in self.operands]))

    @cached_property
    def expected_gradients(self) -> list[Tensor]:
        leaves = [each.double().detach().requires_grad_() for each in self.operands]
        out, _ = self._recurrence(leaves)
        return list(torch.autograd.grad(out, leaves, self.upstream.double()))

    def _recurrence(self, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        shape, outs = self.shape, []
        q, k, v, g, beta = self.batched(operands)
        rows = (each.unsqueeze(3) for each in (q * shape.width**-0.5, k, v))
        factors = (each[..., None, None] for each in (g.exp(), beta))
        state = q.new_zeros(shape.sequences, shape.heads, shape.width, shape.width)
        pieces = (each.split(_TOKENS_PER_CHECKPOINT, 1) for each in (*rows, *factors))
        for piece in zip(*pieces, strict=True):
            out, state = checkpoint(_token_by_token, state, *piece, use_reentrant=False)
            outs.append(out)
        return torch.cat(outs, 1).view_as(operands[2]), state


def _token_by_token(state: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
    outs = []
    for q, k, v, decay, beta in zip(*(each.unbind(1) for each in operands), strict=True):
        state = decay * state
        state = state.addcmul(k.mT, beta * (v - k @ state))
        outs.append(q @ state)
    return torch.stack(outs, 1), state


def worst_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Of any token, or any sequence's final state."""
    return oracle.worst_product_error(*([x.flatten(1) for x in each] for each in (got, expected)))
