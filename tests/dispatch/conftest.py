import pytest

import opsdispatch
from opsdispatch import explain


@pytest.fixture
def choose(example):
    """The selector's choice for a small product."""
    f = example()
    return lambda backend=None: explain(
        opsdispatch.segment_matmul, f.x, f.ptr, f.w, backend=backend
    )[0]
