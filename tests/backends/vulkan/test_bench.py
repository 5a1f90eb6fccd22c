import torch

from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites import vulkan_kernels, vulkan_transfers
from opsdispatch.bench.workloads import ragged as workloads

SMALL = workloads.Workload("small", (40, 0, 1, 23))


def test_each_tier_is_checked_and_timed_by_the_gpu(adapter, monkeypatch):
    monkeypatch.setattr("opsdispatch.backends.vulkan.runtime.stopwatch.WARM_UP_SECONDS", 0.001)
    monkeypatch.setattr(vulkan_kernels, "COPY_BYTES", 1 << 16)
    copy, *rows = vulkan_kernels.measure(SMALL, 12, 20, workloads.FLOAT16, probe.probe()[0]).rows
    assert all(row.timing.median > 0 for row in (copy, *rows))
    assert [row.name for row in rows[-2:]] == ["tiled, forward", "tiled, weight gradient"]
    assert all(row.kernels == [f"vulkan/{row.name.partition(',')[0]}"] for row in rows)


def test_the_transfers_are_timed_beside_the_cpu(adapter):
    settings = Settings(torch.device("cpu"), budget=0.001)
    rows = vulkan_transfers.measure(SMALL, 12, 20, workloads.FLOAT32, settings).rows
    assert all(row.timing for row in rows)
    assert [row.kernels[0].partition("/")[0] for row in rows] == ["cpu", "vulkan", "cpu"]
