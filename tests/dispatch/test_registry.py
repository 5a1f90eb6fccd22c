from importlib.metadata import EntryPoint

import pytest

from opsdispatch import BackendError
from opsdispatch.dispatch import registry


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (lambda plugin: ("bad", lambda: 1 / 0), "ZeroDivisionError"),
        (lambda plugin: ("bad", object), "no opsdispatch_backends hook"),
        (lambda plugin: plugin("bad", api_version=99), "needs plugin API 99"),
        (lambda plugin: plugin("bad", {"op": "fft"}), "declares the op 'fft'"),
        (lambda plugin: ("bad", plugin("reference")[1]), "'reference' is taken"),
    ],
)
def test_broken_plugin_is_recorded_and_the_rest_go_on(install, plugin, choose, broken, cause):
    with pytest.warns(RuntimeWarning, match=f"'bad' was not loaded: .*{cause}"):
        install(broken(plugin), plugin("good"))
    assert choose().backend == choose("bad,auto").backend == "good"
    with pytest.raises(BackendError, match=cause):
        choose("bad")


def test_probe_that_raises_costs_only_its_backend(install, plugin, choose):
    install(plugin("a", probe=lambda: 1 / 0))
    with pytest.warns(RuntimeWarning, match="probe of the backend 'a' failed"):
        assert choose().backend == "reference"


@pytest.mark.parametrize(("allowed", "loaded"), [(None, "ab"), ("", ""), (" B, c", "b")])
def test_variable_limits_the_plugins(monkeypatch, allowed, loaded):
    entries = [EntryPoint(name, "module", "opsdispatch") for name in "ab"]
    monkeypatch.setattr(registry, "entry_points", lambda group: entries)
    monkeypatch.delenv("OPSDISPATCH_PLUGINS", raising=False)
    if allowed is not None:
        monkeypatch.setenv("OPSDISPATCH_PLUGINS", allowed)
    names = [name for name, _ in registry._sources()]
    assert names[names.index("reference") + 1 :] == list(loaded)
