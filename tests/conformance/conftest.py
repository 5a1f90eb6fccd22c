import pytest
import torch

from opsdispatch.conformance import Status, cases, run_case, targets
from opsdispatch.plugin import API_VERSION, Backend, Device, Kernel


@pytest.fixture
def target_of():
    """Makes the target of a kernel that belongs to no installed backend."""

    def make(op, dtype=torch.float32, **declaration):
        backend = Backend(
            name="wrong",
            api_version=API_VERSION,
            probe=lambda: [Device(name="host")],
            kernels=[Kernel(op=op, name="kernel", **declaration)],
            device_types=["cpu"],
        )
        return next(target for target in targets(backend) if target.dtype in (dtype, torch.int64))

    return make


@pytest.fixture
def first_failure():
    def find(target):
        results = (run_case(target, case) for case in cases(target.op))
        return next((each.detail for each in results if each.status is Status.FAILED), "none")

    return find
