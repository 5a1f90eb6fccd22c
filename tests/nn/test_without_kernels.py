"""Under `auto`, on a device that only the reference serves."""

import copy
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_geometric import EdgeIndex

import opsdispatch.nn
from opsdispatch import accelerate, explain, use_backend
from opsdispatch.nn.fallback import convs, indices
from opsdispatch.plugin import Unavailable
from tests.nn.small_layers import (
    BY_TYPE,
    CONVS,
    EDGE_TYPES,
    LAYERS,
    RELATIONAL,
    WITH_EDGES,
    edges_of,
    make,
    reasons,
)

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types")

# PyG's code for these cannot be had to sum in float32.
FUSED_IN_HALF = {"FastRGCNConv", "RGATConv"}


@pytest.fixture(autouse=True)
def _only_the_reference(install):
    install()


@pytest.fixture(params=["host", "as_on_a_gpu"])
def either_check(request, monkeypatch):
    """On the host, torch refuses most bad indices itself. On a GPU ours must come first."""
    if request.param == "as_on_a_gpu":
        monkeypatch.setattr(convs, "_is_checked_by_torch", lambda call: False)


class Counting(TorchDispatchMode):
    """Lists the operators that compute, which on a GPU are the launches."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_stocks_results_without_the_reference(name, outcome):
    ours, stock, inputs = make(name, torch.float64)
    assert_close(outcome(ours, *inputs), outcome(stock, *inputs))
    assert not explain(outcome, ours, *inputs)
    assert reasons(ours, *inputs) == {
        "only the slow reference could run it on cpu; see `opsdispatch info`"
    }


@pytest.mark.parametrize("name", LAYERS)
def test_it_takes_no_more_operators_than_stock_once_its_edges_are_checked(
    name, outcome, either_check
):
    ours, stock, inputs = make(name)
    ours(*inputs)
    counts = []
    for layer in ours, stock:
        with Counting() as counting:
            outcome(layer, *inputs)
        counts.append(counting.names)
    assert len(counts[0]) <= len(counts[1]), Counter(counts[0]) - Counter(counts[1])


def test_two_edge_types_are_added_without_a_stack_and_never_broadcast():
    ours, stock, inputs = make("HeteroConv")
    with Counting() as counting:
        outs = ours(*inputs)
    assert "stack" not in counting.names
    assert_close(outs, stock(*inputs), rtol=0, atol=0)
    ours.convs[EDGE_TYPES[0]] = opsdispatch.nn.SAGEConv(4, 1)
    with pytest.raises(RuntimeError, match="equal size"):
        ours(*inputs)


def test_all_edge_types_and_layers_share_one_wait(monkeypatch):
    monkeypatch.setattr(convs, "_is_checked_by_torch", lambda call: False)
    waits, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: waits.append(x) or tolist(x))
    ours, _, inputs = make("to_hetero")
    with Counting() as counting:
        ours(*inputs)
    assert (len(waits), counting.names.count("aminmax")) == (1, len(EDGE_TYPES))


@pytest.mark.parametrize("name", WITH_EDGES)
@pytest.mark.parametrize(("row", "value"), [(0, 9), (0, -1), (1, 12), (1, -1)])
def test_a_bad_node_gets_our_error(name, row, value, either_check):
    ours, _, inputs = make(name)
    ours(*inputs)
    edges_of(inputs)[row, 4] = value
    with pytest.raises(ValueError, match=rf"\[4\] is {value}, but must be at least 0"):
        ours(*inputs)


@pytest.mark.parametrize("name", [*RELATIONAL, "HeteroLinear"])
@pytest.mark.parametrize("value", [3, -1])
def test_a_bad_type_gets_our_error(name, value):
    ours, _, inputs = make(name)
    inputs[-1][4] = value
    with pytest.raises(ValueError, match=rf"^{name}: \w*type\w*\[4\] is {value},"):
        ours(*inputs)


@pytest.mark.parametrize("name", ["SAGEConv", "HeteroConv", "RGCNConv", "HGTConv"])
def test_the_warning_mode_leaves_a_bad_edge_out(name, monkeypatch, either_check):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    ours, stock, inputs = make(name)
    without = list(inputs)
    if name in BY_TYPE:
        without[1] = inputs[1] | {EDGE_TYPES[0]: edges_of(inputs)[:, 1:]}
    else:
        without[1:] = [each[..., 1:] for each in inputs[1:]]
    edges_of(inputs)[0, 0] = 99
    with pytest.warns(RuntimeWarning, match="is 99"):
        assert_close(ours(*inputs), stock(*without))


def test_a_check_that_passed_holds_only_for_its_counts():
    index = torch.tensor([[0, 4], [2, 1]])
    assert indices.are_in_range([index, index[0, :0]], [(5, 3), (0,)])
    assert indices.are_in_range([index], [(5, 3)])
    assert not indices.are_in_range([index], [(4, 3)])
    assert not indices.are_in_range([index], [(5, 2)])


@pytest.mark.parametrize("name", WITH_EDGES)
@pytest.mark.parametrize("kind", [torch.Tensor.int, EdgeIndex])
def test_other_kinds_of_edge_index(name, kind, outcome):
    ours, stock, inputs = make(name, torch.float64)
    given = inputs[0], tree_map(kind, inputs[1]), *inputs[2:]
    assert_close(outcome(ours, *given), outcome(stock, *inputs))
    assert not explain(ours, *given)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("is_autocast", [False, True])
def test_half_precision_has_stocks_dtypes(name, is_autocast, outcome):
    ours, stock, inputs = make(name, torch.float32 if is_autocast else torch.bfloat16)
    with torch.autocast("cpu", enabled=is_autocast):
        got, expected = ours(*inputs), stock(*inputs)
        is_fused = reasons(ours, *inputs) == {""}
    assert_close(got, expected, atol=0.15, rtol=0.05)
    assert is_fused == (name in FUSED_IN_HALF)


@pytest.mark.parametrize("name", WITH_EDGES)
def test_a_hub_in_half_precision_neither_stalls_nor_overflows(name):
    ours, stock, inputs = make(name, torch.bfloat16, edges=3000)
    for index in tree_leaves(inputs[1]):
        index[1] = 0
    exact = tree_map(lambda x: x.detach().float() if x.is_floating_point() else x, inputs)
    results = []
    for layer, given in (ours, inputs), (stock.float(), exact):
        x = tree_leaves(given)[0].requires_grad_()
        outs = torch.cat(tree_leaves(layer(*given))).float()
        results.append((outs, torch.autograd.grad(outs.sum(), x)[0].float()))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, rtol=0, atol=0.03 * expected.abs().max().item())


def test_the_propagate_that_an_explanation_leaves_does_not_replace_ours(monkeypatch):
    ours, _, inputs = make("SAGEConv", torch.bfloat16)
    expected = ours(*inputs)
    ours.explain = True
    ours.explain = False
    assert "propagate" in vars(ours)
    monkeypatch.setattr(pyg.MessagePassing, "_check_input", None)
    assert_close(ours(*inputs), expected)


@pytest.mark.parametrize("name", ["GATConv", "TransformerConv"])
def test_attention_weights_keep_their_dtype(name):
    ours, stock, inputs = make(name, torch.bfloat16)
    got, expected = (layer(*inputs, return_attention_weights=True) for layer in (ours, stock))
    assert_close(got, expected, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("cls", [pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv])
def test_attention_takes_the_mean_if_asked(cls):
    stock, inputs = cls(4, 2, 2, aggr="mean"), (torch.randn(9, 4), torch.randint(9, (2, 30)))
    assert_close(accelerate(copy.deepcopy(stock))(*inputs), stock(*inputs))


def test_a_selective_checkpoint_gets_back_what_it_saved():
    stock, index = pyg.GATConv(4, 4), torch.randint(9, (2, 30))
    x = torch.randn(9, 4, requires_grad=True)
    saving = partial(create_selective_checkpoint_contexts, [torch.ops.aten.cat.default])
    ours = accelerate(copy.deepcopy(stock))
    out = checkpoint(ours, x, index, use_reentrant=False, context_fn=saving)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (out, stock(x, index))))


def test_edges_refilled_in_inference_mode_are_checked_again():
    conv = accelerate(pyg.GATConv(4, 4))
    with torch.inference_mode():
        x, index = torch.randn(9, 4), torch.randint(9, (2, 30))
        conv(x, index)
        index[:, 0] = 77  # a loop, which PyG's code would drop without a word
        with pytest.raises(ValueError, match="is 77"):
            conv(x, index)


def test_hooks_still_run_and_come_first_among_the_reasons():
    ours, stock, inputs = make("HeteroConv")
    first, second, third = ours.convs.values()
    heard = []
    first.register_message_forward_hook(lambda *_: heard.append("message"))
    second.register_forward_hook(lambda *_: heard.append("conv"))
    third.aggr_module.register_forward_hook(lambda *_: heard.append("aggr"))
    assert_close(ours(*inputs), stock(*inputs))
    assert heard == ["message", "conv", "aggr"]
    assert "hook" in explain(ours, *inputs).layers[0].reason


def test_a_subclass_of_ours_runs_its_own_code_once():
    class Doubling(opsdispatch.nn.GCNConv):
        def forward(self, x, edge_index):
            return super().forward(2 * x, edge_index)

    for dtype in torch.float32, torch.bfloat16:
        _, stock, (x, edges) = make("GCNConv", dtype)
        ours = Doubling(4, 4).to(dtype)
        ours.load_state_dict(stock.state_dict())
        assert_close(ours(x, edges), stock(2 * x, edges), atol=0.05, rtol=0.02)


def test_weights_sizes_and_missing_targets_are_pygs(outcome):
    ours, stock, (x, edges) = make("GraphConv", torch.float64)
    weight = torch.rand(30, dtype=torch.float64, requires_grad=True)
    for given in (x, edges, weight), ((x, None), edges, weight, (9, 11)):
        assert_close(outcome(ours, *given), outcome(stock, *given))
    with pytest.raises(ValueError, match="size"):
        ours(x, edges, None, (10, 9))


@pytest.mark.parametrize("name", [*CONVS, "RGCNConv", "HeteroConv", "to_hetero", "HANConv"])
def test_a_usual_call_skips_pygs_inspection_of_its_arguments(name, monkeypatch):
    ours, stock, inputs = make(name)
    expected = stock(*inputs)
    monkeypatch.setattr(pyg.MessagePassing, "_check_input", None)
    assert_close(ours(*inputs), expected)
    with pytest.raises(TypeError, match="not callable"):
        stock(*inputs)


@pytest.mark.parametrize("kind", [pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv])
@pytest.mark.parametrize("edges", [0, 30])
def test_attention_with_all_its_options_is_pygs(kind, edges):
    stock = kind((4, 3), 2, heads=2, concat=False, dropout=0.5, edge_dim=5).double()
    x = torch.randn(9, 4).double().requires_grad_(), torch.randn(12, 3).double().requires_grad_()
    given = x, torch.randint(9, (2, edges)), torch.randn(edges, 5).double()
    results = []
    for layer in accelerate(copy.deepcopy(stock)), stock:
        torch.manual_seed(0)
        out, weights = layer(*given, return_attention_weights=True)
        leaves = *x, *layer.parameters()
        results.append((out, weights, torch.autograd.grad(out.sum(), leaves, allow_unused=True)))
    assert_close(*results, rtol=0, atol=0)


def test_gats_sizes_and_missing_targets_are_pygs(outcome):
    ours, stock, (x, edges) = make("GATConv", torch.float64)
    for given in ((x, None), edges), ((x, None), edges, None, (9, 11)), (x, edges, None, (9, 9)):
        assert_close(outcome(ours, *given), outcome(stock, *given))
    with pytest.raises(ValueError, match="size"):
        ours(x, edges, None, (9, 10))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_mean_has_stocks_bits_with_or_without_edges(dtype, outcome):
    ours, stock, inputs = make("SAGEConv", dtype, edges=7)  # fewer than there are targets
    assert_close(outcome(ours, *inputs), outcome(stock, *inputs), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"improved": True}, {"cached": True}, {"bias": False}])
@pytest.mark.parametrize("weights", [None, torch.bfloat16, torch.float32])
def test_gcn_normalises_half_precision_as_pyg_does(options, weights):
    stock = pyg.GCNConv(4, 4, **options).bfloat16()
    ours, x = accelerate(copy.deepcopy(stock)), torch.randn(9, 4).bfloat16()
    for _ in range(2):  # a cache must ignore the second graph
        given = x, torch.randint(9, (2, 30)), weights and torch.rand(30, dtype=weights)
        assert_close(ours(*given), stock(*given), atol=0.03, rtol=0.03)
    assert ours.normalize


def test_the_other_differences_from_pyg_stay():
    ours, stock, (x, types) = make("HeteroLinear")
    ours.is_sorted = True
    assert_close(ours(x, types), stock(x, types))
    ours, stock, (xs, edges) = make("HGTConv")
    assert_close(ours(xs, dict(reversed(edges.items()))), stock(xs, edges))
    ours, _, (x, *edges) = make("RGCNConv")
    with pytest.raises(TypeError, match=r"^RGCNConv: x must have the dtype"):
        ours(x.double(), *edges)


@pytest.mark.parametrize("kind", [pyg.RGCNConv, pyg.FastRGCNConv])
def test_featureless_input(kind, outcome):
    stock = kind(9, 4, 3).double()
    ours, edges = accelerate(copy.deepcopy(stock)), make("RGCNConv")[2][1:]
    for ids in None, torch.randperm(9):
        assert_close(outcome(ours, ids, *edges), outcome(stock, ids, *edges))
        assert not explain(ours, ids, *edges)


def test_the_reference_stays_where_it_is_clearly_quicker():
    x, edges = torch.randn(50, 64), torch.randint(50, (2, 2000))
    for layer in pyg.RGCNConv(64, 64, 50), pyg.FastRGCNConv(64, 64, 3):
        ran = explain(accelerate(layer), x, edges, torch.randint(3, (2000,)))
        assert ran.layers[0].fused
        assert {each.backend for each in ran} == {"reference"}
    edge_types = [("a", f"{number}", "a") for number in range(20)]
    layer = accelerate(pyg.HGTConv(64, 64, (["a"], edge_types)))
    ran = explain(layer, {"a": torch.randn(2000, 64)}, dict.fromkeys(edge_types, edges[:, :10]))
    assert "typed_attention" in {each.op for each in ran}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("request_", ["reference", "reference,auto"])
def test_a_reference_that_was_named_is_used(name, request_):
    ours, _, inputs = make(name)
    with use_backend(request_):
        assert reasons(ours, *inputs) == {""}


def test_one_warning_names_the_remedy(install, plugin, outcome):
    def probe():
        raise Unavailable("it was not compiled", remedy="install a compiler")

    ops = "segment_matmul", "segment_sum", "check_edges"
    install(plugin("cpu", *({"op": op} for op in ops), probe=probe))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for name in LAYERS:
            ours, _, inputs = make(name)
            outcome(ours, *inputs)
    (message,) = [str(each.message) for each in heard if each.category is RuntimeWarning]
    assert "in place of 'cpu': it was not compiled; install a compiler" in message
