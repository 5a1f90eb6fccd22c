import pytest
import torch

from opsdispatch.nn.replay import cuda_graphs
from tests.nn.replay.models import Pair, Typed
from tests.nn.replay.stand_in import Rerunner


@pytest.fixture
def device(any_device, monkeypatch):
    """Each device. On the CPU, a stand-in takes the place of CUDA graphs."""
    if any_device.type == "cpu":
        monkeypatch.setattr(cuda_graphs, "Recorder", Rerunner)
    monkeypatch.setattr(cuda_graphs.Recorder, "seconds", lambda *_: 0)  # even on a busy GPU
    # A named backend fuses even these small graphs.
    monkeypatch.setenv("OPSDISPATCH_BACKEND", f"{any_device.type},reference")
    return any_device


@pytest.fixture
def pair(device):
    """A model that is being replayed, and its eager copy."""
    return Pair(Typed(), device).learn()


@pytest.fixture
def gpu():
    return torch.device("cuda:0")
