"""The ragged outer product; see kernels/matmul/segment_outer.h."""

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import address, vector_entry
from opsdispatch.plugin import Device, Problem, Run


def bind(build: str, problem: Problem, device: Device) -> Run:
    entry = vector_entry(build, problem)
    k, n = problem.k, problem.n

    def run(
        out: Tensor,
        sums: Tensor | None,
        inputs: Tensor,
        grads: Tensor,
        ptr: Tensor,
        order: Tensor | None,
    ) -> None:
        entry(
            torch.get_num_threads(),
            out.data_ptr(),
            address(sums),
            inputs.data_ptr(),
            grads.data_ptr(),
            ptr.data_ptr(),
            address(order),
            ptr.numel() - 1,
            k,
            n,
        )

    return run
