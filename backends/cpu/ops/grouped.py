"""Both products for lists of matrices; see kernels/matmul/grouped.h."""

import array
from collections.abc import Sequence

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import Entry, vector_entry
from opsdispatch.plugin import Device, Problem, Run

Tensors = Sequence[Tensor]


def bind_matmul(build: str, problem: Problem, device: Device) -> Run:
    entry, transposed = vector_entry(build, problem), "transposed" in problem.flags

    def run(outs: Tensors, inputs: Tensors, others: Tensors, biases: Tensors | None) -> None:
        _call(entry, outs, biases, inputs, others, transposed)

    return run


def bind_outer(build: str, problem: Problem, device: Device) -> Run:
    entry = vector_entry(build, problem)

    def run(outs: Tensors, sums: Tensors | None, inputs: Tensors, grads: Tensors) -> None:
        _call(entry, outs, sums, inputs, grads)

    return run


def _call(
    entry: Entry,
    results: Tensors,
    vectors: Tensors | None,
    lefts: Tensors,
    rights: Tensors,
    *flags: bool,
) -> None:
    """Passes a table with one `struct group` for each group."""
    fields: list[int] = []
    for group, (result, left, right) in enumerate(zip(results, lefts, rights, strict=True)):
        vector = 0 if vectors is None else vectors[group].data_ptr()
        fields += result.data_ptr(), vector, left.data_ptr(), right.data_ptr()
        fields += 0, *left.shape, right.shape[1]
    table = array.array("q", fields)
    entry(torch.get_num_threads(), table.buffer_info()[0], len(results), *flags)
