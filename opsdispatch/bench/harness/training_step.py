"""A graph layer's forward and backward pass."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from opsdispatch.bench.workloads.graphs import Graph

Oracle = Callable[[Graph, Tensor, Mapping[str, Tensor]], Tensor]


class Nodes:
    """Random features, and the gradient that the next layer would send back."""

    def __init__(self, count: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.x = torch.randn(count, width, dtype=dtype, device=device, requires_grad=True)
        self.upstream = torch.randn_like(self.x)

    def step(
        self, layer: Module, forward: Callable[[Tensor], Tensor]
    ) -> Callable[[], list[Tensor]]:
        """A call that gives the output, then the gradients of the input and of each parameter."""
        leaves = [self.x, *layer.parameters()]

        def call() -> list[Tensor]:
            out = forward(self.x)
            return [out, *torch.autograd.grad(out, leaves, self.upstream)]

        return call

    def expected(self, layer: Module, oracle: Oracle, graph: Graph) -> list[Tensor]:
        x = _leaf(self.x)
        parameters = {name: _leaf(each) for name, each in layer.named_parameters()}
        out = oracle(graph, x, parameters)
        grads = torch.autograd.grad(out, [x, *parameters.values()], self.upstream.double())
        return [out.detach(), *grads]


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_()
