"""Whole heterogeneous models in stock PyG, each with its graphs and its untyped twin."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList
from torch_geometric.nn import HeteroConv, LayerNorm, SAGEConv, to_hetero

from opsdispatch.bench.workloads import hetionet, sampled
from opsdispatch.bench.workloads.sampled import Batch, EdgeType, Schema

BATCHES = 4
MIN_SEEDS = 4

Activation = Callable[[Tensor], Tensor]
Conv = Callable[..., Module]  # from the widths of its input and its output
Metadata = tuple[list[str], list[EdgeType]]


class Untyped(Module):
    def __init__(self, conv: Conv, widths: Sequence[int], activation: Activation) -> None:
        super().__init__()
        self.layers = ModuleList(itertools.starmap(conv, itertools.pairwise(widths)))
        self.activation = activation

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.activation(layer(x, edge_index))
        return x


def converted(
    metadata: Metadata, conv: Conv, widths: Sequence[int], activation: Activation
) -> Module:
    model: Module = to_hetero(Untyped(conv, widths, activation), metadata)
    return model


class OverTables(Module):
    """A model of a database: each layer sums over every foreign key, then normalises each table."""

    def __init__(
        self, metadata: Metadata, conv: Conv, widths: Sequence[int], activation: Activation
    ) -> None:
        super().__init__()
        tables, keys = metadata
        self.layers, self.norms, self.activation = ModuleList(), ModuleList(), activation
        for k, n in itertools.pairwise(widths):
            self.layers.append(HeteroConv({key: conv(k, n, aggr="sum") for key in keys}))
            self.norms.append(ModuleDict({name: LayerNorm(n, mode="node") for name in tables}))

    def forward(self, x: dict[str, Tensor], edges: dict[EdgeType, Tensor]) -> dict[str, Tensor]:
        for layer, norms in zip(self.layers, self.norms, strict=True):
            assert isinstance(norms, ModuleDict)
            x = {name: self.activation(norms[name](rows)) for name, rows in layer(x, edges).items()}
        return x


@dataclass(frozen=True)
class Graphs:
    source: str
    make: Callable[[float], list[Batch]]
    """From a scale. Several graphs are a sampler's batches, and one is a whole, fixed graph."""


@dataclass(frozen=True)
class ModelWorkload:
    graphs: Graphs
    typed: Callable[[Metadata, Conv, Sequence[int], Activation], Module]
    conv: Conv  # the twin is made of it too
    widths: tuple[int, ...]  # of the features, then of each layer's output


def _sampled(like: str, schema: Schema, seeds: int, fanouts: Sequence[int]) -> Graphs:
    """The seeds are of the first node type, which the loss is taken on."""

    def make(scale: float) -> list[Batch]:
        first, count = next(iter(schema.nodes)), max(MIN_SEEDS, int(seeds * scale))
        return [sampled.sample(schema, first, count, fanouts) for _ in range(BATCHES)]

    return Graphs(f"simulated batches of {seeds:,} seeds, fanouts {fanouts}, after {like}", make)


MAG = _sampled("ogbn-mag: Hu et al. 2020", sampled.MAG, 1024, [10, 10])
TRIAL = _sampled("RelBench's rel-trial: Robinson et al. 2024", sampled.TRIAL, 512, [128, 64])
SHOP = _sampled("RelBench's rel-hm: Robinson et al. 2024", sampled.SHOP, 512, [128, 64])
HETIONET = Graphs(
    "a simulated graph with the counts of Hetionet v1.0: Himmelstein et al. 2017",
    lambda scale: [hetionet.simulate(scale)],
)

MODELS = {
    "mag-sage": ModelWorkload(MAG, converted, SAGEConv, (128, 64, 64)),
    "trial-sage": ModelWorkload(TRIAL, OverTables, SAGEConv, (128, 128, 128)),
    "shop-sage": ModelWorkload(SHOP, OverTables, SAGEConv, (128, 128, 128)),
    "hetionet-sage": ModelWorkload(HETIONET, converted, SAGEConv, (128, 128, 128)),
}
