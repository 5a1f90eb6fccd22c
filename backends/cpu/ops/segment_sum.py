"""The sum of gathered rows; see kernels/sparse/segment_sum.h."""

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import address, vector_entry
from opsdispatch.plugin import Device, Problem, Run


def bind(build: str, problem: Problem, device: Device) -> Run:
    entry = vector_entry(build, problem)
    width, heads = problem.n, problem.heads
    zero_leftover, is_int32 = "zero_leftover" in problem.flags, "index32" in problem.flags

    def run(
        out: Tensor,
        inputs: Tensor,
        ptr: Tensor,
        index: Tensor | None,
        weight: Tensor | None,
        spoiled: Tensor | None,
    ) -> None:
        entry(
            torch.get_num_threads(),
            out.data_ptr(),
            inputs.data_ptr(),
            ptr.data_ptr(),
            address(index),
            address(weight),
            ptr.numel() - 1,
            inputs.shape[0],
            width,
            heads,
            address(spoiled),
            zero_leftover,
            is_int32,
        )

    return run
