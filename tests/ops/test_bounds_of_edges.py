"""Edges that are out of range, and what the edge functions promise on a GPU."""

import pytest
import torch
from torch.testing import assert_close

from opsdispatch import Edges, Segments, edge_dot, edge_sum

GOOD = [[0, 1, 2, 1], [0, 0, 1, 2]]
BAD_SOURCE = [[0, 7, 2, 1], [0, 0, 1, 2]]
BAD_TARGET = [[0, 1, 2, 1], [0, -1, 1, 2]]

as_given = pytest.mark.parametrize("planned", [False, True], ids=["index", "Edges"])


def features(device):
    return torch.tensor([[1.0], [10], [100]], device=device, requires_grad=True)


def given(index, device, planned, size=(3, 3)):
    index = torch.tensor(index, device=device)
    return Edges(index, size) if planned else index


def report(device):
    """Has a GPU's fault raise or warn now."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        Segments.from_sizes([1])


@pytest.mark.parametrize("mode", ["raise", "strict"])
@pytest.mark.parametrize(
    ("index", "message"),
    [
        (BAD_SOURCE, r"edge_index\[0\]\[1\] is 7, .* less than 3"),
        (BAD_TARGET, r"edge_index\[1\]\[1\] is -1, .* less than 3"),
        ([[0, 2**32], [0, 0]], rf"edge_index\[0\]\[1\] is {2**32},"),
    ],
)
def test_raises_at_the_call(device, monkeypatch, mode, index, message):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", mode)
    x, index = features(device), torch.tensor(index, device=device if mode == "strict" else "cpu")
    for call, args in (edge_sum, (x, index)), (edge_dot, (x, x, index)), (Edges, (index, (3, 3))):
        with pytest.raises(ValueError, match=f"{call.__name__}: {message}"):
            call(*args)
    assert edge_sum(x, GOOD).tolist() == [[11], [100], [10]]


CALLS = {
    "sum": lambda x, w, edges: edge_sum(x, edges),
    "mean": lambda x, w, edges: edge_sum(x, edges, reduce="mean"),
    "weighted": lambda x, w, edges: edge_sum(x, edges, w),
    "dot": lambda x, w, edges: edge_dot(x, x, edges) * w,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("how", ["index", "Edges", "compiled", "traced"])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("index", [BAD_SOURCE, BAD_TARGET], ids=["source", "target"])
def test_warns_and_leaves_the_affected_edges_out(
    device, monkeypatch, poisoned_allocations, how, name, index
):
    x, w, call = features(device), torch.arange(1.0, 5, device=device).requires_grad_(), CALLS[name]
    if how == "traced":
        call = torch.jit.trace(call, (x, w, given(GOOD, device, False)))
    elif how == "compiled":
        torch.compiler.reset()
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
        call(x, w, given(GOOD, device, False))  # the mode is read when it runs
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    with pytest.warns(RuntimeWarning, match=r"edge_index\[[01]\]\[1\] is (7|-1)"):
        out = call(x, w, given(index, device, how == "Edges"))
        report(device)
    # A bad source takes its target's whole sum with it.
    kept = [2, 3] if index is BAD_SOURCE and name != "dot" else [0, 2, 3]
    expected = CALLS[name](x, w[kept], torch.tensor(GOOD, device=device)[:, kept])
    if name == "dot":
        expected = torch.cat([expected[:1], expected.new_zeros(1), expected[1:]])
    assert_close(out, expected)
    options = {"materialize_grads": True}
    assert_close(*(torch.autograd.grad(each.sum(), (x, w), **options) for each in (out, expected)))


@as_given
@pytest.mark.parametrize("size", [(0, 0), (0, 2), (2, 0)])
def test_edges_between_no_nodes(device, monkeypatch, poisoned_allocations, planned, size):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    x, y, w = (torch.ones(n, 4, device=device, requires_grad=True) for n in (*size, 1))
    with pytest.warns(RuntimeWarning, match="less than 0"):
        edges = given([[0], [0]], device, planned, size)
        sums = edge_sum(x, edges, w[:, 0], reduce="mean", num_targets=size[1])
        dots = edge_dot(x, y, edges)
        report(device)
    grads = torch.autograd.grad(sums.sum() + dots.sum(), (x, y, w))
    assert_close((sums, dots), (torch.zeros_like(y), dots.new_zeros(1)))
    assert_close(grads, [torch.zeros_like(each) for each in (x, y, w)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_gpu_gives_nan_and_a_later_call_raises(cuda, name):
    x, w = features(cuda), torch.ones(4, device=cuda)
    out = CALLS[name](x, w, given(BAD_SOURCE, cuda, False))
    assert out.isnan().flatten().tolist() == ([0, 1, 0, 0] if name == "dot" else [1, 0, 0])
    with pytest.raises(ValueError, match=r"edge_index\[0\]\[1\] is 7.*test_bounds_of_edges.py:\d+"):
        report(cuda)


@pytest.mark.gpu
def test_plan_with_a_bad_source_goes_on_giving_nan(cuda):
    edges = given(BAD_SOURCE, cuda, True)
    with pytest.raises(ValueError, match=r"Edges: edge_index\[0\]\[1\] is 7"):
        report(cuda)
    assert edge_sum(features(cuda), edges).nan_to_num(-1).tolist() == [[-1], [100], [10]]


def step(x, w, edges):
    outs = [call(x, w, edges) for call in CALLS.values()]
    grads = torch.autograd.grad(sum(out.square().sum() for out in outs), (x, w))
    return [*(out.detach() for out in outs), *grads]


def leaves(device):
    return features(device), torch.ones(4, device=device, requires_grad=True)


@pytest.mark.gpu
def test_calls_do_not_wait_for_the_gpu(cuda):
    args, index = leaves(cuda), given(GOOD, cuda, False)

    def steps():
        plans = index, GOOD, Edges(index, (3, 3)), Edges(GOOD, (3, 3))
        return [step(*args, edges) for edges in plans]

    steps()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, [step(*leaves("cpu"), GOOD)] * 4, check_device=False)


@pytest.mark.gpu
@as_given
def test_graph_replays_with_refilled_edges(cuda, planned):
    args, index, graph = leaves(cuda), given(GOOD, cuda, False), torch.cuda.CUDAGraph()
    step(*leaves(cuda), given(GOOD, cuda, planned))
    with torch.cuda.graph(graph):
        edges = Edges(index, (3, 3)) if planned else index
        found = step(*args, edges)
    for values in GOOD, [[2, 2, 0, 0], [1, 0, 1, 1]], GOOD:
        index.copy_(torch.tensor(values))
        graph.replay()
        expected = step(*leaves("cpu"), values)
        assert_close(found, expected, check_device=False)
        assert_close(step(*leaves(cuda), edges), expected, check_device=False)
    index.copy_(torch.tensor(BAD_SOURCE))
    graph.replay()
    assert found[0].isnan().flatten().tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match=r"edge_index\[0\]\[1\] is 7"):
        report(cuda)


@pytest.mark.gpu
def test_plan_keeps_no_view_that_a_capture_made(cuda):
    args, edges, graph = leaves(cuda), given(GOOD, cuda, True), torch.cuda.CUDAGraph()
    step(*leaves(cuda), given(GOOD, cuda, True))
    with torch.cuda.graph(graph):
        found = step(*args, edges)
    expected = step(*leaves("cpu"), GOOD)
    assert_close(step(*leaves(cuda), edges), expected, check_device=False)  # before any replay
    graph.replay()
    assert_close(found, expected, check_device=False)
