"""Sums of tensors, casts and transposes; see kernels/layer/layer_{add,transpose}.comp."""

from collections.abc import Sequence
from typing import Any

from opsdispatch.backends.vulkan.layer.builder import (
    Builder,
    Fields,
    Struct,
    are_multiples,
    plain_groups,
    plain_variant,
)
from opsdispatch.backends.vulkan.runtime.variant import TYPES
from opsdispatch.plugin import Device, Problem

TOTAL = Struct("Total", "result", "size first_term end_term", "scale")
ADDEND = Struct("Addend", "inputs", read_only="inputs")
MOVE = Struct("Move", "result inputs", "a b c", read_only="inputs")


def convert(
    problem: Problem, device: Device, builder: Builder, out: Any, values: Any, addend: Any
) -> None:
    terms = [values] if addend is None else [values, addend]
    grouped_add(problem, device, builder, [out], [terms], [1.0])


def grouped_add(
    problem: Problem,
    device: Device,
    builder: Builder,
    outs: Sequence[Any],
    terms: Sequence[Sequence[Any]],
    scales: Sequence[float],
) -> None:
    totals, addends = list[Fields](), list[Any]()
    for out, own, scale in zip(outs, terms, scales, strict=True):
        span = {"first_term": len(addends), "end_term": len(addends) + len(own)}
        totals.append(dict(result=out, size=out.numel(), scale=scale, **span))
        addends += own
    if not addends:
        return
    # Unlike the number of elements, the last size is the same in every batch.
    widths = [out.shape[-1] if out.shape else 1 for out in outs]
    quads = are_multiples(4, widths, [*outs, *addends])
    builder.dispatch(
        plain_variant("layer_add", problem.dtype, quads, TYPES[addends[0].dtype]),
        builder.table(TOTAL, totals),
        [plain_groups(each["size"], quads) for each in totals],
        terms=builder.table(ADDEND, [{"inputs": each} for each in addends]),
    )
    builder.note_written(outs)


def grouped_transpose(
    problem: Problem,
    device: Device,
    builder: Builder,
    outs: Sequence[Any],
    inputs: Sequence[Any],
    shapes: Sequence[Sequence[Any]],
) -> None:
    groups = zip(outs, inputs, shapes, strict=True)
    moves = [{"result": out, "inputs": x, "a": a, "b": b, "c": c} for out, x, (a, b, c) in groups]
    quads = are_multiples(4, [shape[2] for shape in shapes], [*outs, *inputs])
    builder.dispatch(
        plain_variant("layer_transpose", problem.dtype, quads),
        builder.table(MOVE, moves),
        [plain_groups(out.numel(), quads) for out in outs],
    )
    builder.note_written(outs)
