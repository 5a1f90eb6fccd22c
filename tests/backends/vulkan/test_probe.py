"""Finding devices, and saying why there are none."""

import dataclasses
import mmap
import sys
from types import SimpleNamespace

import pytest
import torch

from opsdispatch import explain, segment_matmul
from opsdispatch.backends.vulkan.layer import rates
from opsdispatch.backends.vulkan.ops import cost, tiling
from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.backends.vulkan.runtime.adapter import Adapter, MatrixShape
from opsdispatch.dispatch import BackendError, select
from opsdispatch.plugin import Device, Problem, Unavailable

CPU = torch.device("cpu")
CARD = Adapter(
    name="card",
    identity="",
    kind="discrete",
    lacks=(),
    subgroup_size=32,
    min_subgroup_size=32,
    max_threads=1024,
    max_subgroups=32,
    shared_bytes=48 << 10,
    import_alignment=4096,
    shapes=(MatrixShape("float16", 16, 16, 16, 0),),
)


def refusal():
    with pytest.raises(Unavailable) as caught:
        probe.adapters.__wrapped__()
    return caught.value


def test_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "vulkan", None)
    assert "[vulkan]" in refusal().remedy


@pytest.mark.parametrize(
    ("package", "reason", "remedy"),
    [
        ("raise OSError", "no Vulkan loader", "libvulkan1"),
        ("import os; os.kill(os.getpid(), 9)", "crashed with signal 9", "driver"),
    ],
)
def test_without_a_loader_or_with_a_crash(monkeypatch, tmp_path, package, reason, remedy):
    (tmp_path / "vulkan.py").write_text(package)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OPSDISPATCH_CACHE_DIR", str(tmp_path))
    error = refusal()
    assert reason in error.reason
    assert remedy in error.remedy


def test_without_a_driver_info_gives_the_remedy(adapter, run_python, tmp_path):
    program = "from opsdispatch.cli import main; main(['info'])"
    finished = run_python(program, VK_DRIVER_FILES=str(tmp_path / "none.json"))
    assert "vulkan: unavailable: no Vulkan driver works" in finished.stdout
    assert "install your GPU's Vulkan driver" in finished.stdout


def test_devices_that_lack_the_basics_are_left_out_and_software_comes_last(monkeypatch):
    old = dataclasses.replace(CARD, name="old", lacks=("Vulkan 1.2",))
    software = dataclasses.replace(CARD, kind="software")
    monkeypatch.setattr(probe, "_query_devices", lambda: [software, old, CARD])
    assert probe.adapters.__wrapped__() == (CARD, software)
    monkeypatch.setattr(probe, "_query_devices", lambda: [old])
    assert refusal().reason == "old lacks Vulkan 1.2"


def test_an_ordinary_call_loads_no_driver_and_prints_nothing(adapter, run_python):
    finished = run_python("""
        import pathlib, sys, torch, opsdispatch
        x = torch.ones(1, 1)
        (entry,) = opsdispatch.explain(opsdispatch.segment_matmul, x, [0, 1], x[None])
        assert entry.backend == "cpu" and "vulkan" not in sys.modules
        maps = pathlib.Path("/proc/self/maps")
        assert not maps.exists() or "libvulkan" not in maps.read_text()
    """)
    assert finished.stdout + finished.stderr == ""


def test_auto_passes_over_a_software_device(adapter, example):
    if adapter.kind != "software":
        pytest.skip("the device is a real one")
    it = example()
    (entry,) = explain(segment_matmul, it.x, it.ptr, it.w)
    assert f"{adapter.name} is a software device" in entry.rejected["vulkan/tiled"]


def test_lavapipe_gets_no_coopmat2_for_listing_the_extension(gpu):
    if "VK_NV_cooperative_matrix2" not in gpu.physical.extensions or gpu.adapter.kind != "software":
        pytest.skip("needs a lavapipe that lists NV_cooperative_matrix2")
    assert "coopmat.f16" in gpu.adapter.features
    assert "coopmat2.workgroup" not in gpu.adapter.features


@pytest.mark.parametrize(
    ("narrow_m", "narrow_threads", "count"), [(32, 128, 1), (64, 128, 0), (32, 256, 0)]
)
def test_coopmat2_needs_a_float16_accumulator_too(gpu, narrow_m, narrow_threads, count):
    from opsdispatch.backends.vulkan.runtime.api import lib, struct

    half, scope = lib.VK_COMPONENT_TYPE_FLOAT16_KHR, lib.VK_SCOPE_WORKGROUP_KHR

    def row(sums, m, threads):
        sizes = {"MSize": m, "NSize": 16, "KSize": 16, "scope": scope, "invocations": threads}
        types = {"AType": half, "BType": half, "CType": sums, "ResultType": sums}
        return struct("CooperativeMatrixFlexibleDimensionsPropertiesNV", **sizes, **types)

    rows = [row(lib.VK_COMPONENT_TYPE_FLOAT32_KHR, 32, 128), row(half, narrow_m, narrow_threads)]
    shapes = list(gpu.physical._usable(rows, scope))
    assert shapes == [MatrixShape("float16", 32, 16, 16, 128)] * count


def test_cuda_tensors_are_rejected_with_the_reason():
    on_gpu = SimpleNamespace(device=torch.device("cuda:0"), dtype=torch.float32)
    with pytest.raises(BackendError, match=r"vulkan/tiled +takes tensors on cpu"):
        select("vulkan", "segment_matmul", on_gpu, 8, 8, 1, 1)


@pytest.mark.parametrize(
    ("fields", "features"),
    [
        ({"driver": 1}, ["host_import"]),
        ({"driver": 1, "fast_packed_dot": True}, ["host_import", "coopmat.f16"]),
        ({"driver": 3}, ["host_import", "coopmat.f16"]),
        ({"vendor": 0x8086, "min_subgroup_size": 8}, ["host_import"]),
        ({"vendor": 0x8086, "min_subgroup_size": 16}, ["host_import", "coopmat.f16"]),
        ({"driver": 14}, ["coopmat.f16"]),
    ],
    ids=["AMD RDNA2", "AMD RDNA3", "RADV", "Intel Xe", "Intel Xe2", "MoltenVK"],
)
def test_quirks(fields, features):
    assert dataclasses.replace(CARD, **fields).features == features


def chosen_tile(monkeypatch, tier, **fields):
    monkeypatch.setattr(probe, "adapters", lambda: (dataclasses.replace(CARD, **fields),))
    problem = Problem(op="segment_matmul", device=CPU, dtype=torch.float16, k=512, n=512)
    return tiling.choose(tier, problem, Device(name="card")).tile


@pytest.mark.parametrize(("subgroup", "shape"), [(64, (16, 16, 16)), (16, (8, 16, 16))])
def test_coopmat_takes_the_shape_and_subgroup_of_the_device(monkeypatch, subgroup, shape):
    shapes = (MatrixShape("float16", 24, 24, 24, 0), MatrixShape("float16", *shape, 0))
    tile = chosen_tile(monkeypatch, "coopmat", subgroup_size=subgroup, shapes=shapes)
    assert tile.tuning[1:] == (subgroup, *shape)
    assert tile.threads % subgroup == 0


@pytest.mark.parametrize(("most", "is_refused"), [(2, True), (4, False)])
def test_coopmat_keeps_to_the_subgroups_that_a_workgroup_may_have(monkeypatch, most, is_refused):
    monkeypatch.setattr(probe, "adapters", lambda: (dataclasses.replace(CARD, max_subgroups=most),))
    problem = Problem(op="segment_matmul", device=CPU, dtype=torch.float16, k=512, n=512)
    assert any(tiling.cannot("coopmat", problem, Device(name="card"))) == is_refused


@pytest.mark.parametrize(
    ("lengths", "expected"), [([2, 3, 3, 3], [1, 2, 3]), ([3, 2], [1, 2]), ([1, 2] * 9, [1])]
)
def test_a_list_may_change_between_counting_and_filling(adapter, lengths, expected):
    from opsdispatch.backends.vulkan.runtime import api

    remaining = iter(lengths)

    def enumerate_layers(count, items):
        length = next(remaining)
        count[0] = min(count[0], length) if items else length
        for place in range(count[0] if items else 0):
            items[place].specVersion = place + 1
        return api.lib.VK_INCOMPLETE if count[0] < length else api.lib.VK_SUCCESS

    listed = api.listing("LayerProperties", enumerate_layers)
    assert [each.specVersion for each in listed] == expected


@pytest.mark.parametrize(
    ("bits", "pages", "imports"),
    [(4, 1, True), (2, 1, False), (5, 1, False), (4, 16, False)],
    ids=["importable", "exportable", "dedicated", "coarse"],
)
def test_host_import_takes_more_than_the_extension(
    gpu, missing, replace_call, bits, pages, imports
):
    from opsdispatch.backends.vulkan.runtime import device_query

    if "host_import" not in gpu.adapter.features:
        missing("the device cannot import host memory")

    def answer(device, asked, properties):
        properties.externalMemoryProperties.externalMemoryFeatures = bits

    replace_call("device_query", "vkGetPhysicalDeviceExternalBufferProperties", answer)
    physical = device_query.PhysicalDevice(gpu.physical.instance, gpu.physical.handle)
    limits = physical._properties["VK_EXT_external_memory_host"]
    limits.minImportedHostPointerAlignment = pages * mmap.PAGESIZE
    assert ("host_import" in physical._describe().features) == imports


@pytest.mark.parametrize("subgroup_size", [16, 32])
def test_sums_take_at_most_half_the_registers_of_intels_xe2(monkeypatch, subgroup_size):
    sizes = {"subgroup_size": subgroup_size, "min_subgroup_size": 16}
    tile = chosen_tile(monkeypatch, "coopmat", vendor=0x8086, **sizes)
    assert 4 * tile.height * tile.width // (tile.threads // subgroup_size) == 4096


def test_tiled_fits_the_least_that_vulkan_guarantees(monkeypatch):
    tile = chosen_tile(monkeypatch, "tiled", max_threads=128, shared_bytes=16384)
    assert tile.threads <= 128
    assert 4 * (tile.height + tile.width) * tile.depth < 16384


@pytest.mark.parametrize(
    ("threads", "rows", "dtype", "first_width"),
    [
        (16, 1 << 16, torch.float32, 512),
        (16, 1 << 16, torch.float16, 256),
        (1, 1 << 16, torch.float32, 128),
        (1, 1 << 16, torch.float16, 128),
        (16, 1 << 7, torch.float32, None),
    ],
)
def test_auto_wants_the_gpu_from_where_it_wins(
    rates_of_an_h200, monkeypatch, threads, rows, dtype, first_width
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    base = Problem(op="segment_matmul", device=CPU, dtype=dtype, rows=rows, segments=32)
    widths = [16 << step for step in range(8)]

    def is_wanted(width):
        problem = dataclasses.replace(base, k=width, n=width)
        return not list(cost.product_should_not(problem, Device(name="card")))

    expected = [width for width in widths if first_width and width >= first_width]
    assert list(filter(is_wanted, widths)) == expected


def test_auto_never_wants_a_gpu_that_is_no_quicker_than_the_cpu(rates_of_an_h200, monkeypatch):
    usual = rates.rates_of(0, 16)
    monkeypatch.setattr(rates, "rates_of", lambda *_: usual._replace(gpu=usual.cpu))
    base = Problem(op="segment_matmul", device=CPU, dtype=torch.float32, rows=1 << 16, segments=32)
    for width in [16 << step for step in range(8)]:
        problem = dataclasses.replace(base, k=width, n=width)
        assert list(cost.product_should_not(problem, Device(name="card")))


def test_auto_sends_a_large_product_to_a_real_gpu_and_keeps_a_small_one(
    taken_for_real, rates_of_an_h200, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    def chosen(rows):
        x, weight = torch.ones(rows, 512), torch.ones(1, 512, 512)
        return explain(segment_matmul, x, [0, rows], weight)[0].backend

    assert [chosen(10), chosen(1000)] == ["cpu", "vulkan"]
