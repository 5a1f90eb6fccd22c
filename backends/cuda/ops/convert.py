"""Launches the casts and sums that lie between the kernels of a program."""

import torch
from torch import Tensor

from opsdispatch.backends.cuda.ops.tiling import ELEMENTS, VECTOR_BYTES, ceil_div
from opsdispatch.backends.cuda.runtime.compiler import Source, Variant
from opsdispatch.backends.cuda.runtime.gpu import open_gpu
from opsdispatch.backends.cuda.runtime.launches import join
from opsdispatch.backends.cuda.runtime.structs import I64, Struct, addresses
from opsdispatch.plugin import FLOAT_DTYPES, Device, Kernel, Problem, Run

_THREADS = 256
_FLAGS = {"from_" + str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}
_SOURCE = Source(
    "convert.cu", convert=Struct("Arguments", **addresses("out values addend"), length=I64)
)


def _length(source: torch.dtype, target: torch.dtype) -> int:
    """The narrower of the two moves a whole vector."""
    return VECTOR_BYTES // min(source.itemsize, target.itemsize)


def variant(source: torch.dtype, target: torch.dtype) -> Variant:
    return _SOURCE.variant(
        FROM=ELEMENTS[source], TO=ELEMENTS[target], LENGTH=_length(source, target)
    )


def _cannot(problem: Problem, device: Device) -> list[str]:
    return [] if problem.flags & _FLAGS.keys() else ["converts only from real floats"]


def _build(problem: Problem, device: Device) -> Run:
    (source,) = (_FLAGS[flag] for flag in problem.flags & _FLAGS.keys())
    kernel = open_gpu(device.index).function(
        variant(source, problem.dtype), "convert", overlaps=True
    )
    per_block = _THREADS * _length(source, problem.dtype)

    def run(out: Tensor, values: Tensor, addend: Tensor | None) -> None:
        fields = {"out": out, "values": values, "addend": addend, "length": out.numel()}
        kernel.launch(ceil_div(out.numel(), per_block), _THREADS, 0, fields)

    return run


KERNELS = [
    Kernel(
        op="convert",
        name="vectors",
        rank=80,
        dtypes=FLOAT_DTYPES,
        cannot=_cannot,
        build=_build,
        join=join,
    )
]
