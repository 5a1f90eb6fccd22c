"""The right answers, in float64 and with no code of ours, and the distance from them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _rows_by_type(type_vec: Tensor, types: int) -> tuple[Tensor, ...]:
    return torch.split(type_vec.argsort(stable=True), type_vec.bincount(minlength=types).tolist())


def product(inputs: Tensor, type_vec: Tensor, weights: Tensor) -> Tensor:
    out = inputs.new_empty(inputs.shape[0], weights.shape[2], dtype=torch.float64)
    for weight, rows in zip(weights.double(), _rows_by_type(type_vec, len(weights)), strict=True):
        out[rows] = inputs[rows].double() @ weight
    return out


def outer(inputs: Tensor, type_vec: Tensor, grads: Tensor, types: int) -> Tensor:
    groups = _rows_by_type(type_vec, types)
    return torch.stack([inputs[rows].double().T @ grads[rows].double() for rows in groups])


def worst_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(worst_row_error(*pair) for pair in zip(got, expected, strict=True))


def worst_row_error(got: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row; a global norm would hide a wrong short segment."""
    if got.shape != expected.shape:
        return torch.inf
    size = expected.norm(dim=-1).clamp_min(torch.finfo(torch.float64).tiny)
    errors = (got - expected).norm(dim=-1) / size
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())
