"""Other people's ragged products and gathered sums, and the problems that they cannot take."""

import importlib
import itertools
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from opsdispatch.bench.workloads.ragged import Workload

Sum = Callable[[Tensor], Tensor]

LOOP = "loop of torch.mm"


def loop_product(inputs: Tensor, offsets: Sequence[int], weights: Tensor) -> Tensor:
    out = inputs.new_empty(inputs.shape[0], weights.shape[2])
    for weight, (start, end) in zip(weights, itertools.pairwise(offsets), strict=True):
        torch.mm(inputs[start:end], weight, out=out[start:end])
    return out


def loop_outer(inputs: Tensor, offsets: Sequence[int], grads: Tensor) -> Tensor:
    out = inputs.new_empty(len(offsets) - 1, inputs.shape[1], grads.shape[1])
    for matrix, (start, end) in zip(out, itertools.pairwise(offsets), strict=True):
        torch.mm(inputs[start:end].T, grads[start:end], out=matrix)
    return out


def against_grouped_mm(
    workload: Workload, k: int, n: int, dtype: torch.dtype, device: torch.device
) -> str:
    """Why torch's grouped_mm must not be given a problem; empty if it may.

    Its CUDA kernel asserts on the device, which ends the context, if the rows that the offsets cut
    are an operand's contiguous dimension. They never are here, once K and N fill 16 bytes.
    """
    if dtype == torch.float64:
        return "takes no float64"
    if k * dtype.itemsize % 16 or n * dtype.itemsize % 16:
        return "needs rows of a multiple of 16 bytes"
    if device.type == "cuda" and dtype == torch.bfloat16:  # anything else is a loop of torch.mm
        if workload.types >= 1024:
            return "takes fewer than 1,024 groups"
        if 0 in workload.counts or workload.rows * max(k, n) >= 2**31:
            return "is not trusted with an empty group or 2**31 elements"
    return ""


def against_pyg_lib(dtype: torch.dtype, device: torch.device) -> str:
    if find_spec("pyg_lib") is None:
        return "is not installed"
    return "takes only float32 on CUDA" if device.type == "cuda" and dtype != torch.float32 else ""


def pyg_lib_product() -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    product: Callable[..., Tensor] = importlib.import_module("pyg_lib.ops").segment_matmul
    return product


def csr(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """A sparse matrix with 32-bit indices, which MKL and cuSPARSE read fastest. Repeats add up."""
    keys, entry = (rows * shape[1] + columns).unique(return_inverse=True)
    ptr = torch.searchsorted(keys, torch.arange(shape[0] + 1, device=keys.device) * shape[1])
    sums = values.new_zeros(len(keys)).index_add_(0, entry, values)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        return torch.sparse_csr_tensor(ptr.int(), (keys % shape[1]).int(), sums, shape)


def sparse_sums(dtype: torch.dtype, device: torch.device) -> dict[str, Callable[[Tensor], Sum]]:
    """The ways to multiply by a CSR matrix. On a CPU, torch's matmul takes no half precision."""
    if device.type == "cpu" and dtype.itemsize < 4:
        return {"embedding_bag": _by_embedding_bag}
    return {"CSR matmul": _by_matmul, "embedding_bag": _by_embedding_bag}


def _by_matmul(matrix: Tensor) -> Sum:
    def call(rows: Tensor) -> Tensor:
        out = rows.new_empty(matrix.shape[0], rows.shape[1])
        return torch.addmm(out, matrix, rows, beta=0, out=out)  # `@` would zero it first

    return call


def _by_embedding_bag(matrix: Tensor) -> Sum:
    ptr, index, values = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    weights = None if bool((values == 1).all()) else values
    # Detached rows take the kernel that prepares nothing for a backward pass.
    return lambda rows: torch.nn.functional.embedding_bag(
        index, rows.detach(), ptr, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
