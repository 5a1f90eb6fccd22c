"""The sums of gathered rows for all edge types at once; see kernels/sparse/typed_sum.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import vector_entry
from opsdispatch.plugin import Device, Problem, Run


def bind(build: str, problem: Problem, device: Device) -> Run:
    entry = vector_entry(build, problem)
    to_pairs, is_int32 = "to_pairs" in problem.flags, "index32" in problem.flags

    def run(
        outs: Sequence[Tensor],
        addends: Sequence[Tensor | None],
        terms: Sequence[Sequence[Any]],
        ptr: Tensor,
        index: Tensor,
        type_ptr: Tensor,
    ) -> None:
        entry(
            torch.get_num_threads(),
            outs,
            addends,
            [out.shape for out in outs],
            [*map(len, terms)],
            terms,
            ptr,
            index,
            type_ptr,
            len(outs),
            to_pairs,
            is_int32,
        )

    return run
