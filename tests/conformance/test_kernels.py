"""Every conformance case, on every kernel that this machine can run."""

import itertools

import pytest
import torch

from opsdispatch.conformance import Status, cases, run_case, targets
from opsdispatch.plugin import PRIMITIVES

BUILT_IN = ("reference", "cpu", "cuda")
BUILDS = ("avx512", "avx2", "portable")
IN_TURN = (torch.float64, torch.float16, torch.bfloat16)


def is_declared(target):
    kernel = target.kernel
    if kernel.name == "wgmma" and target.dtype == torch.float32 and not target.tf32:
        return False
    takes_dtype = kernel.dtypes is None or target.dtype in kernel.dtypes
    return takes_dtype and set(kernel.features) <= set(target.device.features)


def may_decline(target, case):
    """The limits that the manual states."""
    problem, name = case.problem(target), target.kernel.name
    if name == "counting":  # `radix` takes the rest
        return problem.segments > 2048
    if name == "wgmma":
        return any(not size or size * target.dtype.itemsize % 16 for size in (case.k, case.n))
    if (target.backend, target.op) == ("cpu", "grouped_add"):
        return (case.source == torch.float64) != (target.dtype == torch.float64)
    if target.backend == "cuda" and target.op.startswith(("gated_delta", "chunk_states")):
        is_odd = problem.k % 8 or problem.n % 8
        return problem.k > 256 or (is_odd and name in ("chunked", "tensorop"))
    return False


TARGETS = [target for target in targets() if target.backend in BUILT_IN and is_declared(target)]


def share_of(target, every):
    """The cases that a target runs.

    The reference's types share their code, and so do the builds of the CPU's source. So beyond
    float32 they take the cases in turn, but for the best build, which is the one that users get.
    """
    key = target.backend, target.op, target.dtype
    builds = [
        t.kernel for t in TARGETS if (t.backend, t.op, t.dtype) == key and t.kernel.name in BUILDS
    ]
    is_lesser = target.kernel in builds and target.kernel.rank < max(each.rank for each in builds)
    if target.dtype in IN_TURN and (is_lesser or target.backend == "reference"):
        turns = zip(every, itertools.cycle(IN_TURN))
        # Torch's own products treat a NaN differently from type to type.
        return [case for case, dtype in turns if dtype == target.dtype or "non_finite" in case.name]
    return every


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, marks=[pytest.mark.gpu] * (target.torch_device.type == "cuda"))
        for target in TARGETS
    ],
    ids=str,
)
def test_kernel_passes_every_case(target):
    taken = [case for case in cases(target.op) if not may_decline(target, case)]
    results = [run_case(target, case) for case in share_of(target, taken)]
    assert results
    wrong = [str(result) for result in results if result.status is not Status.PASSED]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("op", PRIMITIVES)
def test_native_kernels_are_among_the_targets(op, any_device):
    found = {each.backend for each in TARGETS if (each.op, each.torch_device) == (op, any_device)}
    if op == "gated_delta_gradients":  # it is optional
        assert ("cuda" in found) == (any_device.type == "cuda")
    elif op in ("convert", "grouped_transpose") and any_device.type == "cpu":
        assert "reference" in found  # it is one copy of torch's for each tensor
    else:
        assert found >= {"reference", any_device.type}


@pytest.mark.parametrize("op", PRIMITIVES)
def test_case_names_are_unique(op):
    names = [case.name for case in cases(op)]
    assert len(set(names)) == len(names) > 0
