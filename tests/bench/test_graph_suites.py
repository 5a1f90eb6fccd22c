"""The suites `plan` and `rgcn-model`, and the cases of `edge_sum`."""

from dataclasses import replace

import pytest
import torch

from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites import gather, host, plan, rgcn_model
from opsdispatch.bench.workloads import graphs
from opsdispatch.bench.workloads.ragged import FLOAT32, zipf
from opsdispatch.nn import RGCNConv

SETTINGS = Settings(torch.device("cpu"), budget=0.001)
SMALL = graphs.synthetic("small", 60, (200, 0, 1, 40))


def test_the_plan_is_checked_and_built_anew_in_each_call(monkeypatch):
    plans, find_plan = [], plan.find_plan

    def watched(*arguments):
        plans.append(find_plan(*arguments))
        return plans[-1]

    monkeypatch.setattr(plan, "find_plan", watched)
    ours, in_torch = plan.measure(4, SETTINGS).rows
    assert ours.timing and ours.error == 0 and ours.peak_bytes and in_torch.timing
    assert len(set(map(id, plans))) == len(plans) > 3


def test_a_plan_in_the_wrong_order_is_found(monkeypatch):
    find_plan = plan.find_plan

    def of_reordered_edges(layer, edges, *rest):
        return find_plan(layer, [each.flip(1) for each in edges], *rest)

    monkeypatch.setattr(plan, "find_plan", of_reordered_edges)
    assert plan.measure(4, SETTINGS).rows[0].status == "wrong"


def test_the_rgcn_model_is_checked_and_timed_beside_its_twin_and_stock():
    twin, *ours, stock = rows = rgcn_model.measure(SMALL, 8, FLOAT32, SETTINGS).rows
    assert all(row.timing and row.peak_bytes for row in rows)
    assert [row.plan for row in ours if row.kernels and row.error < 1e-5] == ["reused", "included"]
    assert (twin.role, stock.role) == ("baseline", "peer") and not stock.kernels


def test_a_wrong_rgcn_model_is_found(monkeypatch):
    forward = RGCNConv.forward
    monkeypatch.setattr(RGCNConv, "forward", lambda *arguments: forward(*arguments) * 1.01)
    rows = rgcn_model.measure(SMALL, 8, FLOAT32, SETTINGS).rows
    assert [row.status for row in rows] == ["timed", "wrong", "wrong", "timed"]


def test_edge_sum_is_checked_with_a_plan_and_without():
    rows = gather.measure_edge_sum(SMALL, 12, FLOAT32, SETTINGS).rows
    assert len(rows) > 2 and all(row.timing and row.error < 1e-5 for row in rows)
    assert [row.plan for row in rows if row.kernels] == ["reused", "included"]


def test_a_sum_in_the_wrong_direction_is_found(monkeypatch):
    one_way, edge_sum = SMALL.edge_type == 0, gather.edge_sum
    graph = replace(SMALL, edge_index=SMALL.edge_index[:, one_way])
    backwards = graph.edge_index.unique(dim=1).flip(0)
    monkeypatch.setattr(gather, "edge_sum", lambda x, _: edge_sum(x, backwards))
    ours, bare, *peers = gather.measure_edge_sum(graph, 12, FLOAT32, SETTINGS).rows
    assert ours.status == bare.status == "wrong" and all(row.timing for row in peers)


@pytest.mark.parametrize(("device", "count"), [("cpu", 0), ("cuda", 1)])
def test_the_host_suite_has_edge_sum_only_on_a_gpu(device, count):
    jobs = host.jobs(replace(SETTINGS, device=torch.device(device), max_bytes=1e9))
    assert [job.func for job in jobs].count(host.measure_edge_sum) == count


def test_the_host_suite_times_edge_sum_without_waiting(monkeypatch):
    waits, compare = [], gather.compare

    def watched(*arguments, wait):
        waits.append(wait)
        return compare(*arguments, wait=wait)

    monkeypatch.setattr(gather, "compare", watched)
    monkeypatch.setattr(host, "MINI_BATCH", zipf("tiny", rows=50, types=2))
    assert all(row.timing for row in host.measure_edge_sum(SETTINGS).rows)
    assert waits == [False]
