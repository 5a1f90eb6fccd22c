"""Graphs without types for attention, from one with large hubs to one with none."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opsdispatch.bench.workloads.graphs import Graph
from opsdispatch.bench.workloads.models import CODEX, HETIONET, MAG, Graphs

MESH_SIDES = 500, 1000


class Plain(NamedTuple):
    nodes: int
    edge_index: Tensor


@dataclass(frozen=True)
class PlainWorkload:
    source: str
    make: Callable[[float, Graph | None], Plain]
    """From a scale, and the graph from the command line."""


def _codex(scale: float, given: Graph | None) -> Plain:
    graph = given or CODEX.make(scale)
    return Plain(graph.nodes, graph.edge_index)


def _first_of(graphs: Graphs) -> PlainWorkload:
    def make(scale: float, given: Graph | None) -> Plain:
        batch = graphs.make(scale)[0]
        return Plain(sum(batch.nodes.values()), batch.untyped())

    return PlainWorkload(graphs.source, make)


def _mesh(scale: float, given: Graph | None) -> Plain:
    height, width = (max(3, round(side * scale**0.5)) for side in MESH_SIDES)
    grid = torch.arange(height * width).view(height, width)
    steps = [step for step in itertools.product((-1, 0, 1), repeat=2) if any(step)]
    sources = torch.stack([grid.roll(step, (0, 1)) for step in steps], dim=2).flatten()
    targets = grid.flatten().repeat_interleave(len(steps))
    return Plain(grid.numel(), torch.stack([sources, targets]))


GRAPHS = {
    "codex-attention": PlainWorkload(CODEX.source, _codex),
    "hetionet-attention": _first_of(HETIONET),
    "mag-attention": _first_of(MAG),
    "mesh-attention": PlainWorkload("a grid that wraps around, with 8 neighbours to a node", _mesh),
}
