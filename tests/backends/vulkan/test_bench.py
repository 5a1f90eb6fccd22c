import pytest
import torch

from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites import vulkan_edges, vulkan_kernels, vulkan_layers, vulkan_transfers
from opsdispatch.bench.workloads import ragged as workloads

SMALL = workloads.Workload("small", (40, 0, 1, 23))


def test_each_tier_is_checked_and_timed_by_the_gpu(adapter, monkeypatch):
    monkeypatch.setattr("opsdispatch.backends.vulkan.runtime.stopwatch.WARM_UP_SECONDS", 0.001)
    monkeypatch.setattr(vulkan_kernels, "COPY_BYTES", 1 << 16)
    copy, *rows = vulkan_kernels.measure(SMALL, 12, 20, workloads.FLOAT16, probe.probe()[0]).rows
    assert all(row.timing.median > 0 for row in (copy, *rows))
    assert [row.name for row in rows[-2:]] == ["tiled, forward", "tiled, weight gradient"]
    assert all(row.kernels == [f"vulkan/{row.name.partition(',')[0]}"] for row in rows)


@pytest.mark.parametrize("function", vulkan_edges.FUNCTIONS)
def test_the_edge_functions_are_checked_and_timed_by_the_gpu(adapter, monkeypatch, function):
    monkeypatch.setattr("opsdispatch.backends.vulkan.runtime.stopwatch.WARM_UP_SECONDS", 0.001)
    settings = Settings(torch.device("cpu"), budget=0.001, scale=0.0001)
    given = "mesh-attention", function, workloads.FLOAT32, probe.probe()[0], settings
    (row,) = vulkan_edges.measure(*given).rows
    assert row.kernels == ["vulkan/layer"] and row.timing.median > 0


@pytest.mark.parametrize("name", ["codex-rgcn", "shop-sage"])
def test_a_whole_model_is_timed_beside_the_cpu(adapter, name):
    settings = Settings(torch.device("cpu"), budget=0.001, scale=0.005)
    measured = vulkan_layers.measure(name, workloads.FLOAT32, settings)
    assert all(row.timing for row in measured.rows) and "auto/better" in measured.ratios
    assert measured.rows[1].kernels == ["vulkan/layer"]


def test_the_transfers_are_timed_beside_the_cpu(adapter):
    settings = Settings(torch.device("cpu"), budget=0.001)
    rows = vulkan_transfers.measure(SMALL, 12, 20, workloads.FLOAT32, settings).rows
    assert all(row.timing for row in rows)
    assert [row.kernels[0].partition("/")[0] for row in rows] == ["cpu", "vulkan", "cpu"]
