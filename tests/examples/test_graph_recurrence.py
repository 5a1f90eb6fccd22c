import graph_recurrence
import pytest

from opsdispatch import linear_scan

SMALL = ["--graphs", "5", "--width", "4", "--repeats", "1"]


def test_every_way_agrees_and_is_timed(device, capsys):
    graph_recurrence.main([*SMALL, "--device", str(device)])
    rows = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[2:]]
    assert [name for name, _, _ in rows] == list(graph_recurrence.RECURRENCES)
    assert all(float(difference) < 1e-5 for _, _, difference in rows)


def test_a_state_that_runs_into_the_next_graph_is_noticed(monkeypatch):
    leaking = {"leaking": lambda keep, write, batch: linear_scan(keep, write)}
    monkeypatch.setattr(graph_recurrence, "RECURRENCES", leaking)
    with pytest.raises(SystemExit, match="leaking differs from the padded loop"):
        graph_recurrence.main([*SMALL, "--device", "cpu"])
