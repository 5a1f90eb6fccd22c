"""HAN's attention across the edge types of each target type, which it calls semantic.

A type's score is a mean over all the nodes, of which those without a pair count as rows of zeros.
The softmax ignores what all types share, so each pair counts by how it differs from such a row.

It is torch's operations. Within a program they are one step, whose gradients are written out, since
autograd's nodes for them would take the host longer than all the rest of the layer.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.core.buffers import Buffer
from opsdispatch.core.operator import Args, Needs
from opsdispatch.plugin import sum_dtype
from opsdispatch.reference.products import widened


class Semantic(NamedTuple):
    """A row's score is `q @ tanh(weight @ row + bias)`."""

    weight: Tensor
    bias: Tensor
    q: Tensor


def weigh(
    nodes: Sequence[int], parameters: Semantic, groups: Sequence[Sequence[Any]]
) -> list[list[Tensor]]:
    """For each target type, its edge types' weights in `sum_dtype`, then their weighed messages.

    The messages are activated first. Only a call for one target type may need gradients.
    """
    like = groups[0][0]
    if type(like) is not Buffer:
        return _weigh(nodes, parameters, groups)
    wide = sum_dtype(like.dtype)
    outs: list[Any] = [
        [like.new_empty(len(own), dtype=wide), *[each.new_empty(each.shape) for each in own]]
        for own in groups
    ]
    like.recording.compute(outs, _weigh, list(nodes), list(parameters), list(map(list, groups)))
    assert len(groups) == 1 or not like.recording.is_taping
    args = nodes[0], *parameters, *groups[0], outs[0][0]
    like.recording.note(_Derivatives(), args, outs[0], takes_list=True)
    return outs


def _activated(weight: Tensor, bias: Tensor, messages: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """All the rows, and what `q` multiplies for each. The last is a row of zeros."""
    blank = messages[0].new_zeros(1, weight.shape[1])
    rows = widened(torch.cat([*messages, blank])).relu_()
    return rows, torch.nn.functional.linear(rows, widened(weight), widened(bias)).tanh_()


def _weigh(
    nodes: Sequence[int], parameters: Sequence[Tensor], groups: Sequence[Sequence[Tensor]]
) -> list[list[Tensor]]:
    (weight, bias, q), messages = parameters, [each for own in groups for each in own]
    counts, dtype = [*[each.shape[0] for each in messages], 1], messages[0].dtype
    rows, hidden = _activated(weight, bias, messages)
    scores = (hidden * widened(q)).sum(1)
    totals = [each.sum() for each in (scores - scores[-1]).split_with_sizes(counts)[:-1]]
    by_target = torch.stack(totals).split_with_sizes([len(own) for own in groups])
    parts, outs = rows.split_with_sizes(counts), []
    for count, own in zip(nodes, by_target, strict=True):
        weights = (own / count).softmax(0)
        weighed = [part * share for part, share in zip(parts, weights.unbind(), strict=False)]
        outs.append([weights, *[_cast(each, dtype) for each in weighed]])
        parts = parts[len(weighed) :]
    return outs


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a `to` that does nothing takes the host a while."""
    return x if x.dtype == dtype else x.to(dtype)


def _gradients(has_grads: Sequence[bool], nodes: int, *given: Tensor) -> list[Tensor]:
    """Those of the parameters and the messages, from `_Derivatives`'s arguments and gradients."""
    rest, types = iter(given), len(has_grads) - 1
    (weight, bias, q), messages = ([next(rest) for _ in range(n)] for n in (3, types))
    weights = next(rest)
    d_given, *d_parts = (next(rest) if has_grad else None for has_grad in has_grads)
    d_outs = [
        torch.zeros_like(x) if d is None else d for x, d in zip(messages, d_parts, strict=True)
    ]
    counts = [*[each.shape[0] for each in messages], 1]
    rows, hidden = _activated(weight, bias, messages)
    parts = rows.split_with_sizes(counts)

    d_weights = torch.stack([(d * part).sum() for d, part in zip(d_outs, parts, strict=False)])
    d_shares = weights * (d_weights if d_given is None else d_weights + d_given)
    d_totals = torch.addcmul(d_shares, weights, d_shares.sum(), value=-1) / nodes
    by_row = torch.cat([d.expand(n) for d, n in zip(d_totals.unbind(), counts, strict=False)])
    d_scores = torch.cat([by_row, -by_row.sum(0, keepdim=True)]).unsqueeze(1)
    d_q = (d_scores * hidden).sum(0, keepdim=True)
    d_inner = torch.ops.aten.tanh_backward(d_scores * widened(q), hidden)
    d_rows = (d_inner @ widened(weight)).split_with_sizes(counts)
    d_messages = [
        torch.ops.aten.threshold_backward(torch.addcmul(d_row, d_out, share), part, 0)
        for d_row, d_out, share, part in zip(d_rows, d_outs, weights.unbind(), parts, strict=False)
    ]
    found = d_inner.t() @ rows, d_inner.sum(0), d_q, *d_messages
    return [_cast(d, x.dtype) for d, x in zip(found, (weight, bias, q, *messages), strict=True)]


class _Derivatives:
    """The arguments are the number of nodes, the parameters, the messages and their weights."""

    is_recordable = True

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, *grads: Any) -> Args:
        gradients = partial(_gradients, [grad is not None for grad in grads])
        given, like = [*args, *[grad for grad in grads if grad is not None]], args[-1]
        if type(like) is not Buffer:
            return None, *gradients(*given)
        found = [each.new_empty(each.shape) for each in args[1:-1]]
        return None, *like.recording.compute(found, gradients, *given)
