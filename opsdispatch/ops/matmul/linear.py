"""The grouped product by weights that lie as a `Linear`'s do.

Their gradients lie that way too, so autograd can keep them without a copy.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opsdispatch._compat import modes
from opsdispatch.core.operator import Args, Needs
from opsdispatch.core.prepared import Prepared
from opsdispatch.core.primitive import Primitive
from opsdispatch.ops.matmul import grouped
from opsdispatch.ops.matmul.grouped import Tensors


def grouped_linear(
    inputs: Tensors, weights: Tensors, biases: Sequence[Tensor | None], backend: str
) -> list[Tensor]:
    """`inputs[g] @ weights[g].T + biases[g]`, in one launch with biases and one without."""
    outs: list[Any] = [None] * len(inputs)
    for with_bias, op in (False, _plain), (True, _biased):
        members = [g for g, bias in enumerate(biases) if (bias is not None) == with_bias]
        if members:
            kinds = (inputs, weights, biases) if with_bias else (inputs, weights)
            found = op([kind[g] for kind in kinds for g in members], len(members), backend)
            for group, out in zip(members, found, strict=True):
                outs[group] = out
    return outs


def linear_each(groups: Sequence[list[Any]], backend: str) -> list[Tensor]:
    """As `grouped_linear`, from each group's three operands, and with an autograd node for each."""
    if modes.is_traced():
        return _linear_of(groups, backend)
    if not all(x is None or modes.is_plain(x) for own in groups for x in own):
        return [_linear_of([own], backend)[0] for own in groups]
    parts: list[Any] = [(own[2] is None, own) for own in groups]
    return [made[0] for made in _joined.with_a_node_each((backend,), [], parts)]


def _linear_of(groups: Sequence[list[Any]], backend: str) -> list[Tensor]:
    inputs, weights, biases = ([own[kind] for own in groups] for kind in range(3))
    return grouped_linear(inputs, weights, biases, backend)


def _multiply(backend: str, keeps: bool, layouts: Any, *operands: Any) -> list[list[Tensor]]:
    inputs, weights, biases = (operands[kind::3] for kind in range(3))
    return [[out] for out in grouped_linear(inputs, weights, biases, backend)]


_joined = Prepared("linears", _multiply, _multiply)


def _as_product(operands: Args, groups: int) -> list[Any]:
    inputs, weights, biases = grouped.split(operands, groups)
    return [*inputs, *(None if each is None else each.mT for each in weights), *biases]


class _Derivatives(grouped.ProductDerivatives):
    def backward(self, args: Args, needs_grad: Needs, *grads: Tensor | None) -> Args:
        *operands, groups, backend = args
        inputs, weights, biases = grouped.split(operands, groups)
        for_inputs, for_weights, for_biases = grouped.split(needs_grad[:-2], groups)
        given = {g: grad.contiguous() for g, grad in enumerate(grads) if grad is not None}

        def terms(needs: Needs, make: Any) -> list[Args | None]:
            return [make(g, given[g]) if n and g in given else None for g, n in enumerate(needs)]

        by_inputs = terms(for_weights, lambda g, grad: (grad, inputs[g].conj()))
        by_nothing = terms(for_biases, lambda g, grad: (grad.new_empty(grad.shape[0], 0), grad))
        by_weights = terms(for_inputs, lambda g, grad: (grad, weights[g].conj()))
        d_weights = grouped.outers(by_inputs, False, backend)[:groups]
        d_biases = grouped.outers(by_nothing, True, backend)[len(biases) :]
        return [*grouped.products(by_weights, backend), *d_weights, *d_biases]

    def jvp(self, args: Args, *tangents: Tensor | None) -> Any:
        groups = args[-2]
        return super().jvp(_as_product(args, groups), *_as_product(tangents, groups))


def _on_product(function: Any) -> Any:
    return lambda operands, groups, *rest: function(_as_product(operands, groups), groups, *rest)


_plain, _biased = (
    Primitive(
        f"{name}(Tensor[] operands, int groups, str backend) -> Tensor[]",
        _on_product(grouped.run_product),
        _on_product(grouped.product_shapes),
        _Derivatives(operands_per_group),
        flops=_on_product(grouped.flops),
    )
    for name, operands_per_group in (("grouped_linear", 2), ("grouped_biased_linear", 3))
)
