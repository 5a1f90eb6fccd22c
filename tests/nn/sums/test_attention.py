"""GAT, GATv2 and Transformer convs, alone and in both wrappers, beside stock PyG's."""

import copy
import functools
import io
import itertools
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

import opsdispatch
from opsdispatch import explain, restore, use_backend
from opsdispatch.nn.fusion import orders, tuning

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

NO_LOOPS = {"add_self_loops": False}
CONVS = {
    "gat": lambda k=8, **more: pyg.GATConv(k, 4, heads=2, **NO_LOOPS | more),
    "gatv2": lambda k=8, **more: pyg.GATv2Conv(k, 4, heads=2, **NO_LOOPS | more),
    "transformer": lambda k=8, **more: pyg.TransformerConv(k, 4, heads=2, **more),
}
each_conv = pytest.mark.parametrize("conv", CONVS.values(), ids=CONVS)


def disturbed(model):
    """Biases start as zeros, which would hide a fault."""
    with torch.no_grad():
        for each in model.parameters():
            if not torch.nn.parameter.is_lazy(each):
                each.add_(0.3 * torch.randn_like(each))
    return model


def graph(device, sources=7, targets=7, edges=25, widths=(8, 8)):
    xs = [
        torch.randn(n, k, device=device).double().requires_grad_()
        for n, k in zip((sources, targets), widths, strict=True)
    ]
    ends = [torch.randint(max(n - 1, 1), (edges,), device=device) for n in (sources, targets)]
    return tuple(xs), torch.stack(ends)


def ran_kernel(ran):
    return any(each.op == "typed_attention" for each in ran)


@pytest.fixture
def force(monkeypatch):
    """Overrides the choice of method for each term in turn, where the term allows it."""

    def set_methods(*choices):
        cheaper, turn = orders.cheaper_method, itertools.cycle(choices)

        def choose(term, *args):
            method, (sums_first, sources, targets) = cheaper(term, *args), next(turn)
            form, own, _ = term.attention
            if sums_first and orders.may_sum_first(term):
                method = method._replace(
                    form=form._replace(is_shared=True), width=term.source.shape[1]
                )
            has_targets = own.query_weight is not None
            return method._replace(copies_sources=sources, copies_targets=targets and has_targets)

        monkeypatch.setattr(orders, "cheaper_method", choose)

    return set_methods


METHODS = list(itertools.product([False, True], repeat=3))


@each_conv
@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.usefixtures("poisoned_allocations")
def test_whole_model(sums, wrapper, device, conv, aggr):
    stock = disturbed(sums.model(wrapper, conv, aggr)).to(device)
    ours = sums.converted(stock)
    for keys in None, ["c"]:
        assert ran_kernel(sums.check(ours, stock, sums.batch(device), keys))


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


def test_one_layer_mixes_sums_and_attention(sums, wrapper, device):
    makers = itertools.cycle([*CONVS.values(), lambda: pyg.SAGEConv(8, 8), CONVS["gat"]])
    stock = sums.model(wrapper)
    for layer in stock.convs if wrapper == "HeteroConv" else stock.convs.children():
        convs = getattr(layer, "convs", layer)
        for key in list(convs.keys()):
            convs[key] = next(makers)().double()
    stock = disturbed(stock).to(device)
    ran = sums.check(sums.converted(stock), stock, sums.batch(device), ["b"])
    assert sum(each.op == "typed_attention" for each in ran) == 6  # one for each score and layer


GAT_OPTIONS = [
    {"add_self_loops": True},
    {"concat": False, "residual": True},
    {"residual": True, "bias": False, "negative_slope": 0.0},
    {"edge_dim": 3},
    {"edge_dim": 3, "add_self_loops": True},
    {"edge_dim": 1, "add_self_loops": True, "fill_value": 2.0},
    {"edge_dim": 3, "add_self_loops": True, "fill_value": torch.tensor([1.0, 2, 3])},
    {"edge_dim": 3, "add_self_loops": True, "fill_value": "max"},
]
OPTIONS = [
    *itertools.product(["gat", "gatv2"], GAT_OPTIONS),
    ("gatv2", {"share_weights": True}),
    ("transformer", {"concat": False}),
    ("transformer", {"beta": True, "edge_dim": 3}),
    ("transformer", {"beta": True, "concat": False}),
    ("transformer", {"root_weight": False, "bias": False}),
]


def edge_features(options, index):
    if "edge_dim" not in options:
        return {}
    edge_attr = torch.randn(index.shape[1], options["edge_dim"], device=index.device).double()
    return {"edge_attr": edge_attr.squeeze(1).requires_grad_()}


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
@pytest.mark.usefixtures("poisoned_allocations")
def test_options(sums, device, force, name, options):
    stock = disturbed(CONVS[name](**options)).double().to(device)
    ours = sums.converted(stock)
    xs, index = graph(device, sources=9)
    more = edge_features(options, index)
    for x in xs[0], xs:
        assert ran_kernel(sums.check(ours, stock, (x, index), **more))
    sums.check(ours, stock, (xs, index[:, :0]), **edge_features(options, index[:, :0]))
    force(METHODS[-1])
    sums.check(ours, stock, (xs, index), **more)

    results = []
    for model in ours, stock:
        out, (edges, weights) = model(xs, index, **more, return_attention_weights=True)
        loss, leaves = out.sin().sum() + weights.sin().sum(), [*model.parameters(), *xs]
        results.append((out, edges, weights, torch.autograd.grad(loss, leaves, allow_unused=True)))
    assert_close(*results)
    assert explain(ours, xs, index, **more, return_attention_weights=True).layers[0].fused


@pytest.mark.parametrize("size", [None, (7, 9)])
def test_gat_without_target_features(sums, device, force, size):
    stock = disturbed(CONVS["gat"]((8, 5), add_self_loops=True, residual=True)).double().to(device)
    (x, _), index = graph(device)
    for method in METHODS[0], METHODS[-1]:
        force(method)
        sums.check(sums.converted(stock), stock, ((x, None), index), size=size)


@each_conv
def test_types_without_nodes(sums, wrapper, device, conv):
    stock = disturbed(sums.model(wrapper, conv)).to(device)
    sums.check(sums.converted(stock), stock, sums.batch(device, {"a": 7, "b": 9, "c": 0}))


@each_conv
def test_lazy_sizes(sums, wrapper, conv):
    stock = sums.model(wrapper, lambda: conv((-1, -1)))
    ours, batch = sums.converted(stock), sums.batch(widths={"a": 3, "b": 5, "c": 2})
    for model in ours, stock:
        sums.step(model, batch)
    sums.check(ours, stock, batch)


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


def test_layer_is_cut_into_turns(sums, device, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_TURN_BYTES", {"cpu": 0, "gpu": 0})
    stock = disturbed(sums.model("HeteroConv", CONVS["transformer"], "mean")).to(device)
    ours, batch = sums.converted(stock), sums.batch(device)
    with torch.no_grad():
        assert sum(each.op == "typed_attention" for each in explain(ours, *batch)) > 2
        assert_close(ours(*batch), stock(*batch))
    sums.check(ours, stock, batch)


@each_conv
def test_a_backend_without_the_kernel(sums, without_attention, force, conv):
    force(METHODS[0], METHODS[-1])
    stock = disturbed(sums.model("HeteroConv", conv, edge_types=sums.EDGE_TYPES[:3]))
    with use_backend(without_attention):
        ran = sums.check(sums.converted(stock), stock, sums.batch(edge_types=sums.EDGE_TYPES[:3]))
    assert {each.backend for each in ran} == {without_attention}
    assert "gathered_dot" in {each.op for each in ran} or isinstance(
        conv(), (pyg.GATConv, pyg.GATv2Conv)
    )


def test_a_backend_that_cannot_attend_leaves_it_to_pyg(sums, plugin, install):
    install(plugin("products"))
    stock = CONVS["gat"]().double()
    with use_backend("products"):
        (layer,) = sums.check(sums.converted(stock), stock, graph("cpu"), unfused=[""]).layers
    assert "the backend 'products' cannot" in layer.reason


def double_it(module, args, out):
    return 2 * out


CUSTOMISED = {
    "edge_update hook": lambda conv: conv.register_edge_update_forward_hook(double_it),
    "edge_update has been": lambda conv: setattr(
        conv, "edge_update", lambda **kw: 2 * type(conv).edge_update(conv, **kw)
    ),
    "edge_updater has been": lambda conv: setattr(
        conv, "edge_updater", lambda *a, **kw: 2 * type(conv).edge_updater(conv, *a, **kw)
    ),
    "propagate hook": lambda conv: conv.register_message_forward_hook(double_it),
    "lin has a hook": lambda conv: conv.lin.register_forward_hook(double_it),
    "aggr is the mean": lambda conv: setattr(conv, "aggr_module", pyg.MeanAggregation()),
    "flow": lambda conv: setattr(conv, "flow", "target_to_source"),
}


@pytest.mark.parametrize("reason", CUSTOMISED)
def test_what_the_user_changed_runs_pygs_code(sums, reason):
    stock = CONVS["gat"]().double()
    ours = sums.converted(stock)
    for model in ours, stock:
        CUSTOMISED[reason](model)
    (x, _), index = graph("cpu")
    assert reason in sums.check(ours, stock, (x, index), unfused=[""]).layers[0].reason


@each_conv
def test_explainer_gets_stocks_masks(sums, conv):
    from torch_geometric.explain import Explainer, GNNExplainer

    stock, ((x, _), index) = sums.Stack(conv(), conv()), graph("cpu")
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    masks = []
    for model in sums.converted(stock), stock:
        torch.manual_seed(0)
        explainer = Explainer(model, GNNExplainer(epochs=3), "phenomenon", config, None, "object")
        masks.append(explainer(x.detach().float(), index, target=torch.ones(7, 8)).edge_mask)
    assert masks[1].any()
    assert_close(*masks)


@each_conv
def test_is_pickled_exported_and_restored(sums, conv):
    stock, ((x, _), index) = disturbed(sums.Stack(conv()).double()), graph("cpu")
    ours, expected = sums.converted(stock), stock(x, index)
    loaded = pickle.loads(pickle.dumps(ours))
    assert explain(loaded, x, index).layers[0].fused
    exported = torch.export.export(ours, (x, index)).module()
    assert b"opsdispatch" not in pickle.dumps(restore(ours)) and "opsdispatch" not in exported.code
    for model in loaded, exported, ours:
        assert_close(model(x, index), expected)


def test_scripts_as_pygs_layer(sums):
    stock, ((x, _), index) = sums.Stack(CONVS["transformer"]()).double(), graph("cpu")
    torch.jit.save(torch.jit.script(sums.converted(stock)), file := io.BytesIO())
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x, index), stock(x, index))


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


def patch_class(cls, name):
    def patch(conv, monkeypatch):
        before = getattr(cls, name)
        twice = functools.wraps(before)(lambda *args, **kwargs: 2 * before(*args, **kwargs))
        monkeypatch.setattr(cls, name, twice)

    return patch


LATER_CHANGES = {
    "slope": lambda conv, _: setattr(conv, "negative_slope", 0.7),
    "eval": lambda conv, _: conv.eval(),
    "loops": lambda conv, _: setattr(conv, "add_self_loops", True),
    "new parameter": lambda conv, _: setattr(conv, "att_src", torch.nn.Parameter(2 * conv.att_dst)),
    "new bias": lambda conv, _: setattr(conv, "bias", torch.nn.Parameter(torch.ones(8).double())),
    "no residual": lambda conv, _: setattr(conv, "res", None),
    "new child": lambda conv, _: setattr(conv, "res", torch.nn.Tanh()),
    "patched child class": patch_class(pyg.Linear, "forward"),
    "patched class": patch_class(pyg.GATConv, "message"),
    **{name: lambda conv, _, change=change: change(conv) for name, change in CUSTOMISED.items()},
}


@pytest.mark.parametrize("name", LATER_CHANGES)
def test_a_change_between_calls_is_noticed(sums, monkeypatch, name):
    stock = CONVS["gat"](residual=True, bias=False, dropout=float(name == "eval")).double()
    ours, ((x, _), index) = sums.converted(stock), graph("cpu")
    before = [ours(x, index) for _ in range(2)][-1]
    for model in (stock, ours)[: 1 if "patched" in name else 2]:
        LATER_CHANGES[name](model, monkeypatch)
    assert not torch.allclose(stock(x, index), before)
    assert_close(ours(x, index), stock(x, index))


def test_the_loops_mean_of_a_hub_in_half_precision(device):
    conv = opsdispatch.nn.GATConv(1, 1, edge_dim=1, bias=False).half().to(device)
    for each in conv.parameters():
        torch.nn.init.ones_(each)
    index = torch.stack([torch.arange(1, 3000), torch.zeros(2999, dtype=torch.int64)]).to(device)
    x = torch.ones(3000, 1, dtype=torch.float16, device=device)
    assert_close(conv(x, index, 30 * x[1:]), x)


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
