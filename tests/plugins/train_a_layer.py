"""Trains a HeteroLinear beside PyG's, and prints the `op backend` of each dispatch of a step."""

import sys

import torch
import torch_geometric.nn

import opsdispatch.nn

device = sys.argv[1]
torch.manual_seed(0)
x, types = torch.randn(40, 8, device=device), torch.randint(3, (40,), device=device)
ours = opsdispatch.nn.HeteroLinear(8, 4, 3).to(device)
theirs = torch_geometric.nn.HeteroLinear(8, 4, 3).to(device)
theirs.load_state_dict(ours.state_dict())


def step(layer):
    inputs = x.clone().requires_grad_()
    layer(inputs, types).square().mean().backward()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter -= parameter.grad
    layer.zero_grad()
    return inputs.grad


for choice in opsdispatch.explain(step, ours):
    print(choice.op, choice.backend)
step(theirs)
torch.testing.assert_close(step(ours), step(theirs))
torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
