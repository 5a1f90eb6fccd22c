from dataclasses import replace

import pytest
import torch

from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites import graphed
from opsdispatch.bench.workloads.ragged import FLOAT32
from opsdispatch.nn.replay import capture, cuda_graphs
from tests.nn.replay.stand_in import Rerunner


@pytest.fixture
def measure(any_device, monkeypatch):
    if any_device.type == "cpu":
        monkeypatch.setattr(cuda_graphs, "Recorder", Rerunner)
    monkeypatch.setattr(cuda_graphs.Recorder, "seconds", lambda *_: 0)  # even on a busy GPU
    monkeypatch.setattr(graphed, "BATCHES", 24)
    settings = Settings(any_device, budget=0.001, scale=0.01)
    return lambda: graphed.measure("mag-sage", 16, FLOAT32, settings)


def test_every_row_is_timed_and_the_later_batches_are_replayed(measure):
    measured = measure()
    assert [row.status for row in measured.rows] == ["timed"] * 5
    assert measured.case.details.endswith("4 of the next 4 are replayed")
    assert measured.ratios.keys() >= {graphed.ACCELERATED, graphed.GRAPHED_STOCK}


def test_a_wrong_replay_is_not_timed(measure, monkeypatch):
    run = capture.Capture.backward

    def doubled(*args):
        return {place: 2 * grad for place, grad in run(*args).items()}

    monkeypatch.setattr(capture.Capture, "backward", doubled)
    wrong = {row.name for row in measure().rows if row.status == "wrong"}
    assert wrong == {graphed.BOTH, graphed.GRAPHED_STOCK}


def test_it_takes_only_sampled_models_on_a_gpu():
    settings = Settings(torch.device("cuda"), 0.1, names=["mag-hgt", "hetionet-hgt", "aifb"])
    assert [job.args[0] for job in graphed.jobs(settings)] == ["mag-hgt"]
    assert not list(graphed.jobs(replace(settings, device=torch.device("cpu"))))
