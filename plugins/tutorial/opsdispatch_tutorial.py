"""A backend that runs the ragged product in NumPy."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from opsdispatch.plugin import Backend, Device, Kernel, hookimpl


@np.errstate(invalid="ignore", over="ignore")  # torch passes NaN and infinity on in silence
def segment_matmul(
    out: Tensor,
    inputs: Tensor,
    ptr: Tensor,
    order: Tensor | None,
    other: Tensor,
    bias: Tensor | None,
) -> None:
    # These arrays share the tensors' memory, so writing to `y` fills `out`.
    y, x, weights = (tensor.detach().numpy() for tensor in (out, inputs, other))
    for segment, (begin, end) in enumerate(pairwise(ptr.tolist())):
        rows = slice(begin, end) if order is None else order.numpy()[begin:end]
        product = x[rows] @ weights[segment]
        if bias is not None:
            product += bias.detach().numpy()[segment]
        y[rows] = product


@hookimpl
def opsdispatch_backends() -> list[Backend]:
    kernel = Kernel(
        op="segment_matmul",
        name="numpy",
        run=segment_matmul,
        dtypes=[torch.float32, torch.float64],
    )
    backend = Backend(
        name="tutorial",
        api_version=1,
        device_types=["cpu"],
        probe=lambda: [Device(name=f"NumPy {np.__version__}")],
        kernels=[kernel],
    )
    return [backend]
