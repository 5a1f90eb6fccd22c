"""The layers under `FlopCounterMode`, which is both a dispatch mode and a pair of global hooks."""

import contextlib

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from opsdispatch import explain

LAYERS = ["RGCNConv", "FastRGCNConv", "HGTConv", "HeteroDictLinear", "HeteroLinear"]


@pytest.fixture
def c(case, device, name):
    made = case(device)
    if name == "HeteroLinear":
        made.inputs = made.inputs[0], made.inputs[2][:12]
    return made


def loss_of(out):
    return sum(each.sin().sum() for each in tree_leaves(out))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_checkpointing_with_one_pass_counted(c, name, counted):
    counter = FlopCounterMode(display=False)
    modes = {"forward": contextlib.nullcontext(), "backward": contextlib.nullcontext()}
    modes[counted] = counter
    with modes["forward"]:
        loss = loss_of(checkpoint(c.ours, *c.inputs, use_reentrant=False))
    with modes["backward"]:
        loss.backward()
    loss_of(c.theirs(*c.inputs)).backward()
    assert_close(*([p.grad for p in layer.parameters()] for layer in (c.ours, c.theirs)))
    assert any("opsdispatch" in str(op) for op in counter.get_flop_counts()["Global"])


@pytest.mark.parametrize("name", ["HeteroLinear", "HeteroDictLinear"])
def test_linear_layers_have_pygs_count(c, name):
    def count(layer):
        with FlopCounterMode(display=False) as counter:
            loss = loss_of(layer(*c.inputs))
            forwards = counter.get_total_flops()
            loss.backward()
        return forwards, counter.get_total_flops()

    assert count(c.ours) == count(c.theirs) > (0, 0)


@pytest.mark.parametrize("name", ["RGCNConv"])
def test_a_convolution_counts_a_product_for_each_pair(c, name):
    x, edge_index, edge_type = c.inputs
    pairs = len((edge_type * len(x) + edge_index[1]).unique())
    with FlopCounterMode(display=False) as counter:
        c.ours(*c.inputs)
    assert counter.get_total_flops() == 2 * (pairs + len(x)) * 16 * 16


@pytest.mark.parametrize("name", ["RGCNConv"])
def test_other_global_hooks_still_count(c, name):
    assert explain(c.ours, *c.inputs)
    with (
        FlopCounterMode(display=False),
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    ):
        assert not explain(c.ours, *c.inputs)
