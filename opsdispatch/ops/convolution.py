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


def can_fuse(
    sources: Tensor, weight: Tensor, targets: Tensor, root: Tensor | None, bias: Tensor | None
) -> bool:
    """Whether no cast, broadcast or transform would come between the steps."""
    if not is_plain_eager(sources, weight, targets, root, bias) or autocast_dtype(sources):
        return False
    kind = sources.dtype, sources.device
    for tensor in weight, targets, root, bias:
        if tensor is not None and (tensor.dtype, tensor.device) != kind:
            return False
    return sources.dim() == targets.dim() == 2 and weight.dim() == 3


class Convolution(torch.autograd.Function):
    """The sum of each target's pairs' `sums @ weight[type]`, plus `targets @ root + bias`."""

    @staticmethod
    def forward(
        ctx: Any,
        sources: Tensor,
        weight: Tensor,
        targets: Tensor,
        root: Tensor | None,
        bias: Tensor | None,
        pairs: Pairs,
        mean: bool,
        backend: str,
    ) -> Tensor:
        sums = _pair_sums(gather.run_sum, sources, pairs, mean, backend)
        products.guard_product(sums, weight, None, pairs.type_ptr, None, backend)
        messages = products.run_product(sums, weight, None, pairs.type_ptr, None, backend)
        out = gather.run_sum(messages, None, None, 0, backend, pairs.near_ptr, pairs.near_pairs)
        if root is not None:
            out.addmm_(targets, root)
        if bias is not None:
            out.add_(bias)
        ctx.save_for_backward(sources, weight, targets, root, sums)
        ctx.constants = pairs, mean, backend, targets is sources
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        sources, weight, targets, root, sums = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        pairs, mean, backend, same_nodes = ctx.constants
        for_sources, for_weight, for_targets, for_root, for_bias = ctx.needs_input_grad[:5]
        add: Any = gather.run_sum
        product: Any = products.run_product
        outer: Any = products.run_outer
        if torch.is_grad_enabled() or not is_plain_eager(grad):  # this pass has derivatives too
            add, product, outer = gather.sum_operator, products.product, products.outer
            sums = _pair_sums(add, sources, pairs, mean, backend)

        grad = grad.contiguous()
        d_sources = d_weight = d_targets = None
        if for_sources or for_weight:
            d_pairs = add(grad, None, None, grad.shape[0], backend, *pairs.near_to_pairs())
        if for_weight:
            d_weight, _ = outer(sums, d_pairs, pairs.type_ptr, None, False, backend)
        del sums
        if for_sources:
            d_pairs = product(d_pairs, weight.mT, None, pairs.type_ptr, None, backend)
            share, links = (
                pairs.far_share if mean else None,
                gather.Links(pairs.far_ptr, pairs.far_pairs),
            )
            d_sources = add(d_pairs, share, None, d_pairs.shape[0], backend, *links)
        if root is not None and for_targets:
            if same_nodes and d_sources is not None:
                d_sources.addmm_(grad, root.T)
            else:
                d_targets = grad @ root.T
        d_root = targets.T @ grad if for_root else None
        return (
            d_sources,
            d_weight,
            d_targets,
            d_root,
            grad.sum(0) if for_bias else None,
            *[None] * 3,
        )


def _pair_sums(add: Any, sources: Tensor, pairs: Pairs, mean: bool, backend: str) -> Any:
    share = pairs.edge_share if mean else None
    return add(sources, share, None, sources.shape[0], backend, *pairs.far_to_pairs())
