"""Every layer trains on Vulkan alone, with the values and gradients of PyG's in float64."""

import pytest
import torch
import torch_geometric.nn

import opsdispatch.nn

EDGE_TYPES = [("a", "to", "b"), ("b", "to", "a"), ("a", "near", "a")]


def arguments(name, dtype):
    torch.manual_seed(1)
    x, other = (torch.randn(40, 12).to(dtype).requires_grad_() for _ in range(2))
    edges, types = torch.randint(40, (2, 300)), torch.randint(3, (300,))
    if name == "HeteroLinear":
        return x, (x, types[:40])
    if name == "HeteroDictLinear":
        return x, ({"a": x, "b": other},)
    if name in ("HGTConv", "HANConv"):
        return x, ({"a": x, "b": other}, dict(zip(EDGE_TYPES, edges.chunk(3, 1), strict=True)))
    return x, (x, edges, types)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("HeteroLinear", {"num_types": 3}),
        ("HeteroDictLinear", {"types": ["a", "b"]}),
        ("RGCNConv", {"num_relations": 3}),
        ("FastRGCNConv", {"num_relations": 3, "num_bases": 2}),
        ("HGTConv", {"metadata": (["a", "b"], EDGE_TYPES), "heads": 2}),
        ("HANConv", {"metadata": (["a", "b"], EDGE_TYPES), "heads": 2}),
        ("RGATConv", {"num_relations": 3, "heads": 2}),
    ],
)
def test_a_step_matches_pyg(on_vulkan, name, options):
    def step(library, dtype):
        torch.manual_seed(0)
        layer = getattr(library, name)(12, 10, **options).to(dtype)
        x, given = arguments(name, dtype)
        out = layer(*given)
        out = torch.cat([out["a"], out["b"]]) if isinstance(out, dict) else out
        out.square().sum().backward()
        grads = [each.grad for each in (x, *layer.parameters()) if each.grad is not None]
        return [each.float() for each in (out, *grads)]

    ours = on_vulkan(step, opsdispatch.nn, torch.float32)
    torch.testing.assert_close(ours, step(torch_geometric.nn, torch.float64), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_a_hetero_conv_matches_pyg(on_vulkan, name):
    options = {"heads": 2, "add_self_loops": False} if "GAT" in name else {}

    def step(library, dtype):
        torch.manual_seed(0)
        convs = {key: getattr(library, name)(12, 10, **options) for key in EDGE_TYPES}
        layer, (x, given) = library.HeteroConv(convs).to(dtype), arguments("HGTConv", dtype)
        out = torch.cat(list(layer(*given).values()))
        grads = torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])
        return [each.float() for each in (out, *grads)]

    ours = on_vulkan(step, opsdispatch.nn, torch.float32)
    torch.testing.assert_close(ours, step(torch_geometric.nn, torch.float64), rtol=1e-4, atol=1e-4)
