"""Converted models under the tools that people train and explain with."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn import GCNConv, GINConv, GraphConv, SAGEConv

from opsdispatch import explain
from opsdispatch.core import prepared, recording
from opsdispatch.nn.fusion import tuning
from opsdispatch.plans import graph as graph_plans


def same(function, ours, stock, **tolerances):
    assert_close(function(ours), function(stock), **tolerances)


def loss_of(out):
    return out["a"].sin().sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, pair, reentrant):
    *models, (xs, edges) = pair

    def gradients(model):
        def block(*values):
            return model(dict(zip(xs, values, strict=True)), edges)["a"]

        with FlopCounterMode(display=False):  # the backward pass repeats it outside the mode
            out = checkpoint(block, *xs.values(), use_reentrant=reentrant)
        out.sin().sum().backward()
        return [each.grad for each in model.parameters()]

    same(gradients, *models)


def test_second_derivatives(device, sums, wrapper):
    stock = sums.model(wrapper, aggr="mean").to(device)
    xs, edges = sums.batch(device)

    def penalty_gradients(model):
        leaves = [*xs.values(), *model.parameters()]
        options = {"allow_unused": True}
        first = torch.autograd.grad(loss_of(model(xs, edges)), leaves, create_graph=True, **options)
        penalty = sum(each.square().sum() for each in first if each is not None)
        return torch.autograd.grad(penalty, leaves, **options)

    same(penalty_gradients, sums.converted(stock), stock)


def test_a_graph_that_is_retained(device, pair):
    *models, batch = pair

    def twice(model):
        out = model(*batch)
        out["a"].sum().backward(retain_graph=True)
        (out["a"].sum() + out["c"].sum()).backward()
        return [each.grad for each in model.parameters()]

    same(twice, *models)


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, 2 * x])),
    "grad of vmap": lambda f, x: torch.func.grad(lambda x: torch.vmap(f)(x).sum())(x[None]),
    "batched grads": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(device, sums, wrapper, name):
    stock = sums.model(wrapper, aggr="mean").to(device)
    xs, edges = sums.batch(device, {"a": 2, "b": 3, "c": 2})

    def transformed(model):
        def of_features(x):
            return model(xs | {"a": x}, edges)["a"][0, :3]

        name_of_root = next(n for n, _ in model.named_parameters() if n.endswith("lin_r.weight"))

        def of_root(root):
            return torch.func.functional_call(model, {name_of_root: root}, (xs, edges))["a"][0, :3]

        root = model.get_parameter(name_of_root).detach()
        return TRANSFORMS[name](of_features, xs["a"].detach()), TRANSFORMS[name](of_root, root)

    same(transformed, sums.converted(stock), stock)


@pytest.mark.parametrize("conv", [GraphConv, GCNConv])
def test_a_tangent_of_the_edge_weights(device, sums, conv):
    stock = conv(8, 8).double().to(device)
    x, edges = torch.randn(6, 8).double().to(device), torch.randint(6, (2, 9), device=device)
    weight = torch.rand(9).double().to(device)

    def tangent(model):
        return torch.func.jvp(lambda w: model(x, edges, w), (weight,), (weight.cos(),))

    same(tangent, sums.converted(stock), stock)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_whole_with_new_batch_sizes(device, sums, wrapper, backend):
    torch.compiler.reset()
    edge_types = sums.EDGE_TYPES[:3]
    stock = sums.model(wrapper, aggr="mean", edge_types=edge_types).to(device)
    ours = sums.converted(stock)
    ours.compile(backend=backend, fullgraph=True, dynamic=True)
    for step, (a, b) in enumerate([(11, 13), (20, 6), (5, 31)]):
        batch = sums.batch(device, {"a": a, "b": b}, edge_types, edges=100 + 25 * step)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got, expected = (sums.step(model, batch)[0] for model in (ours, stock))
        assert_close(got, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GCNConv(8, 8),
        lambda: GINConv(torch.nn.Linear(8, 8)),
        lambda: SAGEConv(8, 2, root_weight=False, normalize=True, project=True),
    ],
)
def test_a_conv_compiles_whole(device, sums, make):
    torch.compiler.reset()
    stock = make().double().to(device)
    ours = sums.converted(stock)
    ours.compile(backend="aot_eager", fullgraph=True)
    for nodes in 9, 14:
        x = torch.randn(nodes, 8).double().to(device).requires_grad_()
        inputs = x, torch.randint(nodes, (2, 3 * nodes), device=device)
        assert_close(*(sums.step(model, inputs)[0] for model in (ours, stock)))


class OfOneType(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, xs, edges):
        return self.model(xs, edges)["b"]


def test_compiled_code_leaves_unused_parameters_alone(sums, wrapper):
    torch.compiler.reset()
    stock, batch = OfOneType(sums.model(wrapper)), sums.batch()
    ours = sums.converted(stock)
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_close(*(sums.step(model, batch)[0] for model in (ours, stock)))


@pytest.mark.parametrize("masks", ["edges", "features"])
def test_explanations(sums, wrapper, masks):
    stock = OfOneType(sums.model(wrapper)).float()
    xs, edges = sums.batch()
    xs = {key: x.detach().float() for key, x in xs.items()}

    def explanation(model):
        torch.manual_seed(0)
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        kinds = {
            "node_mask_type": "attributes",
            "edge_mask_type": "object" if masks == "edges" else None,
        }
        found = Explainer(model, GNNExplainer(epochs=4), "model", config, **kinds)(xs, edges)
        return found.node_mask_dict, found.collect("edge_mask", allow_empty=True)

    ours = sums.converted(stock)
    same(explanation, ours, stock, rtol=1e-3, atol=1e-4)
    sums.check(ours, stock, (xs, edges), tolerance=1e-4)  # fused again, once the masks are gone


@pytest.mark.parametrize("finds_unused", [False, True])
def test_ddp(sums, wrapper, tmp_path, finds_unused):
    store = dist.FileStore(os.fspath(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        stock = sums.model(wrapper)
        stock = OfOneType(stock) if finds_unused else stock
        ours = sums.converted(stock)
        shared = DistributedDataParallel(ours, find_unused_parameters=finds_unused)
        for step in range(3):  # a type with no nodes must not leave DDP waiting
            batch = sums.batch(counts={"a": 5, "b": 6, "c": step})
            for model in shared, stock:
                model.zero_grad()
                sum(x.sin().sum() for x in tree_leaves(model(*batch))).backward()
            assert_close(*([each.grad for each in m.parameters()] for m in (ours, stock)))
    finally:
        dist.destroy_process_group()


def test_batches_of_new_sizes_share_their_programs(device, sums, wrapper, monkeypatch):
    ours = sums.converted(sums.model(wrapper)).to(device)
    made, start = [], recording.Recording.__init__
    monkeypatch.setattr(recording.Recording, "__init__", lambda *a: made.append(0) or start(*a))
    prepared.selector.forget_choices()
    counts = []
    for step in range(12):
        sizes = {"a": 300 + step, "b": 310 - step, "c": 300 + step * 5 % 7}
        sums.step(ours, sums.batch(device, sizes, edges=5000 + step), ["a"])
        counts.append(len(made))
    assert counts[0] == counts[-1] > 0


def test_with_spare_room_as_under_capture(device, sums, pair, monkeypatch):
    monkeypatch.setattr(graph_plans, "is_capturing", lambda _: True)
    sums.check(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["SAGEConv", "GCNConv"])
def test_a_replay_on_refilled_edges(cuda, auto, sums, wrapper, name):
    edge_types = sums.EDGE_TYPES if name == "SAGEConv" else [("a", "x", "a"), ("a", "y", "a")]
    conv = {"SAGEConv": SAGEConv, "GCNConv": GCNConv}[name]
    stock = sums.model(wrapper, lambda: conv(8, 8), edge_types=edge_types).to(cuda)
    ours, (xs, edges) = sums.converted(stock), sums.batch(cuda, edge_types=edge_types)

    def step(model):
        out = model(xs, edges)
        return out["a"].detach(), torch.autograd.grad(
            loss_of(out), model.parameters(), allow_unused=True
        )

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours)
    with torch.cuda.graph(graph):
        got = step(ours)
    for _ in range(2):
        for key, new in sums.batch(cuda, edge_types=edge_types)[1].items():
            edges[key].copy_(new)
        graph.replay()
        assert_close(got, step(stock))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_lazy_first_call_in_a_checkpoint(device, sums, wrapper, is_wrapped):
    stock = sums.model(wrapper, lambda: SAGEConv((-1, -1), 8)) if is_wrapped else SAGEConv(-1, 8)
    xs, edges = sums.batch(device)
    inputs = (xs, edges) if is_wrapped else (xs["b"], edges["b", "z", "b"])

    def gradients(model):
        torch.manual_seed(0)
        out = checkpoint(model.double().to(device), *inputs, use_reentrant=False)
        tree_leaves(out)[0].sin().sum().backward()
        return [each.grad for each in model.parameters()]

    same(gradients, sums.converted(stock), stock)


def test_multiplying_first_ignores_unused_and_overwritten_sources(device, sums, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_SAVING", {"cpu": 0, "gpu": 0})
    stock = SAGEConv((64, 8), 2).double().to(device)
    xs, edges = sums.batch(device, {"a": 9, "b": 9}, sums.EDGE_TYPES[:1], {"a": 64, "b": 8}, 400)
    ours, (edges,) = sums.converted(stock), edges.values()

    def gradients(model):
        source = xs["a"].index_fill(0, torch.tensor([8], device=device), torch.nan)
        out = model((source, xs["b"]), edges)
        source.relu_()
        return torch.autograd.grad(out.sin().sum(), [*xs.values(), *model.parameters()])

    same(gradients, ours, stock)
    assert explain(gradients, ours)[0].op == "grouped_matmul"
