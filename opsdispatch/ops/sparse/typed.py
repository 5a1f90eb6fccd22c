"""SpMM for all edge types of a layer, from rows of nodes to rows of pairs or back.

Each direction is the other's derivative, by the transposed matrix that the plan holds.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch.core.buffers import Buffer
from opsdispatch.core.operator import Args, Needs
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import compute, launch, show
from opsdispatch.dispatch import select
from opsdispatch.dispatch.registry import once_for_each_group
from opsdispatch.ops.matmul.grouped import has_old_batched
from opsdispatch.ops.sparse.fixed import CsrMatrix, spmm
from opsdispatch.plans.checks import require_plan_tensors
from opsdispatch.plugin import sum_dtype
from opsdispatch.reference.gather import sum_term_by_term

UNWEIGHTED = -1


class Block(NamedTuple):
    """One edge type's part of the matrix, and the places of its output, input and weights."""

    output: int
    input: int
    weight: int
    type: int
    first_node: int
    entries: int


class TypedCsr(NamedTuple):
    ptr: Tensor
    index: Tensor  # type: ignore[assignment]
    weights: Sequence[Tensor] = ()
    """Columns in `sum_dtype`, of which each block may choose one."""


class TypedSum(NamedTuple):
    """Each output is its addend plus the products of its blocks with their inputs."""

    inputs: Sequence[Any]
    addends: Sequence[Any]
    """One that the program itself has made is overwritten."""
    input_rows: Sequence[int]
    output_rows: Sequence[int]
    blocks: Sequence[Block]
    type_ptr: Tensor
    matrix: TypedCsr
    transposed: TypedCsr | None
    to_pairs: bool
    unit: bool
    """Neither matrix has more than one entry in a row."""
    backend: str


def typed_sum(call: TypedSum) -> list[Tensor]:
    if not call.output_rows:
        return []
    matrices = [call.matrix] if call.transposed is None else [call.matrix, call.transposed]
    tensors = [*call.inputs, *[each for each in call.addends if each is not None], call.type_ptr]
    tensors += [each for ptr, index, weights in matrices for each in (ptr, index, *weights)]
    sizes = [*call.input_rows, *call.output_rows, *[n for each in call.blocks for n in each[3:]]]
    layout = [len(call.inputs), len(call.addends), len(call.matrix.weights)]
    layout += [int(each is not None) for each in call.addends]
    layout += [place for each in call.blocks for place in each[:3]]
    outs: list[Tensor] = _op(tensors, sizes, layout, call.to_pairs, call.unit, call.backend)
    return outs


def _read(tensors: Args, sizes: Args, layout: Args, *options: Any) -> TypedSum:
    """The call, from the operator's arguments."""
    inputs, outputs, weights = layout[:3]
    rest = iter(tensors[inputs:])
    addends = [next(rest) if has_addend else None for has_addend in layout[3 : 3 + outputs]]
    type_ptr, *plan = rest
    matrix, transposed = (
        TypedCsr(own[0], own[1], own[2:]) if own else None
        for own in (plan[: 2 + weights], plan[2 + weights :])
    )
    assert matrix is not None
    places, numbers = layout[3 + outputs :], sizes[inputs + outputs :]
    blocks = [Block(*places[i : i + 3], *numbers[i : i + 3]) for i in range(0, len(places), 3)]
    rows = sizes[:inputs], sizes[inputs : inputs + outputs]
    plan = [blocks, type_ptr, matrix, transposed]
    return TypedSum(tensors[:inputs], addends, *rows, *plan, *options)


def _outputs(call: TypedSum) -> list[Any]:
    """A stored program comes without the layer's checks, so these are made again."""
    first, widths = call.inputs[0], dict[int, int]()
    given = [(b.output, call.inputs[b.input], call.input_rows[b.input]) for b in call.blocks]
    given += [(g, x, call.output_rows[g]) for g, x in enumerate(call.addends) if x is not None]
    for output, x, rows in given:
        expected = (rows, widths.setdefault(output, x.shape[-1])), first.dtype, first.device
        if (found := (tuple(x.shape), x.dtype, x.device)) != expected:
            raise ValueError(f"typed_sum: an operand must match {expected}, got {found}")
    return [first.new_empty((rows, widths[g])) for g, rows in enumerate(call.output_rows)]


def _terms(call: TypedSum, inputs: Args) -> list[list[tuple[Any, ...]]]:
    """As the kernel takes them."""
    terms: list[list[tuple[Any, ...]]] = [[] for _ in call.output_rows]
    for output, place, weight, *numbers in call.blocks:
        weights = None if weight == UNWEIGHTED else call.matrix.weights[weight]
        terms[output].append((inputs[place], weights, *numbers))
    return terms


def _body(*args: Any) -> Any:
    call = _read(*args)
    outs, (ptr, index, weights) = _outputs(call), call.matrix
    like = outs[0]
    require_plan_tensors(like, call.type_ptr, ptr)
    require_plan_tensors(like, index, is_index=True)
    for each in weights:
        expected = (index.shape[0], 1), sum_dtype(like.dtype), True
        if (found := (tuple(each.shape), each.dtype, each.is_contiguous())) != expected:
            raise ValueError(f"typed_sum: the weights must match {expected}, got {found}")
    widths = [int(out.shape[1]) for out in outs]
    flags = ("to_pairs",) * call.to_pairs + ("unit",) * call.unit
    flags += ("index32",) * (index.dtype == torch.int32)
    sizes = math.gcd(*widths), max(widths), 0, len(call.blocks)
    choice = select(call.backend, "typed_sum", like, *sizes, flags)
    terms = _terms(call, [each.contiguous() for each in call.inputs])
    addends = [None if each is None else each.contiguous() for each in call.addends]
    if choice.run is once_for_each_group:
        one_by_one = partial(_one_by_one, call.backend, call.to_pairs)
        shapes = [out.shape for out in outs]
        return compute(outs, one_by_one, shapes, addends, terms, ptr, index, call.type_ptr)
    for group, addend in enumerate(addends):
        if type(addend) is Buffer and not addend.base.is_operand:
            outs[group] = addend.overwritten()
    index = index if "index32" in choice.problem.flags else index.long()
    show(choice)
    if max(widths):
        launch(choice, outs, addends, terms, ptr, index, call.type_ptr)
    return outs


def _one_by_one(backend: str, to_pairs: bool, shapes: Args, addends: Args, *rest: Any) -> Any:
    def sum_segments(inputs: Tensor, *matrix: Any) -> Tensor:
        return spmm(inputs, CsrMatrix(*matrix), None, backend)

    return sum_term_by_term(sum_segments, to_pairs, shapes, addends, *rest)


class _Derivatives:
    is_recordable = True

    def unused(self, needs_grad: Needs, args: Args) -> range:
        return range(_count_values(args[-4]))

    def backward(self, args: Args, needs_grad: Needs, *grads: Tensor | None) -> Args:
        call = _read(args[:-5], *args[-5:])
        blocks = [b for b in call.blocks if grads[b.output] is not None and needs_grad[b.input]]
        d_inputs = _transposed_sum(call, blocks, grads) if blocks else {}
        d_addends = [grad for grad, has in zip(grads, args[-4][3:], strict=False) if has]
        return [*map(d_inputs.get, range(len(call.inputs))), *d_addends]

    def jvp(self, args: Args, *tangents: Tensor | None) -> Any:
        count = _count_values(args[-4])
        pairs = zip(args[:count], tangents, strict=False)
        values = [torch.zeros_like(x) if d is None else d for x, d in pairs]
        return tuple(_op([*values, *args[count:-5]], *args[-5:]))


def _count_values(layout: Args) -> int:
    """How many of the tensors are inputs or addends."""
    count: int = layout[0] + sum(layout[3 : 3 + layout[1]])
    return count


def _transposed_sum(call: TypedSum, blocks: list[Block], grads: Args) -> dict[int, Tensor]:
    """The gradients of the blocks' inputs, by their places."""
    if call.transposed is None:
        raise RuntimeError("typed_sum: this program was traced without gradients")
    inputs = {g: place for place, g in enumerate(dict.fromkeys(b.output for b in blocks))}
    outputs = {g: place for place, g in enumerate(dict.fromkeys(b.input for b in blocks))}
    back = call._replace(
        inputs=[grads[g] for g in inputs],
        addends=[None] * len(outputs),
        input_rows=[call.output_rows[g] for g in inputs],
        output_rows=[call.input_rows[g] for g in outputs],
        blocks=[Block(outputs[b.input], inputs[b.output], *b[2:]) for b in blocks],
        matrix=call.transposed,
        transposed=call.matrix,
        to_pairs=not call.to_pairs,
    )
    if has_old_batched(back.inputs):
        terms = _terms(back, back.inputs)
        shapes = [(n, own[0][0].shape[1]) for n, own in zip(back.output_rows, terms, strict=True)]
        plan = *back.matrix[:2], back.type_ptr
        found = _one_by_one(back.backend, back.to_pairs, shapes, back.addends, terms, *plan)
    else:
        found = typed_sum(back)
    return dict(zip(outputs, found, strict=True))


_op = Primitive(
    "typed_sum(Tensor[] operands, SymInt[] sizes, int[] layout, bool to_pairs, bool unit, "
    "str backend) -> Tensor[]",
    _body,
    lambda *args: _outputs(_read(*args)),
    _Derivatives(),
)
