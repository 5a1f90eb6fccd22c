"""The ragged products as one would write them in plain torch, with the offsets on the host."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def loop_product(inputs: Tensor, offsets: Sequence[int], weights: Tensor) -> Tensor:
    out = inputs.new_empty(inputs.shape[0], weights.shape[2])
    for weight, (start, end) in zip(weights, itertools.pairwise(offsets), strict=True):
        torch.mm(inputs[start:end], weight, out=out[start:end])
    return out


def loop_outer(inputs: Tensor, offsets: Sequence[int], grads: Tensor) -> Tensor:
    out = inputs.new_empty(len(offsets) - 1, inputs.shape[1], grads.shape[1])
    for matrix, (start, end) in zip(out, itertools.pairwise(offsets), strict=True):
        torch.mm(inputs[start:end].T, grads[start:end], out=matrix)
    return out
