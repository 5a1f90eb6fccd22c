"""The matrix-state scans' conformance cases, whole and in batches, and their choice of kernel."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from opsdispatch import gated_delta_scan
from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.ops import delta_tiling
from opsdispatch.backends.vulkan.runtime import devices, probe
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites import vulkan_delta
from opsdispatch.bench.workloads import ragged as workloads
from opsdispatch.bench.workloads.delta_inputs import Inputs, Shape
from opsdispatch.conformance import Status, cases, run_case, targets
from opsdispatch.dispatch import BackendError, select

CPU = torch.device("cpu")
SCAN, CHUNKS = "gated_delta_scan", "chunk_states"
FEATURES = {"coopmat2": "coopmat2.conversions", "coopmat": "coopmat.f16"}


def is_small(case):
    """These share a pipeline, and lavapipe takes seconds to compile each further one."""
    return case.k <= 32 and (not hasattr(case, "data") or "beta" in case.flags)


@pytest.fixture
def require_passes(adapter, missing, is_exhaustive):
    slow = () if is_exhaustive or adapter.kind != "software" else ("many_chunks", "many_tokens")

    def check(op, kernel, dtype, is_wanted):
        if (feature := FEATURES.get(kernel, "subgroup.shuffle")) not in adapter.features:
            missing(f"{adapter.name} lacks {feature}")
        needs_bfloat16 = kernel in FEATURES and dtype == torch.bfloat16
        if needs_bfloat16 and "coopmat.bf16" not in adapter.features:
            pytest.skip(f"{adapter.name} lacks coopmat.bf16")
        (target,) = (
            each
            for each in targets("vulkan", op)
            if (each.device.index, each.kernel.name, each.dtype) == (0, kernel, dtype)
        )
        chosen = [case for case in cases(op) if is_wanted(case) and not case.name.startswith(slow)]
        results = [run_case(target, case) for case in chosen]
        wrong = [
            str(result)
            for result in results
            if result.status is not (Status.PASSED if result.case.k <= 256 else Status.UNSUPPORTED)
        ]
        assert results and not wrong, "\n".join(wrong)
        return len(results)

    return check


@pytest.mark.parametrize(
    ("op", "kernel", "dtype"),
    [(SCAN, "recurrent", torch.float32), (CHUNKS, "recurrent", torch.float32)],
    ids=str,
)
def test_kernel_passes_every_case(require_passes, op, kernel, dtype):
    require_passes(op, kernel, dtype, lambda case: True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_chunks_pass_the_cases(require_passes, adapter, dtype):
    """On lavapipe, without the three pipelines for long keys and no `beta`."""

    def is_wanted(case):
        return adapter.kind != "software" or case.k <= 32 or "beta" in case.flags

    require_passes(SCAN, "coopmat2", dtype, is_wanted)


@pytest.mark.parametrize(
    ("op", "kernel", "dtype"),
    [
        (SCAN, "recurrent", torch.float16),
        (SCAN, "recurrent", torch.bfloat16),
        (SCAN, "coopmat", torch.float16),
        (SCAN, "coopmat", torch.bfloat16),
        (CHUNKS, "recurrent", torch.bfloat16),
    ],
    ids=str,
)
def test_kernel_that_differs_only_in_its_conversions(require_passes, adapter, op, kernel, dtype):
    require_passes(op, kernel, dtype, lambda case: adapter.kind != "software" or is_small(case))


@pytest.fixture
def spy(monkeypatch):
    """Gives a list that collects a method's results."""

    def watch(owner, name):
        results, original = [], getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **kw: results.append(original(*args, **kw)) or results[-1]
        )
        return results

    return watch


BATCHED = [
    (SCAN, "recurrent", torch.float32),
    (SCAN, "coopmat", torch.float16),
    (CHUNKS, "recurrent", torch.float32),
]


@pytest.mark.parametrize("route", ["imported", "staged", "transferred"])
@pytest.mark.parametrize(("op", "kernel", "dtype"), BATCHED, ids=str)
def test_states_pass_from_batch_to_batch(
    require_passes, gpu, pretend, spy, monkeypatch, route, op, kernel, dtype
):
    if route == "imported" and "host_import" not in gpu.adapter.features:
        pytest.skip("the device cannot import host memory")
    stream = importlib.import_module("opsdispatch.backends.vulkan.runtime.stream")
    pretend(kind="discrete" if route == "transferred" else "integrated", max_groups=3)
    monkeypatch.setattr(tuning, "BATCH_BYTES", 30_000)
    monkeypatch.setattr(tuning, "MIN_IMPORT_BYTES", 1 if route == "imported" else 1 << 40)
    batches, imports = spy(stream.Batch, "submit"), spy(gpu.memory, "borrow")
    prefixes = "mixed", "non_finite", "around", "long", "heads-2", "widths-17", "widths-16x17"
    count = require_passes(
        op, kernel, dtype, lambda case: case.name.startswith(prefixes) and is_small(case)
    )
    assert len(batches) > 3 * 2 * count  # each case runs twice
    assert any(imports) == (route == "imported")


@pytest.mark.parametrize(("op", "kernel", "dtype"), BATCHED, ids=str)
def test_no_buffer_exceeds_the_limit_of_the_device(
    require_passes, gpu, pretend, spy, op, kernel, dtype
):
    limit = 64 << 10
    pretend(kind="discrete", max_buffer_bytes=limit)
    buffers = spy(gpu.memory, "take")
    require_passes(op, kernel, dtype, lambda case: case.name.startswith(("long", "tiny")))
    assert {buffer.size for buffer in buffers} == {limit}


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("coopmat2", torch.float16), ("recurrent", torch.float32)], ids=str
)
def test_the_wide_blocks_of_many_states(require_passes, spy, monkeypatch, kernel, dtype):
    monkeypatch.setattr(tuning, "DELTA_ENOUGH_GROUPS", 1)
    chosen = spy(delta_tiling, "teams" if kernel == "recurrent" else "chunking")
    require_passes(SCAN, kernel, dtype, lambda case: case.name == "widths-48x80-beta-initial")
    assert {each.width for each in chosen} == {64}


@pytest.mark.parametrize(
    ("heads", "k", "n", "reason"),
    [(1, 257, 1, "at most 256 elements"), (1 << 13, 256, 512, "4,294,967,296 bytes in one buffer")],
)
def test_what_is_too_large_is_refused(adapter, heads, k, n, reason):
    keys, values, g = torch.ones(1, 1, k), torch.ones(1, heads, n), torch.zeros(1, heads)
    with pytest.raises(BackendError, match=reason):
        gated_delta_scan(keys, keys, values, g, None, backend="vulkan")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_gradients_stay_on_vulkan(on_vulkan, dtype):
    operands = Inputs(Shape(1, 150, 2, 12), dtype, CPU).operands
    leaves = [each.requires_grad_() for each in (*operands, torch.randn(3, 2, 12, 12))]

    def gradients(**options):
        out, final = gated_delta_scan(*leaves[:5], [0, 9, 9, 150], initial=leaves[5], **options)
        return torch.autograd.grad(out.float().sum() + final.square().sum(), leaves)

    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(
        on_vulkan(gradients), gradients(backend="reference"), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize(
    ("threads", "dtype", "tokens", "expected"),
    [
        (1, torch.float16, 8192, "vulkan/coopmat"),
        (1, torch.float32, 8192, "vulkan/recurrent"),
        (1, torch.float16, 1, "cpu/"),
        (16, torch.float16, 16, "cpu/"),
        (64, torch.float16, 8192, "cpu/"),
    ],
    ids=str,
)
def test_auto_takes_a_real_gpu_only_where_it_pays(
    taken_for_real, rates_of_an_h200, monkeypatch, threads, dtype, tokens, expected
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(devices, "prepare", lambda *_: None)  # nothing runs
    like = SimpleNamespace(device=CPU, dtype=dtype)
    choice = select("auto", SCAN, like, 256, 256, tokens, 1, ("beta",), 32)
    assert f"{choice.backend}/{choice.kernel}".startswith(expected)


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "recurrent"), (512, "coopmat")])
def test_the_length_decides_even_where_the_cpu_would_be_quicker(adapter, tokens, kernel):
    like = SimpleNamespace(device=CPU, dtype=torch.float16)
    assert select("vulkan", SCAN, like, 16, 16, tokens, 1, ("beta",)).kernel.startswith(kernel)


def test_the_benchmark_checks_and_times_each_kernel(adapter, monkeypatch):
    monkeypatch.setattr("opsdispatch.backends.vulkan.runtime.stopwatch.WARM_UP_SECONDS", 0.001)
    shape, settings = Shape(2, 70, 2, 16), Settings(CPU, budget=0.001)
    rows = vulkan_delta.measure(shape, workloads.FLOAT16, probe.probe()[0], settings).rows
    assert all(row.timing.median > 0 for row in rows)
    assert {"vulkan/coopmat", "vulkan/recurrent"} <= {row.kernels[0] for row in rows}
    rows = vulkan_delta.measure_with_transfers(shape, workloads.FLOAT32, settings).rows
    assert all(row.timing for row in rows)
    assert [row.kernels[0].partition("/")[0] for row in rows] == ["cpu", "vulkan", "cpu"]
