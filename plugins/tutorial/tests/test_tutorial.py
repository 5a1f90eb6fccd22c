import pytest
import torch

from opsdispatch.conformance import Status, cases, run_case, targets

TARGETS = [each for each in targets("tutorial") if each.dtype in (torch.float32, torch.float64)]


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_kernel_passes_every_case(target):
    for case in cases(target.op):
        result = run_case(target, case)
        assert result.status is Status.PASSED, str(result)
