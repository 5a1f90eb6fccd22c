"""The ragged product; see kernels/matmul/segment_matmul.h."""

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import address, vector_entry
from opsdispatch.plugin import Device, Problem, Run


def bind(build: str, problem: Problem, device: Device) -> Run:
    entry = vector_entry(build, problem)
    k, n, transposed = problem.k, problem.n, "transposed" in problem.flags
    zero_leftover = "zero_leftover" in problem.flags

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        order: Tensor | None,
        other: Tensor,
        bias: Tensor | None,
    ) -> None:
        entry(
            torch.get_num_threads(),
            out.data_ptr(),
            inputs.data_ptr(),
            ptr.data_ptr(),
            address(order),
            other.data_ptr(),
            address(bias),
            ptr.numel() - 1,
            k,
            n,
            transposed,
            out.shape[0] if order is None else order.numel(),
            zero_leftover,
        )

    return run
