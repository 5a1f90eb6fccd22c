"""Every conformance case, on every kernel that this machine can run."""

import pytest
import torch

from opsdispatch.conformance import Status, cases, run_case, targets
from opsdispatch.plugin import FLOAT_DTYPES, PRIMITIVES

BUILT_IN = ("reference", "cpu", "cuda")
BUILDS = ("avx512", "avx2", "portable")


def is_declared(target):
    kernel = target.kernel
    takes_dtype = kernel.dtypes is None or target.dtype in kernel.dtypes
    return takes_dtype and set(kernel.features) <= set(target.device.features)


def may_decline(target, case):
    """The limits that the manual states."""
    problem, name = case.problem(target), target.kernel.name
    if name == "counting":  # `radix` takes the rest
        return problem.segments > 2048
    if name == "wgmma" and target.op.startswith("segment"):
        grain = 4 if target.dtype == torch.float32 and not target.tf32 else 16
        return any(not size or size * target.dtype.itemsize % grain for size in (case.k, case.n))
    if (target.backend, target.op) == ("cpu", "grouped_add"):
        return (case.source == torch.float64) != (target.dtype == torch.float64)
    if target.backend == "cuda" and target.op.startswith(("gated_delta", "chunk_states")):
        is_odd = problem.k % 8 or problem.n % 8
        return problem.k > 256 or (is_odd and name in ("chunked", "tensorop"))
    return False


TARGETS = [target for target in targets() if target.backend in BUILT_IN and is_declared(target)]


def share_of(target, every):
    """The cases that a target runs without `--exhaustive`.

    The reference's float types share their code, and so do the builds of the CPU's source. So they
    take the cases in turn, but for float32 in the best build, which is the one that users get.
    """
    if target.kernel.name == "mm":
        # Its loop over 66,000 segments takes seconds, and is the same for every type and width.
        slow = "many_segments-8x8" if target.dtype == torch.float32 else "many_segments"
        return [case for case in every if not case.name.startswith(slow)]
    if target.dtype not in FLOAT_DTYPES or target.kernel.name not in (*BUILDS, "torch"):
        return every
    names = {each.kernel.name for each in TARGETS if each.op == target.op}
    builds = [name for name in BUILDS if name in names]
    if [target.kernel.name] == builds[:1] and target.dtype == torch.float32:
        return every
    alike = [each for each in TARGETS if each.torch_device == target.torch_device]
    dtypes = list(dict.fromkeys(each.dtype for each in alike if each.kernel is target.kernel))
    turn = dtypes.index(target.dtype) + (*BUILDS, "torch").index(target.kernel.name)
    own = {case.name for case in every[turn % len(dtypes) :: len(dtypes)]}
    # Torch's own products treat a NaN differently from type to type.
    return [case for case in every if case.name in own or "non_finite" in case.name] or every


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, marks=[pytest.mark.gpu] * (target.torch_device.type == "cuda"))
        for target in TARGETS
    ],
    ids=str,
)
def test_kernel_passes_every_case(target, is_exhaustive):
    taken = [case for case in cases(target.op) if not may_decline(target, case)]
    if target.backend != "cuda" and not is_exhaustive:
        taken = share_of(target, taken)
    results = [run_case(target, case) for case in taken]
    assert results
    wrong = [str(result) for result in results if result.status is not Status.PASSED]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("op", PRIMITIVES)
def test_native_kernels_are_among_the_targets(op, any_device):
    found = {each.backend for each in TARGETS if (each.op, each.torch_device) == (op, any_device)}
    if op == "gated_delta_gradients":  # it is optional
        assert ("cuda" in found) == (any_device.type == "cuda")
    elif op in ("convert", "grouped_transpose", "pad_batch") and any_device.type == "cpu":
        assert "reference" in found  # it is one copy of torch's for each tensor
    else:
        assert found >= {"reference", any_device.type}


@pytest.mark.parametrize("op", PRIMITIVES)
def test_case_names_are_unique(op):
    names = [case.name for case in cases(op)]
    assert len(set(names)) == len(names) > 0
