"""The whole of a plain R-GCN convolution as one autograd node.

On a GPU the layer is bound by the host, where one node costs far less than six. For the same reason
the root weight is one more relation, of loops, and not three dense products and a sum.
"""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.core.arguments import autocast_dtype
from opsdispatch.core.operator import is_plain_eager
from opsdispatch.core.saved import forms, require_unchanged
from opsdispatch.ops.matmul import ragged as products
from opsdispatch.ops.sparse import products as gather
from opsdispatch.plans.pairs import Pairs


def can_fuse(x: Tensor, weight: Tensor, root: Tensor | None, bias: Tensor | None) -> bool:
    """Whether no cast or transform would come between the steps.

    The node keeps `x`, which nobody may then change, so the root's gradient must need it anyway.
    """
    if root is None or (torch.is_grad_enabled() and not root.requires_grad):
        return False
    if not is_plain_eager(x, weight, root, bias) or autocast_dtype(x):
        return False
    for tensor in weight, root, bias:
        if tensor is not None and (tensor.dtype, tensor.device) != (x.dtype, x.device):
            return False
    if weight.dim() != 3 or weight.shape[1:] != root.shape:
        return False
    return bias is None or bias.shape == root.shape[1:]


class Convolution(torch.autograd.Function):
    """The sum of each target's pairs' `sums @ weight[type]`, plus `x @ root + bias`.

    `pairs` must have been found with loops.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        root: Tensor,
        bias: Tensor | None,
        pairs: Pairs,
        mean: bool,
        backend: str,
    ) -> Tensor:
        sums, weights = _pair_sums(gather.run_sum, x, pairs, mean, backend), _joined(weight, root)
        products.guard_product(sums, weights, None, pairs.type_ptr, None, backend)
        messages = products.run_product(sums, weights, None, pairs.type_ptr, None, backend)
        out = gather.run_sum(messages, None, None, 0, backend, pairs.near_ptr, pairs.near_pairs)
        if bias is not None:
            out.add_(bias)
        ctx.save_for_backward(x, weight, root, sums, weights)
        ctx.constants, ctx.forms = (pairs, mean, backend), forms((x, weight, root, sums, weights))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, root, sums, weights = ctx.saved_tensors
        require_unchanged("RGCNConv", (x, weight, root, sums, weights), ctx.forms)
        ctx.maybe_clear_saved_tensors()  # so that `sums` can go before its gradient is made
        pairs, mean, backend = ctx.constants
        for_x, for_weight, for_root, for_bias = ctx.needs_input_grad[:4]
        add: Any = gather.run_sum
        product: Any = products.run_product
        outer: Any = products.run_outer
        if torch.is_grad_enabled() or not is_plain_eager(grad):  # this pass has derivatives too
            add, product, outer = gather.sum_operator, products.product, products.outer
            sums, weights = _pair_sums(add, x, pairs, mean, backend), _joined(weight, root)

        d_pairs = add(grad, None, None, grad.shape[0], backend, *pairs.near_to_pairs())
        d_weights, d_biases = outer(sums, d_pairs, pairs.type_ptr, None, for_bias, backend)
        del sums
        d_x = None
        if for_x:
            d_pairs = product(d_pairs, weights.mT, None, pairs.type_ptr, None, backend)
            links = gather.Links(pairs.far_ptr, pairs.far_pairs)
            share = pairs.far_share if mean else None
            d_x = add(d_pairs, share, None, d_pairs.shape[0], backend, *links)
        d_weight, d_root = d_weights[:-1] if for_weight else None, d_weights[-1]
        if d_weight is not None and weight.is_leaf and product is products.run_product:
            d_weight = d_weight.data  # or autograd would take a write to one for a write to both
        else:  # nor may the root's gradient keep all the others alive
            d_root = d_root.clone()
        d_root, d_bias = d_root if for_root else None, d_biases[-1] if for_bias else None
        return d_x, d_weight, d_root, d_bias, None, None, None


def _joined(weight: Tensor, root: Tensor) -> Tensor:
    return torch.cat([weight, root.unsqueeze(0)])


def _pair_sums(add: Any, x: Tensor, pairs: Pairs, mean: bool, backend: str) -> Any:
    share = pairs.edge_share if mean else None
    return add(x, share, None, x.shape[0], backend, *pairs.far_to_pairs())
