"""The convs that attend, and the graphs that their tests share."""

import itertools

import pytest
import torch
import torch_geometric.nn as pyg

NO_LOOPS = {"add_self_loops": False}
CONVS = {
    "gat": lambda k=8, **more: pyg.GATConv(k, 4, heads=2, **NO_LOOPS | more),
    "gatv2": lambda k=8, **more: pyg.GATv2Conv(k, 4, heads=2, **NO_LOOPS | more),
    "transformer": lambda k=8, **more: pyg.TransformerConv(k, 4, heads=2, **more),
}
each_conv = pytest.mark.parametrize("conv", CONVS.values(), ids=CONVS)
METHODS = list(itertools.product([False, True], repeat=3))


def disturbed(model):
    """Biases start as zeros, which would hide a fault."""
    with torch.no_grad():
        for each in model.parameters():
            if not torch.nn.parameter.is_lazy(each):
                each.add_(0.3 * torch.randn_like(each))
    return model


def graph(device, sources=7, targets=7, edges=25, widths=(8, 8)):
    xs = [
        torch.randn(n, k, device=device).double().requires_grad_()
        for n, k in zip((sources, targets), widths, strict=True)
    ]
    ends = [torch.randint(max(n - 1, 1), (edges,), device=device) for n in (sources, targets)]
    return tuple(xs), torch.stack(ends)


def ran_kernel(ran):
    return any(each.op == "typed_attention" for each in ran)


def edge_features(options, index):
    if "edge_dim" not in options:
        return {}
    edge_attr = torch.randn(index.shape[1], options["edge_dim"], device=index.device).double()
    return {"edge_attr": edge_attr.squeeze(1).requires_grad_()}
