"""The ragged products in Triton, for any GPU that it compiles for."""

import importlib
from collections.abc import Iterator

import torch

from opsdispatch.plugin import FLOAT_DTYPES, Backend, Device, Kernel, Problem, Run, hookimpl
from opsdispatch_triton.probe import GPU_TYPES, is_interpreted, probe

_RANK = 30  # above the reference, and below the built-in kernels


def _cannot(problem: Problem, device: Device) -> Iterator[str]:
    if problem.dtype == torch.float64 and "fp64" not in device.features:
        yield f"{device.name} has no float64"
    if problem.dtype == torch.bfloat16 and "bf16" not in device.features:
        yield f"{device.name} has no bfloat16"


def _build(problem: Problem, device: Device) -> Run:
    # Only now, so that a program that never picks these kernels does not import Triton.
    run: Run = importlib.import_module(f"opsdispatch_triton.{problem.op}").build(problem)
    return run


@hookimpl
def opsdispatch_backends() -> list[Backend]:
    kernels = [
        Kernel(
            op=op,
            name="tiled",
            rank=_RANK,
            dtypes=FLOAT_DTYPES,
            cannot=_cannot,
            build=_build,
            fills_leftover=True,
        )
        for op in ("segment_matmul", "segment_outer")
    ]
    return [
        Backend(
            name="triton",
            api_version=1,
            device_types=["cpu"] if is_interpreted() else GPU_TYPES,
            probe=probe,
            kernels=kernels,
        )
    ]
