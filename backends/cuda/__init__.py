"""NVIDIA GPUs: CUTLASS kernels, compiled by NVRTC and launched through cuda-python."""

from functools import partial

import torch

from opsdispatch.backends.cuda.ops import (
    chunk_states,
    delta,
    delta_gradients,
    grouped,
    hopper,
    plans,
    scan,
    segment_matmul,
    segment_outer,
    tiling,
)
from opsdispatch.backends.cuda.ops import sparse as gather
from opsdispatch.backends.cuda.runtime.probe import probe
from opsdispatch.plugin import API_VERSION, FLOAT_DTYPES, Backend, Kernel, hookimpl

_TIERS = [
    ("tensorop", 90, "sm80", (torch.float32, torch.float16, torch.bfloat16)),
    ("simt", 60, "sm70", FLOAT_DTYPES),
]
_PRODUCTS = {
    "segment_matmul": segment_matmul.build,
    "segment_outer": segment_outer.build,
    "grouped_matmul": grouped.build_matmul,
    "grouped_outer": grouped.build_outer,
}


@hookimpl
def opsdispatch_backends() -> list[Backend]:
    kernels = [
        Kernel(
            op=op,
            name=name,
            rank=rank,
            features=[feature],
            dtypes=dtypes,
            cannot=tiling.cannot,
            build=partial(build, tensor_cores=name == "tensorop"),
            fills_leftover=True,
        )
        for op, build in _PRODUCTS.items()
        for name, rank, feature, dtypes in _TIERS
    ]
    kernels += delta.KERNELS + delta_gradients.KERNELS + chunk_states.KERNELS
    return [
        Backend(
            name="cuda",
            api_version=API_VERSION,
            device_types=["cuda"],
            probe=probe,
            kernels=kernels + hopper.KERNELS + gather.KERNELS + scan.KERNELS + plans.KERNELS,
        )
    ]
