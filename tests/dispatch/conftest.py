import pytest

import opsdispatch
from opsdispatch import explain, hookimpl, reference
from opsdispatch.dispatch import registry, selector
from opsdispatch.plugin import API_VERSION, Backend, Device, Kernel
from opsdispatch.reference.products import segment_matmul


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
def choose(example):
    """The selector's choice for a small product."""
    f = example()
    return lambda backend=None: explain(
        opsdispatch.segment_matmul, f.x, f.ptr, f.w, backend=backend
    )[0]
