"""Each of these models would be wrong if it were padded or replayed. It runs eagerly instead."""

import random
import warnings
from functools import partial

import numpy
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.testing import assert_close

from opsdispatch.nn.replay import cuda_graphs
from opsdispatch.nn.replay.capacity import LEARNING_BATCHES
from tests.nn.replay.models import (
    METADATA,
    WIDTH,
    Pair,
    Stack,
    Typed,
    plain_batch,
    step,
    typed_batch,
)

MIXES = "padding changes its results|other padding changes its results"
FIXED = "fits only a certain number of nodes"
READS = "reads a value on the host"


def assert_runs_eagerly(pair, reason, make=typed_batch, **more):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(LEARNING_BATCHES + 3):
            batch, outcomes = make(pair.device), []
            for model in pair.graphed, pair.eager:
                for set_seed in torch.manual_seed, random.seed, numpy.random.seed:
                    set_seed(seed)
                outcomes.append(step(model, batch, **more))
            assert_close(*outcomes)
    (said,) = [each for each in caught if "graphed" in str(each.message)]
    with pytest.raises(UserWarning, match=f"runs eagerly, since .*({reason})"):
        raise said.message
    assert pair.stats.replayed == 0
    assert_close(pair.model.state_dict(), pair.eager.state_dict())


class _RowMeanOfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


def stash(model, x):
    model.last = x.detach()
    return x


def track(model, x):
    model.total.add_(x.detach().sum(0))
    return x


def shift(model, x):
    model.norms["venue"].bias.data.add_(1)
    return x


BETWEEN = {
    "mean": (lambda _, x: x - x.mean(0), MIXES),
    "max": (lambda _, x: x - x.amax(0), MIXES),
    "softmax": (lambda _, x: x.softmax(0), MIXES),
    "faint-mean": (lambda _, x: x + 1e-12 * x.mean(0), MIXES),
    "last-row": (lambda _, x: x + x[-1], MIXES),
    "size": (lambda _, x: x / len(x), MIXES),
    "branch-on-size": (lambda _, x: 2 * x if len(x) > 140 else x, MIXES),
    "gradient": (lambda _, x: _RowMeanOfGradient.apply(x), "padding changes its gradients"),
    "buffer": (track, "padding changes its buffers"),
    "item": (lambda _, x: x * x[0, 0].item(), READS),
    "branch-on-value": (lambda _, x: x if x[0, 0] > 0 else -x, READS),
    "mask": (lambda _, x: x.index_put((x < 0,), 2 * x[x < 0]), READS),
    "python-random": (lambda _, x: x * random.random(), "random numbers on the host"),
    "numpy-random": (lambda _, x: x * numpy.random.rand(), "random numbers on the host"),
    "stash": (stash, "stores a tensor"),
    "parameter": (shift, "writes to a parameter"),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_code_between_the_layers(device, name):
    between, reason = BETWEEN[name]
    model = Typed(between=between)
    model.register_buffer("total", torch.zeros(WIDTH))
    assert_runs_eagerly(Pair(model, device), reason)


@pytest.mark.parametrize(
    ("norm", "reason"),
    [
        (nn.BatchNorm1d, "norm takes batch statistics"),
        (pyg.BatchNorm, "takes batch statistics"),
        (pyg.LayerNorm, MIXES),
        (pyg.GraphNorm, f"{MIXES}|{READS}"),
    ],
)
def test_norms_over_rows(device, norm, reason):
    model = Typed(between=lambda model, x: model.norm(x), norm=norm(WIDTH))
    assert_runs_eagerly(Pair(model, device), reason)


def test_batch_norm_is_replayed_in_evaluation(device):
    model = Typed(between=lambda model, x: model.norm(x), norm=nn.BatchNorm1d(WIDTH))
    assert Pair(model.eval(), device).learn().stats.captures == 1


def test_han(device):
    model = Stack(partial(pyg.HANConv, WIDTH, WIDTH, METADATA, heads=2))
    assert_runs_eagerly(Pair(model, device), "HANConv, which takes a mean")


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.conv, self.end = pyg.SAGEConv(WIDTH, WIDTH), end

    def forward(self, x, edge_index, extra=None):
        return self.end(self.conv(x, edge_index), x, extra)


@pytest.mark.parametrize(
    ("end", "reason"),
    [
        (lambda out, *_: out.sum(0, keepdim=True), "does not have a row for each node"),
        (lambda out, *_: out.sum(), "does not have a row for each node"),
        (lambda out, *_: out[:-1], "does not have a row for each node"),
        (lambda out, *_: out.flip(0), MIXES),
    ],
    ids=["pooling", "loss", "slice", "flip"],
)
def test_results_without_a_row_for_each_node(device, end, reason):
    assert_runs_eagerly(Pair(Ending(end), device), reason, plain_batch)


def test_an_argument_that_is_not_by_edge(device):
    def make(device):
        x, edge_index = plain_batch(device)
        return x, edge_index, torch.randn_like(x[:1])

    model = Ending(lambda out, _, shift: out + shift)
    assert_runs_eagerly(Pair(model, device), "argument 2 does not have a row for each edge", make)


def test_an_argument_that_is_no_tensor(device):
    pair = Pair(Ending(lambda out, _, factor: out * factor), device)
    with pytest.warns(UserWarning, match="argument 'extra' holds a int"):
        for factor in range(LEARNING_BATCHES + 3):
            batch = plain_batch(device)
            assert_close(pair.graphed(*batch, extra=factor), pair.eager(*batch, extra=factor))


def test_a_write_to_an_argument(device):
    pair = Pair(Ending(lambda out, x, _: out + x.zero_()), device)
    with torch.no_grad(), pytest.warns(UserWarning, match="writes to one of its arguments"):
        for _ in range(LEARNING_BATCHES + 3):
            x, edge_index = plain_batch(device)
            expected = pair.eager(x.clone(), edge_index)
            assert_close(pair.graphed(x, edge_index), expected)
            assert not x.any()


def test_a_trained_tensor_from_outside(device):
    outside = torch.ones(WIDTH, dtype=torch.float64, device=device, requires_grad=True)
    model = Typed(between=lambda _, x: x * outside)
    assert_runs_eagerly(Pair(model, device), "trains a tensor that is neither")


def test_a_table_with_a_row_for_each_node(device):
    def add(model, x):
        return x + model.table(torch.arange(len(x), device=x.device))

    model = Typed(between=add, table=nn.Embedding(100, WIDTH))
    assert_runs_eagerly(Pair(model, device), FIXED)


def test_a_branch_on_an_empty_type(device):
    class Branching(Typed):
        def forward(self, x, edges):
            out = super().forward(x, edges)
            return out if len(x["venue"]) else {name: -each for name, each in out.items()}

    pair = Pair(Branching(), device).learn()
    with pytest.warns(UserWarning, match=MIXES):
        pair.check(typed_batch(device, venue=0), replays=False)


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_cached_gcn(device, accelerated):
    batch = plain_batch(device)
    model = Stack(partial(pyg.GCNConv, WIDTH, WIDTH, cached=True))
    assert_runs_eagerly(
        Pair(model, device, accelerated), f"{FIXED}|a trial run failed", lambda _: batch
    )


def test_a_model_that_a_replay_would_not_speed_up(device, monkeypatch):
    monkeypatch.setattr(cuda_graphs.Recorder, "seconds", lambda *_: 0.1)
    assert_runs_eagerly(Pair(Typed(), device), "would be no faster")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda _, x: x * torch.rand(()), "random numbers on the host"),
        (lambda _, x: x * torch.tensor([2.0], device=x.device), "between the host and the device"),
        (lambda _, x: x.cpu().to(x.device), "between the host and the device"),
    ],
    ids=["random", "constant", "round-trip"],
)
def test_work_on_the_host(gpu, between, reason):
    assert_runs_eagerly(Pair(Typed(between=between), gpu), reason)
