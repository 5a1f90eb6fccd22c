"""`scan` and `linear_scan`.

The batches are laid end to end as one matrix, which goes to the device in pieces. The running
values stay there from one piece to the next.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from opsdispatch.backends.vulkan.ops.scan_marks import Segmentation
from opsdispatch.backends.vulkan.ops.scan_passes import Matrix, Passes
from opsdispatch.backends.vulkan.ops.scan_tiling import is_padded, pitch_of
from opsdispatch.backends.vulkan.runtime import devices, probe
from opsdispatch.backends.vulkan.runtime.variant import TYPES, ceil_div
from opsdispatch.plugin import Device, Kernel, Problem, Run

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.stream import Batch, Stream

_LEAST_ROWS = 16  # in a piece; rows too wide for that are scanned a block of columns at a time


class _Operands(NamedTuple):
    """Matrices. Column c has the gate `(first_depth + c) // depth`."""

    out: Tensor
    values: Tensor
    gates: Tensor | None
    initial: Tensor | None
    depth: int
    first_depth: int = 0

    @property
    def column_bytes(self) -> int:
        """At most, in one row of all of them."""
        return sum(each.itemsize for each in self if isinstance(each, Tensor))

    def block(self, columns: slice) -> "_Operands":
        first_head, first_depth = divmod(columns.start, self.depth)
        heads = slice(first_head, ceil_div(columns.stop, self.depth))
        return _Operands(
            self.out[:, columns],
            self.values[:, columns],
            None if self.gates is None else self.gates[:, heads],
            None if self.initial is None else self.initial[:, columns],
            self.depth,
            first_depth,
        )


class _Rows:
    """Gets a matrix's rows to the shaders: in place if the device can reach them there."""

    def __init__(self, stream: "Stream", tensor: Tensor, pad: bool) -> None:
        self._tensor, self._pad, self._whole = tensor, pad, stream.borrow(tensor)

    def _in_place(self, rows: slice) -> int:
        row_bytes = self._tensor.shape[1] * self._tensor.itemsize
        return self._whole and self._whole + int(rows.start) * row_bytes

    def read(self, batch: "Batch", rows: slice) -> int:
        return self._in_place(rows) or batch.upload(self._tensor[rows], pad=self._pad)

    def write(self, batch: "Batch", rows: slice) -> int:
        return self._in_place(rows) or batch.download(self._tensor[rows], pad=self._pad)


def _even_slices(count: int, most: int) -> list[slice]:
    step = ceil_div(count, ceil_div(count, max(most, 1)))
    return [slice(begin, min(begin + step, count)) for begin in range(0, count, step)]


def _scan_in_pieces(
    stream: "Stream", passes: Passes, operands: _Operands, segments: Segmentation, exclusive: bool
) -> None:
    out, values, gates, initial, depth, first_depth = operands
    count, width = out.shape
    pad, pitch = is_padded(width), pitch_of(width)
    results, sources = _Rows(stream, out, pad), _Rows(stream, values, pad)
    gating = None if gates is None else _Rows(stream, gates, pad and depth == 1)
    pieces = _even_slices(count, stream.budget() // (pitch * operands.column_bytes))
    carries = [0, 0]
    if len(pieces) > 1:
        carries = [stream.scratch(pitch * passes.carried.itemsize).address for _ in carries]
    for turn, rows in enumerate(pieces[::-1] if passes.reverse else pieces):
        restarts = segments.within(rows)
        with stream.batch() as batch:
            states = torch.from_numpy(restarts.states)
            matrix = Matrix(
                dtype=out.dtype,
                rows=rows.stop - rows.start,
                width=width,
                restarts=restarts.rows,
                results=results.write(batch, rows),
                values=sources.read(batch, rows),
                gates=0 if gating is None else gating.read(batch, rows),
                initial=0 if initial is None else batch.upload(initial, states, pad),
                depth=depth,
                first_depth=first_depth,
                exclusive=exclusive,
            )
            passes.dispatch(batch, matrix, carries[0] if turn else 0, carries[1])
        carries.reverse()


def _build(problem: Problem, device: Device) -> Run:
    passes = Passes(problem, probe.adapters()[device.index])
    exclusive = "exclusive" in problem.flags

    def run(out: Tensor, a: Tensor | None, b: Tensor, ptr: Tensor, initial: Tensor | None) -> None:
        batches, _, width = out.shape
        segments = Segmentation(ptr.numpy(), batches, passes.reverse)
        gates, states = (None if each is None else each.flatten(0, 1) for each in (a, initial))
        depth = 1 if a is None else width // a.shape[2]
        operands = _Operands(out.flatten(0, 1), b.flatten(0, 1), gates, states, depth)
        with devices.streaming(device.index, out) as stream:
            widest = stream.budget() // (_LEAST_ROWS * operands.column_bytes)
            for columns in _even_slices(width, widest):
                _scan_in_pieces(stream, passes, operands.block(columns), segments, exclusive)

    devices.prepare(device.index, [passes.smallest_variant()])
    if problem.op == "linear_scan":
        return run
    return lambda out, x, ptr: run(out, None, x, ptr, None)


def _cannot(problem: Problem, device: Device) -> Iterator[str]:
    if devices.is_forked():
        yield devices.FORKED


def _should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "moving the rows takes longer than scanning them on the CPU"


KERNELS = [
    Kernel(
        op=op,
        name="twopass",
        rank=96,
        dtypes=dtypes,
        cannot=_cannot,
        should_not=_should_not,
        build=_build,
    )
    for op, dtypes in [("scan", (*TYPES, torch.int64)), ("linear_scan", tuple(TYPES))]
]
