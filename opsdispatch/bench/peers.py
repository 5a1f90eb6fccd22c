"""Ragged products, with the offsets on the host, and gathered sums, in plain torch."""

import itertools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Sum = Callable[[Tensor], Tensor]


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
