import json

import pytest
import torch

from opsdispatch.bench import command, first_step, forward, gradient, layer, oracle, workloads
from opsdispatch.bench.comparison import Case, Contender, Settings, compare
from opsdispatch.bench.timing import interleave

CPU = torch.device("cpu")
SETTINGS = Settings(CPU, budget=0.001)
SMALL = workloads.Workload("small", (40, 0, 1, 23))


def test_workloads_have_their_stated_sizes():
    assert (workloads.FB15K_237.rows, workloads.FB15K_237.types) == (2 * 272_115, 2 * 237)
    assert (workloads.MINI_BATCH.rows, workloads.MINI_BATCH.types) == (5_000, 20)
    assert SMALL.shuffled_types(CPU).bincount().tolist() == list(SMALL.counts)


@pytest.mark.parametrize("suite", [forward, gradient, layer, first_step])
def test_a_suite_checks_and_times_us_and_the_peers(suite):
    rows = suite.measure(SMALL, 12, 20, workloads.FLOAT32, SETTINGS).rows
    assert all(row.timing for row in rows)
    assert all(row.error < 1e-5 for row in rows[1:])
    assert not rows[0].kernels
    assert rows[1].kernels


@pytest.mark.parametrize("fault", [1.01, torch.nan])
def test_one_wrong_row_is_found_and_not_timed(fault):
    right = torch.randn(100_000, 4, dtype=torch.float64)
    wrong = right.clone()
    wrong[7] *= fault
    contenders = [
        Contender("right", right.float, lambda: right),
        Contender("wrong", wrong.float, lambda: right),
    ]
    rows = compare(Case("rows", workloads.FLOAT32, 4, 4), contenders, SETTINGS).rows
    assert [row.timing is not None for row in rows] == [True, False]


def test_contenders_take_turns():
    log = []
    calls = {name: lambda name=name: log.append(name) for name in "ab"}
    timings = interleave(calls, CPU, budget=0.001)
    assert "".join(log).count("ab") >= 3
    assert all(len(timing.samples) >= 3 for timing in timings.values())


def test_the_command_prints_a_table_and_writes_json(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(forward, "FB15K_237", SMALL)
    path = tmp_path / "results.json"
    options = ["forward", "--device", "cpu", "--width", "8", "--precision", "float32"]
    options += ["--seconds", "0.001", "--json", str(path)]
    assert command.main(options) == 0
    (comparison,) = json.loads(path.read_text())["comparisons"]
    dense, ours, *_ = comparison["rows"]
    assert ours["ratio"] == pytest.approx(ours["seconds"] / dense["seconds"])
    assert ours["kernels"][0] in capsys.readouterr().out

    monkeypatch.setattr(oracle, "product", lambda inputs, *_: torch.ones_like(inputs).double())
    assert command.main(options) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("options", [["backward"], ["--device", "cuda:99"], ["--width", "0"]])
def test_the_command_names_a_bad_option(options, capsys):
    with pytest.raises(SystemExit):
        command.main(options)
    assert repr(options[-1]) in capsys.readouterr().err
