"""`grouped_matmul`: one launch forwards, and an autograd node for each output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat import modes
from opsdispatch.core import arguments
from opsdispatch.core.prepared import Prepared
from opsdispatch.core.reach import tied_for_ddp
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.matmul.grouped import Tensors, check_groups, grouped_product
from opsdispatch.plans.bounds import begin_call


def grouped_matmul(
    inputs: Tensors,
    others: Tensors,
    biases: Sequence[Tensor | None] | None = None,
    *,
    backend: str | None = None,
) -> list[Tensor]:
    """Multiplies pairs of matrices of any shapes, all at once.

    `out[g] = inputs[g] @ others[g] + biases[g]`

    Args:
        inputs: matrices `[M_g, K_g]`.
        others: matrices `[K_g, N_g]`. A transposed one, such as `linear.weight.T`, is not copied.
        biases: vectors `[N_g]`, or None for a group that has none.
        backend: as OPSDISPATCH_BACKEND, which it overrides.
    """
    request = requested_backend(backend)
    begin_call()
    inputs = _tensors("inputs", inputs, None)
    others = _tensors("others", others, len(inputs))
    if biases is not None:
        biases = _tensors("biases", biases, len(inputs))
        if all(bias is None for bias in biases):
            biases = None
    if not inputs:
        return []
    operands = [*inputs, *others]
    if biases is not None:
        pairs = zip(biases, others, strict=True)
        operands += [other.new_zeros(other.shape[-1:]) if b is None else b for b, other in pairs]
    if (dtype := arguments.autocast_dtype(inputs[0])) is not None:
        operands = [arguments.autocast(operand, dtype) for operand in operands]
    groups = len(inputs)
    if modes.is_traced():
        return grouped_product(operands, groups, request)
    has_nodes = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    multiply = _with_a_node_each if has_nodes else grouped_product
    return tied_for_ddp(multiply(operands, groups, request))


def _with_a_node_each(operands: list[Tensor], groups: int, backend: str) -> list[Tensor]:
    """With one node for all, the backward pass would run what leads to an unused output too."""
    operands = [each.resolve_conj().resolve_neg() for each in operands]
    own = [operands[group::groups] for group in range(groups)]
    if modes.needs_operators() or not all(map(modes.is_plain, operands)):
        check_groups(operands, groups)
        return [grouped_product(each, 1, backend)[0] for each in own]
    with torch.no_grad():
        outs = grouped_product(operands, groups, backend)
    return [_ONE_GROUP.adopt([out], (backend,), each) for out, each in zip(outs, own, strict=True)]


def _one_group(backend: str, *operands: Tensor) -> list[list[Tensor]]:
    return [grouped_product(operands, 1, backend)]


_ONE_GROUP = Prepared("grouped_product", _one_group)


def _tensors(name: str, given: Any, count: int | None) -> list[Tensor]:
    if isinstance(given, (Tensor, str, dict)) or not hasattr(given, "__len__"):
        raise TypeError(f"grouped_matmul: {name} must be a list, got {type(given).__name__}")
    tensors = list(given)
    if count is not None and len(tensors) != count:
        raise ValueError(
            f"grouped_matmul: inputs has {count} matrices, so {name} must have {count} entries, "
            f"got {len(tensors)}"
        )
    for group, tensor in enumerate(tensors):
        if tensor is not None or name != "biases":
            arguments.require_tensor("grouped_matmul", f"{name}[{group}]", tensor)
    return tensors
