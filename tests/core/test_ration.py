"""Recordings are free at first, and then earned by calls."""

import pytest

from opsdispatch.core import ration


@pytest.fixture
def spent(_isolated, monkeypatch):
    monkeypatch.setattr(ration, "CALLS_FOR_A_RECORDING", 10)
    own = ration.Ration(2)
    assert [own.spend() for _ in range(3)] == [True, True, False]
    return own


@pytest.mark.parametrize(("calls", "recordings"), [(9, 0), (10, 1), (1000, 2)])
def test_calls_earn_recordings_up_to_the_cap(spent, calls, recordings):
    spent.credit += calls
    assert sum(spent.spend() for _ in range(5)) == recordings


def test_renewing_restores_the_free_recordings(spent):
    ration.renew_all()
    assert sum(spent.spend() for _ in range(5)) == 2
