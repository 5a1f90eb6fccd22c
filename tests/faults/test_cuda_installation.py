"""Missing parts of the CUDA toolchain, and a driver that refuses, all without a GPU."""

import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version
from torch.torch_version import TorchVersion

from opsdispatch.backends.cuda.ops import plans
from opsdispatch.backends.cuda.runtime import compiler
from opsdispatch.backends.cuda.runtime import gpu as runtime
from opsdispatch.backends.cuda.runtime.probe import probe
from opsdispatch.backends.cuda.runtime.toolchain import _HEADERS, toolchain
from opsdispatch.plans.checks import on_device
from opsdispatch.plugin import Unavailable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # which pytest brings

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC")


def refusal():
    with pytest.raises(Unavailable) as caught:
        toolchain.__wrapped__()
    return caught.value


def remedy_for(error):
    command = error.remedy.partition("run: ")[2]
    assert re.fullmatch(r'pip install( "[^"\'$%`]+")+', command)  # alike in sh and in cmd.exe
    return {each.name: each.specifier for each in map(Requirement, shlex.split(command)[2:])}


@pytest.mark.parametrize(("version", "other"), [("13.0", "12.9.4"), ("12.8", "13.0.3")])
def test_remedy_for_a_missing_extra_needs_no_index_to_have_us(monkeypatch, version, other):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    monkeypatch.setattr(torch.version, "cuda", version)
    error = refusal()
    assert "cuda-bindings cannot be imported" in error.reason
    remedy = remedy_for(error)
    assert version in remedy["cuda-bindings"]
    assert other not in remedy["cuda-bindings"]
    assert remedy["torch"] == f"=={Version(torch.__version__).public}"

    declared = map(Requirement, PROJECT["optional-dependencies"]["cuda"])
    extra = {each.name: each.specifier for each in declared if not each.marker}
    for name, _, _ in _HEADERS[Version(version).major]:
        assert remedy[name] == (f"=={version}.*" if "runtime" in name else extra[name])


@pytest.mark.parametrize(
    ("cuda", "words"), [(None, 'pip install ".[cuda]"'), ("12.8", "a driver for CUDA 12.8")]
)
def test_a_torch_without_a_gpu_gets_a_remedy(monkeypatch, cuda, words):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Unavailable) as caught:
        probe()
    assert words in caught.value.remedy


def test_a_driver_older_than_nvrtc_gets_the_toolchain_of_torch(mock_driver, monkeypatch):
    major = toolchain().nvrtc.nvrtcVersion()[1]
    mock_driver.cuDriverGetVersion.return_value = 0, 1000 * major
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert probe() == []
    mock_driver.cuDriverGetVersion.return_value = 0, 1000 * (major - 1) + 80
    with pytest.raises(Unavailable, match=f"too old for NVRTC {major}") as caught:
        probe()
    assert remedy_for(caught.value)["nvidia-cuda-nvrtc-cu12"] == "==12.8.*"


@pytest.mark.parametrize(
    ("version", "words", "package"),
    [
        ("13.1", "no libnvrtc.so.13\nlooked in...", "nvidia-cuda-nvrtc==13.1.*"),
        ("12.8", "", "nvidia-cuda-nvrtc-cu12==12.8.*"),
    ],
)
def test_remedy_for_a_missing_nvrtc_matches_torch(monkeypatch, version, words, package):
    bindings = MagicMock(**{"nvrtcVersion.side_effect": RuntimeError(words)})
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", bindings)
    monkeypatch.setattr(torch.version, "cuda", version)
    error = refusal()
    assert error.reason.startswith("NVRTC cannot be loaded")
    assert "\n" not in error.reason
    assert package in shlex.split(error.remedy)


def test_gpu_newer_than_nvrtc_gets_the_code_of_its_family():
    assert [compiler.architecture_for(8, minor) for minor in (0, 5, 6)] == [
        "sm_80",
        "sm_80",
        "sm_86",
    ]
    assert compiler.architecture_for(9, 7) == "sm_90"
    with pytest.raises(Unavailable, match=r"NVRTC compiles for sm_\d+ to sm_\d+, not sm_990"):
        compiler.architecture_for(99, 0)


def test_nvrtc_out_of_memory_is_not_taken_for_a_bad_kernel(monkeypatch):
    nvrtc = toolchain().nvrtc
    full = nvrtc.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY
    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", lambda *_: (full,))
    with pytest.raises(MemoryError, match=r"plans\.cu"):
        compiler._run_nvrtc("plans/plans.cu", [])


@pytest.fixture
def card(mock_driver, monkeypatch):
    """A driver that has no room for code until torch has given back its idle blocks."""
    card = SimpleNamespace(full=True, in_use=False, capturing=False)
    status = mock_driver.CUresult
    mock_driver.cuModuleLoadData = lambda code: (
        status.CUDA_ERROR_OUT_OF_MEMORY if card.full else status.CUDA_SUCCESS,
        1,
    )
    monkeypatch.setattr(runtime, "compile_variant", lambda *_: b"code")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: card.capturing)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(card, "full", card.in_use))
    gpu = runtime.Gpu(0)
    card.load = lambda: gpu.function(plans.VARIANT, "check_ptr")
    yield card
    assert mock_driver.cuCtxPushCurrent.call_count == mock_driver.cuCtxPopCurrent.call_count


@pytest.mark.parametrize("obstacle", ["in_use", "capturing"])
def test_code_takes_the_room_of_idle_blocks_when_it_can(card, obstacle):
    setattr(card, obstacle, True)
    with pytest.raises(torch.OutOfMemoryError, match="could not load check_ptr"):
        card.load()
    setattr(card, obstacle, False)
    assert isinstance(card.load(), runtime.Function)


def test_old_torch_refuses_a_host_plan_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.10.0+cu128"))
    with pytest.raises(RuntimeError, match=r"captured.*to be on cuda:0"):
        on_device(torch.tensor([0, 3]), torch.device("cuda:0"))
