"""Sums down the columns of segments; see kernels/layer/layer_columns.comp and pieces.glsl."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.layer.builder import (
    PARTIALS,
    RESULTS,
    Builder,
    Fields,
    Struct,
    Workspace,
    are_multiples,
    plain_groups,
    plain_variant,
)
from opsdispatch.backends.vulkan.runtime.variant import TYPES

COLUMNS = Struct(
    "Columns",
    "result partials inputs ptr order",
    "segments rows piece_rows width",
    read_only="inputs ptr order",
)


class Segments(NamedTuple):
    """Without `ptr`, all rows are one segment."""

    rows: Any
    ptr: Any = None
    order: Any = None

    def fields(self, piece_rows: Any) -> Fields:
        count = 1 if self.ptr is None else self.ptr.shape[0] - 1
        return dict(self._asdict(), segments=count, piece_rows=piece_rows)


def count_pieces(entry: Fields) -> Any:
    return entry["rows"] // entry["piece_rows"] + entry["segments"]


def partials_for(entry: Fields, width: int) -> Workspace:
    return Workspace((2 * (entry["rows"] // entry["piece_rows"]), width))


def sum_columns(builder: Builder, jobs: Sequence[tuple[Any, Any, Segments]]) -> None:
    """A job is a result, its inputs and their segments."""
    entries = []
    for result, inputs, segments in jobs:
        entry = segments.fields(tuning.SUMMED_ROWS + segments.rows // tuning.MOST_COLUMN_PIECES)
        width = int(inputs.shape[1])
        tensors = {"result": result, "inputs": inputs, "partials": partials_for(entry, width)}
        entries.append(dict(entry, **tensors, width=width))
        builder.work.gathered += inputs.numel()
    _dispatch(builder, entries, (PARTIALS, RESULTS))


def add_partials(builder: Builder, entries: Sequence[Fields]) -> None:
    """For another shader that has left them, in rows of `width`."""
    _dispatch(builder, entries, (RESULTS,))


def _dispatch(builder: Builder, entries: Sequence[Fields], phases: Sequence[int]) -> None:
    if not entries:
        return
    tensors = [each.get(name) for each in entries for name in ("result", "inputs")]
    quads = are_multiples(4, [each["width"] for each in entries], tensors)
    first = entries[0]
    result, inputs = first["result"], first["inputs" if PARTIALS in phases else "partials"]
    variant = plain_variant("layer_columns", result.dtype, quads, TYPES[inputs.dtype])
    table = builder.table(COLUMNS, entries)
    for phase in phases:
        rows = [count_pieces(each) if phase == PARTIALS else each["segments"] for each in entries]
        groups = [plain_groups(n * e["width"], quads) for n, e in zip(rows, entries, strict=True)]
        builder.dispatch(variant, table, groups, phase=phase)
