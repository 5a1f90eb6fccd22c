"""What `auto` leaves to PyG's code, and what happens where a backend lacks a kernel."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

import opsdispatch.nn
from opsdispatch import explain, use_backend
from opsdispatch.nn.fusion import small, tuning

pytestmark = pytest.mark.usefixtures("auto")
every_conv = pytest.mark.parametrize(
    "name",
    ["SAGEConv", "GraphConv", "GCNConv", "GINConv", "GATConv", "GATv2Conv", "TransformerConv"],
)


@pytest.fixture(autouse=True)
def _the_cpus_limits_everywhere(monkeypatch):
    for table in tuning.LEAST_GATHERED, tuning.LEAST_ATTENDED, tuning.PLAN_WIDTH:
        monkeypatch.setitem(table, "gpu", table["cpu"])


def make(name, device, package=opsdispatch.nn):
    torch.manual_seed(0)
    args = (torch.nn.Linear(8, 8),) if name == "GINConv" else (8, 8)
    return getattr(package, name)(*args).to(device)


def graph(device, edges=30):
    return torch.randn(10, 8, device=device), torch.randint(10, (2, edges), device=device)


@every_conv
def test_a_small_conv_runs_pygs_code_and_a_large_one_is_fused(any_device, name):
    conv, stock = make(name, any_device), make(name, any_device, pyg)
    for edges, reason in (30, small.REASON), (200_000, ""):
        inputs = graph(any_device, edges)
        ran = explain(conv, *inputs)
        assert [layer.reason for layer in ran.layers] == [reason]
        assert bool(ran) == (not reason)
        exact = stock.double()(inputs[0].double(), inputs[1])
        assert_close(conv(*inputs).double(), exact, rtol=0, atol=1e-4 * exact.abs().max().item())


def test_a_reason_that_would_last_comes_first():
    conv = make("SAGEConv", "cpu")
    conv.register_message_forward_hook(lambda *_: None)
    assert "hook" in explain(conv, *graph("cpu")).layers[0].reason


@every_conv
@pytest.mark.parametrize("edge", [(10, 0), (0, 10), (-1, 0), (0, -1), (11, 11)])
def test_a_small_conv_refuses_a_bad_index(any_device, name, edge):
    conv, (x, edges) = make(name, any_device), graph(any_device)
    conv(x, edges)
    edges[:, 4] = torch.tensor(edge)
    with pytest.raises(
        ValueError, match=rf"^{name}: edge_index\[.\]\[4\] is {max(edge, key=abs)},"
    ):
        conv(x, edges)
    assert conv(x, edges[:, :4]).isfinite().all()


def test_half_precision_and_the_warning_mode_stay_fused(any_device, monkeypatch):
    conv, (x, edges) = make("SAGEConv", any_device), graph(any_device)
    assert explain(conv.bfloat16(), x.bfloat16(), edges).layers[0].fused
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    assert explain(conv.float(), x, edges).layers[0].fused


def test_several_small_edge_types_are_fused_together(device, sums, pair):
    sums.check(*pair)


def test_one_small_edge_type_is_not(any_device, sums, wrapper):
    edge_types = [("a", "to", "a")]
    stock = sums.model(wrapper, edge_types=edge_types).to(any_device)
    batch = sums.batch(any_device, edge_types=edge_types)
    sums.check(sums.converted(stock), stock, batch, unfused=[""])


def test_a_backend_that_cannot_run_it_leaves_it_to_pyg(sums, wrapper):
    stock = sums.model(wrapper)
    with use_backend("cuda"):  # which takes no host tensors
        ran = sums.check(sums.converted(stock), stock, sums.batch(), unfused=[""])
    assert "the backend 'cuda' cannot run" in ran.layers[0].reason


def test_many_edges_with_narrow_rows_are_not_worth_sorting(sums):
    stock = sums.model("HeteroConv", lambda: pyg.SAGEConv(2, 2))
    for edges, unfused in (30, []), (10_000, [""]):
        batch = sums.batch(widths=2, edges=edges)
        sums.check(sums.converted(stock), stock, batch, unfused=unfused)


def test_a_small_conv_without_target_features_goes_by_its_size(any_device):
    conv, (x, edges) = make("SAGEConv", any_device), graph(any_device)
    edges[1, 0] = 11
    assert conv((x, None), edges, size=(10, 12)).shape == (12, 8)
    with pytest.raises(ValueError, match="is 11, but must be at least 0 and less than 10"):
        conv((x, None), edges)


@pytest.mark.parametrize("name", ["SAGEConv", "GCNConv", "GATConv", "GATv2Conv"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_small_sparse_adjacency_gets_pygs_result(name):
    conv, stock, (x, edges) = make(name, "cpu"), make(name, "cpu", pyg), graph("cpu")
    adjacency = torch.sparse_coo_tensor(edges, torch.ones(30), (10, 10)).coalesce().to_sparse_csr()
    assert_close(conv(x, adjacency), stock(x, adjacency))


@every_conv
def test_a_small_conv_has_the_same_gradients_with_int32_edges(name):
    conv, (x, edges) = make(name, "cpu"), graph("cpu")
    x.requires_grad_()
    losses = (conv(x, each).square().sum() for each in (edges.int(), edges))
    assert_close(*(torch.autograd.grad(loss, x) for loss in losses), rtol=1e-4, atol=1e-4)
