"""A training step of a whole heterogeneous model, beside stock PyG's and its untyped twin's."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import mse_loss, silu

from opsdispatch.bench.harness import beside_stock
from opsdispatch.bench.harness.beside_stock import OURS, STOCK, WARM_UP_CYCLES, listed, renewed
from opsdispatch.bench.harness.comparison import (
    INCLUDED,
    REUSED,
    Case,
    Comparison,
    Contender,
    Job,
    compare,
    prepared,
)
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.workloads.models import MODELS, Untyped
from opsdispatch.bench.workloads.ragged import FLOAT32, Precision
from opsdispatch.bench.workloads.sampled import Batch, EdgeType
from opsdispatch.nn import accelerate

SCALES = {"cpu": 0.25, "cuda": 1.0}
LOSS_SCALE = 1024  # of the checked step, whose gradients would underflow in float16

Typed = tuple[dict[str, Tensor], dict[EdgeType, Tensor]]
Inputs = tuple[Any, Any]  # features and edges, typed or not


def jobs(settings: Settings) -> Iterator[Job]:
    for precision in settings.precisions or (FLOAT32,):
        for name, workload in MODELS.items():
            if name in (settings.names or MODELS):
                uniform = [(width,) * len(workload.widths) for width in settings.widths]
                for widths in uniform or [workload.widths]:
                    yield partial(measure, name, widths, precision, settings)


def measure(
    name: str, widths: Sequence[int], precision: Precision, settings: Settings
) -> Comparison:
    workload, device, dtype = MODELS[name], settings.device, precision.dtype
    graphs = workload.graphs.make(settings.scale or SCALES[device.type])
    batches = [_with_features(each, widths[0], dtype, device) for each in graphs]
    metadata = list(graphs[0].nodes), list(graphs[0].edges)
    twin = Untyped(workload.conv, widths, torch.relu).to(device, dtype)
    # Among millions of ReLUs, rounding flips a few, and each moves a gradient by far more than the
    # tolerance. So gradients are checked on the same model with a smooth activation.
    stock, smooth = (
        workload.typed(metadata, workload.conv, widths, activation).to(device, dtype)
        for activation in (torch.relu, silu)
    )
    ours = accelerate(copy.deepcopy(stock))
    x, edges = batches[-1]  # where each warm-up ends
    exact = beside_stock.in_float64(x), edges
    expected = cache(lambda: _results(copy.deepcopy(smooth).double(), *exact))
    one_cycle, cycles = len(batches) - 1, WARM_UP_CYCLES * len(batches) - 1
    checked = partial(Contender, expected=expected, error=beside_stock.error)
    contenders = [
        Contender("untyped twin", _steps(twin, list(map(_union, batches))), None, warm_up=cycles),
        checked(
            OURS,
            _steps(ours, batches),
            plan=INCLUDED if len(batches) > 1 else REUSED,
            warm_up=cycles,
            check=lambda: _results(accelerate(copy.deepcopy(smooth)), x, edges),
        ),
        checked(
            STOCK,
            _steps(stock, batches),
            is_peer=True,
            warm_up=one_cycle,
            check=lambda: _results(smooth, x, edges),
        ),
        # Only its output is checked, since compiling the smooth model would take minutes more.
        checked(
            "torch.compile",
            prepared(lambda: _steps(_compiled(stock), batches)),
            expected=lambda: listed(copy.deepcopy(stock).double()(*exact))[0].detach(),
            is_peer=True,
            warm_up=cycles,
            skip=settings.slow(True),
        ),
    ]
    # The tolerance is one layer's, and the errors of the layers and the loss add up.
    precision = replace(precision, tolerance=precision.tolerance * len(widths))
    case = Case(name, precision, widths[0], widths[-1], details=_sizes(graphs))
    comparison = compare(case, contenders, settings, memory=True, launches=True)
    return beside_stock.reported(comparison, ours, x, edges)


def _with_features(batch: Batch, width: int, dtype: torch.dtype, device: torch.device) -> Typed:
    features = partial(torch.randn, dtype=dtype, device=device)
    x = {name: features(count, width) for name, count in batch.nodes.items()}
    return x, {edge_type: each.to(device) for edge_type, each in batch.edges.items()}


def _union(batch: Typed) -> tuple[Tensor, Tensor]:
    """The same nodes and edges as one graph without types."""
    x, edges = batch
    firsts = dict(zip(x, itertools.accumulate(map(len, x.values()), initial=0), strict=False))
    parts = [
        torch.stack([index[0] + firsts[source], index[1] + firsts[target]])
        for (source, _, target), index in edges.items()
    ]
    return torch.cat(listed(x)), torch.cat(parts, dim=1)


def _loss(first_type: Tensor) -> Tensor:
    return mse_loss(first_type, torch.ones_like(first_type))


def _steps(model: Module, batches: Sequence[Inputs]) -> Callable[[], Tensor]:
    """A call that takes the next step, and gives the output of the first node type."""
    turns = itertools.cycle(batches)

    def step() -> Tensor:
        x, edges = next(turns)
        model.zero_grad()
        out = listed(model(x, renewed(edges) if len(batches) > 1 else edges))[0]
        _loss(out).backward()
        return out.detach()

    return step


def _results(model: Module, x: dict[str, Tensor], edges: dict[EdgeType, Tensor]) -> list[Tensor]:
    """The output of every node type, then the gradient of every parameter."""
    model.zero_grad()
    outs = listed(model(x, edges))
    (_loss(outs[0]) * LOSS_SCALE).backward()
    gradients = beside_stock.flattened(each.grad for each in model.parameters())
    return [*(each.detach() for each in outs), *gradients]


def _compiled(stock: Module) -> Any:
    torch.compiler.reset()  # or earlier workloads would use up the limit on recompiling
    return torch.compile(copy.deepcopy(stock), dynamic=True)


def _sizes(graphs: Sequence[Batch]) -> str:
    nodes = sum(sum(each.nodes.values()) for each in graphs) // len(graphs)
    edges = sum(index.shape[1] for each in graphs for index in each.edges.values()) // len(graphs)
    kind = "simulated batches of about" if len(graphs) > 1 else "a simulated graph of"
    return f"{kind} {nodes:,} nodes and {edges:,} edges in {len(graphs[0].edges)} types"
