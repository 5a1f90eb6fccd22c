"""The R-GCN convolution by pairs: sum each (relation, target) pair's sources, then multiply."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.modes import needs_operators
from opsdispatch.core import arguments
from opsdispatch.core.offload.layer import Offloadable
from opsdispatch.core.prepared import Options
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.matmul.ragged import Names, check_operands, product, spare_product
from opsdispatch.ops.sparse.fixed import CsrMatrix, spmm
from opsdispatch.ops.sparse.products import weighted_sum
from opsdispatch.plans.checks import check_index
from opsdispatch.plans.graph import GraphPlan
from opsdispatch.plans.pairs import Pairs
from opsdispatch.plans.pattern import CsrPattern
from opsdispatch.plugin import sum_dtype

# Below this, saving memory is not worth another call. On a GPU a call costs more by comparison.
_LEAST_BLOCK_BYTES = 64 << 20
_LEAST_CPU_BLOCK_BYTES = 8 << 20
_PLAN_BYTES_PER_EDGE = 80  # beyond the indices that PyG keeps for its backward pass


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
        messages = multiply_parts(
            sums, weight.flatten(0, 1), weight.shape[1], by_part[0], by_part[1], backend
        )
    out = _to_targets(messages, pairs, backend, spare).to(out_dtype)
    if root is None:
        return out
    name = "x" if targets is None else "x[1]"
    targets = sources if targets is None else arguments.autocast(targets, cast)
    require_width(layer, name, targets, root.shape[0])
    root = arguments.autocast(root, cast).unsqueeze(0)
    arguments.require_like(layer, name, targets, root, "the layer's root")
    bias = None if bias is None else arguments.autocast(bias, cast).unsqueeze(0)
    check_operands(Names(layer, name, "root"), targets, root, bias)
    own: Tensor = product(targets, root, bias, all_targets, None, backend)
    return out + own.to(out_dtype)


def require_width(layer: str, name: str, x: Tensor, width: int) -> None:
    if x.shape[1] != width:
        raise ValueError(f"{layer}: {name} must have {width} features, got {x.shape[1]}")


_prepared = Offloadable("rgcn", _convolve, request=1, plan=range(6, 23))


class _Recomputed(torch.autograd.Function):
    """`_prepared`, which keeps only its operands and runs again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, options: Options, *operands: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.options = options
        return _prepared(options, list(operands))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        needs, operands = ctx.needs_input_grad, list(ctx.saved_tensors)
        if grad is None:
            return (None,) * len(needs)
        places = [place for place, is_needed in enumerate(needs[1:]) if is_needed]
        with torch.enable_grad():
            for place in places:  # so that no hook of an operand is called twice
                operands[place] = operands[place].view_as(operands[place])
            wanted, out = [operands[place] for place in places], _prepared(ctx.options, operands)
        found = iter(torch.autograd.grad(out, wanted, grad, create_graph=torch.is_grad_enabled()))
        return tuple(next(found) if is_needed else None for is_needed in needs)


def _to_targets(messages: Tensor, pairs: Pairs, backend: str, spare: bool) -> Tensor:
    into = CsrMatrix(pairs.target_ptr, pairs.target_pairs)
    back = CsrMatrix(pairs.unit_ptr, pairs.pair_target)
    return spmm(messages, into, back, backend, spare_inputs=spare)


def multiply_parts(
    rows: Tensor, weight: Tensor, blocks: int, ptr: Tensor, order: Tensor, backend: str
) -> Tensor:
    """Each pair's row times its type's block-diagonal weight, `[types * blocks, K, N]`."""
    parts = rows.reshape(rows.shape[0] * blocks, weight.shape[1])
    out: Tensor = product(parts, weight, None, ptr, order, backend)
    return out.reshape(rows.shape[0], blocks * weight.shape[2])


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

    def run(part: GraphPlan, root: Tensor | None, dtype: torch.dtype, keeps: bool = True) -> Tensor:
        back: tuple[Any, ...] = None, None, None, None
        if needs_transpose(sources):
            csc = part.by_source()
            back = csc.ptr, csc.index, csc.order, csc.values if mean else None
        by_part = part.by_type_and_part(weight.shape[1]) if weight.dim() == 4 else (None, None)
        # Without a root, the backward pass must not reach the targets.
        own = (None, weight, None, None) if root is None else (targets, weight, root, bias)
        scale = None if edge_weight is None else _edge_scale(part, edge_weight, mean)
        whole = None if root is None else plan.all_targets()
        operands = [sources, *own, scale, whole, *part.pairs, *by_part, *back]
        # Spare rows hold anything, which block-diagonal weights would take into their gradient.
        settings = *options, dtype, mean, part.counts is not None and weight.dim() == 3
        out: Tensor = (
            _prepared(settings, operands) if keeps else _Recomputed.apply(settings, *operands)
        )
        return out

    blocks, recomputed = _blocks(plan, sources, weight)
    if len(blocks) == 1:
        return run(blocks[0], root, out_dtype)
    out = run(blocks[0], root, sum_dtype(out_dtype))
    if recomputed:  # PyG keeps neither, so the caller may write to them before the backward pass
        sources, weight = sources.clone(), weight.clone()
    # Those that are recomputed come first, so that the backward pass has freed the others by then.
    for place, block in enumerate(blocks[1:]):
        out += run(block, None, out.dtype, place >= recomputed)
    return out.to(out_dtype)


def needs_transpose(sources: Tensor) -> bool:
    return sources.requires_grad and torch.is_grad_enabled()


def _block_length(plan: GraphPlan, width: int, like: Tensor) -> int:
    """The number of pairs whose rows may exist at once. PyG has a row for each target."""
    least = _LEAST_CPU_BLOCK_BYTES if like.is_cpu else _LEAST_BLOCK_BYTES
    return max(plan.targets, least // max(width * like.element_size(), 1), 1)


def _blocks(plan: GraphPlan, sources: Tensor, weight: Tensor) -> tuple[list[GraphPlan], int]:
    """The plan, cut so that the rows of the pairs take no more memory than PyG's own code.

    Also returns how many of the blocks must not keep their rows for the backward pass.
    """
    if not plan.has_values():
        return [plan], 0
    pairs, k = plan.pairs.pair_target.shape[0], sources.shape[1]
    n = weight.shape[-1] * (weight.shape[1] if weight.dim() == 4 else 1)
    length = _block_length(plan, k + n, sources)
    if pairs <= length:
        return [plan], 0
    if not (torch.is_grad_enabled() and weight.requires_grad and k and n):
        return plan.in_blocks(length), 0
    # PyG keeps k numbers for each relation and target, and gathers k for each edge of a relation.
    # We keep the plan and k for each pair, and have n more for each pair of a block.
    relations, edges = weight.shape[0], plan.pairs.edge_order.shape[0]
    room = (relations * plan.targets + edges // relations - pairs) * k
    room -= _PLAN_BYTES_PER_EDGE * edges // sources.element_size()
    if pairs * n <= room:
        return [plan], 0
    blocks = plan.in_blocks(max(length, room // n))
    length = blocks[0].pairs.pair_target.shape[0]
    lacking = 0 if needs_operators() else max(length * n - room, 0)
    return blocks, -(-lacking // (length * k))


def _edge_scale(plan: GraphPlan, edge_weight: Tensor, mean: bool) -> Tensor:
    pairs = plan.pairs
    given = edge_weight.to(pairs.inverse_degree.dtype).index_select(0, pairs.edge_order)[:, None]
    scale = given * pairs.inverse_degree if mean else given
    return plan.fill_left_out(scale, 0) if plan.may_leave_out() else scale


def look_up(
    layer: str,
    plan: GraphPlan,
    rows: Callable[[GraphPlan], Tensor],
    weight: Tensor,
    edge_weight: Tensor | None,
    mean: bool,
) -> Tensor:
    """The messages of a featureless layer: `rows` gives each sorted edge a row of the weights."""
    table, blocks = weight.flatten(0, 1), [plan]
    # With a gradient, each block would make one of the whole table, which is larger than all rows.
    if plan.has_values() and not (torch.is_grad_enabled() and weight.requires_grad):
        length = _block_length(plan, table.shape[1], table)
        blocks = plan.in_blocks(length) if plan.pairs.pair_target.shape[0] > length else blocks
    if len(blocks) == 1:
        return _look_up(layer, plan, rows(plan), table, edge_weight, mean)
    out = table.new_zeros(plan.targets, table.shape[1], dtype=sum_dtype(table.dtype))
    for block in blocks:
        out += _look_up(layer, block, rows(block), table, edge_weight, mean)
    return out


def _look_up(
    layer: str, plan: GraphPlan, rows: Tensor, table: Tensor, edge_weight: Tensor | None, mean: bool
) -> Tensor:
    pairs, backend = plan.pairs, requested_backend(None)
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
