"""The dot products of gathered rows; see kernels/sparse/gathered_dot.h."""

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import address, vector_entry
from opsdispatch.plugin import Device, Problem, Run


def bind(build: str, problem: Problem, device: Device) -> Run:
    entry = vector_entry(build, problem)
    width, heads, is_int32 = problem.n, problem.heads, "index32" in problem.flags

    def run(
        out: Tensor, left: Tensor, left_index: Tensor, right: Tensor, right_index: Tensor | None
    ) -> None:
        entry(
            torch.get_num_threads(),
            out.data_ptr(),
            left.data_ptr(),
            left_index.data_ptr(),
            right.data_ptr(),
            address(right_index),
            left_index.numel(),
            width,
            heads,
            is_int32,
        )

    return run
