"""Both products for lists of matrices; see kernels/matmul/grouped.h."""

from collections.abc import Sequence
from itertools import repeat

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
    addresses = results, vectors or repeat(None), lefts, rights
    sizes = repeat(0), [left.shape for left in lefts], [right.shape[1] for right in rights]
    table = list(zip(*addresses, *sizes, strict=False))
    entry(torch.get_num_threads(), table, len(results), *flags)
