"""Scaled dot-product attention over edges in float64, with no code of ours or of PyG's."""

from collections.abc import Sequence

import torch
from torch import Tensor


def step(operands: Sequence[Tensor], edge_index: Tensor, upstream: Tensor) -> list[Tensor]:
    """The output, then the gradients of query, key and value. One head at a time saves memory."""
    sources, targets = edge_index
    heads = []
    for head in range(upstream.shape[1]):
        q, k, v = (each[:, head].detach().double().requires_grad_() for each in operands)
        # The scores of normal operands are far too small to overflow.
        powers = ((q[targets] * k[sources]).sum(1) / q.shape[1] ** 0.5).exp()
        shares = powers / powers.new_zeros(len(q)).index_add(0, targets, powers)[targets]
        out = v.new_zeros(len(q), v.shape[1]).index_add(0, targets, shares[:, None] * v[sources])
        gradients = torch.autograd.grad(out, (q, k, v), upstream[:, head].double())
        heads.append([out.detach(), *gradients])
    return [torch.stack(parts, dim=1) for parts in zip(*heads, strict=True)]
