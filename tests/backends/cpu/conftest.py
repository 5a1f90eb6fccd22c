from collections.abc import Iterator

import pytest
import torch

from opsdispatch.backends.cpu.runtime import loader
from opsdispatch.backends.cpu.runtime.probe import probe


@pytest.fixture(params=loader.BUILDS)
def build(request: pytest.FixtureRequest) -> str:
    """Each build that this processor can run."""
    name: str = request.param
    if name != "portable" and name not in probe()[0].features:
        pytest.skip(f"the processor lacks {name}")
    return name


@pytest.fixture(autouse=True)
def _one_thread() -> Iterator[None]:
    """Unless a test asks for more, since threads wait long for each other on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
