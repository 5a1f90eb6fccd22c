from types import SimpleNamespace

import pytest

from opsdispatch._compat import tensors
from opsdispatch.core import recording
from opsdispatch.core.prepared import Prepared
from opsdispatch.dispatch import selector


@pytest.fixture(autouse=True)
def _nothing_prepared():
    selector.forget_choices()
    yield
    selector.forget_choices()


@pytest.fixture(params=["torch's guard", "fallback guard"])
def either_guard(request, monkeypatch):
    if request.param == "fallback guard":
        monkeypatch.setattr(tensors, "_TensorGuards", None)


@pytest.fixture
def recordings(monkeypatch):
    """Gets an entry whenever a call is prepared."""
    made, start = [], recording.Recording.__init__
    monkeypatch.setattr(
        recording.Recording, "__init__", lambda *args: made.append(None) or start(*args)
    )
    return made


@pytest.fixture
def observe():
    """Prepares a function of operands. The result gives what its program makes of other ones."""

    def prepare(function):
        seen = SimpleNamespace(last=None)

        def body(*operands):
            found = function(*operands)
            recording.on_tensors(setattr, seen, "last", found)

        prepared = Prepared("observed", body)
        return lambda *operands: prepared((), list(operands)) or seen.last

    return prepare
