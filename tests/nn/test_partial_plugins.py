"""Under `auto`, on a device whose plugin has only some of the primitives."""

import pytest
import torch
import torch_geometric.nn as pyg

from opsdispatch import accelerate, explain, reference, use_backend
from opsdispatch.nn.fallback import choice
from opsdispatch.nn.fusion import small
from tests.nn.small_layers import edges_of, make, reasons


@pytest.fixture
def with_only(install, plugin):
    """Installs a plugin that has the reference's kernels for these primitives."""

    def only(*ops, **fields):
        own = reference.opsdispatch_backends()[0].kernels
        kernels = [
            {"op": k.op, "run": k.run, "build": k.build} | fields for k in own if k.op in ops
        ]
        install(plugin("some", *kernels))

    return only


def test_a_plugin_with_only_products_serves_only_the_linear_layer(with_only):
    with_only("segment_matmul", "segment_outer")
    for name in "HeteroLinear", "HeteroDictLinear", "RGCNConv", "SAGEConv":
        ours, _, inputs = make(name)
        ran = explain(ours, *inputs)
        assert {each.backend for each in ran} == ({"some"} if name == "HeteroLinear" else set())


def test_a_plugin_without_plans_serves_only_large_graphs(with_only):
    with_only("segment_matmul", "segment_outer", "segment_sum")
    conv, x = accelerate(pyg.SAGEConv(128, 8)), torch.randn(50, 128)
    (reason,) = reasons(conv, x, torch.randint(50, (2, 2000)))
    assert reason.startswith("no backend has a kernel for typed_sum or group_pairs on cpu")
    assert "some" in {each.backend for each in explain(conv, x, torch.randint(50, (2, 10_000)))}


@pytest.mark.parametrize("name", ["HeteroConv", "RGCNConv", "HGTConv"])
def test_a_plugin_with_all_that_a_layer_needs_serves_it(with_only, name):
    with_only("segment_matmul", "segment_sum", "typed_sum", "typed_attention", "group_pairs")
    ours, _, inputs = make(name)
    assert explain(ours, *inputs).layers[0].fused


@pytest.mark.parametrize(
    ("conv", "types", "edges", "joins", "request_", "is_fused"),
    [
        ("SAGEConv", 4, 30, False, "auto", False),
        ("SAGEConv", 7, 30, False, "auto", True),
        ("SAGEConv", 4, 30_000, False, "auto", True),
        ("SAGEConv", 4, 30, True, "auto", True),
        ("SAGEConv", 4, 30, False, "some,auto", True),
        ("GATConv", 4, 30, False, "auto", True),
    ],
)
def test_few_small_sums_do_not_repay_a_gpus_plan_unless_its_launches_are_joined(
    with_only, monkeypatch, conv, types, edges, joins, request_, is_fused
):
    monkeypatch.setattr(choice, "_is_gpu", lambda device: True)
    ops = "segment_matmul", "segment_sum", "typed_sum", "typed_attention", "group_pairs"
    with_only(*ops, join=(lambda calls: None) if joins else None)
    keys, make_conv = [("a", f"{number}", "a") for number in range(types)], getattr(pyg, conv)
    options = {"add_self_loops": False} if conv == "GATConv" else {}
    layer = accelerate(pyg.HeteroConv({key: make_conv(8, 8, **options) for key in keys}))
    inputs = {"a": torch.randn(9, 8)}, dict.fromkeys(keys, torch.randint(9, (2, edges)))
    with use_backend(request_):
        assert reasons(layer, *inputs) == {"" if is_fused else small.REASON}


def test_a_plugin_that_declines_the_call_still_leaves_our_error(with_only):
    with_only("typed_sum", "group_pairs", should_not=lambda *_: ["is slow"])
    ours, _, inputs = make("HeteroConv")
    edges_of(inputs)[0, 4] = 9
    with pytest.raises(ValueError, match=r"\[4\] is 9"):
        ours(*inputs)
