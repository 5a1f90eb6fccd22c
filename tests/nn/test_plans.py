"""A graph's plan is reused, never stale, short-lived and safe to build from bad edges."""

import gc
import warnings
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch_geometric import EdgeIndex

from opsdispatch.plans import cache as plan_cache
from opsdispatch.plans import graph as graph_plans

convs = pytest.mark.parametrize("name", ["RGCNConv", "HGTConv"])


@pytest.fixture
def built(monkeypatch):
    """A weak reference into each plan that gets built."""
    plans, build = [], graph_plans.sort_into_pairs

    def listen(*args):
        result = build(*args)
        plans.append(weakref.ref(result[1].by_edge[0]))
        return result

    monkeypatch.setattr(graph_plans, "sort_into_pairs", listen)
    return plans


@convs
def test_layers_and_steps_share_a_plan(device, case, outcome, built, name):
    first, second = case(device), case(device)
    for layer in first.ours, second.ours, first.ours:
        outcome(layer, *first.inputs)
    assert len(built) == 1


def test_unlike_layers_share_it_too(device, twins, graph, built):
    x, edge_index, edge_type = graph(device)
    edge_index = EdgeIndex(edge_index)
    twins("RGCNConv", 16, 32, 4, device=device)[0](None, edge_index, edge_type)
    layer = twins("FastRGCNConv", 16, 16, 4, num_blocks=2, aggr="sum", device=device)[0]
    layer(torch.cat([x, x[:4]]), edge_index, edge_type)
    assert len(built) == 1


def test_the_same_edges_in_another_setting(device, twins, graph, features, assert_same):
    x, *edges = graph(device)
    for relations, options in (4, {}), (4, {"flow": "target_to_source"}), (3, {}):
        layers = twins("RGCNConv", 16, 16, relations, device=device, **options)
        assert_same(*layers, x, *edges)
        assert_same(*layers, features(20, 16, device=device), *edges)


@convs
@pytest.mark.parametrize("way", ["in place", "data", "new data", "numpy"])
def test_a_plan_is_never_stale(device, case, assert_same, name, way):
    c = case(device)
    for tensor in tree_leaves(c.inputs[1:]):
        c.ours(*c.inputs)
        changed = tensor.roll(1)
        changed %= 3
        if way == "in place":
            tensor.copy_(changed)
        elif way == "new data":
            tensor.data = changed.int().long()
        elif way == "numpy" and tensor.is_cpu:
            tensor.numpy()[:] = changed.numpy()
        else:
            tensor.data.copy_(changed)
        assert_same(c.ours, c.theirs, *c.inputs)


@convs
def test_backward_uses_the_graph_that_forward_saw(device, case, outcome, name):
    def call(layer, x, *edges):
        out = layer(x, *edges)
        tree_map(torch.zero_, edges)
        layer(x, *edges)
        return out

    c = case(device)
    expected = outcome(c.theirs, *c.inputs)
    assert_close(outcome(c.ours, *c.inputs, call=call), expected)


@convs
def test_a_plan_goes_with_its_graph(device, case, built, name):
    c = case(device)
    c.ours(*c.inputs)
    assert built[0]() is not None
    del c.inputs
    gc.collect()
    assert built[0]() is None


@pytest.fixture
def limit_cache(monkeypatch):
    """Starts an empty cache of so many bytes."""

    def limit(size):
        monkeypatch.setattr(plan_cache, "_cache", plan_cache._Cache())
        monkeypatch.setattr(plan_cache, "_MAX_BYTES", size)

    return limit


def cycle(layer, graphs, rounds):
    with torch.no_grad():
        for inputs in graphs * rounds:
            layer(*inputs)


@convs
@pytest.mark.parametrize("count", [17, 60])
def test_many_graphs_in_turn_are_planned_once(device, case, built, name, count):
    cycle(case(device).ours, [case(device).inputs for _ in range(count)], 2)
    assert len(built) == count


def test_a_cycle_a_little_over_the_limit_loses_only_some(twins, graph, built, limit_cache):
    layer, graphs = twins("RGCNConv", 16, 16, 4)[0], [graph() for _ in range(22)]
    limit_cache(1 << 30)
    layer(*graphs[0])
    limit_cache(20 * plan_cache._cache.size)
    cycle(layer, graphs, 1)
    built.clear()
    cycle(layer, graphs, 10)
    assert 2 * 10 <= len(built) <= 6 * 10
    assert len(plan_cache._cache.entries) == 20


@pytest.mark.parametrize("edges", [2000, 8000])
def test_the_cache_is_bounded_by_bytes(twins, graph, outcome, limit_cache, edges):
    layer, graphs = twins("RGCNConv", 16, 16, 4)[0], [graph("cpu", edges) for _ in range(40)]
    limit_cache(4 << 20)
    for inputs in graphs:
        outcome(layer, *inputs)
    kept = [entry.plan for entry in plan_cache._cache.entries.values()]
    held = tree_leaves([(copy, vars(plan)) for copy, plan in kept])
    storages = [each.untyped_storage() for each in held if isinstance(each, torch.Tensor)]
    assert 1 << 20 < sum({each.data_ptr(): each.nbytes() for each in storages}.values()) < 4 << 20


def test_a_few_plans_are_kept_however_large(twins, graph, built, limit_cache):
    layer, graphs = twins("RGCNConv", 16, 16, 4)[0], [graph() for _ in range(9)]
    limit_cache(100)
    cycle(layer, graphs[:4], 3)
    assert len(built) == 4
    cycle(layer, graphs, 1)
    assert sum(plan() is not None for plan in built) == 4


def test_dead_graphs_give_their_room_back(twins, graph, limit_cache):
    limit_cache(1 << 20)
    layer, favourite = twins("RGCNConv", 16, 16, 4)[0], graph()
    layer(*favourite)
    before = plan_cache._cache.size, list(plan_cache._cache.entries)
    for _ in range(50):
        layer(*graph())
    assert (plan_cache._cache.size, list(plan_cache._cache.entries)) == before


@pytest.mark.parametrize("mode", ["raise", "strict", "warn"])
@pytest.mark.parametrize(
    ("row", "value"), [(0, 12), (0, -1), (1, 12), (1, 2**32), (2, 4), (2, -1), (2, 2**62)]
)
def test_bad_edges(device, twins, graph, outcome, monkeypatch, mode, row, value):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", mode)
    (x, edge_index, edge_type), (ours, theirs) = graph(device), twins("RGCNConv", 16, 16, 4)
    ours, good = ours.to(device), (x, edge_index[:, :-1], edge_type[:-1])
    expected = outcome(theirs.to(device), *good)
    [*edge_index, edge_type][row][-1] = value
    argument = "edge_type" if row == 2 else rf"edge_index\[{row}\]"
    message = rf"RGCNConv: {argument}\[59\] is {value}, but"
    for _ in range(2):  # a plan that was kept would hide the fault
        if mode == "warn":
            with pytest.warns(RuntimeWarning, match=message):
                assert_close(outcome(ours, x, edge_index, edge_type), expected)
        else:
            with pytest.raises(ValueError, match=message):
                ours(x, edge_index, edge_type)
    assert_close(outcome(ours, *good), expected)


@convs
@pytest.mark.parametrize("count", [3, None], ids=["some", "all"])
def test_warn_leaves_bad_edges_out(device, case, outcome, monkeypatch, name, count):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    c = case(device)
    x, *edges = c.inputs
    good = tree_map(lambda it: it[..., count or it.shape[-1] :], edges)
    tree_map(lambda it: it[..., :count].fill_(99), edges)
    with pytest.warns(RuntimeWarning, match="left out"):
        assert_close(outcome(c.ours, *c.inputs), outcome(c.theirs, x, *good))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("kind", ["plain", "blocks", "weighted", "featureless", "HGTConv"])
def test_no_tensor_of_edges_by_features(
    device, twins, graph, hetero, metadata, features, outcome, kind
):
    edges = 4000
    if kind == "HGTConv":
        layer, inputs = twins(kind, 16, 16, metadata, 2)[0], hetero(device, edges // 4)
    else:
        layer = twins("RGCNConv", 16, 16, 4, num_blocks=2 if kind == "blocks" else None)[0]
        x, *rest = graph(device, edges)
        rest += [features(edges, device=device)] * (kind == "weighted")
        inputs = None if kind == "featureless" else x, *rest
    with Largest() as largest:
        outcome(layer.to(device), *inputs)
    assert edges <= largest.elements <= 2 * edges


@pytest.mark.gpu
@convs
def test_a_training_step_waits_once(cuda, case, outcome, name):
    warm, fresh = case(cuda), case(cuda)
    outcome(warm.ours, *warm.inputs)
    for _ in "builds the plan", "compares the graph":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outcome(warm.ours, *fresh.inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [each for each in caught if "called a synchronizing" in str(each.message)]
        assert len(waits) == 1, [(each.filename, each.lineno) for each in waits]
