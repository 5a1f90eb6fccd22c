"""What users put in the way of PyG's layers has the same effect on ours."""

import functools

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.utils import parametrize, prune
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import opsdispatch.nn
from opsdispatch import accelerate

convs = pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv", "HGTConv"])


def doubled(values):
    return tuple(None if each is None else 2 * each for each in values)


@convs
@pytest.mark.parametrize("step", ["propagate", "message", "aggregate"])
@pytest.mark.parametrize("when", ["forward_pre", "forward"])
def test_message_passing_hooks(case, assert_same, name, step, when):
    c, calls = case(), []

    def hook(layer, inputs, out=None):
        calls.append(layer)
        return None if out is None else 2 * out

    handles = [getattr(each, f"register_{step}_{when}_hook")(hook) for each in (c.ours, c.theirs)]
    assert_same(c.ours, c.theirs, *c.inputs, fused=False)
    assert calls.count(c.ours) == calls.count(c.theirs) > 0
    for handle in handles:
        handle.remove()
    assert_same(c.ours, c.theirs, *c.inputs)


@pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv"])
def test_hooks_and_pruning_of_the_layer_itself_stay_fused(device, case, assert_same, name):
    c = case(device)
    for layer in c.ours, c.theirs:
        layer.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0], *inputs[1:]))
        layer.register_forward_hook(lambda _, inputs, out: out + 1)
        prune.l1_unstructured(layer, "weight", 0.5)
        parametrize.register_parametrization(layer, "root", torch.nn.Tanh())
    assert_same(c.ours, c.theirs, *c.inputs)


@pytest.mark.parametrize("name", ["RGCNConv", "HGTConv", "HeteroDictLinear"])
def test_global_hooks_see_the_children(case, assert_same, name):
    c, children = case(), (pyg.Linear, pyg.HeteroLinear, pyg.Aggregation)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: 2 * out if isinstance(module, children) else None
    ):
        assert_same(c.ours, c.theirs, *c.inputs, fused=False)


@convs
@pytest.mark.parametrize("step", ["propagate", "message", "aggregate", "update"])
def test_a_step_replaced_on_the_instance(case, assert_same, name, step):
    def doubling(method):
        return functools.wraps(method)(lambda *args, **kwargs: 2 * method(*args, **kwargs))

    c = case()
    for layer in c.ours, c.theirs:
        setattr(layer, step, doubling(getattr(layer, step)))
    assert_same(c.ours, c.theirs, *c.inputs, fused=False)


class Message:
    def message(self, x_j):
        return x_j.tanh()


class Update:
    def update(self, inputs):
        return inputs.tanh()


class Forward:
    def forward(self, *inputs):
        return super().forward(*inputs).tanh()


def propagate(self, *args, **kwargs):
    return pyg.MessagePassing.propagate(self, *args, **kwargs).tanh()


class OurMessage(Message, opsdispatch.nn.RGCNConv): ...


class PygMessage(Message, pyg.RGCNConv): ...


class OurUpdate(Update, opsdispatch.nn.HGTConv): ...


class PygUpdate(Update, pyg.HGTConv): ...


class OurForward(Forward, opsdispatch.nn.RGCNConv): ...


class PygForward(Forward, pyg.RGCNConv): ...


class OurPropagate(opsdispatch.nn.FastRGCNConv):
    propagate = propagate


class PygPropagate(pyg.FastRGCNConv):
    propagate = propagate


@pytest.mark.parametrize(
    ("name", "classes", "fused"),
    [
        ("RGCNConv", (OurMessage, PygMessage), False),
        ("HGTConv", (OurUpdate, PygUpdate), False),
        ("FastRGCNConv", (OurPropagate, PygPropagate), False),
        ("RGCNConv", (OurForward, PygForward), True),
    ],
    ids=["message", "update", "propagate", "forward"],
)
def test_subclasses(case, metadata, assert_same, name, classes, fused):
    c = case()
    layers = [cls(16, 16, *[metadata, 2] if name == "HGTConv" else [4]).double() for cls in classes]
    for layer in layers:
        layer.load_state_dict(c.ours.state_dict())
    assert_same(*layers, *c.inputs, fused=fused)


def mask_edges(layer, mask):
    # The generated `propagate` ignores masks, and PyG's own classes may have no other.
    set_masks(layer, mask, torch.zeros(2, len(mask), dtype=torch.int64))
    if not type(layer).__module__.startswith("opsdispatch"):
        layer.propagate = pyg.MessagePassing.propagate.__get__(layer)


@pytest.mark.parametrize("name", ["FastRGCNConv", "HGTConv"])
@pytest.mark.parametrize("origin", ["constructor", "accelerate", "accelerate after explaining"])
def test_explanation_masks(case, features, assert_same, name, origin):
    c, mask = case(), features(80 if name == "HGTConv" else 60)
    ours = c.ours if origin == "constructor" else case().theirs
    if origin == "accelerate after explaining":
        set_masks(ours, mask, torch.zeros(2, len(mask)))
        clear_masks(ours)
    accelerate(ours)
    for layer in ours, c.theirs:
        mask_edges(layer, mask)
    assert_same(ours, c.theirs, *c.inputs, also=mask, fused=False)
    for layer in ours, c.theirs:
        clear_masks(layer)
    assert_same(ours, c.theirs, *c.inputs)


def test_explanation_masks_whichever_class_came_first(run_python):
    run_python("""
        import torch
        import torch_geometric.nn as pyg
        from torch_geometric.explain.algorithm.utils import set_masks
        from opsdispatch import accelerate, nn

        edges = torch.tensor([[0], [1]]), torch.tensor([0])
        stock = [cls(2, 2, 1, root_weight=False) for cls in (pyg.RGCNConv, pyg.FastRGCNConv)]
        built = nn.RGCNConv(2, 2, 1, root_weight=False)
        for layer in built, *map(accelerate, stock), nn.FastRGCNConv(2, 2, 1, root_weight=False):
            assert layer(torch.ones(2, 2), *edges).any()
            set_masks(layer, torch.zeros(1), edges[0], apply_sigmoid=False)
            assert not layer(torch.ones(2, 2), *edges).any()
    """)


def wrap(parent, key):
    child = getattr(parent, key)
    forward = child.forward
    child.forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return 2 * self.inner(*args, **kwargs)


def on_child(change):
    return lambda parent, key: change(getattr(parent, key))


CHANGES = {
    "replaced": lambda parent, key: setattr(parent, key, Doubled(getattr(parent, key))),
    "wrapped": wrap,
    "pre-hook": on_child(lambda it: it.register_forward_pre_hook(lambda _, x: (2 * x[0], *x[1:]))),
    "hook": on_child(lambda it: it.register_forward_hook(lambda _, x, out: 2 * out)),
    "backward pre-hook": on_child(
        lambda it: it.register_full_backward_pre_hook(lambda _, grads: doubled(grads))
    ),
    "backward hook": on_child(
        lambda it: it.register_full_backward_hook(lambda _, grads, outs: doubled(grads))
    ),
    "pruned": on_child(lambda it: prune.l1_unstructured(it, "weight", 0.5)),
    "parametrized": on_child(
        lambda it: parametrize.register_parametrization(it, "weight", torch.nn.Tanh())
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("name", "path", "fused"),
    [
        ("HeteroDictLinear", "lins.paper", True),
        ("HGTConv", "kqv_lin.lins.paper", True),
        ("HGTConv", "out_lin.lins.author", True),
        ("HGTConv", "k_rel", False),
        ("HGTConv", "v_rel", False),
    ],
)
def test_changed_children(case, assert_same, name, path, fused, change):
    c, (parent, _, key) = case(), path.rpartition(".")
    for layer in c.ours, c.theirs:
        CHANGES[change](layer.get_submodule(parent), key)
    assert_same(c.ours, c.theirs, *c.inputs, fused=fused)


@pytest.mark.parametrize("change", list(CHANGES)[:6])
@pytest.mark.parametrize("name", ["RGCNConv", "HGTConv"])
def test_a_changed_aggregation(case, assert_same, name, change):
    c = case()
    for layer in c.ours, c.theirs:
        CHANGES[change](layer, "aggr_module")
    assert_same(c.ours, c.theirs, *c.inputs, fused=False)


@convs
def test_patch_on_pygs_own_class(case, assert_same, name, monkeypatch):
    c, pyg_class = case(), getattr(pyg, name)
    monkeypatch.setattr(pyg_class, "update", lambda self, inputs: 2 * inputs)
    assert_same(c.ours, c.theirs, *c.inputs, fused=False)


def test_random_parametrization_runs_once(twins, graph):
    outs, inputs = [], graph()
    for layer in twins("RGCNConv", 16, 4, 4):
        parametrize.register_parametrization(layer, "weight", torch.nn.Dropout(0.5))
        torch.manual_seed(1)
        outs.append(layer(*inputs))
    torch.testing.assert_close(*outs)
