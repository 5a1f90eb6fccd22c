"""The convolutions in a CUDA graph, where buffers have spare room and nothing waits."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from opsdispatch import accelerate
from opsdispatch.nn.fusion import loops, small
from opsdispatch.plans import bounds
from opsdispatch.plans import graph as graph_plans

NODES, RELATIONS, EDGES = 16, 4, 48
EDGE_TYPES = [("a", "to", "a"), ("a", "to", "b"), ("b", "to", "a")]
OPTIONS = {
    "mean": {},
    "sum": {"aggr": "sum"},
    "bases": {"num_bases": 2},
    "blocks": {"num_blocks": 2},
    "weighted": {},
    "weighted sum of blocks": {"aggr": "sum", "num_blocks": 2},
    "featureless": {},
    "featureless sum": {"aggr": "sum"},
    "featureless weighted sum": {"aggr": "sum"},
    "fast featureless sum": {"aggr": "sum"},
}
METADATA = ["a", "b"], EDGE_TYPES
BY_TYPE = {
    "hgt": lambda: pyg.HGTConv(16, 16, METADATA, 2),
    "hgt with some edge types": lambda: pyg.HGTConv(16, 16, METADATA, 2),
    "han": lambda: pyg.HANConv(16, 16, METADATA, 2),
    "gat and its kin": lambda: pyg.HeteroConv(
        {
            EDGE_TYPES[0]: pyg.GATConv(16, 8, 2),
            EDGE_TYPES[1]: pyg.TransformerConv(16, 8, 2),
            EDGE_TYPES[2]: pyg.GATv2Conv(16, 8, 2, add_self_loops=False),
        }
    ),
}
GROUPINGS = {"rgat": "across-relation", "rgat within relations": "within-relation"}
KINDS = [*OPTIONS, *BY_TYPE, *GROUPINGS]
every_kind = pytest.mark.parametrize("kind", KINDS)


class Relational(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        conv, options = pyg.FastRGCNConv if "fast" in kind else pyg.RGCNConv, OPTIONS.get(kind)
        if kind in GROUPINGS:
            conv, options = pyg.RGATConv, {"attention_mechanism": GROUPINGS[kind]}
        self.convs = torch.nn.ModuleList(conv(16, 16, RELATIONS, **options) for _ in range(2))

    def forward(self, x, edge_index, edge_type, *edge_weight):
        for conv in self.convs:
            if edge_weight and type(conv) is pyg.RGCNConv:
                x = weighted(conv, x, edge_index, edge_type, *edge_weight).tanh()
            else:
                x = conv(x, edge_index, edge_type, *edge_weight).tanh()
        return x


def weighted(conv, x, edge_index, edge_type, edge_weight):
    """PyG's layer takes no edge weights, so each edge gets a source of its own."""
    x = torch.eye(NODES).to(edge_weight) if x is None else x
    messages = x[edge_index[0]] * edge_weight[:, None]
    own = torch.arange(len(messages), device=x.device)
    return conv((messages, x), torch.stack([own, edge_index[1]]), edge_type)


class Attention(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.convs = torch.nn.ModuleList(BY_TYPE[kind]() for _ in range(2))

    def forward(self, x_dict, edge_index_dict):
        for conv in self.convs:
            x_dict = conv(x_dict, edge_index_dict)
        return x_dict


def models(kind, device):
    theirs = (Attention(kind) if kind in BY_TYPE else Relational(kind)).double().to(device)
    return accelerate(copy.deepcopy(theirs)), theirs


def inputs(kind, device, spread=5):
    """The edges join the first `spread` nodes, which sets the number of pairs."""

    def values(*shape):
        return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()

    def edges():
        return torch.randint(spread, (2, EDGES)).to(device)

    if kind in BY_TYPE:
        edge_types = EDGE_TYPES[1:] if "some" in kind else EDGE_TYPES
        return {key: values(NODES, 16) for key in "ab"}, {key: edges() for key in edge_types}
    x = None if "featureless" in kind else values(NODES, 16)
    edge_type = torch.randint(min(spread, RELATIONS), (EDGES,)).to(device)
    return x, edges(), edge_type, *[values(EDGES)] * ("weighted" in kind)


def step(model, given, order=1):
    """The outputs and the derivatives. It does nothing that a capture refuses."""
    leaves = [each for each in tree_leaves(given) if getattr(each, "requires_grad", False)]
    leaves += model.parameters()
    outs = found = tree_leaves(model(*given))
    for remaining in reversed(range(order)):
        loss = sum(each.sin().sum() for each in found if each is not None)
        found = torch.autograd.grad(loss, leaves, create_graph=remaining > 0, allow_unused=True)
    return [each.detach() for each in outs], found


def spoil_an_edge(given):
    """Returns the same graph without it."""
    x, edges, *by_edge = given
    if isinstance(edges, dict):
        last = edges[EDGE_TYPES[-1]]
        last[1, -1] = NODES
        return x, {**edges, EDGE_TYPES[-1]: last[:, :-1]}
    edges[1, -1] = NODES
    return x, edges[:, :-1], *(each[:-1] for each in by_edge)


def expected_without_an_edge(theirs, good, order=1):
    outs, grads = step(theirs, good, order)
    padded = [
        torch.cat([grad, grad.new_zeros(1)]) if getattr(grad, "shape", ()) == (EDGES - 1,) else grad
        for grad in grads
    ]
    return outs, padded


BAD_EDGE = rf"Conv: .*edge_index\[1\]\[{EDGES - 1}\] is {NODES}, but"


@pytest.fixture
def as_if_captured(monkeypatch, poisoned_allocations):
    """Takes the route of a capture without one. The test fails unless that route ran."""
    plans, find = [], graph_plans.current_plan

    def listen(*args):
        plans.append(find(*args))
        return plans[-1]

    for module in graph_plans, loops, small:
        monkeypatch.setattr(module, "is_capturing", lambda tensor: True)
    monkeypatch.setattr(graph_plans, "current_plan", listen)
    yield
    assert plans and all(plan.counts is not None for plan in plans)


@every_kind
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.usefixtures("as_if_captured")
def test_spare_room_is_never_read(device, kind, order):
    ours, theirs = models(kind, device)
    for spread in 1, 5, NODES:
        given = inputs(kind, device, spread)
        assert_close(step(ours, given, order), step(theirs, given, order))


@pytest.mark.parametrize("any_device", [torch.device("cpu")], ids=["cpu"])
@every_kind
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.usefixtures("as_if_captured")
def test_warn_leaves_a_bad_edge_out_of_bounded_buffers(device, monkeypatch, kind, order):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    (ours, theirs), given = models(kind, device), inputs(kind, device)
    expected = expected_without_an_edge(theirs, spoil_an_edge(given), order)
    with pytest.warns(RuntimeWarning) as caught:
        assert_close(step(ours, given, order), expected)
    assert all("such edges are left out" in str(each.message) for each in caught)


@every_kind
@pytest.mark.usefixtures("as_if_captured")
def test_a_bad_edge_whose_error_comes_later_gives_nan(monkeypatch, kind):
    errors = []
    monkeypatch.setattr(bounds, "_complain", lambda message, *_: errors.append(message))
    ours, given = models(kind, "cpu")[0], inputs(kind, "cpu")
    spoil_an_edge(given)
    assert all(out.isnan().all() for out in step(ours, given)[0])
    assert errors and all(f"edge_index[1][{EDGES - 1}] is {NODES}" in each for each in errors)


@pytest.mark.parametrize("any_device", [torch.device("cpu")], ids=["cpu"])
@pytest.mark.usefixtures("as_if_captured")
def test_a_bad_edge_leaves_no_mark_on_the_softmax(device, monkeypatch):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    ours, theirs = (model.convs[0] for model in models("hgt", device))
    for _ in range(8):
        x_dict, edges = inputs("hgt", device, NODES)
        given = {key: 1000 * x for key, x in x_dict.items()}, edges
        expected = theirs(*spoil_an_edge(given))
        with pytest.warns(RuntimeWarning, match=BAD_EDGE):
            assert_close(ours(*given), expected)


def capture(model, given):
    """A CUDA graph of a training step, and the tensors that its replays fill."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, given)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step(model, given)
    return graph, results


@torch.no_grad()
def refill(given, fresh):
    tree_map(lambda old, new: old if old is None else old.copy_(new), given, fresh)


@pytest.mark.gpu
@every_kind
def test_a_replay_follows_refilled_edges(cuda, kind):
    if "some" in kind and torch.__version__ < "2.11":
        pytest.skip("needs a copy from the host during a capture")
    (ours, theirs), given = models(kind, cuda), inputs(kind, cuda)
    graph, results = capture(ours, given)
    for spread in 5, NODES, 2:  # about as many pairs as at the capture, then more, then fewer
        fresh = inputs(kind, cuda, spread)
        refill(given, fresh)
        graph.replay()
        assert_close(results, step(theirs, fresh))
    assert_close(tree_leaves(ours(*given)), results[0])  # the warm-up's plan is stale by now


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mean", "weighted sum of blocks", "featureless", "hgt"])
def test_a_bad_edge_in_a_replay_gives_nan_and_a_later_error(cuda, kind):
    (ours, theirs), given, good = models(kind, cuda), inputs(kind, cuda), inputs(kind, cuda)
    graph, results = capture(ours, given)
    spoil_an_edge(given)
    graph.replay()
    assert all(out.isnan().all() for out in results[0])
    with pytest.raises(ValueError, match=BAD_EDGE):
        ours(*good)
    refill(given, good)
    graph.replay()
    assert_close(results, step(theirs, good))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["weighted sum of blocks", "featureless sum", "hgt"])
def test_warn_leaves_a_bad_edge_out_of_a_replay(cuda, monkeypatch, kind):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    (ours, theirs), given = models(kind, cuda), inputs(kind, cuda)
    graph, results = capture(ours, given)
    good = tree_map(lambda it: it if it is None else it.clone(), spoil_an_edge(given))
    graph.replay()
    assert_close(results, expected_without_an_edge(theirs, good))
    with pytest.warns(RuntimeWarning, match=BAD_EDGE):
        ours(*good)


@pytest.mark.gpu
def test_the_first_capture_of_a_process(run_python):
    run_python(
        """
        import torch
        from opsdispatch.nn import RGCNConv

        conv = RGCNConv(16, 16, 4).double().cuda()
        x = torch.randn(16, 16, dtype=torch.float64, device="cuda")
        edges = torch.randint(16, (2, 48), device="cuda"), torch.randint(4, (48,), device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad():
            expected = conv(x, *edges)
            with torch.cuda.graph(graph):
                out = conv(x, *edges)
        graph.replay()
        torch.testing.assert_close(out, expected)
        """
    )
