"""Weighted sums of gathered rows; see kernels/layer/layer_sum.comp."""

from collections.abc import Sequence
from typing import Any

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.layer.builder import (
    PARTIALS,
    Builder,
    Fields,
    Struct,
    Workspace,
    are_multiples,
    index_words,
    plain_groups,
    plain_variant,
)
from opsdispatch.plugin import Device, Problem

_PATTERN = "ptr index type_ptr"
MATRIX = Struct("Matrix", _PATTERN, "index_words to_pairs heads", read_only=_PATTERN)
SUM = Struct("Sum", "result addend", "rows width first_term end_term", read_only="addend")
SUMMAND = Struct(
    "Summand", "inputs weights partials", "rows width type first splits", read_only="inputs weights"
)


def segment_sum(
    problem: Problem,
    device: Device,
    builder: Builder,
    out: Any,
    inputs: Any,
    ptr: Any,
    index: Any,
    weight: Any,
    spoiled: Any,
) -> None:
    """As one type, for whose offset the first of `ptr` serves: both are 0."""
    entries = (inputs if index is None else index).shape[0]
    term = inputs, weight, 0, 0, entries
    heads = 1 if weight is None else int(weight.shape[1])
    typed_sum(problem, device, builder, [out], [None], [[term]], ptr, index, ptr, heads)


def typed_sum(
    problem: Problem,
    device: Device,
    builder: Builder,
    outs: Sequence[Any],
    addends: Sequence[Any],
    terms: Sequence[Sequence[Sequence[Any]]],
    ptr: Any,
    index: Any,
    type_ptr: Any,
    heads: int = 1,
) -> None:
    sums, summands, is_unit = list[Fields](), list[Fields](), "unit" in problem.flags
    for out, addend, own in zip(outs, addends, terms, strict=True):
        shape, first_term = {"rows": out.shape[0], "width": int(out.shape[1])}, len(summands)
        for inputs, weights, kind, first, entries in own:
            splits = 0 if is_unit else entries // tuning.SPLIT_POSITIONS
            partials = None if is_unit else Workspace((splits, shape["width"]))
            tensors = {"inputs": inputs, "weights": weights, "partials": partials}
            summands.append(dict(**tensors, **shape, type=kind, first=first, splits=splits))
            builder.work.gathered += entries * shape["width"]
        span = {"first_term": first_term, "end_term": len(summands)}
        sums.append(dict(result=out, addend=addend, **shape, **span))

    tensors_moved = [*outs, *addends, *[each["inputs"] for each in summands]]
    quads = are_multiples(4, [each["width"] // heads for each in sums], tensors_moved)
    variant = plain_variant("layer_sum", problem.dtype, quads, tuning.SPLIT_POSITIONS)
    options = {"index_words": index_words(index), "to_pairs": int("to_pairs" in problem.flags)}
    matrix = dict(ptr=ptr, index=index, type_ptr=type_ptr, heads=heads, **options)
    header, table = builder.table(MATRIX, [matrix]), builder.table(SUMMAND, summands)
    if not is_unit:
        groups = [plain_groups(each["splits"] * each["width"], quads) for each in summands]
        builder.dispatch(variant, table, groups, header=header, phase=PARTIALS)
    groups = [plain_groups(each["rows"] * each["width"], quads) for each in sums]
    builder.dispatch(variant, builder.table(SUM, sums), groups, header=header, terms=table)
    builder.note_written(outs)
