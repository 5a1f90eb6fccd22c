"""Building the graph plan of a sampled batch with both its views, beside two sorts in torch."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from opsdispatch.bench.harness.comparison import INCLUDED, Case, Comparison, Contender, Job, compare
from opsdispatch.bench.harness.launches import count_launches
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.workloads import sampled
from opsdispatch.bench.workloads.ragged import FLOAT32
from opsdispatch.plans.graph import find_plan
from opsdispatch.plans.pairs import Graph

SEEDS = 1024


def jobs(settings: Settings) -> Iterator[Job]:
    yield partial(measure, SEEDS, settings)


def measure(seeds: int, settings: Settings) -> Comparison:
    batch, device = sampled.sample(sampled.MAG, "paper", seeds, [10, 10]), settings.device
    *starts, nodes = itertools.accumulate(batch.nodes.values(), initial=0)
    firsts = dict(zip(batch.nodes, starts, strict=True))
    ends = [name for edge_type in batch.edges for name in edge_type[::2]]
    spans = tuple(number for name in ends for number in (firsts[name], batch.nodes[name]))
    graph = Graph(len(batch.edges), nodes, nodes, spans, False, torch.float32)
    edges = [each.to(device) for each in batch.edges.values()]
    # What turns each edge's source into a node's number, and its target into a pair's key.
    shifts = [
        torch.tensor([[firsts[source]], [firsts[target] + place * nodes]], device=device)
        for place, (source, _, target) in enumerate(batch.edges)
    ]

    def ours() -> list[Tensor]:
        # New tensor objects, for which no plan can have been kept.
        plan = find_plan("bench", [each.detach() for each in edges], None, graph, True)
        return [plan.pairs.edge_order, plan.by_source().order]

    def in_torch() -> list[Tensor]:
        sources, keys = torch.cat(list(map(torch.add, edges, shifts)), dim=1)
        order = keys.argsort(stable=True)
        return [order, sources[order].argsort(stable=True)]

    expected = cache(in_torch)
    contenders = [
        Contender("graph plan", ours, expected, _error, plan=INCLUDED),
        Contender("only its two orders, in torch", in_torch, None),
    ]
    count = sum(each.shape[1] for each in edges)
    name = f"simulated ogbn-mag batch ({nodes:,} nodes, {count:,} edges, {len(edges)} types)"
    comparison = compare(Case(name, FLOAT32), contenders, settings, memory=True)
    if device.type != "cuda" or comparison.rows[0].status != "timed":
        return comparison
    variant = f"{count_launches(ours)} launches and copies"
    return replace(comparison, case=replace(comparison.case, variant=variant))


def _error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return float(not all(torch.equal(a.long(), b) for a, b in zip(got, expected, strict=True)))
