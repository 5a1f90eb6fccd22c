import pytest

from opsdispatch.dispatch import registry, selector


@pytest.fixture
def fresh_registry(monkeypatch):
    """Has the next call load, probe and choose as the first call of a process does."""
    monkeypatch.setattr(registry, "_registry", None)
    selector.forget_choices()
    yield
    selector.forget_choices()
