"""`HANConv` and `RGATConv`, beside stock PyG's."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric.utils import to_torch_csr_tensor

import opsdispatch
from opsdispatch import explain, use_backend
from opsdispatch.nn.fusion import small, tuning


def han(sums, in_channels=8, **options):
    metadata = list(sums.COUNTS), sums.EDGE_TYPES
    return pyg.HANConv(in_channels, 8, metadata, heads=2, **options).double()


@pytest.mark.parametrize("least_saving", [0, 1e9])
@pytest.mark.usefixtures("poisoned_allocations")
def test_han_model(sums, device, monkeypatch, least_saving):
    monkeypatch.setattr(tuning, "LEAST_SAVING", {"cpu": least_saving, "gpu": least_saving})
    stock = sums.DictStack(han(sums), han(sums, negative_slope=0.5)).to(device)
    ours = sums.converted(stock)
    for keys, counts in (None, sums.COUNTS), (["c"], {"a": 60, "b": 90, "c": 40}):
        ran = sums.check(ours, stock, sums.batch(device, counts), keys)
        assert "typed_attention" in {each.op for each in ran}


def test_han_with_missing_and_empty_types(sums, device):
    stock = han(sums, {"a": 3, "b": -1, "c": 5}).to(device)
    ours, widths = sums.converted(stock), {"a": 3, "b": 4, "c": 5}
    xs, edges = sums.batch(device, {"a": 7, "b": 9, "c": 0}, widths=widths)
    del edges["b", "y", "a"]
    edges = dict(reversed(edges.items()))
    results = []
    for model in ours, stock:
        torch.manual_seed(1)
        model(xs, edges)  # which sizes the lazy projection
        outs, weights = model(xs, edges, return_semantic_attention_weights=True)
        loss = outs["b"].sin().sum() + outs["c"].sum() + weights["b"][0]
        grads = torch.autograd.grad(loss, [*xs.values(), *model.parameters()], allow_unused=True)
        results.append((outs, weights, grads))
    assert_close(*results)
    assert list(results[0][0]) == list(results[1][0]) and results[0][0]["a"] is None
    assert explain(ours, xs, edges).layers[0].fused


@pytest.mark.parametrize("place", [0, -1])
def test_han_checks_the_edges_of_every_type(sums, place):
    stock, (xs, edges) = han(sums), sums.batch()
    key = list(edges)[place]
    sizes = len(xs[key[2]]), len(xs[key[0]])
    edges[key] = to_torch_csr_tensor(edges[key].flip(0), size=sizes)
    ours = sums.converted(stock)
    assert "edges are not a dense" in explain(ours, xs, edges).layers[0].reason
    assert_close(ours(xs, edges), stock(xs, edges))


def test_han_with_a_hook_on_k_lin_runs_pygs_code(sums):
    stock = han(sums)
    stock.k_lin.register_forward_hook(lambda module, args, out: out.cumsum(1))
    ran = sums.check(sums.converted(stock), stock, sums.batch(), unfused=[""])
    assert "k_lin has a hook" in ran.layers[0].reason


def relations(device, nodes=7, edges=40):
    x = torch.randn(nodes, 8, device=device).double().requires_grad_()
    types = torch.randint(2, (edges,), device=device) * 2  # relations 1 and 3 have no edges
    return x, torch.randint(nodes - 1, (2, edges), device=device), types


def rgat(**options):
    conv = pyg.RGATConv(8, 4, 4, heads=2, **options).double()
    with torch.no_grad():
        for each in conv.parameters():
            each.normal_(std=0.5)
    return conv


WITHIN = {"attention_mechanism": "within-relation"}


@pytest.mark.parametrize("grouping", [{}, WITHIN], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_bases": 2, "concat": False}, {"num_blocks": 2, "bias": False}, {"edge_dim": 3}],
    ids=str,
)
@pytest.mark.usefixtures("poisoned_allocations")
def test_rgat(sums, device, grouping, options):
    stock = rgat(**grouping, **options).to(device)
    ours = sums.converted(stock)
    for edges in 40, 1, *[0] * ("num_blocks" not in options):
        inputs, more = relations(device, edges=edges), {}
        if "edge_dim" in options:
            more["edge_attr"] = torch.randn(edges, 3, device=device).double().requires_grad_()
        ran = sums.check(ours, stock, inputs, **more)
        assert ("typed_attention" in {each.op for each in ran}) == (not grouping)
        sums.check(ours, stock, inputs, **more, return_attention_weights=False)


@pytest.mark.parametrize(("grouping", "expected"), [({}, 14 / 3), (WITHIN, 12)], ids=str)
def test_rgats_two_groupings(device, grouping, expected):
    conv = opsdispatch.nn.RGATConv(1, 1, 3, **grouping).to(device)
    with torch.no_grad():
        conv.weight.fill_(1)
        conv.k.zero_()
        conv.q.zero_()
    x, index = torch.tensor([[1.0], [3], [10], [0]]), torch.tensor([[0, 2, 1], [3, 3, 3]])
    out = conv(*(each.to(device) for each in (x, index, torch.tensor([0, 2, 0]))))
    assert out[:, 0].tolist() == pytest.approx([0, 0, 0, expected])


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"mod": "scaled"}, "mod"), ({"attention_mode": "multiplicative-self-attention"}, "mode")],
)
def test_rgats_other_modes_run_pygs_code(sums, options, reason):
    stock = rgat(**options)
    ran = sums.check(sums.converted(stock), stock, relations("cpu"), unfused=[""])
    assert f"its {reason} is" in ran.layers[0].reason


@pytest.mark.parametrize("grouping", [{}, WITHIN], ids=str)
def test_rgats_input_may_be_written_to(sums, device, grouping):
    stock, (x, *edges), grads = rgat(**grouping).to(device), relations(device), []
    for model in sums.converted(stock), stock:
        h = 2 * x
        out = model(h, *edges)
        h += 1
        grads.append(torch.autograd.grad(out.sin().sum(), [x, model.q]))
    assert_close(*grads)


def test_rgat_names_a_bad_relation(sums):
    x, index, types = relations("cpu")
    types[5] = 4
    with pytest.raises(ValueError, match=r"RGATConv: edge_type\[5\] is 4"):
        sums.converted(rgat())(x, index, types)


@pytest.fixture(params=["han", "across", "within"])
def case(request, sums):
    """Makes a stock layer, and a batch for it."""

    def make(device, **options):
        if request.param == "han":
            return han(sums, **options).to(device), sums.batch(device)
        grouping = WITHIN if request.param == "within" else {}
        return rgat(**grouping, **options).to(device), relations(device)

    return make


def flat(out):
    return torch.cat(list(out.values())) if isinstance(out, dict) else out


def test_dropout_stays_fused_and_follows_the_seed(sums, device, case):
    stock, batch = case(device, dropout=0.5)
    ours = sums.converted(stock)
    first, again = (sums.step(ours, batch)[0] for _ in range(2))
    assert_close(first, again, rtol=0, atol=0)
    assert not torch.allclose(flat(first["out"]), flat(ours(*batch)))
    assert explain(ours, *batch).layers[0].fused
    sums.check(ours.eval(), stock.eval(), batch)


def test_autocast(sums, device, case):
    exact, batch = case(device)
    stock = copy.deepcopy(exact).float()
    narrow = torch.utils._pytree.tree_map(
        lambda x: x.float() if x.is_floating_point() else x, batch
    )
    with torch.autocast(device.type, torch.bfloat16):
        got = flat(sums.converted(stock)(*narrow))
        # Within relations, PyG fails to store the float32 of a GPU's softmax among its scores.
        stock.attention_mechanism = "across-relation"
        theirs = flat(stock(*narrow))
    got.sum().backward()
    assert got.dtype == theirs.dtype
    assert_close(got.double(), flat(exact(*batch)), rtol=0.05, atol=0.15)


def test_compiles(sums, device, case):
    torch.compiler.reset()
    stock, batch = case(device)
    ours = sums.converted(stock)
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_close(*(sums.step(model, batch)[0] for model in (ours, stock)))


def test_second_derivatives(sums, device, case):
    stock, batch = case(device)
    results = []
    for model in sums.converted(stock), stock:
        parameters = list(model.parameters())
        grads = torch.autograd.grad(
            flat(model(*batch)).sin().sum(), parameters, create_graph=True, allow_unused=True
        )
        penalty = sum(each.square().sum() for each in grads if each is not None)
        results.append(torch.autograd.grad(penalty, parameters, allow_unused=True))
    assert_close(*results)


def test_a_backend_without_the_kernel(sums, without_attention, case):
    stock, batch = case("cpu")
    with use_backend(without_attention):
        ran = sums.check(sums.converted(stock), stock, batch)
    assert {each.backend for each in ran} == {without_attention}


@pytest.mark.usefixtures("auto")
def test_auto_leaves_a_small_graph_to_pyg_and_still_names_a_bad_index(sums, case):
    stock, batch = case("cpu")
    ours = sums.converted(stock)
    assert sums.check(ours, stock, batch, unfused=[""]).layers[0].reason == small.REASON
    edges = batch[1] if isinstance(batch[1], torch.Tensor) else next(iter(batch[1].values()))
    edges[0, 2] = -1
    with pytest.raises(ValueError, match=r"Conv: .*edge_index\[0\]\[2\] is -1"):
        ours(*batch)
