"""A HeteroLinear training step on unsorted types, beside nn.Linear and stock PyG."""

from collections.abc import Iterator
from functools import cache

import torch
import torch_geometric.nn
from torch import Tensor

from opsdispatch.bench import oracle
from opsdispatch.bench.comparison import Case, Comparison, Contender, Settings, compare
from opsdispatch.bench.workloads import FB15K_237, FLOAT32, MINI_BATCH, Precision, Workload
from opsdispatch.nn import HeteroLinear


class Batch:
    """Random rows, their types and the gradient that the next layer would send back."""

    def __init__(
        self, workload: Workload, k: int, n: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.inputs = torch.randn(workload.rows, k, dtype=dtype, device=device, requires_grad=True)
        self.types = workload.shuffled_types(device)
        self.upstream = torch.randn(workload.rows, n, dtype=dtype, device=device)

    def step(self, layer: torch.nn.Module) -> list[Tensor]:
        """The output, then the gradients of the input, weight and bias. The plan is built anew."""
        untyped = isinstance(layer, torch.nn.Linear)
        out = layer(self.inputs) if untyped else layer(self.inputs, self.types)
        return [out, *torch.autograd.grad(out, [self.inputs, *layer.parameters()], self.upstream)]

    @torch.no_grad()
    def expected(self, layer: torch.nn.Module) -> list[Tensor]:
        weight, bias = layer.parameters()
        ones = self.inputs.new_ones(len(self.inputs), 1)
        return [
            oracle.product(self.inputs, self.types, weight) + bias[self.types],
            oracle.product(self.upstream, self.types, weight.mT),
            oracle.outer(self.inputs, self.types, self.upstream, len(weight)),
            oracle.outer(ones, self.types, self.upstream, len(weight)).squeeze(1),
        ]


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in (FB15K_237, MINI_BATCH):
        for precision, width in settings.sweep(widths=(64,), precisions=(FLOAT32,)):
            yield measure(workload, width, width, precision, settings)


def measure(
    workload: Workload, k: int, n: int, precision: Precision, settings: Settings
) -> Comparison:
    place = settings.device, precision.dtype
    batch = Batch(workload, k, n, precision.dtype, settings.device)
    dense = torch.nn.Linear(k, n).to(*place)
    ours = HeteroLinear(k, n, workload.types).to(*place)
    stock = torch_geometric.nn.HeteroLinear(k, n, workload.types).to(*place)
    stock.load_state_dict(ours.state_dict())
    expected = cache(lambda: batch.expected(ours))
    contenders = [
        Contender("nn.Linear", lambda: batch.step(dense), None),
        Contender("HeteroLinear, plan included", lambda: batch.step(ours), expected),
        Contender("stock PyG HeteroLinear", lambda: batch.step(stock), expected),
    ]
    return compare(Case(str(workload), precision, k, n), contenders, settings)
