"""The R-GCN convolution by pairs: sum each (relation, target) pair's sources, then multiply."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch.core import arguments
from opsdispatch.core.prepared import Prepared
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.matmul.ragged import Names, check_operands, product, spare_product
from opsdispatch.ops.sparse.fixed import CsrMatrix, spmm
from opsdispatch.ops.sparse.products import weighted_sum
from opsdispatch.plans.checks import check_index
from opsdispatch.plans.graph import GraphPlan
from opsdispatch.plans.pairs import Pairs
from opsdispatch.plans.pattern import CsrPattern
from opsdispatch.plugin import sum_dtype

_LEAST_BLOCK_BYTES = 64 << 20


def _convolve(
    layer: str,
    backend: str,
    cast: torch.dtype | None,
    out_dtype: torch.dtype,
    mean: bool,
    spare: bool,
    sources: Tensor,
    targets: Tensor | None,
    weight: Tensor,
    root: Tensor | None,
    bias: Tensor | None,
    edge_scale: Tensor | None,
    all_targets: Tensor | None,
    *plan: Any,
) -> Tensor:
    """The layer's arithmetic. `targets` is None if they are the sources."""
    pairs, (*by_part, source_ptr, source_pairs, source_order, shares) = Pairs(*plan[:10]), plan[10:]
    sources, weight = arguments.autocast(sources, cast), arguments.autocast(weight, cast)
    arguments.require_like(layer, "x", sources, weight, "the layer's weight")
    if edge_scale is None:
        into = CsrMatrix(pairs.pair_ptr, pairs.edge_source, pairs.inverse_degree if mean else None)
        back = None if source_ptr is None else CsrMatrix(source_ptr, source_pairs, shares)
        sums = spmm(sources, into, back, backend, spare_outputs=spare)
    else:
        forwards = pairs.pair_ptr, pairs.edge_source, pairs.edge_pair
        pattern = CsrPattern(*forwards, source_ptr, source_pairs, source_order)
        sums = weighted_sum(sources, edge_scale, pattern, backend)
    if weight.dim() == 3:
        multiply = spare_product if spare else product
        messages = multiply(sums, weight, None, pairs.type_ptr, None, backend)
    else:
        messages = multiply_parts(sums, weight, by_part[0], by_part[1], backend)
    out = _to_targets(messages, pairs, backend, spare).to(out_dtype)
    if root is None:
        return out
    targets = sources if targets is None else arguments.autocast(targets, cast)
    root = arguments.autocast(root, cast).unsqueeze(0)
    bias = None if bias is None else arguments.autocast(bias, cast).unsqueeze(0)
    check_operands(Names(layer, "x", "root"), targets, root, bias)
    own: Tensor = product(targets, root, bias, all_targets, None, backend)
    return out + own.to(out_dtype)


_prepared = Prepared("rgcn", _convolve)


def _to_targets(messages: Tensor, pairs: Pairs, backend: str, spare: bool) -> Tensor:
    into = CsrMatrix(pairs.target_ptr, pairs.target_pairs)
    back = CsrMatrix(pairs.unit_ptr, pairs.pair_target)
    return spmm(messages, into, back, backend, spare_inputs=spare)


def multiply_parts(
    rows: Tensor, weight: Tensor, ptr: Tensor, order: Tensor, backend: str
) -> Tensor:
    """Each pair's row times its type's block-diagonal weight, `[types, blocks, K, N]`."""
    _, blocks, k, n = weight.shape
    parts = rows.view(rows.shape[0] * blocks, k)
    out: Tensor = product(parts, weight.flatten(0, 1), None, ptr, order, backend)
    return out.view(rows.shape[0], blocks * n)


def convolve(
    layer: str,
    plan: GraphPlan,
    features: tuple[Tensor, Tensor | None],
    parameters: tuple[Tensor, Tensor | None, Tensor | None],
    edge_weight: Tensor | None,
    mean: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    """Each target's messages, plus `targets @ root + bias` if there is a root.

    `features` are the sources and the targets, and `parameters` the weight, the root and the bias.
    """
    (sources, targets), (weight, root, bias) = features, parameters
    options = layer, requested_backend(None), arguments.autocast_dtype(sources)

    def run(part: GraphPlan, root: Tensor | None, dtype: torch.dtype) -> Tensor:
        back: tuple[Any, ...] = None, None, None, None
        if needs_transpose(sources):
            csc = part.by_source()
            back = csc.ptr, csc.index, csc.order, csc.values if mean else None
        by_part = part.by_type_and_part(weight.shape[1]) if weight.dim() == 4 else (None, None)
        own = (None, None) if root is None else (root, bias)
        scale = None if edge_weight is None else _edge_scale(part, edge_weight, mean)
        whole = None if root is None else plan.all_targets()
        operands = [sources, targets, weight, *own, scale, whole, *part.pairs, *by_part, *back]
        # Spare rows hold anything, which block-diagonal weights would take into their gradient.
        spare = part.counts is not None and weight.dim() == 3
        out: Tensor = _prepared((*options, dtype, mean, spare), operands)
        return out

    first, *rest = _blocks(plan, sources, weight)
    if not rest:
        return run(first, root, out_dtype)
    out = run(first, root, sum_dtype(out_dtype))
    for block in rest:
        out += run(block, None, out.dtype)
    return out.to(out_dtype)


def needs_transpose(sources: Tensor) -> bool:
    return sources.requires_grad and torch.is_grad_enabled()


def _blocks(plan: GraphPlan, sources: Tensor, weight: Tensor) -> list[GraphPlan]:
    """The plan, cut so that the rows of the pairs take little more memory than PyG's own code."""
    if not plan.has_values():
        return [plan]
    pairs, k = plan.pairs.pair_target.shape[0], sources.shape[1]
    width = k + weight.shape[-1] * (weight.shape[1] if weight.dim() == 4 else 1)
    length = max(plan.targets, _LEAST_BLOCK_BYTES // max(width * sources.element_size(), 1))
    if pairs > length and torch.is_grad_enabled() and weight.requires_grad:
        # PyG keeps a row for each relation and target, and we keep one for each pair.
        unused = weight.shape[0] * plan.targets - pairs
        length += unused * k // max(width - k, 1)
    return plan.in_blocks(length) if pairs > length else [plan]


def _edge_scale(plan: GraphPlan, edge_weight: Tensor, mean: bool) -> Tensor:
    pairs = plan.pairs
    given = edge_weight.to(pairs.inverse_degree.dtype).index_select(0, pairs.edge_order)[:, None]
    scale = given * pairs.inverse_degree if mean else given
    return plan.fill_left_out(scale, 0) if plan.may_leave_out() else scale


def look_up(
    layer: str,
    plan: GraphPlan,
    rows: Tensor,
    weight: Tensor,
    edge_weight: Tensor | None,
    mean: bool,
) -> Tensor:
    """The messages of a featureless layer: each sorted edge names a row of all the weights."""
    pairs, table, backend = plan.pairs, weight.flatten(0, 1), requested_backend(None)
    scale = pairs.inverse_degree if mean else None
    if edge_weight is not None:
        scale = _edge_scale(plan, edge_weight, mean)
    elif plan.may_leave_out() and not mean:
        scale = plan.fill_left_out(torch.ones_like(pairs.inverse_degree), 0)
    ptr, label = pairs.pair_ptr, f"{layer}:the row of the weights for sorted edge"
    if plan.may_leave_out():  # offsets that end early would spoil every pair
        ptr = torch.cat([ptr[:-1], ptr.new_full((1,), rows.shape[0])])
    rows, spoiled = check_index(rows, ptr, table.shape[0], label)
    pattern = CsrPattern(pairs.pair_ptr, rows, pairs.edge_pair)
    return _to_targets(weighted_sum(table, scale, pattern, backend, spoiled), pairs, backend, False)
