"""Attention's edge tensors: bad indices, reused plans and `EdgeIndex`."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric import EdgeIndex

from tests.nn.sums.attention.convs import CONVS, edge_features, graph


@pytest.mark.parametrize("loops", [False, True])
def test_bad_index(sums, monkeypatch, poisoned_allocations, loops):
    stock, ((x, _), index) = CONVS["gat"](edge_dim=3, add_self_loops=loops).double(), graph("cpu")
    ours, more = sums.converted(stock), edge_features({"edge_dim": 3}, index)
    index[:, 0] = 99
    with pytest.raises(ValueError, match=r"GATConv.*edge_index\[[01]\].* 99"):
        ours(x, index, **more)
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    with pytest.warns(RuntimeWarning):
        got, _ = sums.step(ours, (x, index), **more)
    good = more["edge_attr"][1:].detach().requires_grad_()
    expected, _ = sums.step(stock, (x, index[:, 1:]), edge_attr=good)
    expected["inputs"][1] = torch.cat([torch.zeros_like(good[:1]), good.grad])
    assert_close(got, expected)


@pytest.mark.parametrize("conv", [pyg.GATConv, pyg.GCNConv])
def test_plan_with_loops_is_reused_but_never_stale(sums, monkeypatch, conv):
    from opsdispatch.plans import graph as plans

    built, sort = [], plans.sort_into_pairs
    monkeypatch.setattr(plans, "sort_into_pairs", lambda *args: built.append(1) or sort(*args))
    stock, ((x, _), index) = sums.Stack(conv(8, 8), conv(8, 8)).double(), graph("cpu")
    ours = sums.converted(stock)
    sums.check(ours, stock, (x, index))
    assert len(built) == 1
    index.numpy()[:] = index.flip(0).numpy().copy()
    sums.check(ours, stock, (x, index))
    assert len(built) == 2


@pytest.mark.parametrize("conv", [pyg.GATConv, pyg.GCNConv])
def test_a_bad_index_is_named_by_its_place_before_loops_were_removed(sums, conv):
    with pytest.raises(ValueError, match=r"edge_index\[0\]\[3\] is 9"):
        sums.converted(conv(3, 2))(torch.ones(4, 3), torch.tensor([[0, 1, 2, 9], [0, 1, 0, 0]]))


def test_loops_with_an_edge_index_object(sums):
    stock, ((x, _), index) = pyg.GATConv((8, 8), 4).double(), graph("cpu", targets=4)
    ours = sums.converted(stock)
    for edges, size in (EdgeIndex(index, sparse_size=(7, 4)), None), (EdgeIndex(index), (7, 4)):
        assert_close(ours((x, None), edges, size=size), stock((x, None), edges, size=size))
    got, expected = (m(x, EdgeIndex(index), return_attention_weights=True) for m in (ours, stock))
    assert type(got[1][0]) is type(expected[1][0]) is EdgeIndex
    assert_close((got[0], got[1][1]), (expected[0], expected[1][1]))
