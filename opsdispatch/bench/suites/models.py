"""A training step of a whole heterogeneous model, beside stock PyG's and its untyped twin's."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import mse_loss, silu
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import MessagePassing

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
from opsdispatch.bench.oracles.models import NODE, edge_types
from opsdispatch.bench.workloads.models import (
    MODELS,
    KnowledgeGraph,
    Metadata,
    ModelWorkload,
    Untyped,
)
from opsdispatch.bench.workloads.ragged import FLOAT32, Precision
from opsdispatch.bench.workloads.sampled import Batch, EdgeType
from opsdispatch.nn import accelerate

LOSS_SCALE = 1024  # of the checked step, whose gradients would underflow in float16
CHECKED_SLOPE = 0.5  # nearer to 1, the scores' gradients would cancel

Typed = tuple[dict[str, Tensor], dict[EdgeType, Tensor]]
Inputs = tuple[Any, ...]  # features and edges, typed or not, and perhaps the edges' types


class Data(NamedTuple):
    metadata: Metadata
    batches: Sequence[Inputs]
    untyped: Sequence[Inputs]
    details: str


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
    metadata, batches, untyped, details = _data(workload, widths[0], dtype, settings)
    twin = Untyped(workload.conv, widths, torch.relu).to(device, dtype)
    # Among millions of ReLUs, rounding flips a few, and each moves a gradient by far more than the
    # tolerance. So gradients are checked on the same model with a smooth activation, and with
    # less of a bend in attention's leaky ReLU.
    stock, smooth = (
        workload.typed(metadata, workload.conv, widths, activation).to(device, dtype)
        for activation in (torch.relu, silu)
    )
    for conv in smooth.modules():
        if hasattr(conv, "negative_slope"):
            cast(Any, conv).negative_slope = CHECKED_SLOPE
    # Each contender's dropout draws other numbers, so it is on while timing and off for the checks.
    smooth.train(not workload.has_dropout)
    ours, compiled = accelerate(copy.deepcopy(stock)), cache(lambda: _compiled(stock))
    inputs = batches[-1]  # where each warm-up ends
    results = partial(_results, by_conv=workload.attends)

    def exact() -> Inputs:
        return beside_stock.in_float64(inputs[0]), *inputs[1:]

    expected = cache(lambda: results(_in_float64(smooth, workload.attends), exact()))
    one_cycle, cycles = len(batches) - 1, WARM_UP_CYCLES * len(batches) - 1
    checked = partial(Contender, expected=expected, error=beside_stock.error)
    contenders = [
        Contender("untyped twin", _steps(twin, untyped), None, warm_up=cycles),
        checked(
            OURS,
            _steps(ours, batches),
            plan=INCLUDED if len(batches) > 1 else REUSED,
            warm_up=cycles,
            check=lambda: results(accelerate(copy.deepcopy(smooth)), inputs),
        ),
        checked(
            STOCK,
            _steps(stock, batches),
            is_peer=True,
            warm_up=one_cycle,
            check=lambda: results(smooth, inputs),
        ),
        # Only its output is checked, since compiling the smooth model would take minutes more.
        checked(
            "torch.compile",
            prepared(lambda: _steps(compiled(), batches)),
            expected=lambda: _evaluated(copy.deepcopy(stock).double(), exact()),
            check=(lambda: _evaluated(compiled(), inputs)) if workload.has_dropout else None,
            is_peer=True,
            warm_up=cycles,
            skip=settings.slow(True),
        ),
    ]
    # The tolerance is one layer's, and the errors of the layers and the loss add up.
    precision = replace(precision, tolerance=precision.tolerance * len(widths))
    case = Case(name, precision, widths[0], widths[-1], details=details)
    comparison = compare(case, contenders, settings, memory=True, launches=True)
    return beside_stock.reported(comparison, ours, *inputs)


def _data(workload: ModelWorkload, width: int, dtype: torch.dtype, settings: Settings) -> Data:
    device = settings.device
    scale = settings.scale or (workload.cpu_scale if device.type == "cpu" else 1)
    if isinstance(workload.graphs, KnowledgeGraph):
        graph = (settings.graph or workload.graphs.make(scale)).copy_to(device)
        untyped = torch.randn(graph.nodes, width, dtype=dtype, device=device), graph.edge_index
        typed = *untyped, graph.edge_type
        return Data(([NODE], edge_types(graph)), [typed], [untyped], str(graph))
    graphs = workload.graphs.make(scale)
    batches = [_with_features(each, width, dtype, device) for each in graphs]
    metadata = list(graphs[0].nodes), list(graphs[0].edges)
    return Data(metadata, batches, list(map(_union, batches)), _sizes(graphs))


def _with_features(batch: Batch, width: int, dtype: torch.dtype, device: torch.device) -> Typed:
    features = partial(torch.randn, dtype=dtype, device=device)
    x = {name: features(count, width) for name, count in batch.nodes.items()}
    return x, {edge_type: each.to(device) for edge_type, each in batch.edges.items()}


def _union(batch: Typed) -> tuple[Tensor, Tensor]:
    """The same nodes and edges as one graph without types."""
    x, edges = batch
    nodes = {name: len(rows) for name, rows in x.items()}
    return torch.cat(listed(x)), Batch(nodes, edges).untyped()


def _loss(first_type: Tensor) -> Tensor:
    return mse_loss(first_type, torch.ones_like(first_type))


def _steps(model: Module, batches: Sequence[Inputs]) -> Callable[[], Tensor]:
    """A call that takes the next step, and gives the output of the first node type."""
    turns = itertools.cycle(batches)

    def step() -> Tensor:
        x, edges, *types = next(turns)
        model.zero_grad()
        out = listed(model(x, renewed(edges) if len(batches) > 1 else edges, *types))[0]
        _loss(out).backward()
        return out.detach()

    return step


def _in_float64(model: Module, recomputes: bool) -> Module:
    """A copy. Stock attention saves so much for each edge that it may fit only conv by conv."""
    model = copy.deepcopy(model).double()
    for conv in model.modules() if recomputes else ():
        if isinstance(conv, MessagePassing):
            conv.forward = partial(checkpoint, conv.forward, use_reentrant=False)
    return model


def _results(model: Module, inputs: Inputs, by_conv: bool) -> list[Tensor]:
    """The output of every node type, then the gradient of every parameter."""
    model.zero_grad()
    outs = listed(model(*inputs))
    (_loss(outs[0]) * LOSS_SCALE).backward()
    grads = [each.grad for each in model.parameters()]
    rows = beside_stock.by_conv(model, grads) if by_conv else beside_stock.flattened(grads)
    return [*(each.detach() for each in outs), *rows]


def _evaluated(model: Module, inputs: Inputs) -> list[Tensor]:
    """The output of the first node type, without dropout."""
    with torch.no_grad():
        outs = listed(model.eval()(*inputs))
    model.train()
    return outs[:1]


def _compiled(stock: Module) -> Any:
    torch.compiler.reset()  # or earlier workloads would use up the limit on recompiling
    return torch.compile(copy.deepcopy(stock), dynamic=True)


def _sizes(graphs: Sequence[Batch]) -> str:
    nodes = sum(sum(each.nodes.values()) for each in graphs) // len(graphs)
    edges = sum(index.shape[1] for each in graphs for index in each.edges.values()) // len(graphs)
    kind = "simulated batches of about" if len(graphs) > 1 else "a simulated graph of"
    return f"{kind} {nodes:,} nodes and {edges:,} edges in {len(graphs[0].edges)} types"
