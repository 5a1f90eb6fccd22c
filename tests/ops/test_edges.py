"""`Edges`, `edge_sum` and `edge_dot` in eager code, against the plain formulas in float64."""

import copy
import gc
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

from opsdispatch import BackendError, Edges, edge_dot, edge_sum, explain
from opsdispatch.plans import edges as edge_plans

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}

as_given = pytest.mark.parametrize("planned", [False, True], ids=["index", "Edges"])
reductions = pytest.mark.parametrize("reduce", ["sum", "mean"])


def plain_sum(x, index, weight, reduce, targets):
    terms = x[index[0]]
    if weight is not None:
        terms = terms * weight.view(*weight.shape, *[1] * (x.dim() - weight.dim()))
    out = x.new_zeros(targets, *x.shape[1:]).index_add(0, index[1], terms)
    degrees = index[1].bincount(minlength=targets).clamp(min=1).view(-1, *[1] * (x.dim() - 1))
    return out / degrees if reduce == "mean" else out


def plain_dot(sources, targets, index):
    return (sources[index[0]] * targets[index[1]]).sum(-1)


def compare(ours, plain, *leaves):
    """The values and gradients, to the rounding of the first leaf's dtype."""
    wide = [each.detach().cpu().double().requires_grad_() for each in leaves]
    out, expected = ours(*leaves), plain(*wide)
    assert (out.dtype, out.device) == (leaves[0].dtype, leaves[0].device)
    grad = torch.randn_like(out)
    found = out, *torch.autograd.grad(out, leaves, grad)
    right = expected, *torch.autograd.grad(expected, wide, grad.cpu().double())
    tolerance = TOLERANCES[out.dtype]
    assert_close([each.cpu().double() for each in found], right, rtol=tolerance, atol=4 * tolerance)


def draw_graph(data, device):
    size = data.draw(st.tuples(st.integers(0, 9), st.integers(0, 9)), label="size")
    count = data.draw(st.sampled_from([0, 1, 7, 40]), label="edges") * all(size)
    index = torch.stack([torch.randint(max(nodes, 1), (count,)) for nodes in size])
    edges = index.to(device)
    return size, index, Edges(edges, size) if data.draw(st.booleans(), label="planned") else edges


@pytest.fixture
def graph():
    """Three sources and four targets, of which the third has no edges, and a repeated edge."""

    def make(device="cpu", planned=False):
        index = torch.tensor([[2, 0, 1, 2, 2], [3, 1, 0, 1, 3]], device=device)
        return SimpleNamespace(
            index=index,
            edges=Edges(index, (3, 4)) if planned else index,
            x=torch.tensor([[1.0], [10], [100]], device=device, requires_grad=True),
            y=torch.tensor([[1.0], [2], [3], [4]], device=device, requires_grad=True),
            sums=[[10], [101], [0], [200]],
            dots=[400, 2, 10, 200, 400],
        )

    return make


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@settings(max_examples=60)
@given(data=st.data())
def test_sum_equals_the_formula(device, draw_leaf, poisoned_allocations, dtype, data):
    size, index, edges = draw_graph(data, device)
    row = data.draw(st.sampled_from([(), (0,), (5,), (3, 8), (0, 2), (2, 0), (2, 1, 3)]))
    shapes = [None, (), *[row[:1]] * (len(row) == 2)]
    heads, reduce = data.draw(st.sampled_from(shapes)), data.draw(st.sampled_from(["sum", "mean"]))
    leaves = [draw_leaf(data, (size[0], *row), dtype, device)]
    if heads is not None:
        kind = data.draw(st.sampled_from([dtype, torch.promote_types(dtype, torch.float32)]))
        leaves.append(draw_leaf(data, (index.shape[1], *heads), kind, device))
    compare(
        lambda x, w=None: edge_sum(x, edges, w, reduce=reduce, num_targets=size[1]),
        lambda x, w=None: plain_sum(x, index, w, reduce, size[1]),
        *leaves,
    )


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@settings(max_examples=40)
@given(data=st.data())
def test_dot_equals_the_formula(device, draw_leaf, poisoned_allocations, dtype, data):
    size, index, edges = draw_graph(data, device)
    row = data.draw(st.sampled_from([(0,), (1,), (5,), (3, 8), (0, 2), (2, 0)]))
    leaves = [draw_leaf(data, (nodes, *row), dtype, device) for nodes in size]
    compare(lambda *ends: edge_dot(*ends, edges), lambda *ends: plain_dot(*ends, index), *leaves)


@as_given
@pytest.mark.parametrize(
    "form",
    [
        *(lambda i, d=dtype: i.to(d) for dtype in (torch.int32, torch.uint8, torch.uint64)),
        lambda index: index.cpu(),
        lambda index: index.tolist(),
        lambda index: index.cpu().numpy(),
        lambda index: index.T.contiguous().T,
        lambda index: index.repeat_interleave(2, 1)[:, 1::2],
        lambda index: torch._neg_view(-index),
        EdgeIndex,
    ],
)
def test_edges_in_any_form(device, graph, form, planned):
    g = graph(device)
    edges = Edges(form(g.index), (3, 4)) if planned else form(g.index)
    sums, dots = edge_sum(g.x, edges, num_targets=4), edge_dot(g.x, g.y, edges)
    assert (sums.tolist(), dots.tolist()) == (g.sums, g.dots)
    assert type(sums) is type(dots) is torch.Tensor
    assert torch.autograd.grad(sums.sum() + dots.sum(), g.x)[0].tolist() == [[3], [2], [13]]


def test_an_index_has_as_many_targets_as_sources_unless_told(device):
    x = torch.tensor([1.0, 10, 100], device=device)
    assert edge_sum(x, [[2], [0]]).tolist() == [100, 0, 0]
    assert edge_sum(x, [[], []]).tolist() == [0, 0, 0]
    assert edge_sum(x, Edges([[2], [0]], (3, 2))).tolist() == [100, 0]


@as_given
def test_half_precision_hub_neither_overflows_nor_stalls(device, planned):
    sources = torch.arange(70_000, device=device)
    x = (sources % 2 * 6).half()[:, None].requires_grad_()
    index = torch.stack([sources, torch.zeros_like(sources)])
    out = edge_sum(x, Edges(index, (70_000, 1)) if planned else index, reduce="mean", num_targets=1)
    assert out.tolist() == [[3]]
    out.backward(torch.full_like(out, 35_000))
    assert_close(x.grad, torch.full_like(x, 0.5))


@as_given
@reductions
def test_nan_reaches_only_its_own_targets(device, graph, planned, reduce):
    g = graph(device, planned)
    x = g.x.detach().index_fill(0, g.index[0, 1], torch.nan)
    assert edge_sum(x, g.edges, reduce=reduce, num_targets=4).isnan().tolist() == [
        [0],
        [1],
        [0],
        [0],
    ]
    assert edge_dot(x, g.y, g.edges).isnan().tolist() == [0, 1, 0, 0, 0]


@as_given
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", ["sum", "mean", "weighted", "heads", "dot"])
def test_all_derivatives(any_device, graph, planned, dtype, name):
    g = graph(any_device, planned)
    reduce = "sum" if name in ("sum", "weighted") else "mean"
    shapes = {"weighted": [(5,)], "heads": [(5, 2)], "dot": [(4, 2, 3)]}.get(name, [])
    leaves = [
        torch.randn(shape, dtype=dtype, device=any_device, requires_grad=True)
        for shape in [(3, 2, 3), *shapes]
    ]

    def call(x, other=None):
        if name == "dot":
            return edge_dot(x, other, g.edges)
        return edge_sum(x, g.edges, other, reduce=reduce, num_targets=4)

    x, other = [*leaves, None][:2]
    if name == "dot":
        assert_close(call(x, other), plain_dot(x, other, g.index))
    else:
        assert_close(call(x, other), plain_sum(x, g.index, other, reduce, 4))
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(call, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call, leaves, check_fwd_over_rev=True, **options)


@as_given
def test_autocast(device, graph, planned):
    g, half = graph(device, planned), torch.bfloat16
    with torch.autocast(device.type, half):
        dots = edge_dot(g.x, g.y.to(half), g.edges)
        sums = edge_sum(g.x, g.edges, torch.ones_like(dots), num_targets=4)
        means = edge_sum(g.x.to(half), g.edges, reduce="mean", num_targets=4)
    assert (dots.dtype, sums.dtype, means.dtype) == (half, torch.float32, half)
    assert (dots.tolist(), sums.tolist()) == (g.dots, g.sums)
    assert means.tolist() == [[10], [50.5], [0], [100]]
    (dots.sum() + sums.sum()).backward()
    assert g.x.grad.tolist() == [[3], [2], [13]]


@as_given
def test_outputs_may_be_changed_in_place(device, graph, planned):
    g = graph(device, planned)
    sums, dots = edge_sum(g.x, g.edges, num_targets=4), edge_dot(g.x, g.y, g.edges)
    (sums.mul_(2).sum() + dots.mul_(2).sum()).backward()
    assert g.x.grad.tolist() == [[6], [4], [26]]


@as_given
def test_same_bits_on_every_run(device, planned):
    index, x = torch.randint(50, (2, 5000), device=device), torch.randn(50, 24, device=device)

    def run():
        edges, leaf = Edges(index, (50, 50)) if planned else index, x.clone().requires_grad_()
        out = edge_sum(leaf, edges, edge_dot(leaf, leaf, edges), reduce="mean")
        return out, *torch.autograd.grad(out, leaf, x)

    assert_close(run(), run(), rtol=0, atol=0)


@as_given
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, graph, planned, reentrant):
    g = graph(device, planned)

    def layer(x, y, edges):
        return edge_sum(x, edges, edge_dot(x, y, edges), num_targets=4) * edge_sum(
            x, edges, reduce="mean", num_targets=4
        )

    checkpoint(layer, g.x, g.y, g.edges, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(layer(g.x, g.y, g.index).sum(), (g.x, g.y))
    assert_close((g.x.grad, g.y.grad), expected)


def test_checkpoint_survives_learning_that_the_edges_are_good(graph):
    """From a GPU, their count may arrive between the forward and the backward pass."""
    g = graph(planned=True)
    g.edges._kept = count = torch.tensor(-1)

    def layer(x):
        return edge_sum(x, g.edges).sum() + edge_dot(x, g.y, g.edges).sum()

    loss = checkpoint(layer, g.x, use_reentrant=False)
    count.fill_(5)
    assert torch.autograd.grad(loss, g.x)[0].tolist() == [[3], [2], [13]]


@reductions
@pytest.mark.parametrize("kind", ["built", "moved", "unpickled", "mapped"])
def test_a_plan_from_inference_mode_serves_training(device, graph, reduce, kind):
    g = graph(device)

    def loss(edges):
        weight = edge_dot(g.x, g.y, edges)
        return sum(edge_sum(g.x, edges, w, reduce=reduce, num_targets=4) for w in (None, weight))

    with torch.inference_mode():
        edges = {
            "built": lambda: Edges(g.index.clone(), (3, 4)),
            "moved": lambda: Edges(g.index.tolist(), (3, 4)).to(device),
            "unpickled": lambda: pickle.loads(pickle.dumps(Edges(g.index, (3, 4)))),
            "mapped": lambda: tree_map(torch.clone, Edges(g.index, (3, 4))),
        }[kind]()
        assert not loss(edges).requires_grad
    assert_close(*(torch.autograd.grad(loss(e).sum(), (g.x, g.y)) for e in (edges, g.index)))


@as_given
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_meta_tensors_give_shapes(graph, planned, where):
    edges = graph(where, planned).edges
    x, y = (torch.empty(nodes, 2, 6, device="meta", requires_grad=True) for nodes in (3, 4))
    dots = edge_dot(x, y, edges)
    outs = [edge_sum(x, edges, w, reduce="mean", num_targets=4) for w in (None, dots)]
    assert [each.shape for each in (dots, *outs)] == [(5, 2), (4, 2, 6), (4, 2, 6)]
    grads = torch.autograd.grad(sum(outs).sum(), (x, y))
    assert [(each.shape, each.is_meta) for each in grads] == [(x.shape, True), (y.shape, True)]


@as_given
def test_backend_governs_both_passes(any_device, graph, planned):
    g = graph(any_device, planned)

    def step(backend):
        weight = edge_dot(g.x, g.y, g.edges, backend=backend)
        outs = (edge_sum(g.x, g.edges, w, num_targets=4, backend=backend) for w in (None, weight))
        sum(outs).sum().backward()

    assert [entry.backend for entry in explain(step, "reference")] == ["reference"] * 8
    with pytest.raises(BackendError, match="unknown backend 'abacus'"):
        step("abacus")


def test_default_device_and_dtype_do_not_matter(device, graph):
    g = graph(device)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            edges = Edges(g.index.tolist(), (3, 4))
            out = edge_sum(g.x, edges, edge_dot(g.x, g.y, edges), reduce="mean")
            out.sum().backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert (out.dtype, out.tolist()) == (torch.float32, [[100], [10001], [0], [40000]])


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda plan: plan,
        copy.copy,
        copy.deepcopy,
        lambda plan: pickle.loads(pickle.dumps(plan)),
        lambda plan: tree_map(torch.clone, plan),
        lambda plan: tree_map(torch.Tensor.long, plan),
        lambda plan: plan.to("cpu"),
    ],
    ids=["itself", "copy", "deepcopy", "pickle", "pytree", "cast", "to"],
)
def test_plan_and_its_copies_own_their_data(device, graph, duplicate):
    g = graph(device, planned=True)
    edges = duplicate(g.edges)
    g.index.fill_(99)
    assert (edge_sum(g.x, edges).tolist(), edge_dot(g.x, g.y, edges).tolist()) == (g.sums, g.dots)
    assert "size=(3, 4)" in repr(edges)


@pytest.fixture
def sorts(monkeypatch):
    """The number of rows of each view that a plan builds."""
    counts, to_csr = [], edge_plans.to_csr
    monkeypatch.setattr(edge_plans, "to_csr", lambda *a: counts.append(a[1]) or to_csr(*a))
    return counts


def test_transposed_view_is_built_once_and_only_for_a_backward_pass(device, graph, sorts):
    g = graph(device, planned=True)

    def loss(x, edges):
        weight = edge_dot(x, g.y, edges)
        options = [(w, reduce) for w in (None, weight) for reduce in ("sum", "mean")]
        return sum(edge_sum(x, edges, w, reduce=reduce) for w, reduce in options).sum()

    with torch.no_grad():
        loss(g.x, g.edges)
    loss(g.x.detach(), g.edges).backward()
    assert sorts == [4]
    for _ in range(2):
        loss(g.x, g.edges).backward()
        checkpoint(loss, g.x, g.edges, use_reentrant=False).backward()
    assert sorts == [4, 3]


def test_an_index_is_sorted_only_as_far_as_needed(device, graph, sorts):
    g = graph(device)
    edge_dot(g.x.detach(), g.y.detach(), g.index)
    assert sorts == []
    edge_sum(g.x.detach(), g.index, num_targets=4)
    assert sorts == [4]


def test_plan_is_freed_without_the_garbage_collector(graph):
    g = graph(planned=True)
    edge_sum(g.x, g.edges, reduce="mean").sum().backward()
    view = torch.multiprocessing.reductions.StorageWeakRef(g.edges._sources.untyped_storage())
    gc.disable()
    try:
        del g.edges
        assert view.expired()
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: Edges(g.index, 4), TypeError, r"Edges: size must be \(sources, targets\)"),
        (lambda g: Edges(g.index, (3, 4.0)), TypeError, r"size\[1\] must be an integer"),
        (lambda g: Edges(g.index, (-1, 4)), ValueError, r"size\[0\] must be 0 or more"),
        (lambda g: Edges(g.index.T, (3, 4)), ValueError, r"must be \[2, E\], got \[5, 2\]"),
        (lambda g: Edges(g.index.float(), (3, 4)), TypeError, "must hold integers"),
        (lambda g: Edges(g.index.to_sparse(), (3, 4)), TypeError, "must be a dense tensor"),
        (lambda g: edge_sum(g.x, None), TypeError, "edge_sum: edge_index must be a tensor"),
        (lambda g: edge_sum(g.x, g.index[0]), ValueError, r"must be \[2, E\], got \[5\]"),
        (lambda g: edge_sum(g.x, g.index.to("meta")), ValueError, "on the host or on the device"),
        (lambda g: edge_sum([1.0], g.edges), TypeError, "x must be a tensor, got list"),
        (lambda g: edge_sum(g.x.long(), g.edges), TypeError, "x must be float64"),
        (lambda g: edge_sum(g.x.sum(), g.edges), ValueError, "got a scalar"),
        (lambda g: edge_sum(g.y, g.edges), ValueError, "3 sources, but x has 4 rows"),
        (lambda g: edge_sum(g.x, g.edges, num_targets=5), ValueError, "but num_targets is 5"),
        (lambda g: edge_sum(g.x, g.index, num_targets=-1), ValueError, "num_targets must be 0"),
        (lambda g: edge_sum(g.x, g.edges, reduce="max"), ValueError, "'sum' or 'mean', got 'max'"),
        (lambda g: edge_sum(g.x, g.edges, torch.ones(4)), ValueError, r"weight must be \[5\]"),
        (lambda g: edge_sum(g.x, g.edges, torch.ones(5, 1)), ValueError, r"weight must be \[5\]"),
        (lambda g: edge_sum(g.x[:, None], g.edges, torch.ones(5, 2)), ValueError, r"or \[5, 1\]"),
        (lambda g: edge_sum(g.x, g.edges, torch.ones(5).double()), TypeError, "dtype of x"),
        (lambda g: edge_sum(g.x, g.edges, torch.ones(5).to("meta")), ValueError, "device of x"),
        (lambda g: edge_dot(g.y, g.x, g.edges), ValueError, r"edge_dot: .* size \(3, 4\)"),
        (lambda g: edge_dot(g.x[:, 0], g.y[:, 0], g.edges), ValueError, "sources must be"),
        (lambda g: edge_dot(g.x, g.y[:, None], g.edges), ValueError, "rows of targets"),
        (lambda g: edge_dot(g.x, g.y.double(), g.edges), TypeError, "dtype of sources"),
        (lambda g: edge_dot(g.x, None, g.edges), TypeError, "targets must be a tensor"),
    ],
)
def test_wrong_arguments_are_named(graph, call, error, message):
    with pytest.raises(error, match=message):
        call(graph(planned=True))


@pytest.mark.gpu
def test_a_view_that_one_capture_made_is_not_used_by_another(cuda):
    x = torch.randn(6, 8, dtype=torch.float64, device=cuda)
    index = torch.randint(6, (2, 20), device=cuda)
    expected = edge_sum(x, index, reduce="mean")
    building, unused, using = (torch.cuda.CUDAGraph() for _ in range(3))
    with torch.cuda.graph(building):
        edges = Edges(index, (6, 6))
    with torch.cuda.graph(unused):
        edge_sum(x, edges, reduce="mean")
    with torch.cuda.graph(using):
        out = edge_sum(x, edges, reduce="mean")
    building.replay()
    using.replay()
    assert_close(out, expected)
