"""Replayed steps give eager PyG's outputs and gradients, with a new graph at every step."""

import copy
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.testing import assert_close

from opsdispatch import explain, graphed
from opsdispatch.nn.replay.capacity import LEARNING_BATCHES
from tests.nn.replay.models import (
    METADATA,
    NODES,
    WIDTH,
    Pair,
    Stack,
    Typed,
    loss_of,
    plain_batch,
    rows,
    step,
    typed_batch,
)

pytestmark = pytest.mark.filterwarnings("error:graphed")


def with_heads(conv, **options):
    return lambda k=WIDTH, n=WIDTH: conv(k, n // 2, heads=2, **options)


TYPED = {
    "sage": Typed,
    "gat": lambda: Typed(with_heads(pyg.GATConv, add_self_loops=False)),
    "gatv2": lambda: Typed(with_heads(pyg.GATv2Conv, add_self_loops=False)),
    "transformer": lambda: Typed(with_heads(pyg.TransformerConv)),
    "to_hetero": lambda: pyg.to_hetero(pyg.GraphSAGE(WIDTH, WIDTH, 2), METADATA),
    "hgt": lambda: Stack(partial(pyg.HGTConv, WIDTH, WIDTH, METADATA, heads=2)),
}


def with_types(device):
    x, edge_index = plain_batch(device)
    return x, edge_index, torch.randint(3, edge_index.shape[1:]).to(device)


def with_weights(device):
    x, edge_index = plain_batch(device)
    return x, edge_index, rows(edge_index.shape[1], device)[:, 0].exp().requires_grad_()


def with_attributes(device):
    x, edge_index = plain_batch(device)
    return x, edge_index, rows(edge_index.shape[1], device, width=8).requires_grad_()


UNTYPED = {
    "sage": (partial(pyg.SAGEConv, WIDTH, WIDTH), plain_batch),
    "gcn": (partial(pyg.GCNConv, WIDTH, WIDTH), plain_batch),
    "gcn-weights": (partial(pyg.GCNConv, WIDTH, WIDTH), with_weights),
    "graph-weights": (partial(pyg.GraphConv, WIDTH, WIDTH), with_weights),
    "gat-loops": (with_heads(pyg.GATConv), plain_batch),
    "gat-attributes": (with_heads(pyg.GATConv, edge_dim=8), with_attributes),
    "transformer-attributes": (with_heads(pyg.TransformerConv, edge_dim=8), with_attributes),
    "rgcn": (partial(pyg.RGCNConv, WIDTH, WIDTH, 3), with_types),
    "rgat": (with_heads(pyg.RGATConv, num_relations=3), with_types),
}


@pytest.mark.parametrize("name", TYPED)
def test_typed_models(device, name):
    pair = Pair(TYPED[name](), device).learn()
    assert pair.stats.captures == 1
    assert all(layer.fused for layer in explain(pair.model, *typed_batch(device)).layers)


@pytest.mark.parametrize("name", ["sage", "gat", "to_hetero"])
def test_stock_models(device, name):
    assert Pair(TYPED[name](), device, accelerated=False).learn().stats.captures == 1


@pytest.mark.parametrize("name", UNTYPED)
def test_untyped_models(device, name):
    conv, make = UNTYPED[name]
    assert Pair(Stack(conv), device).learn(make).stats.captures == 1


def test_dicts_by_edge_type_and_keywords(device):
    pair = Pair(Typed(pyg.GraphConv), device)
    for place in range(LEARNING_BATCHES + 3):
        x, edges = typed_batch(device)
        weights = {key: rows(each.shape[1], device)[:, 0] for key, each in edges.items()}
        pair.check((x, edges), replays=place >= LEARNING_BATCHES, edge_weight_dict=weights)


def test_edges_of_int32_and_features_with_strides(device):
    def make(device):
        x, edges = typed_batch(device)
        return {k: v.T.contiguous().T for k, v in x.items()}, edges

    pair = Pair(Typed(), device).learn(make)
    for _ in range(LEARNING_BATCHES + 1):
        x, edges = make(device)
        found = pair.graphed(x, {key: each.int() for key, each in edges.items()})
        assert_close(found, pair.eager(x, edges))
    assert pair.stats.captures == 2


def test_each_set_of_outputs_reaches_what_it_does_in_eager_mode(pair):
    sets = [("author",), ("venue",), ("paper", "venue"), tuple(NODES), ("author", "paper")]
    for used in sets * 2:
        pair.check(replays=True, used=used)
        first_to_venues = pair.model.layers[0].convs["paper", "appears_in", "venue"]
        assert (first_to_venues.lin_l.weight.grad is None) == ("venue" not in used)


def test_hooks_of_unreached_parameters_are_not_called(pair):
    calls = [], []
    for model, own in zip(pair.both(), calls, strict=True):
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda _, name=name, own=own: own.append(name))
    pair.check(replays=True)
    assert sorted(calls[0]) == sorted(calls[1])
    assert 0 < len(calls[0]) < len(list(pair.model.parameters()))


def test_inputs_get_gradients(device):
    def make(device):
        x, edges = typed_batch(device)
        return {name: each.requires_grad_() for name, each in x.items()}, edges

    grads = Pair(Typed(), device).learn(make).check(make(device), replays=True)["grads"]
    assert grads[0].abs().sum() > 0


def test_gradients_accumulate_and_results_stay_the_callers(pair):
    batches, kept = [typed_batch(pair.device) for _ in range(3)], ([], [])
    for model, own in zip((pair.graphed, pair.eager), kept, strict=True):
        own.append(step(model, batches[0]))
        model.zero_grad()
        for batch in batches:
            own.append(model(*batch))
            loss_of(own[-1]).backward()
        own.append([each.grad for each in model.parameters()])
    assert_close(*kept)
    assert pair.stats.eager == LEARNING_BATCHES


def test_outputs_may_be_written_to_and_go_backwards_one_by_one(pair):
    batch, grads = typed_batch(pair.device), []
    for model in pair.graphed, pair.eager:
        model.zero_grad()
        out = model(*batch)
        out["paper"].relu_().sum().backward(retain_graph=True)
        out["author"].sum().backward()
        grads.append([each.grad for each in model.parameters()])
    assert_close(*grads)
    assert pair.stats.eager == LEARNING_BATCHES


def test_a_type_without_nodes(pair):
    pair.check(typed_batch(pair.device, venue=0), replays=True)
    pair.check(typed_batch(pair.device, author=0), replays=True)
    pair.check(typed_batch(pair.device, scale=0.05), replays=True)


def test_adam_follows_eager_training_behind_an_encoder(device):
    pair, encoder = Pair(Typed(), device), nn.Linear(WIDTH, WIDTH).to(device, torch.float64)
    batches, losses = [typed_batch(device) for _ in range(50)], ([], [])
    for model, own in zip((pair.graphed, pair.eager), losses, strict=True):
        first = copy.deepcopy(encoder)
        optimizer = torch.optim.Adam([*first.parameters(), *model.parameters()], weight_decay=0.01)
        for x, edges in batches * (4 if device.type == "cuda" else 1):
            optimizer.zero_grad()
            loss = loss_of(model({name: first(each) for name, each in x.items()}, edges))
            loss.backward()
            optimizer.step()
            own.append(loss.item())
    assert_close(*losses, rtol=1e-7, atol=1e-7)
    assert losses[0][-1] < losses[0][0] - 100
    assert (pair.stats.eager, pair.stats.captures) == (LEARNING_BATCHES, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Typed(between=lambda model, x: model.drop(x), drop=nn.Dropout(0.5)),
        lambda: Typed(with_heads(pyg.GATConv, add_self_loops=False, dropout=0.5)),
    ],
    ids=["features", "attention"],
)
def test_dropout_draws_afresh_and_follows_the_seed(device, make):
    pair, batch = Pair(make(), device), typed_batch(device)
    for _ in range(LEARNING_BATCHES):
        step(pair.graphed, batch)
    torch.manual_seed(1)
    first, second = step(pair.graphed, batch), step(pair.graphed, batch)  # the first captures
    torch.manual_seed(1)
    assert_close(step(pair.graphed, batch), first)
    assert not torch.allclose(first["out"]["paper"], second["out"]["paper"])
    assert pair.stats.replayed == 3


def test_a_buffer_is_written_once_a_call(device):
    def count(model, x):
        model.calls.add_(1)
        return x

    model = Typed(between=count)
    model.register_buffer("calls", torch.zeros(()))
    pair = Pair(model, device).learn()
    if device.type == "cuda":  # the stand-in runs a pass to record it
        assert pair.model.calls == pair.eager.calls
    before = float(pair.model.calls)
    pair.check(replays=True)
    assert pair.model.calls == before + len(NODES)


def test_modes_are_captured_apart(device):
    model = Typed(between=lambda model, x: x * (2 if model.training else 3))
    pair = Pair(model, device).learn()
    for _ in range(LEARNING_BATCHES + 2):
        batch = typed_batch(device)
        with torch.inference_mode():
            assert_close(pair.graphed.eval()(*batch), pair.eager.eval()(*batch))
        with torch.no_grad():
            assert not pair.graphed.train()(*batch)["paper"].requires_grad
        pair.eager.train()
        pair.check(replays=True)
    assert (pair.stats.captures, pair.stats.eager) == (3, 3 * LEARNING_BATCHES)


def test_autocast_reads_the_weights_of_each_step(device):
    make = partial(typed_batch, dtype=torch.float32)
    pair = Pair(Typed(), device, dtype=torch.float32).learn(make, tolerance=2e-3)
    for _ in range(LEARNING_BATCHES + 3):
        with torch.no_grad():
            for each in pair.model.parameters():
                each.neg_()
        batch, outs = make(device), []
        for model in pair.graphed, pair.model:
            with torch.autocast(device.type, torch.bfloat16):
                outs.append(model(*batch))
            loss_of(outs[-1]).backward()
        assert_close(*outs, rtol=0.05, atol=0.1)
    assert (pair.stats.captures, pair.stats.replayed) == (2, 6)


def test_lazy_layers(device):
    model = pyg.to_hetero(pyg.GraphSAGE(-1, WIDTH, 2), METADATA).to(device, torch.float64)
    fast = graphed(model)
    for _ in range(LEARNING_BATCHES + 3):
        batch = typed_batch(device)
        assert_close(step(fast, batch), step(model, batch))
    assert fast.stats.replayed >= 2
