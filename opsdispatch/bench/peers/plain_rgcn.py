"""R-GCN by (relation, target) pairs in plain torch, as fast as we can write it.

The plan holds each sparse matrix and its transpose, and the backward pass is written out, so a
step sorts nothing, fills nothing with zeros for each type, and is one node to autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsdispatch.bench.peers import products as peers
from opsdispatch.bench.workloads.graphs import Graph


class Loop:
    """One torch.mm for each relation."""

    def __init__(self, sizes: Tensor) -> None:
        self.sizes = sizes
        self._offsets = [0, *sizes.cumsum(0).tolist()]

    def product(self, rows: Tensor, weight: Tensor) -> Tensor:
        return peers.loop_product(rows, self._offsets, weight)

    def outer(self, rows: Tensor, grads: Tensor) -> Tensor:
        return peers.loop_outer(rows, self._offsets, grads)


class Blocks:
    """One torch.bmm, with each relation's rows padded to whole blocks."""

    ROWS = 256

    def __init__(self, sizes: Tensor) -> None:
        blocks = (sizes + self.ROWS - 1) // self.ROWS
        self.sizes = blocks * self.ROWS
        self._types = torch.repeat_interleave(blocks)

    def product(self, rows: Tensor, weight: Tensor) -> Tensor:
        return torch.bmm(self._cut(rows), weight.index_select(0, self._types)).flatten(0, 1)

    def outer(self, rows: Tensor, grads: Tensor) -> Tensor:
        parts = torch.bmm(self._cut(rows).mT, self._cut(grads))
        return parts.new_zeros(len(self.sizes), *parts.shape[1:]).index_add_(0, self._types, parts)

    def _cut(self, rows: Tensor) -> Tensor:
        return rows.view(-1, self.ROWS, rows.shape[1])


Products = type[Loop] | type[Blocks]


class Plan:
    def __init__(
        self,
        graph: Graph,
        dtype: torch.dtype,
        summing: Callable[[Tensor], peers.Sum],
        multiplying: Products,
    ) -> None:
        (sources, targets), nodes = graph.edge_index, graph.nodes
        keys, edge_pair, degrees = (graph.edge_type * nodes + targets).unique(
            return_inverse=True, return_counts=True
        )
        pair_type = keys // nodes
        sizes = pair_type.bincount(minlength=graph.types)
        self.dense = multiplying(sizes)
        # Padding is just empty rows of the sparse matrices, so it needs no copy.
        padding = self.dense.sizes - sizes
        row = torch.arange(len(keys), device=keys.device) + (padding.cumsum(0) - padding)[pair_type]
        rows = int(self.dense.sizes.sum())

        def both_ways(into: Tensor, out_of: Tensor, values: Tensor) -> tuple[peers.Sum, peers.Sum]:
            return (
                summing(peers.csr(into, out_of, values, (rows, nodes))),
                summing(peers.csr(out_of, into, values, (nodes, rows))),
            )

        shares = degrees.to(dtype).reciprocal()
        self.sources_to_pairs, self.pairs_to_sources = both_ways(
            row[edge_pair], sources, shares[edge_pair]
        )
        self.targets_to_pairs, self.pairs_to_targets = both_ways(
            row, keys % nodes, torch.ones_like(shares)
        )


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, x: Tensor, weight: Tensor, root: Tensor, bias: Tensor
    ) -> Tensor:
        means = plan.sources_to_pairs(x)
        ctx.plan = plan
        ctx.save_for_backward(x, weight, root, means)
        return plan.pairs_to_targets(plan.dense.product(means, weight)).addmm_(x, root).add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (x, weight, root, means) = ctx.plan, ctx.saved_tensors
        by_pair = plan.targets_to_pairs(grad)
        of_x = plan.pairs_to_sources(plan.dense.product(by_pair, weight.mT)).addmm_(grad, root.T)
        return None, of_x, plan.dense.outer(means, by_pair), x.T @ grad, grad.sum(0)
