"""Whole models on random schemas, with random options, against stock PyG."""

import random
import warnings

import pytest
import torch
import torch_geometric.nn as pyg

from opsdispatch.nn.fusion import tuning


def random_schema(draw):
    counts = {f"n{i}": draw.choice([0, 1, 5, 12, 40]) for i in range(draw.randint(1, 4))}
    edge_types = [(draw.choice(list(counts)), f"to{key}", key) for key in counts]
    edge_types += [
        (draw.choice(list(counts)), f"r{i}", draw.choice(list(counts)))
        for i in range(draw.randint(1, 6))
    ]
    draw.shuffle(edge_types)
    return counts, edge_types


def random_conv(draw, sizes, width, is_bipartite):
    aggr, bias = draw.choice(["sum", "mean", "add"]), draw.random() < 0.8
    kinds = ["sage", "sage", "graph", "gin", "max"] + ["gcn"] * 2 * (not is_bipartite)
    kind = draw.choice(kinds)
    if kind == "graph":
        return pyg.GraphConv(sizes, width, aggr, bias=bias)
    if kind == "gcn":
        normalize = draw.random() < 0.8
        options = {"add_self_loops": normalize and draw.random() < 0.7, "aggr": aggr}
        return pyg.GCNConv(sizes[0], width, normalize=normalize, bias=bias, **options)
    if kind == "gin" and sizes[0] == sizes[1] > 0:
        mlp = torch.nn.Sequential(torch.nn.Linear(sizes[0], width), torch.nn.Dropout(0.3))
        return pyg.GINConv(mlp, 0.2, train_eps=bias, aggr=aggr)
    options = {name: draw.random() < 0.2 for name in ("normalize", "project")}
    options["project"] &= sizes[0] > 0
    aggr, has_root = "max" if kind == "max" else aggr, draw.random() < 0.8
    return pyg.SAGEConv(sizes, width, aggr, root_weight=has_root, bias=bias, **options)


@pytest.fixture(params=["by cost", "multiplying first"])
def either_order(request, monkeypatch):
    if request.param == "multiplying first":
        monkeypatch.setattr(tuning, "LEAST_SAVING", {"cpu": 0, "gpu": 0})


def train(sums, stock, draw, device, counts, edge_types, widths, may_lack_edge_types):
    """A few steps, each on a new graph and with a loss on some node types."""
    ours = sums.converted(stock.to(device))
    unfused = [n for n, each in stock.named_modules() if getattr(each, "aggr", "") == "max"]
    unfused = [name for name in unfused if isinstance(stock.get_submodule(name), pyg.SAGEConv)]
    for step in range(3):
        sizes = {key: count + step * bool(count) for key, count in counts.items()}
        present = [
            each
            for each in draw.sample(edge_types, len(edge_types))
            if not (may_lack_edge_types and step and each[1][0] == "r" and draw.random() < 0.3)
        ]
        xs, edges = sums.batch(device, sizes, present, widths, edges=draw.choice([0, 10, 300]))
        for x in xs.values():
            x.requires_grad_(draw.random() < 0.6)
        keys = draw.sample(list(counts), draw.randint(1, len(counts)))
        sums.check(ours, stock, (xs, edges), keys, unfused, tolerance=1e-8)


@pytest.mark.usefixtures("either_order", "poisoned_allocations")
@pytest.mark.parametrize("seed", range(25))
def test_hetero_conv(device, sums, seed):
    draw = random.Random(seed)
    counts, edge_types = random_schema(draw)
    widths = [{key: draw.choice([3, 8, 24]) for key in counts} for _ in range(3)]
    is_lazy, layers = draw.random() < 0.3, []
    for before, after, aggrs in zip(widths, widths[1:], (3, 6), strict=False):
        convs = {}
        for source, name, target in edge_types:
            sizes = (-1, -1) if is_lazy else (before[source], before[target])
            convs[source, name, target] = random_conv(draw, sizes, after[target], source != target)
        aggr = draw.choice(["sum", "mean", "sum", "max", "cat", None][:aggrs])
        layers.append(pyg.HeteroConv(convs, aggr))
    stock = sums.DictStack(*layers).double()
    train(sums, stock, draw, device, counts, edge_types, widths[0], may_lack_edge_types=True)


@pytest.mark.usefixtures("either_order")
@pytest.mark.parametrize("seed", range(100, 115))
def test_to_hetero(device, sums, seed):
    draw = random.Random(seed)
    counts, edge_types = random_schema(draw)
    widths = {key: draw.choice([3, 8, 24]) for key in counts}
    first = pyg.SAGEConv((-1, -1), 8, draw.choice(["sum", "mean"]))
    model = sums.Stack(first, random_conv(draw, (8, 8), 4, is_bipartite=True))
    aggr = draw.choice(["sum", "mean", "mean", "max", "mul"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stock = pyg.to_hetero(model, (list(counts), edge_types), aggr).double()
    train(sums, stock, draw, device, counts, edge_types, widths, may_lack_edge_types=False)
