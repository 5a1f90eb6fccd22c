"""Attention under dropout, half precision, higher derivatives, checkpoints and the compiler."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opsdispatch
from opsdispatch import explain
from tests.nn.sums.attention.convs import (
    CONVS,
    METHODS,
    NO_LOOPS,
    disturbed,
    each_conv,
    edge_features,
    graph,
    ran_kernel,
)


@each_conv
@pytest.mark.parametrize("method", [METHODS[0], METHODS[-1]], ids=str)
def test_dropout(sums, device, force, conv, method):
    force(method)
    stock = disturbed(conv(dropout=0.4)).double().to(device)
    ours, (xs, index), copies = sums.converted(stock), graph(device, 4, 3, 6), 4000
    sums.check(ours.eval(), stock.eval(), (xs, index))
    many = [x.detach().repeat(copies, 1) for x in xs]
    shifts = torch.arange(copies, device=device) * index.new_tensor([[4], [3]])
    indices = (index[:, None] + shifts[:, :, None]).flatten(1)
    got, expected = (m.train()(tuple(many), indices).view(copies, -1) for m in (ours, stock))
    spread = expected.std(0).max()
    assert (got.mean(0) - expected.mean(0)).abs().max() < 0.1 * spread
    assert (got.std(0) - expected.std(0)).abs().max() < 0.1 * spread

    def seeded(*xs):
        torch.manual_seed(1)
        return ours(xs, index)

    assert torch.autograd.gradcheck(seeded, xs, fast_mode=True)
    assert ran_kernel(explain(ours, xs, index))


@each_conv
def test_weights_are_returned_after_dropout_except_by_transformer(sums, conv):
    ours = sums.converted(conv(dropout=0.5).double())
    _, (_, weights) = ours(*graph("cpu"), return_attention_weights=True)
    assert (weights == 0).any() != isinstance(ours, pyg.TransformerConv)


@each_conv
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_half_precision(sums, device, force, conv, dtype, is_autocast):
    force(*METHODS[2:7])
    exact = disturbed(sums.model("HeteroConv", lambda: conv(edge_dim=2))).to(device)
    stored = torch.float32 if is_autocast else dtype
    stock, (xs, edges) = copy.deepcopy(exact).to(stored), sums.batch(device)
    attrs = {
        key: torch.randn(each.shape[1], 2, device=device).double() for key, each in edges.items()
    }
    narrow = {key: x.detach().to(stored).requires_grad_() for key, x in xs.items()}
    more = {"edge_attr_dict": {key: each.to(stored) for key, each in attrs.items()}}
    with torch.autocast(device.type, dtype, enabled=is_autocast):
        (got, _), theirs = (
            sums.step(sums.converted(stock), (narrow, edges), **more),
            stock(narrow, edges, **more),
        )
    assert [x.dtype for x in got["out"].values()] == [x.dtype for x in theirs.values()]
    expected, _ = sums.step(exact, (xs, edges), edge_attr_dict=attrs)
    tolerance = 150 * torch.finfo(dtype).eps
    assert_close(got["out"], expected["out"], check_dtype=False, rtol=0, atol=tolerance / 10)
    assert_close(got, expected, check_dtype=False, rtol=tolerance / 10, atol=tolerance)


def test_a_hub_in_half_precision(device):
    conv = opsdispatch.nn.GATConv(1, 1, bias=False, **NO_LOOPS).half().to(device)
    with torch.no_grad():
        conv.lin.weight.fill_(1)
        conv.att_src.zero_()
    x = torch.tensor([0, 6], dtype=torch.float16, device=device).repeat(35_000)[:, None]
    index = torch.stack([torch.arange(70_000), torch.zeros(70_000, dtype=torch.int64)]).to(device)
    assert conv((x, x[:1]), index).item() == 3


@each_conv
def test_second_derivatives_and_torch_func(sums, device, force, conv):
    force(METHODS[0], METHODS[-1])
    stock = disturbed(sums.model("HeteroConv", conv, edge_types=sums.EDGE_TYPES[:3])).to(device)
    xs, edges = sums.batch(device, edge_types=sums.EDGE_TYPES[:3])
    results = []
    for model in sums.converted(stock), stock:

        def run(x, model=model):
            return model({**xs, "a": x}, edges)["b"]

        x = xs["a"]
        (grad,) = torch.autograd.grad(run(x).sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(
            grad.square().sum(), [x, *model.parameters()], allow_unused=True
        )
        seeds = torch.ones(2, 9, 8, device=device).double().cumsum(0)
        batched = torch.autograd.grad(run(x), x, seeds, is_grads_batched=True)
        tangent = torch.func.jvp(run, (x.detach(),), (x.detach().cos(),))
        results.append(
            (second, batched, tangent, torch.func.grad(lambda x: run(x).sum())(x.detach()))
        )
    assert_close(*results)


@pytest.mark.parametrize("name", ["gat", "transformer"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_draws_the_same_dropout(sums, device, name, use_reentrant):
    ours, (xs, index) = sums.converted(CONVS[name](dropout=0.5).double()).to(device), graph(device)
    grads = []
    for call in ours, lambda *args: checkpoint(ours, *args, use_reentrant=use_reentrant):
        torch.manual_seed(1)
        xs[0].grad = None
        call(xs[0], index).sin().sum().backward()
        grads.append(xs[0].grad)
    assert_close(*grads)


@pytest.mark.parametrize(
    ("name", "options"),
    [("gat", {"add_self_loops": True, "edge_dim": 3}), ("gatv2", {"add_self_loops": True})],
    ids=str,
)
def test_compiled_conv_with_loops(sums, device, name, options):
    torch.compiler.reset()
    stock = disturbed(CONVS[name](**options)).double().to(device)
    ours = sums.converted(stock)
    ours.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    for nodes in 7, 12:
        (x, _), index = graph(device, nodes, nodes, 5 * nodes)
        assert (index[0] == index[1]).any()
        more = edge_features(options, index)
        for each in more.values():  # PyG drops the given loops with their features
            each.detach()[index[0] == index[1]] = torch.nan
        assert_close(*(sums.step(model, (x, index), **more)[0] for model in (ours, stock)))


def test_compiled_model(sums, wrapper, device):
    torch.compiler.reset()
    edge_types, name = sums.EDGE_TYPES[:3], "gat" if wrapper == "to_hetero" else "transformer"
    stock = disturbed(sums.model(wrapper, CONVS[name], edge_types=edge_types)).to(device)
    ours = sums.converted(stock)
    ours.compile(fullgraph=True, backend="aot_eager")
    for more in 0, 3:
        batch = sums.batch(device, {"a": 7 + more, "b": 9 + more}, edge_types, edges=15 + more)
        assert_close(*(sums.step(model, batch)[0] for model in (ours, stock)))


def test_the_loops_mean_of_a_hub_in_half_precision(device):
    conv = opsdispatch.nn.GATConv(1, 1, edge_dim=1, bias=False).half().to(device)
    for each in conv.parameters():
        torch.nn.init.ones_(each)
    index = torch.stack([torch.arange(1, 3000), torch.zeros(2999, dtype=torch.int64)]).to(device)
    x = torch.ones(3000, 1, dtype=torch.float16, device=device)
    assert_close(conv(x, index, 30 * x[1:]), x)
