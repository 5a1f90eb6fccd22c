"""The scans' conformance cases, whole and in pieces, and by each route that data can take."""

import importlib
import math

import pytest
import torch

from opsdispatch import explain, linear_scan, scan
from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.ops import scan_tiling
from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.bench.suites import vulkan_scans
from opsdispatch.bench.workloads.scan_inputs import Inputs, skewed
from opsdispatch.conformance import Status, cases, run_case, targets

OPS = ("scan", "linear_scan")


def require_passes(op, dtype, prefixes=("",)):
    (target,) = (
        each
        for each in targets("vulkan", op)
        if (each.device.index, each.kernel.name, each.dtype) == (0, "twopass", dtype)
    )
    results = [run_case(target, case) for case in cases(op) if case.name.startswith(prefixes)]
    wrong = [str(result) for result in results if result.status is not Status.PASSED]
    assert results and not wrong, "\n".join(wrong)
    return len(results)


@pytest.fixture
def stream(adapter):
    """The module, which only imports where there is a loader."""
    return importlib.import_module("opsdispatch.backends.vulkan.runtime.stream")


@pytest.fixture
def spy(monkeypatch):
    """Gives a list that collects a method's results."""

    def watch(owner, name):
        results, original = [], getattr(owner, name)

        def watched(*arguments, **options):
            results.append(original(*arguments, **options))
            return results[-1]

        monkeypatch.setattr(owner, name, watched)
        return results

    return watch


@pytest.mark.parametrize(
    ("op", "dtype"), [*((op, torch.float32) for op in OPS), ("scan", torch.int64)], ids=str
)
def test_kernel_passes_every_case(adapter, op, dtype):
    require_passes(op, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_halves_are_read_written_and_carried_in_float32(adapter, op, dtype):
    """The rest is float32's code, and each further pipeline takes lavapipe a second to compile."""
    prefixes = "same_sign-1", "batches-3-sum", "batches-6-initial", "non_finite-3-sum"
    require_passes(op, dtype, prefixes)


@pytest.mark.parametrize("route", ["imported", "staged", "transferred"])
@pytest.mark.parametrize(
    ("op", "dtype"),
    [("scan", torch.int64), ("linear_scan", torch.float32)],
    ids=str,
)
def test_the_carry_passes_from_piece_to_piece(
    gpu, pretend, stream, spy, monkeypatch, route, op, dtype
):
    if route == "imported" and "host_import" not in gpu.adapter.features:
        pytest.skip("the device cannot import host memory")
    pretend(kind="discrete" if route == "transferred" else "integrated", max_groups=1)
    monkeypatch.setattr(tuning, "BATCH_BYTES", 90_000)
    monkeypatch.setattr(tuning, "MIN_IMPORT_BYTES", 1 if route == "imported" else 1 << 40)
    batches, imports = spy(stream.Batch, "submit"), spy(gpu.memory, "borrow")
    prefixes = "long_batches", "long_non_finite", "tall_and_wide", "one_segment_in", "heads-4-64"
    count = require_passes(op, dtype, (*prefixes, "hub-33-sum", "hub-33-initial", "ties-64-prod"))
    assert len(batches) > 2 * 2 * count  # each case runs twice
    assert any(imports) == (route == "imported")


@pytest.mark.parametrize("op", OPS)
def test_no_buffer_exceeds_the_limit_of_the_device(gpu, pretend, spy, op):
    limit = 64 << 10
    pretend(kind="discrete", max_buffer_bytes=limit)
    buffers = spy(gpu.memory, "take")
    require_passes(op, torch.float32, ("widths-409", "heads-2-4098", "tall_and_wide", "many_seg"))
    assert {buffer.size for buffer in buffers} == {limit}


@pytest.mark.parametrize("shape", ["runs", "tall_tiles", "usual"])
@pytest.mark.parametrize("op", OPS)
def test_the_tilings_of_large_inputs(adapter, spy, monkeypatch, op, shape):
    """Small workgroups bring them within reach of small inputs."""
    monkeypatch.setattr(tuning, "SCAN_THREADS", 32)
    monkeypatch.setitem(tuning.SCAN_ITEMS, torch.float32, 3)
    monkeypatch.setattr(tuning, "SCAN_MOST_THREADS", 512 if shape == "tall_tiles" else 32)
    monkeypatch.setattr(tuning, "SCAN_LEAST_GROUPS", 1 if shape == "runs" else 1 << 30)
    tilings = spy(scan_tiling.Tiler, "choose")
    prefixes = "mixed-33-sum", "mixed-33-initial", "long_batches", "tiny_segments-3", "decaying"
    count = require_passes(op, torch.float32, prefixes)
    assert any(each.run_tiles > 1 for each in tilings) == (shape == "runs")
    assert any(each.threads > 32 for each in tilings) == (shape == "tall_tiles")
    if shape == "usual":
        assert len(tilings) > 2 * 2 * count  # each case runs twice, and some have three levels


def test_overflowing_gates_do_not_spoil_a_state_of_zero(on_vulkan):
    a, b = torch.full((10_000,), 1e10), torch.zeros(10_000)
    a[9000], a[9001:], b[9000:] = 0, 1, 1
    assert torch.equal(on_vulkan(linear_scan, a, b), b.cumsum(0))


def test_logsumexp_keeps_a_tiny_term(on_vulkan):
    out = on_vulkan(scan, torch.tensor([0.0, -20.0]), op="logsumexp")
    assert out[1].item() == pytest.approx(math.exp(-20), rel=1e-5, abs=0)


def test_gradients_stay_on_vulkan(on_vulkan):
    a, b, initial = (torch.rand(rows, 5, requires_grad=True) for rows in (300, 300, 3))

    def gradients(**options):
        out = linear_scan(
            a, scan(b, [0, 7, 7, 300], **options), [0, 9, 9, 300], initial=initial, **options
        )
        return torch.autograd.grad(out.square().sum(), (a, b, initial))

    torch.testing.assert_close(
        on_vulkan(gradients), gradients(backend="reference"), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("function", [scan, lambda x, **options: linear_scan(x, x, **options)])
def test_auto_keeps_scans_from_a_real_gpu(taken_for_real, function):
    (entry,) = explain(function, torch.rand(1 << 14, 64), backend="auto")
    assert "moving the rows takes longer" in str(entry.rejected["vulkan/twopass"])


@pytest.mark.parametrize("op", ["sum", "linear_scan"])
def test_the_benchmark_checks_and_times_the_shaders(adapter, monkeypatch, op):
    monkeypatch.setattr("opsdispatch.backends.vulkan.runtime.stopwatch.WARM_UP_SECONDS", 0.001)
    monkeypatch.setattr(vulkan_scans, "COPY_BYTES", 1 << 16)
    device, inputs = probe.probe()[0], Inputs(skewed(op, 6000, 3), torch.device("cpu"))
    copy, ours = vulkan_scans.measure(
        inputs, vulkan_scans.copy_seconds_per_byte(device), device
    ).rows
    assert copy.timing.median > 0 and ours.timing.median > 0
    assert ours.kernels == ["vulkan/twopass"]
