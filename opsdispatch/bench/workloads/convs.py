"""Single layers in stock PyG, on random graphs from tiny to large."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch_geometric.nn import (
    GATConv,
    GATv2Conv,
    GCNConv,
    GINConv,
    GraphConv,
    HeteroConv,
    SAGEConv,
    TransformerConv,
)

from opsdispatch.bench.workloads.sampled import Batch, EdgeType

MAX_NODE_TYPES = 10
MIN_NODES = 10  # of each type
MEAN_DEGREE = 10
HEADS = 4


def heads_of(width: int) -> int:
    """Fewer than usual only for a width that they would not divide."""
    return math.gcd(HEADS, width)


def with_heads(conv: Callable[..., Module], k: int, n: int, **options: Any) -> Module:
    """A conv whose heads together are `n` wide."""
    return conv(k, n // heads_of(n), heads=heads_of(n), **options)


# Self-loops make no sense between two types of nodes.
GAT = partial(with_heads, GATConv, add_self_loops=False)
GATV2 = partial(with_heads, GATv2Conv, add_self_loops=False)
TRANSFORMER = partial(with_heads, TransformerConv)


@dataclass(frozen=True)
class Layer:
    conv: Callable[[int, int], Module]
    types: int | None = None  # the edge types of a HeteroConv; None for the conv alone
    attends: bool = False

    def build(self, width: int) -> Module:
        if self.types is None:
            return self.conv(width, width)
        layer: Module = HeteroConv({key: self.conv(width, width) for key in edge_types(self.types)})
        return layer


LAYERS = {
    "1-type": Layer(SAGEConv, 1),
    "3-types": Layer(SAGEConv, 3),
    "20-types": Layer(SAGEConv, 20),
    "200-types": Layer(SAGEConv, 200),
    "sage-conv": Layer(SAGEConv),
    "graph-conv": Layer(GraphConv),
    "gcn-conv": Layer(GCNConv),
    "gin-conv": Layer(lambda k, n: GINConv(Linear(k, n))),
    "gat-conv": Layer(partial(with_heads, GATConv), attends=True),
    "gatv2-conv": Layer(partial(with_heads, GATv2Conv), attends=True),
    "transformer-conv": Layer(TRANSFORMER, attends=True),
    **{
        f"{types}-types-{name}": Layer(conv, types, attends=True)
        for name, conv in (("gat", GAT), ("gatv2", GATV2), ("transformer", TRANSFORMER))
        for types in (3, 20, 200)
    },
}
SIZES = {"100-edges": 100, "10k-edges": 10_000, "1m-edges": 1_000_000, "10m-edges": 10_000_000}


def edge_types(count: int) -> list[EdgeType]:
    """The node types take turns as the target, and in each round the sources move on by one."""
    kinds = min(count, MAX_NODE_TYPES)
    return [
        (f"n{(place + 1 + place // kinds) % kinds}", f"r{place}", f"n{place % kinds}")
        for place in range(count)
    ]


def random_graph(types: int, edges: int, device: torch.device) -> Batch:
    """Edges are shared evenly among types, and have no hubs, which would slow stock PyG's sums."""
    keys = edge_types(types)
    names = dict.fromkeys(target for _, _, target in keys)
    nodes = max(MIN_NODES, edges // (MEAN_DEGREE * len(names)))
    each, rest = divmod(edges, types)
    indices: dict[EdgeType, Tensor] = {
        key: torch.randint(nodes, (2, each + (place < rest)), device=device)
        for place, key in enumerate(keys)
    }
    return Batch(dict.fromkeys(names, nodes), indices)
