"""Plugins are installed as pip would leave them, and a broken one costs only itself."""

import importlib
import sys
import warnings

import pytest
import torch

from opsdispatch import BackendError, explain, typed_matmul
from opsdispatch.cli import main

PLUGIN = """
import sys
from opsdispatch.plugin import API_VERSION, Backend, Device, Kernel, hookimpl
from opsdispatch.reference.products import segment_matmul

kernel = dict(op="segment_matmul", name="only", run=segment_matmul, rank=1000)
backend = dict(name={name!r}, api_version=API_VERSION, probe=lambda: [Device(name="chip")])

@hookimpl
def opsdispatch_backends():
    return [Backend(**dict(kernels=[Kernel(**kernel)]) | backend)]

{slip}
"""

SLIPS = {
    "import no_such_library": "No module named 'no_such_library'",
    "def (": "SyntaxError",
    "sys.exit('no driver')": "SystemExit: no driver",
    "opsdispatch_backends = hookimpl(lambda: 1 / 0)": "ZeroDivisionError",
    "opsdispatch_backends = hookimpl(lambda: [backend])": "must be a Backend, got dict",
    "opsdispatch_backends = hookimpl(lambda version: [])": "PluginValidationError",
    "backend.update(name='cpu')": "the backend name 'cpu' is taken",
    "backend.update(name='Bad One')": "not a name of lower-case letters",
    "backend.update(kernels=iter([Kernel(**kernel)]))": "kernels must be a Sequence",
    "backend.update(device_types=7)": "device_types must be a Collection, got int",
    "backend.update(probe=lambda: sys.exit('no driver'))": "SystemExit: no driver",
    "backend.update(probe=lambda: ['chip'])": "must be a Device, got str",
    "backend.update(probe=lambda: [Device(name='a', features=None)])": "must be a Collection",
    "kernel.update(rank=None)": "rank must be a Real, got NoneType",
    "kernel.update(features='avx2')": "features must be a Collection, got str",
    "kernel.update(cannot=lambda problem, device: None)": "could not judge the problem",
    "kernel.update(cannot=lambda problem, device: [True])": "reason must be a string, got bool",
    "kernel.update(should_not=lambda problem, device: [1])": "reason must be a string, got int",
    "kernel.update(run=None, build=lambda problem, device: None)": "gave None, not a function",
}


@pytest.fixture
def install(tmp_path, monkeypatch, fresh_registry):
    modules = []

    def write(name, slip=""):
        modules.append(f"{name}_plugin")
        (tmp_path / f"{name}_plugin.py").write_text(PLUGIN.format(name=name, slip=slip))
        record = tmp_path / f"{name}-1.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[opsdispatch]\n{name} = {name}_plugin\n")
        importlib.invalidate_caches()
        return record

    monkeypatch.setenv("OPSDISPATCH_PLUGINS", "bad,good")
    monkeypatch.syspath_prepend(tmp_path)
    write("good", "kernel.update(rank=999)")
    yield write
    for module in modules:
        sys.modules.pop(module, None)


def train_twice(example):
    """The backends that ran, and our warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in torch.float32, torch.float64:
            f = example(dtype=dtype, requires_grad=True)
            ran = explain(lambda f=f: typed_matmul(f.x, f.types, f.w).sum().backward())
            assert (f.x.grad.tolist(), f.w.grad.tolist()) == (f.dx, f.dw)
    said = [str(each.message) for each in caught]
    return {entry.backend for entry in ran}, [text for text in said if "opsdispatch" in text]


@pytest.mark.parametrize(("slip", "cause"), SLIPS.items(), ids=list(SLIPS))
def test_broken_plugin_is_named_once_and_the_others_train(install, example, slip, cause):
    install("bad", slip)
    backends, (warning,) = train_twice(example)
    assert backends == {"good", "cpu"}
    assert "bad" in warning
    assert cause in warning
    f = example()
    with pytest.raises(BackendError, match=cause):
        typed_matmul(f.x, f.types, f.w, backend="bad")


def test_info_shows_a_plugin_that_was_not_loaded(install, capsys):
    install("bad", "import no_such_library")
    assert main(["info"]) == 0
    report = capsys.readouterr().out
    assert "plugin bad: not loaded: ModuleNotFoundError" in report
    assert "good: available" in report


def test_damaged_metadata_of_one_package_hides_no_other(install, example):
    (install("bad") / "entry_points.txt").write_text("[console_scripts]\nhalf a line\n")
    backends, (warning,) = train_twice(example)
    assert backends == {"good", "cpu"}
    assert "entry points of 'bad' cannot be read" in warning


@pytest.mark.parametrize("name", ["MemoryError", "torch.OutOfMemoryError"])
def test_lack_of_memory_does_not_rule_a_kernel_out(install, example, name):
    slip = f"""
import torch
attempts = []
def build(problem, device):
    attempts.append(problem)
    if len(attempts) == 1:
        raise {name}
    return segment_matmul
kernel.update(run=None, build=build)
"""
    install("bad", slip)
    f = example()
    with pytest.raises((MemoryError, torch.OutOfMemoryError)):
        typed_matmul(f.x, f.types, f.w)
    assert explain(typed_matmul, f.x, f.types, f.w)[0].backend == "bad"
