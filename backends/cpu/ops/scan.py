"""The running reductions and the linear recurrence; see kernels/scan/scan.h."""

import dataclasses

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import address, vector_entry
from opsdispatch.plugin import FLOAT_DTYPES, SCAN_OPS, Device, Problem, Run

DTYPES = (*FLOAT_DTYPES, torch.int64)

# In the order of the enum in kernels/scan/scan_pack.h.
_JOINS = (
    *("sum", "prod", "max", "min", "logsumexp", "linear"),
    *("integer sum", "integer prod", "integer max", "integer min"),
)


def _shared_arguments(out: Tensor, values: Tensor, ptr: Tensor) -> tuple[int, ...]:
    addresses = out.data_ptr(), values.data_ptr(), ptr.data_ptr()
    return torch.get_num_threads(), *addresses, ptr.numel() - 1, *values.shape


def bind_scan(build: str, problem: Problem, device: Device) -> Run:
    (op,) = problem.flags & set(SCAN_OPS)
    if problem.dtype == torch.int64:  # it travels in the lanes of the build for doubles
        op, problem = f"integer {op}", dataclasses.replace(problem, dtype=torch.float64)
    entry = vector_entry(build, problem)
    options = "reverse" in problem.flags, _JOINS.index(op), "exclusive" in problem.flags

    def run(out: Tensor, x: Tensor, ptr: Tensor) -> None:
        entry(*_shared_arguments(out, x, ptr), *options)

    return run


def bind_linear(build: str, problem: Problem, device: Device) -> Run:
    entry = vector_entry(build, problem)
    reverse, heads = "reverse" in problem.flags, problem.heads

    def run(out: Tensor, a: Tensor, b: Tensor, ptr: Tensor, initial: Tensor | None) -> None:
        entry(*_shared_arguments(out, b, ptr), reverse, a.data_ptr(), address(initial), heads)

    return run
