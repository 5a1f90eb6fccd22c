"""Whatever happens to the model or the batches between two calls, no replay is stale."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from opsdispatch import explain, graphed, restore
from opsdispatch.nn.replay.capacity import LEARNING_BATCHES
from opsdispatch.nn.replay.replayer import MOST_CAPTURES
from tests.nn.replay.models import WIDTH, Typed, loss_of, step, typed_batch

pytestmark = pytest.mark.filterwarnings("error:graphed")


def take_a_step(model):
    torch.optim.SGD(model.parameters(), lr=0.01).step()


def load(model, **options):
    model.load_state_dict({k: v * 0.5 for k, v in model.state_dict().items()}, **options)


def write_through_data(model):
    model.norms["paper"].weight.data.mul_(2)


@pytest.mark.parametrize("change", [take_a_step, load, write_through_data])
def test_new_values_need_no_new_capture(pair, change):
    for model in pair.both():
        change(model)
    pair.check(replays=True)
    assert pair.stats.captures == 1


def load_by_assigning(model):
    load(model, assign=True)


def round_trip(model):
    model.float().double()


def replace_a_parameter(model):
    norm = model.norms["paper"]
    norm.weight = nn.Parameter(norm.weight.detach() * 2)


def replace_its_data(model):
    weight = model.norms["paper"].weight
    weight.data = weight.data * 2


def replace_a_module(model):
    model.norms["paper"] = nn.Softsign()


def parametrize(model):
    nn.utils.parametrize.register_parametrization(model.norms["paper"], "weight", nn.Sigmoid())


@pytest.mark.parametrize(
    "change",
    [
        load_by_assigning,
        round_trip,
        replace_a_parameter,
        replace_its_data,
        replace_a_module,
        parametrize,
        restore,
    ],
)
def test_new_tensors_or_modules_are_captured_again(pair, change):
    held = [each.data for each in pair.model.parameters()]  # or new ones might take their places
    for model in pair.both():
        change(model)
    for _ in range(LEARNING_BATCHES + 2):
        batch = typed_batch(pair.device)
        assert_close(step(pair.graphed, batch), step(pair.eager, batch))
    pair.check(replays=True)
    assert pair.stats.captures == 2
    del held


def test_a_frozen_parameter_gets_no_gradient(pair):
    for model in pair.both():
        model.layers[0].requires_grad_(False)
    pair.learn()
    for model in pair.both():
        model.requires_grad_()
    pair.check(replays=True)


def test_a_later_hook_is_called_until_it_is_removed(pair):
    hooks = [m.norms["paper"].register_forward_hook(lambda _, x, y: 2 * y) for m in pair.both()]
    with pytest.warns(UserWarning, match="graphed: .* has a hook"):
        pair.check(replays=False)
    for hook in hooks:
        hook.remove()
    pair.check(replays=True)


def test_reset_sees_new_python_state(pair):
    for model in pair.both():
        model.between = lambda _, x: -x
    pair.graphed.reset()
    assert pair.learn().stats.captures == 2


def test_one_large_batch_runs_eagerly_and_frequent_ones_grow_the_capacity(pair):
    pair.check(typed_batch(pair.device, scale=3), replays=False)
    pair.check(replays=True)
    assert pair.stats.captures == 1
    pair.check(typed_batch(pair.device, scale=3), replays=False)
    for _ in range(3):
        pair.check(typed_batch(pair.device, scale=3), replays=True)
    assert pair.stats.captures == 2


def test_captures_are_bounded(device):
    class Scale(nn.Module):
        def forward(self, x, edge_index):
            return 2 * x

    fast, edge_index = graphed(Scale()), torch.zeros(2, 5, dtype=torch.int64, device=device)
    for _ in range(LEARNING_BATCHES + 2):
        for width in range(1, MOST_CAPTURES + 4):
            x = torch.randn(9, width, device=device)
            assert_close(fast(x, edge_index), 2 * x)
    assert (fast.stats.captures, fast.stats.replayed) == (MOST_CAPTURES, 2 * MOST_CAPTURES)


def test_a_second_forward_pass_before_the_backward_pass_runs_eagerly(pair):
    batches, grads = [typed_batch(pair.device) for _ in range(2)], []
    for model in pair.graphed, pair.eager:
        model.zero_grad()
        sum(loss_of(model(*batch)) for batch in batches).backward()
        grads.append([each.grad for each in model.parameters()])
    assert_close(*grads)
    assert pair.stats.eager == LEARNING_BATCHES + 1


def test_a_dropped_forward_pass_holds_nothing_up(pair):
    pair.graphed(*typed_batch(pair.device))
    pair.check(replays=True)


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("is_negative", [False, True])
def test_an_index_is_checked_against_the_true_counts(pair, row, is_negative):
    x, edges = typed_batch(pair.device)
    bad = edges["paper", "cites", "paper"][row, 7] = -1 if is_negative else len(x["paper"])
    with pytest.raises(ValueError, match=rf"'cites'.* edge_index\[{row}\]\[7\] is {bad}, but"):
        pair.graphed(x, edges)
    pair.check(replays=True)


def test_backward_passes_that_a_replay_cannot_serve_say_why(pair):
    def loss():
        return loss_of(pair.graphed(*typed_batch(pair.device)))

    weight = pair.model.norms["paper"].weight
    with pytest.raises(RuntimeError, match="no second or batched derivatives"):
        torch.autograd.grad(loss(), weight, create_graph=True)

    first = pair.graphed(*typed_batch(pair.device))["paper"].sum()
    first.backward()
    loss().backward()
    with pytest.raises(RuntimeError, match="a later call has overwritten"):
        first.backward()

    late = loss()
    with torch.no_grad():
        weight.mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        late.backward()
    del late
    pair.check(replays=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_model_and_captures(pair, clone):
    pair.graphed = clone(pair.graphed)
    pair.stats = pair.graphed.stats
    load(pair.model)
    assert pair.learn().stats.captures == 1


def test_the_model_is_untouched(pair):
    assert pair.graphed.module is pair.model
    assert list(pair.model.state_dict()) == list(pair.eager.state_dict())
    assert all(type(each) is nn.Parameter for each in pair.model.parameters())


def test_explain_sees_the_layers(pair):
    layers = explain(pair.graphed, *typed_batch(pair.device)).layers
    assert layers and all(layer.fused for layer in layers)


def test_another_device_runs_eagerly_and_quietly():
    fast = graphed(Typed().double())
    for _ in range(LEARNING_BATCHES + 2):
        assert step(fast, typed_batch("cpu"))["out"]["paper"].shape[1] == WIDTH
    assert (fast.stats.replayed, fast.stats.captures) == (0, 0)
    assert fast.stats.eager == LEARNING_BATCHES + 2


def test_it_takes_only_a_module():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got function"):
        graphed(lambda x, edge_index: x)
