"""A forward and backward pass of `edge_attention`, beside eager PyG and anemoi's Triton kernel.

The baseline is one weighted `segment_sum` over the same edges. The two passes gather a row for each
edge about six times, so six times the baseline is as good as a fused kernel can be expected to get.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from opsdispatch import Edges, Segments, edge_attention, segment_sum
from opsdispatch.bench.harness import beside_stock
from opsdispatch.bench.harness.comparison import REUSED, Case, Comparison, Contender, Job, compare
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.oracles import attention as oracle
from opsdispatch.bench.peers import attention as peers
from opsdispatch.bench.workloads.attention import GRAPHS
from opsdispatch.bench.workloads.convs import heads_of
from opsdispatch.bench.workloads.ragged import FLOAT32, Precision

SCALES = {"cpu": 0.05, "cuda": 1.0}


def jobs(settings: Settings) -> Iterator[Job]:
    for precision, width in settings.sweep(widths=(128,), precisions=(FLOAT32,)):
        for name in GRAPHS:
            if name in (settings.names or GRAPHS):
                yield partial(measure, name, width, precision, settings)


def measure(name: str, width: int, precision: Precision, settings: Settings) -> Comparison:
    """`width` is that of all heads together."""
    device, dtype, heads = settings.device, precision.dtype, heads_of(width)
    nodes, edge_index = GRAPHS[name].make(settings.scale or SCALES[device.type], settings.graph)
    edge_index = edge_index.to(device)
    draw = partial(torch.randn, nodes, heads, width // heads, dtype=dtype, device=device)
    operands, upstream = [draw(requires_grad=True) for _ in range(3)], draw()
    expected = cache(lambda: oracle.step(operands, edge_index, upstream))

    def contender(
        label: str, prepare: Callable[[Tensor, Tensor], peers.Attend], skip: str = ""
    ) -> Contender:
        attend = cache(lambda: prepare(edge_index, upstream))  # a failure is only this row's

        def step() -> list[Tensor]:
            out = attend()(*operands)
            return [out.detach(), *torch.autograd.grad(out, operands, upstream)]

        plan = "" if prepare is peers.eager_pyg else REUSED
        return Contender(label, step, expected, _error, prepare is not _ours, plan, skip)

    contenders = [
        Contender("one weighted segment_sum", _one_sum(edge_index, upstream), None, plan=REUSED),
        contender("edge_attention", _ours),
        contender("eager PyG", peers.eager_pyg),
        contender("anemoi's Triton kernel", peers.anemoi, peers.against_anemoi(dtype, device)),
    ]
    sizes = f"{nodes:,} nodes and {edge_index.shape[1]:,} edges"
    degree = int(edge_index[1].bincount(minlength=1).max())
    details = f"{sizes}, at most {degree:,} into one; {heads} heads of {width // heads}"
    case = Case(name, precision, width, width, details=details)
    return compare(case, contenders, settings, memory=True, launches=True)


def _ours(edge_index: Tensor, like: Tensor) -> peers.Attend:
    edges = Edges(edge_index, (len(like), len(like)))
    return lambda query, key, value: edge_attention(query, key, value, edges)


def _one_sum(edge_index: Tensor, rows: Tensor) -> Callable[[], Tensor]:
    targets, order = edge_index[1].sort(stable=True)
    ptr = torch.searchsorted(targets, torch.arange(len(rows) + 1, device=rows.device))
    weight = torch.rand(len(order), dtype=rows.dtype, device=rows.device)
    return partial(segment_sum, rows, Segments.from_ptr(ptr), edge_index[0][order], weight)


def _error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """By node, over all heads."""
    ours, right = ([each.flatten(1) for each in side] for side in (got, expected))
    return beside_stock.error(ours, right)
