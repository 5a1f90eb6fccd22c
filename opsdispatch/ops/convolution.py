"""The whole of a plain R-GCN convolution as one autograd node.

On a GPU the layer is bound by the host, where one node costs far less than six. It can also let go
of the pairs' sums before it makes their gradient.
"""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.ops import gather, products
from opsdispatch.ops.arguments import autocast_dtype
from opsdispatch.ops.operator import is_plain_eager
from opsdispatch.ops.pairs import Pairs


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
    return weight.dim() == 3


class Convolution(torch.autograd.Function):
    """The sum of each target's pairs' `sums @ weight[type]`, plus `x @ root + bias`."""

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
        sums = _pair_sums(gather.run_sum, x, pairs, mean, backend)
        products.guard_product(sums, weight, None, pairs.type_ptr, None, backend)
        messages = products.run_product(sums, weight, None, pairs.type_ptr, None, backend)
        out = gather.run_sum(messages, None, None, 0, backend, pairs.near_ptr, pairs.near_pairs)
        out.addmm_(x, root)
        if bias is not None:
            out.add_(bias)
        ctx.save_for_backward(x, weight, root, sums)
        ctx.constants = pairs, mean, backend
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, root, sums = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        pairs, mean, backend = ctx.constants
        for_x, for_weight, for_root, for_bias = ctx.needs_input_grad[:4]
        add: Any = gather.run_sum
        product: Any = products.run_product
        outer: Any = products.run_outer
        if torch.is_grad_enabled() or not is_plain_eager(grad):  # this pass has derivatives too
            add, product, outer = gather.sum_operator, products.product, products.outer
            sums = _pair_sums(add, x, pairs, mean, backend)

        grad = grad.contiguous()
        d_x = d_weight = None
        if for_x or for_weight:
            d_pairs = add(grad, None, None, grad.shape[0], backend, *pairs.near_to_pairs())
        if for_weight:
            d_weight, _ = outer(sums, d_pairs, pairs.type_ptr, None, False, backend)
        del sums
        if for_x:
            d_pairs = product(d_pairs, weight.mT, None, pairs.type_ptr, None, backend)
            share, links = (
                pairs.far_share if mean else None,
                gather.Links(pairs.far_ptr, pairs.far_pairs),
            )
            d_x = add(d_pairs, share, None, d_pairs.shape[0], backend, *links)
            d_x.addmm_(grad, root.T)
        d_root, d_bias = x.T @ grad if for_root else None, grad.sum(0) if for_bias else None
        return d_x, d_weight, d_root, d_bias, None, None, None


def _pair_sums(add: Any, x: Tensor, pairs: Pairs, mean: bool, backend: str) -> Any:
    share = pairs.edge_share if mean else None
    return add(x, share, None, x.shape[0], backend, *pairs.far_to_pairs())
