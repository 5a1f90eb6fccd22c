"""Where PyG's code or the composed form runs in place of the attention kernel."""

import functools
import io
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from opsdispatch import explain, restore, use_backend
from tests.nn.sums.attention.convs import (
    CONVS,
    METHODS,
    disturbed,
    each_conv,
    graph,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


@each_conv
def test_a_backend_without_the_kernel(sums, without_attention, force, conv):
    force(METHODS[0], METHODS[-1])
    stock = disturbed(sums.model("HeteroConv", conv, edge_types=sums.EDGE_TYPES[:3]))
    with use_backend(without_attention):
        ran = sums.check(sums.converted(stock), stock, sums.batch(edge_types=sums.EDGE_TYPES[:3]))
    assert {each.backend for each in ran} == {without_attention}
    assert "gathered_dot" in {each.op for each in ran} or isinstance(
        conv(), (pyg.GATConv, pyg.GATv2Conv)
    )


def test_a_backend_that_cannot_attend_leaves_it_to_pyg(sums, plugin, install):
    install(plugin("products"))
    stock = CONVS["gat"]().double()
    with use_backend("products"):
        (layer,) = sums.check(sums.converted(stock), stock, graph("cpu"), unfused=[""]).layers
    assert "the backend 'products' cannot" in layer.reason


def double_it(module, args, out):
    return 2 * out


CUSTOMISED = {
    "edge_update hook": lambda conv: conv.register_edge_update_forward_hook(double_it),
    "edge_update has been": lambda conv: setattr(
        conv, "edge_update", lambda **kw: 2 * type(conv).edge_update(conv, **kw)
    ),
    "edge_updater has been": lambda conv: setattr(
        conv, "edge_updater", lambda *a, **kw: 2 * type(conv).edge_updater(conv, *a, **kw)
    ),
    "propagate hook": lambda conv: conv.register_message_forward_hook(double_it),
    "lin has a hook": lambda conv: conv.lin.register_forward_hook(double_it),
    "aggr is the mean": lambda conv: setattr(conv, "aggr_module", pyg.MeanAggregation()),
    "flow": lambda conv: setattr(conv, "flow", "target_to_source"),
}


@pytest.mark.parametrize("reason", CUSTOMISED)
def test_what_the_user_changed_runs_pygs_code(sums, reason):
    stock = CONVS["gat"]().double()
    ours = sums.converted(stock)
    for model in ours, stock:
        CUSTOMISED[reason](model)
    (x, _), index = graph("cpu")
    assert reason in sums.check(ours, stock, (x, index), unfused=[""]).layers[0].reason


@each_conv
def test_explainer_gets_stocks_masks(sums, conv):
    from torch_geometric.explain import Explainer, GNNExplainer

    stock, ((x, _), index) = sums.Stack(conv(), conv()), graph("cpu")
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    masks = []
    for model in sums.converted(stock), stock:
        torch.manual_seed(0)
        explainer = Explainer(model, GNNExplainer(epochs=3), "phenomenon", config, None, "object")
        masks.append(explainer(x.detach().float(), index, target=torch.ones(7, 8)).edge_mask)
    assert masks[1].any()
    assert_close(*masks)


@each_conv
def test_is_pickled_exported_and_restored(sums, conv):
    stock, ((x, _), index) = disturbed(sums.Stack(conv()).double()), graph("cpu")
    ours, expected = sums.converted(stock), stock(x, index)
    loaded = pickle.loads(pickle.dumps(ours))
    assert explain(loaded, x, index).layers[0].fused
    exported = torch.export.export(ours, (x, index)).module()
    assert b"opsdispatch" not in pickle.dumps(restore(ours)) and "opsdispatch" not in exported.code
    for model in loaded, exported, ours:
        assert_close(model(x, index), expected)


def test_scripts_as_pygs_layer(sums):
    stock, ((x, _), index) = sums.Stack(CONVS["transformer"]()).double(), graph("cpu")
    torch.jit.save(torch.jit.script(sums.converted(stock)), file := io.BytesIO())
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x, index), stock(x, index))


def patch_class(cls, name):
    def patch(conv, monkeypatch):
        before = getattr(cls, name)
        twice = functools.wraps(before)(lambda *args, **kwargs: 2 * before(*args, **kwargs))
        monkeypatch.setattr(cls, name, twice)

    return patch


LATER_CHANGES = {
    "slope": lambda conv, _: setattr(conv, "negative_slope", 0.7),
    "eval": lambda conv, _: conv.eval(),
    "loops": lambda conv, _: setattr(conv, "add_self_loops", True),
    "new parameter": lambda conv, _: setattr(conv, "att_src", torch.nn.Parameter(2 * conv.att_dst)),
    "new bias": lambda conv, _: setattr(conv, "bias", torch.nn.Parameter(torch.ones(8).double())),
    "no residual": lambda conv, _: setattr(conv, "res", None),
    "new child": lambda conv, _: setattr(conv, "res", torch.nn.Tanh()),
    "patched child class": patch_class(pyg.Linear, "forward"),
    "patched class": patch_class(pyg.GATConv, "message"),
    **{name: lambda conv, _, change=change: change(conv) for name, change in CUSTOMISED.items()},
}


@pytest.mark.parametrize("name", LATER_CHANGES)
def test_a_change_between_calls_is_noticed(sums, monkeypatch, name):
    stock = CONVS["gat"](residual=True, bias=False, dropout=float(name == "eval")).double()
    ours, ((x, _), index) = sums.converted(stock), graph("cpu")
    before = [ours(x, index) for _ in range(2)][-1]
    for model in (stock, ours)[: 1 if "patched" in name else 2]:
        LATER_CHANGES[name](model, monkeypatch)
    assert not torch.allclose(stock(x, index), before)
    assert_close(ours(x, index), stock(x, index))
