"""These tests run on the best Vulkan device there is, and fail on any validation message."""

import dataclasses
import importlib
import os
import warnings
from types import SimpleNamespace

import pytest

from opsdispatch import explain
from opsdispatch.backends.vulkan.layer import rates
from opsdispatch.backends.vulkan.layer.offload import Offload
from opsdispatch.backends.vulkan.runtime import devices, probe
from opsdispatch.dispatch.registry import registry
from opsdispatch.dispatch.selector import forget_choices
from opsdispatch.plugin import Unavailable


@pytest.fixture
def missing():
    """Skips for the lack of something that lavapipe has, unless CI has promised lavapipe."""
    return pytest.fail if os.environ.get("REQUIRE_LAVAPIPE") else pytest.skip


def _forget_a_failed_probe():
    """The registry keeps its first answer, from collection, though the drivers answer by now."""
    probed = registry()._probed
    if isinstance(probed.get("vulkan"), Unavailable):
        warnings.warn(f"an earlier probe of Vulkan failed: {probed.pop('vulkan')}", stacklevel=2)
        forget_choices()


@pytest.fixture
def adapter(missing, monkeypatch, capfd):
    monkeypatch.setenv("VK_LOADER_LAYERS_ENABLE", "*validation")
    monkeypatch.setenv("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "true")
    monkeypatch.setenv("VK_KHRONOS_VALIDATION_REPORT_FLAGS", "error,warn")
    monkeypatch.setenv("VK_KHRONOS_VALIDATION_ENABLE_MESSAGE_LIMIT", "false")
    try:
        found = probe.adapters()[0]
    except Unavailable as error:
        missing(f"needs Vulkan: {error}")
    _forget_a_failed_probe()
    yield found
    printed = "".join(capfd.readouterr())
    assert "Validation" not in printed, printed


@pytest.fixture
def gpu(adapter):
    with devices.using(0) as opened:
        pass
    return opened


@pytest.fixture
def pretend(gpu, monkeypatch):
    """Changes what the open device is taken to be."""

    def change(**fields):
        monkeypatch.setattr(gpu, "adapter", dataclasses.replace(gpu.adapter, **fields))

    return change


@pytest.fixture
def taken_for_real(gpu, monkeypatch, request):
    """Has `auto` take the device for a discrete GPU."""
    card = dataclasses.replace(gpu.adapter, kind="discrete")
    monkeypatch.setattr(probe, "adapters", lambda: (card,))
    monkeypatch.setitem(registry()._probed, "vulkan", probe.probe())
    forget_choices()
    request.addfinalizer(forget_choices)


@pytest.fixture
def rates_of_an_h200(monkeypatch):
    """As measured beside 1 or 16 threads of a Xeon. 64 threads count as four times 16."""
    gpu = rates.Costs(6e-14, 9e-13, 1.3e-12, 1.6e-12)
    known = {
        1: rates.Rates(rates.Costs(1.2e-11, 2.2e-10, 4.2e-10, 1.3e-10), gpu, 1.5e-10, 2e-10, 3e-4),
        16: rates.Rates(rates.Costs(1.2e-12, 1.6e-11, 3.5e-11, 4e-11), gpu, 5e-11, 1.1e-10, 4e-4),
    }
    known[64] = known[16]._replace(cpu=rates.Costs(*[cost / 4 for cost in known[16].cpu]))
    monkeypatch.setattr(rates, "rates_of", lambda index, threads: known[threads])


@pytest.fixture
def replace_call(gpu, monkeypatch):
    """Replaces one Vulkan function, where it is called from one module of the runtime."""

    def install(module_name, function, replacement):
        module = importlib.import_module(f"opsdispatch.backends.vulkan.runtime.{module_name}")
        real = module.lib

        class Library:
            def __getattr__(self, name):
                return replacement if name == function else getattr(real, name)

        monkeypatch.setattr(module, "lib", Library())

    return install


@pytest.fixture
def on_vulkan(adapter, monkeypatch):
    """Calls a function, and fails unless all its dispatches, and at least one, went to Vulkan."""
    monkeypatch.setenv("OPSDISPATCH_BACKEND", "vulkan")

    def call(function, *arguments, **options):
        results = []
        entries = explain(lambda: results.append(function(*arguments, **options)))
        assert {entry.backend for entry in entries} == {"vulkan"}
        return results[0]

    return call


@pytest.fixture
def bus(adapter, monkeypatch):
    """Names Vulkan, and notes its programs and the tensors that go up and come down."""
    monkeypatch.setenv("OPSDISPATCH_BACKEND", "vulkan")
    seen = SimpleNamespace(up=[], down=[], runs=[])

    def spy(name, log):
        original = getattr(Offload, name)

        def noted(self, *args):
            log.extend([name] if name == "run" else [(x.shape, x.dtype) for x in args[-1]])
            return original(self, *args)

        monkeypatch.setattr(Offload, name, noted)

    for name, log in ("upload", seen.up), ("download", seen.down), ("run", seen.runs):
        spy(name, log)
    return seen
