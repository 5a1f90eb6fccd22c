"""One layer beside stock PyG's, from 100 edges to ten million and from 1 edge type to 200.

The ratios `time/edge` and `memory/edge` compare our cost for an edge with that on the next smaller
graph, and `time/type` and `memory/type` our cost for an edge type with that of the next fewer
types. They are at most 1 where the cost grows no faster than the graph.
"""

import copy
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import GATConv, GATv2Conv

from opsdispatch.bench.harness import beside_stock
from opsdispatch.bench.harness.beside_stock import OURS, STOCK, WARM_UP_CYCLES, listed, renewed
from opsdispatch.bench.harness.comparison import (
    INCLUDED,
    REUSED,
    Case,
    Comparison,
    Contender,
    Job,
    Row,
    compare,
)
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.workloads.convs import LAYERS, SIZES, Layer, random_graph
from opsdispatch.bench.workloads.ragged import FLOAT32, Precision
from opsdispatch.nn import accelerate


@dataclass(frozen=True)
class Variant:
    new_edges: bool
    gradients: bool

    def __str__(self) -> str:
        mode = "training" if self.gradients else "no gradients"
        return f"{mode}, {'new edges' if self.new_edges else 'fixed graph'}"


VARIANTS = [Variant(new, gradients) for gradients in (True, False) for new in (False, True)]
X_STEP, WEIGHT_STEP = 2**-3, 2**-6


def jobs(settings: Settings) -> Iterator[Job]:
    if settings.names and not {*LAYERS, *SIZES} & set(settings.names):
        return
    variants = [each for each in VARIANTS if settings.wants(str(each))]
    for precision, width in settings.sweep(widths=(64,), precisions=(FLOAT32,)):
        sweep = Sweep(width, precision, settings)
        for name, size in itertools.product(_chosen(LAYERS, settings), sweep.sizes):
            for variant in variants:
                yield partial(sweep.measure, name, size, variant, variant is variants[-1])


def _chosen(known: Collection[str], settings: Settings) -> list[str]:
    """Naming layers leaves all the sizes, and naming sizes all the layers."""
    return [name for name in known if name in settings.names] or list(known)


def _avoid_the_kink(layer: Module, features: Sequence[Tensor], precision: Precision) -> None:
    """Rounding would flip a few of GAT's leaky ReLUs, and so move the gradients of whole rows.

    Operands on a coarse grid make their inputs exact in float32. With fewer bits nothing does, and
    the slope is set to 1, which takes the same work.
    """
    for tensors, step in (features, X_STEP), (layer.parameters(), WEIGHT_STEP):
        for each in tensors:
            each.detach().div_(step).round_().mul_(step)
    if precision.tf32 or precision.dtype.itemsize < 4:
        for conv in layer.modules():
            if isinstance(conv, GATConv | GATv2Conv):
                conv.negative_slope = 1.0


class Problem:
    """A layer and its graph. The variants share one, since 200 convs are slow to construct."""

    def __init__(
        self, layer: Layer, edges: int, width: int, precision: Precision, device: torch.device
    ) -> None:
        dtype = precision.dtype
        self.graph = random_graph(layer.types or 1, edges, device)
        features = partial(torch.randn, dtype=dtype, device=device)
        x = {name: features(n, width, requires_grad=True) for name, n in self.graph.nodes.items()}
        self.upstream = [torch.randn_like(each) for each in x.values()]
        self.x: Any = x if layer.types else listed(x)[0]
        self.edges: Any = self.graph.edges if layer.types else listed(self.graph.edges)[0]
        self.stock = layer.build(width).to(device, dtype)
        self._attends = layer.attends
        if layer.attends:
            _avoid_the_kink(self.stock, listed(self.x), precision)
        self.ours = accelerate(copy.deepcopy(self.stock))

    def contender(self, name: str, layer: Module, variant: Variant) -> Contender:
        edges = renewed(self.edges)  # its own, so that its plan counts in its peak memory
        leaves = [*listed(self.x), *layer.parameters()]

        def step() -> list[Tensor]:
            with torch.set_grad_enabled(variant.gradients):
                outs = listed(layer(self.x, renewed(edges) if variant.new_edges else edges))
            if not variant.gradients:
                return outs
            return [*outs, *torch.autograd.grad(outs, leaves, self.upstream)]

        return Contender(name, step, partial(self._expected, variant), self._error)

    def _expected(self, variant: Variant) -> list[Tensor]:
        return self._exact if variant.gradients else self._exact[: len(self.upstream)]

    @cached_property
    def _exact(self) -> list[Tensor]:
        layer, x = copy.deepcopy(self.stock).double(), beside_stock.in_float64(self.x)
        outs, upstream = listed(layer(x, self.edges)), [each.double() for each in self.upstream]
        gradients = torch.autograd.grad(outs, [*listed(x), *layer.parameters()], upstream)
        return [*(each.detach() for each in outs), *gradients]

    def _error(self, got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        """By row for outputs and their inputs' gradients, and by tensor or conv for parameters'."""
        rows = 2 * len(self.upstream)
        is_by_conv = self._attends and len(expected) > rows
        as_rows = (
            partial(beside_stock.by_conv, self.stock) if is_by_conv else beside_stock.flattened
        )
        ours, right = ([*x[:rows], *as_rows(x[rows:])] for x in (got, expected))
        return beside_stock.error(ours, right)


class Sweep:
    """The measurements of one width and precision, each of which is compared with earlier ones."""

    def __init__(self, width: int, precision: Precision, settings: Settings) -> None:
        self.width, self.precision, self.settings = width, precision, settings
        self.sizes: dict[str, int] = {}  # the edges of each, once thinned
        most = settings.byte_limit() / (2 * width * max(precision.dtype.itemsize, 4))
        for size in _chosen(SIZES, settings):
            edges = math.ceil(SIZES[size] / math.ceil(SIZES[size] / max(most, 1)))
            if edges >= 2 * max(self.sizes.values(), default=0):  # or it repeats the last
                self.sizes[size] = edges
        self._problem = cache(self._new_problem)
        self._latest: dict[object, tuple[int, Row]] = {}

    def _new_problem(self, name: str, edges: int) -> Problem:
        return Problem(LAYERS[name], edges, self.width, self.precision, self.settings.device)

    def measure(self, name: str, size: str, variant: Variant, is_last: bool) -> Comparison:
        edges, types = self.sizes[size], LAYERS[name].types
        problem = self._problem(name, edges)
        if is_last:  # the command keeps every job to the end, and the graphs must not pile up
            self._problem.cache_clear()
        plan = INCLUDED if variant.new_edges else REUSED
        ours = problem.contender(OURS, problem.ours, variant)
        contenders = [
            replace(ours, plan=plan, warm_up=WARM_UP_CYCLES - 1),
            replace(problem.contender(STOCK, problem.stock, variant), is_peer=True),
        ]
        thinned = f" thinned to 1/{round(SIZES[size] / edges)}" if edges < SIZES[size] else ""
        details = f"{sum(problem.graph.nodes.values()):,} nodes and {edges:,} random edges"
        workload = f"{name} {size}{thinned}"
        # The tolerance is one product's. Attention also rounds its scores and its weights.
        roundings = 3 if LAYERS[name].attends else 1
        precision = replace(self.precision, tolerance=self.precision.tolerance * roundings)
        case = Case(workload, precision, self.width, self.width, str(variant), details)
        comparison = compare(case, contenders, self.settings, memory=True)
        with torch.set_grad_enabled(variant.gradients):
            comparison = beside_stock.reported(comparison, problem.ours, problem.x, problem.edges)
        row = comparison.rows[0]
        ratios = {**comparison.ratios, **self._growth("edge", edges, row, (name, variant))}
        if types:
            ratios |= self._growth("type", types, row, (LAYERS[name].conv, size, variant))
        return replace(comparison, ratios=ratios)

    def _growth(self, unit: str, count: int, row: Row, series: object) -> dict[str, float]:
        """The cost for each unit, over that of the last row in the same series."""
        earlier = self._latest.get(series)
        self._latest[series] = count, row
        if earlier is None:
            return {}
        fewer, before = earlier
        pairs = {
            f"time/{unit}": (row.seconds, before.seconds),
            f"memory/{unit}": (row.peak_bytes, before.peak_bytes),
        }
        return {key: each * fewer / count for key, each in beside_stock.quotients(pairs).items()}
