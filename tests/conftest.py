"""Fixtures for all tests. `pytest -m gpu` runs those that need a CUDA device."""

import gc
import importlib
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import HealthCheck, settings

from opsdispatch import hookimpl, reference
from opsdispatch.core import ration
from opsdispatch.dispatch import explanation, registry, selector
from opsdispatch.plans import bounds
from opsdispatch.plugin import API_VERSION, Backend, Device, Kernel
from opsdispatch.reference.gather import gathered_dot, segment_sum
from opsdispatch.reference.products import segment_matmul, segment_outer

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the long sweeps in full")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("exhaustive") and not config.getoption("exhaustive"):
            item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))
    gc.freeze()  # or every full collection would walk all of torch's modules and all the tests


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks at exit


@pytest.fixture
def is_exhaustive(request):
    return request.config.getoption("exhaustive")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """Gives each test the default settings and a seed, and keeps its faults from the next test."""
    monkeypatch.delenv("OPSDISPATCH_BACKEND", raising=False)
    monkeypatch.delenv("OPSDISPATCH_BOUNDS_CHECK", raising=False)
    # Most tests make each call once, and would otherwise seldom run a program.
    monkeypatch.setattr(ration, "CALLS_FOR_A_RECORDING", 0)
    torch.manual_seed(0)
    yield
    if bounds._mailbox is not None:
        torch.cuda.synchronize()
        unreported = bounds._mailbox.take()
        assert unreported is None, f"the test left a fault behind: {unreported}"


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu, id="cuda")])
def any_device(request):
    """Each device, for a test that may run any backend there, or none."""
    return torch.device(request.param)


class _Overhearing:
    """Stands in for `explain`'s logs. Unlike those, it hears other threads too."""

    def __init__(self, log):
        self._log, self._own = log, threading.local()

    @property
    def logs(self):
        return getattr(self._own, "logs", (self._log,))

    @logs.setter
    def logs(self, logs):
        self._own.logs = logs


def _requiring_native_backend(device, monkeypatch):
    choices = []
    monkeypatch.setattr(explanation, "_listeners", _Overhearing(choices))
    monkeypatch.setattr(explanation.Listening, "count", explanation.Listening.count + 1)
    yield device
    here = [choice for choice in choices if choice.problem.device == device]
    assert here, f"no product ran on {device}"
    for choice in here:
        assert choice.backend == device.type, f"the native backend did not run: {choice}"


@pytest.fixture
def device(any_device, monkeypatch):
    """Each device. The test fails unless products ran there, all on the device's own backend."""
    yield from _requiring_native_backend(any_device, monkeypatch)


@pytest.fixture
def cuda(monkeypatch):
    """As `device`, for a test that is marked `gpu`."""
    yield from _requiring_native_backend(torch.device("cuda:0"), monkeypatch)


@pytest.fixture
def mock_driver(monkeypatch):
    """Stands in for the CUDA driver. The calls that open a GPU and load a kernel all succeed."""
    # NVRTC's bindings link to the real driver's types on import, and cannot link to a mock.
    importlib.import_module("cuda.bindings.nvrtc")
    driver = MagicMock(CUresult=importlib.import_module("cuda.bindings.driver").CUresult)
    for name in (
        *("cuInit", "cuDeviceGet", "cuDeviceGetAttribute", "cuDevicePrimaryCtxRetain"),
        *("cuCtxPushCurrent", "cuModuleGetFunction", "cuFuncGetAttribute", "cuFuncSetAttribute"),
        *("cuDriverGetVersion", "cuGetProcAddress", "cuModuleLoadData"),
    ):
        getattr(driver, name).return_value = driver.CUresult.CUDA_SUCCESS, 1
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver)
    return driver


@pytest.fixture
def poisoned_allocations():
    """Has `torch.empty` return NaN, so that an unwritten output cannot pass by luck."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def example():
    """Makes a product small enough to check by eye, with `dx` and `dw` for the sum of `out`."""

    def make(device="cpu", dtype=torch.float32, requires_grad=False):
        def tensor(values, **options):
            return torch.tensor(values, dtype=dtype, device=device, **options)

        return SimpleNamespace(
            x=tensor([[1, 2], [3, 4], [5, 6]], requires_grad=requires_grad),
            w=tensor([[[1], [1]], [[10], [10]], [[100], [100]]], requires_grad=requires_grad),
            ptr=torch.tensor([0, 1, 1, 3], device=device),
            types=torch.tensor([0, 2, 2], device=device),
            out=[[3], [700], [1100]],
            dx=[[1, 1], [100, 100], [100, 100]],
            dw=[[[1], [2]], [[0], [0]], [[8], [10]]],
        )

    return make


@pytest.fixture
def run_python():
    """Runs a program in a fresh interpreter, which must succeed."""

    def run(source, **environment):
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        finished = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
            capture_output=True,
            text=True,
            check=False,
        )
        assert finished.returncode == 0, finished.stderr
        return finished

    return run


@pytest.fixture
def plugin():
    """Makes a plugin's source. Each kernel is given as the fields in which it is unusual."""

    def make(name, *kernels, **fields):
        usual = {"op": "segment_matmul", "name": "only", "run": segment_matmul}
        declared = [Kernel(**usual | kernel) for kernel in kernels or [{}]]
        fields = {"api_version": API_VERSION, "probe": lambda: [Device(name="chip")]} | fields
        backend = Backend(name=name, kernels=declared, **fields)
        return name, lambda: type("Plugin", (), {"opsdispatch_backends": hookimpl(lambda: backend)})

    return make


@pytest.fixture
def install(monkeypatch):
    """Replaces the installed backends with the reference and the given plugins."""

    def replace(*sources):
        replacement = registry.Registry([("reference", lambda: reference), *sources])
        monkeypatch.setattr(registry, "_registry", replacement)
        selector.forget_choices()
        return replacement

    yield replace
    selector.forget_choices()


@pytest.fixture
def without_attention(plugin, install):
    """The name of a backend that has only primitives of the first plugin API."""
    runs = segment_matmul, segment_outer, segment_sum, gathered_dot
    install(plugin("basic", *({"op": run.__name__, "run": run} for run in runs)))
    return "basic"
