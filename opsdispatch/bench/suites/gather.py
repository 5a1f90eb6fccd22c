"""The sums beside torch's sparse ones, and grouped_matmul beside a loop of torch.mm."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from opsdispatch import Edges, Segments, edge_sum, grouped_matmul, segment_sum
from opsdispatch.bench.harness import floors
from opsdispatch.bench.harness.comparison import (
    INCLUDED,
    REUSED,
    Case,
    Comparison,
    Contender,
    Job,
    compare,
)
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.peers import products as peers
from opsdispatch.bench.workloads import graphs
from opsdispatch.bench.workloads.graphs import Graph
from opsdispatch.bench.workloads.ragged import FLOAT32, Precision, Workload, zipf

HUB_SHARE = 0.9
GROUPS = zipf("mixed shapes", rows=20_000, types=12), zipf("mixed shapes", rows=20_000, types=100)
GROUP_WIDTHS = 16, 32, 50, 64, 100, 128, 256


def jobs(settings: Settings) -> Iterator[Job]:
    graph = settings.graph or graphs.like_codex_m()
    for precision, width in settings.sweep(widths=(64,), precisions=(FLOAT32,)):
        yield partial(measure_sum, graph, width, precision, settings)
        yield partial(measure_sum, with_hub(graph), width, precision, settings)
        yield partial(measure_edge_sum, graph, width, precision, settings)
    for precision in settings.precisions or (FLOAT32,):
        for workload in GROUPS:
            yield partial(measure_groups, workload, precision, settings)


def with_hub(graph: Graph) -> Graph:
    edge_index = graph.edge_index.clone()
    edge_index[1, torch.rand(edge_index.shape[1]) < HUB_SHARE] = graph.nodes // 2
    name = f"{graph.name}, {HUB_SHARE:.0%} of the edges into one node"
    return replace(graph, name=name, edge_index=edge_index)


def measure_sum(graph: Graph, width: int, precision: Precision, settings: Settings) -> Comparison:
    """Each node's weighted sum of its sources' rows."""
    device, dtype = settings.device, precision.dtype
    sources, targets = graph.edge_index.to(device)
    # CSR allows no repeated column in a row, so each repeat of an edge reads a row of its own.
    sources = sources + graph.nodes * _repeat_numbers(targets * graph.nodes + sources)
    used, sources = sources.unique(return_inverse=True)
    rows = len(used)
    x = torch.randn(rows, width, dtype=dtype, device=device)
    values = torch.rand(len(sources), dtype=dtype, device=device)
    matrix = peers.csr(targets, sources, values, (graph.nodes, rows))
    plan = Segments.from_ptr(matrix.crow_indices().long())
    index, weight = matrix.col_indices().long(), matrix.values()
    expected = cache(
        lambda: torch.zeros(graph.nodes, width, dtype=torch.float64, device=device).index_add_(
            0, targets, x[sources].double() * values[:, None]
        )
    )
    contenders = [
        Contender("segment_sum", lambda: segment_sum(x, plan, index, weight), expected, plan=REUSED)
    ]
    for name, summing in peers.sparse_sums(dtype, device).items():
        contenders.append(Contender(name, partial(summing(matrix), x), expected, is_peer=True))
    moved = (rows + graph.nodes) * width * dtype.itemsize + index.nbytes + weight.nbytes
    floor = (moved + plan.ptr.nbytes) / floors.copy_bandwidth(device)
    case = Case(f"{graph}, from {rows:,} rows", precision, width, width)
    return compare(case, contenders, settings, floor)


def measure_edge_sum(
    graph: Graph, width: int, precision: Precision, settings: Settings, wait: bool = True
) -> Comparison:
    """Over the distinct edges, which is all that a CSR matrix can hold."""
    device, dtype, size = settings.device, precision.dtype, (graph.nodes, graph.nodes)
    sources, targets = edge_index = graph.edge_index.to(device).unique(dim=1)
    x, edges = torch.randn(graph.nodes, width, dtype=dtype, device=device), Edges(edge_index, size)
    matrix = peers.csr(targets, sources, x.new_ones(len(sources)), size)
    expected = cache(
        lambda: torch.zeros_like(x).double().index_add_(0, targets, x[sources].double())
    )
    contenders = [
        Contender("edge_sum", lambda: edge_sum(x, edges), expected, plan=REUSED),
        Contender("with a bare index", lambda: edge_sum(x, edge_index), expected, plan=INCLUDED),
    ]
    for name, summing in peers.sparse_sums(dtype, device).items():
        contenders.append(Contender(name, partial(summing(matrix), x), expected, is_peer=True))
    case = Case(f"{graph}, distinct edges", precision, width, width)
    return compare(case, contenders, settings, wait=wait)


def _repeat_numbers(keys: Tensor) -> Tensor:
    """How many equal keys come before each."""
    in_order, order = keys.sort()
    ranks = torch.arange(len(keys), device=keys.device) - torch.searchsorted(in_order, in_order)
    return ranks[order.argsort()]


def measure_groups(workload: Workload, precision: Precision, settings: Settings) -> Comparison:
    device, choose = settings.device, random.Random(0).choice
    shapes = [(rows, choose(GROUP_WIDTHS), choose(GROUP_WIDTHS)) for rows in workload.counts]
    inputs = [torch.randn(m, k, dtype=precision.dtype, device=device) for m, k, _ in shapes]
    others = [torch.randn(k, n, dtype=precision.dtype, device=device) for _, k, n in shapes]
    expected = cache(lambda: [a.double() @ b.double() for a, b in zip(inputs, others, strict=True)])
    contenders = [
        Contender("grouped_matmul", lambda: grouped_matmul(inputs, others), expected),
        Contender(
            "loop of torch.mm", lambda: list(map(torch.mm, inputs, others)), expected, is_peer=True
        ),
    ]
    floor = floors.grouped_floor(shapes, precision, device)
    return compare(Case(str(workload), precision), contenders, settings, floor)
