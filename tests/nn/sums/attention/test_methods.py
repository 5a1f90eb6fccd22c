"""Each way to compute an attention term, the choice among them, and what each keeps."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

import opsdispatch
from opsdispatch import explain
from opsdispatch.nn.fusion import orders, tuning
from tests.nn.sums.attention.convs import CONVS, METHODS, NO_LOOPS, disturbed, each_conv, graph


@each_conv
@pytest.mark.parametrize("methods", [METHODS[-1:], METHODS[1:6], METHODS[3:]], ids=str)
@pytest.mark.usefixtures("poisoned_allocations")
def test_every_method(sums, device, force, conv, methods):
    force(*methods)
    stock = disturbed(sums.model("HeteroConv", conv, "mean")).to(device)
    sums.check(sums.converted(stock), stock, sums.batch(device), ["b"])


@each_conv
@pytest.mark.parametrize("method", [METHODS[0], METHODS[4], METHODS[5]], ids=str)
def test_features_may_be_written_to_where_pyg_keeps_none(sums, device, force, conv, method):
    force(method)
    stock, (xs, index) = disturbed(conv((8, 8))).double().to(device), graph(device)
    for name, each in stock.named_parameters():
        each.requires_grad_(not name.endswith("weight"))
    results = []
    for model in sums.converted(stock), stock:
        sources, targets = (2 * x for x in xs)
        targets += model((sources, targets), index)
        sources += 1
        leaves = [each for each in (*xs, *model.parameters()) if each.requires_grad]
        results.append(torch.autograd.grad(targets.sin().sum(), leaves))
    assert_close(*results)


@pytest.mark.parametrize("copies_targets", [False, True])
def test_queries_as_wide_as_all_heads_sources_are_not_kept(sums, device, force, copies_targets):
    force((True, False, copies_targets))
    stock, (xs, index), shapes = disturbed(CONVS["transformer"]()).double(), graph(device), []
    ours = sums.converted(stock.to(device))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        ours(xs, index)
    pairs = len(index[1].unique())
    assert [each for each in shapes if each[-2:] == (pairs, 8)] == [(2, pairs, 8)]  # the sums
    sums.check(ours, stock, (xs, index))


def test_gats_scores_are_made_again_where_that_is_cheap(sums, device, monkeypatch):
    stock, (xs, index), kept = disturbed(CONVS["gat"]()).double().to(device), graph(device), {}
    for most in 0, 1 << 30:
        monkeypatch.setattr(tuning, "MOST_REPEATED_BYTES", {"cpu": most, "gpu": most})
        ours, own = sums.converted(stock), kept.setdefault(most, [])
        with torch.autograd.graph.saved_tensors_hooks(own.append, lambda x: x):
            ours(xs, index)
        sums.check(ours, stock, (xs, index))
    assert len(kept[1 << 30]) == len(kept[0]) - 2  # the sources' and the targets'


def test_terms_of_one_layout_may_differ_in_width(sums, device, force):
    force((True, False, False))
    for widths in {"a": 8, "b": 8, "c": 8}, {"a": 3, "b": 5, "c": 6}:
        convs = {key: CONVS["gat"]((widths[key[0]], widths[key[2]])) for key in sums.EDGE_TYPES}
        stock = disturbed(pyg.HeteroConv(convs)).double().to(device)
        sums.check(sums.converted(stock), stock, sums.batch(device, widths=widths))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((50_000, 50_000, 5_000, 50_000), (True, False, True)),  # a sampled batch
        ((50_000, 50_000, 2_000, 2_000), (False, True, True)),  # few edges, one for each target
        ((5_000, 5_000, 5_000, 500_000), (False, False, False)),  # a full graph
        ((20, 20, 2, 20), (False, False, False)),  # too small for further steps
    ],
)
@pytest.mark.parametrize("costs", ["cpu", "gpu"])
def test_only_the_rows_that_are_used_are_projected(monkeypatch, costs, counts, expected):
    for table in tuning.GATHER_COST, tuning.LEAST_SAVING:
        monkeypatch.setitem(table, "cpu", table[costs])
    sources, targets, pairs, edges = counts
    conv = opsdispatch.nn.GATConv(128, 32, heads=4, **NO_LOOPS)
    xs = torch.empty(sources, 128), torch.empty(targets, 128)
    term = opsdispatch.nn.gat_conv._read(conv, xs, torch.zeros(2, 0, dtype=torch.int64))
    method = orders.cheaper_method(term, pairs, edges, False)
    assert (method.form.is_shared, method.copies_sources, method.copies_targets) == expected


@each_conv
def test_nothing_of_edges_by_features_is_kept(sums, conv):
    ours, (xs, index), sizes = (
        sums.converted(conv(dropout=0.2).double()),
        graph("cpu", edges=999),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        ours(xs, index)
    assert max(sizes) == 999


def test_layer_is_cut_into_turns(sums, device, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_TURN_BYTES", {"cpu": 0, "gpu": 0})
    stock = disturbed(sums.model("HeteroConv", CONVS["transformer"], "mean")).to(device)
    ours, batch = sums.converted(stock), sums.batch(device)
    with torch.no_grad():
        assert sum(each.op == "typed_attention" for each in explain(ours, *batch)) > 2
        assert_close(ours(*batch), stock(*batch))
    sums.check(ours, stock, batch)
