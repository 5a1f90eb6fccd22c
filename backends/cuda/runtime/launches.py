"""Writes launches into a batch, which the launcher then makes in one call.

A kernel's `run` is written for tensors. When the core joins a program's kernels, it gets stand-ins
for them, and each number that depends on one becomes a *patch* that every later call fills in.
"""

import functools
import importlib
import struct
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch._compat.tensors import current_stream
from opsdispatch.backends.cuda.runtime import python_launcher as layout
from opsdispatch.backends.cuda.runtime.structs import (
    ADDRESS,
    I64,
    TENSOR_MAP,
    Array,
    Scalar,
    Struct,
)
from opsdispatch.plugin import Run

if TYPE_CHECKING:
    from opsdispatch.backends.cuda.runtime.gpu import Gpu

VECTOR_BYTES = 16

Fields = dict[str, Any]

_RANGES = {"i": (-(2**31), 2**31 - 1), "I": (0, 2**32 - 1), "?": (0, 1)}


@functools.cache
def launcher() -> Callable[..., None]:
    try:
        native: Callable[..., None] = importlib.import_module(f"{__package__}._launcher").launch
    except ImportError:
        return layout.launch
    return native


class TensorMap(NamedTuple):
    """For `count` matrices of `rows` x `width`, which are read in boxes of `lines` x 128 bytes."""

    tensor: Tensor
    data_type: int
    """A CUtensorMapDataType."""
    count: int  # type: ignore[assignment]
    rows: int
    width: int
    lines: int


class Function(NamedTuple):
    """A loaded kernel."""

    gpu: "Gpu"
    name: str
    handle: int
    argument: Struct
    attribute: int
    """The CUlaunchAttributeID that its launches switch on, or 0."""

    def launch(
        self, blocks: int, threads: int, shared_bytes: int, fields: Fields, depth: int = 1
    ) -> None:
        """Queues a grid of `blocks` x `depth` blocks, unless that is empty."""
        batch = _state.batch or _Batch()
        batch.add(self, (blocks, depth, threads, shared_bytes), fields)
        if batch is not _state.batch:
            batch.launcher()()


class _Batch:
    def __init__(self) -> None:
        self.numbers: list[Any] = []
        self.workspace: list[Tensor] = []
        self._functions: list[Function] = []
        self._bytes = bytearray()
        self._patches = bytearray()
        self._places: dict[int, int] = {}
        self._maps: list[tuple[int, TensorMap]] = []

    def add(self, function: Function, shape: tuple[int, ...], fields: Fields) -> None:
        self._functions.append(function)
        start, size = len(self._bytes), function.argument.size + -function.argument.size % 8
        argument = start + layout.LAUNCH.size
        self._bytes += bytes(layout.LAUNCH.size + size)
        self._put(argument, function.argument, fields)
        self._put_numbers(start, function.handle, *shape, function.attribute, size, len(self._maps))
        for offset, (tensor, data_type, count, rows, width, lines) in self._maps:
            itemsize, at = tensor.element_size(), len(self._bytes)
            self._bytes += bytes(layout.TENSOR_MAP.size)
            where = offset - argument, data_type, tensor.data_ptr()
            strides = width * itemsize, rows * width * itemsize
            self._put_numbers(at, *where, width, rows, count, *strides, 128 // itemsize, lines)
        self._maps.clear()

    def _put_numbers(self, offset: int, *numbers: int) -> None:
        for place, number in enumerate(numbers):
            self._put(offset + 8 * place, I64, number)

    def _put(self, offset: int, kind: Scalar | Array | Struct, value: Any) -> None:
        if isinstance(kind, Struct):
            if value.keys() != kind.fields.keys():
                odd = ", ".join(sorted(value.keys() ^ kind.fields.keys()))
                raise TypeError(f"the fields of {kind.name} and those given differ in {odd}")
            for name, inner in kind.fields.items():
                self._put(offset + kind.offsets[name], inner, value[name])
        elif isinstance(kind, Array):
            assert len(value) <= kind.length
            for place, entry in enumerate(value):
                self._put(offset + place * kind.entry.size, kind.entry, entry)
        elif value is None:
            assert kind is ADDRESS or kind is TENSOR_MAP
        elif kind is TENSOR_MAP:
            self._maps.append((offset, value))
        else:
            self._put_scalar(
                offset, kind, value.data_ptr() if hasattr(value, "data_ptr") else value
            )

    def _put_scalar(self, offset: int, kind: Scalar, value: Any) -> None:
        if isinstance(value, (int, float)):
            struct.pack_into(kind.format, self._bytes, offset, value)
            return
        assert kind.format not in "fd", "only integers may vary"
        if self._places.setdefault(id(value), len(self.numbers)) == len(self.numbers):
            self.numbers.append(value)
        bounds = _RANGES.get(kind.format, (-(2**63), 2**63 - 1))
        self._patches += layout.PATCH.pack(self._places[id(value)], offset, kind.size, *bounds)

    def launcher(self) -> Run:
        """The function that makes the launches, given the values of `numbers`."""
        if not self._functions:
            return lambda: None
        gpu, names = self._functions[0].gpu, [each.name for each in self._functions]

        def fail(status: int, done: int) -> None:
            gpu.check(status, f"launch {names[done]}")

        batch = gpu.entry_points, bytes(self._bytes), bytes(self._patches)
        return functools.partial(launcher(), *batch, current_stream, gpu.index, fail)


class _State(threading.local):
    batch: _Batch | None = None


_state = _State()


class _Misaligned(Exception):
    """A tensor has to be copied between two launches, so they cannot be one batch."""


def join(
    calls: Sequence[tuple[Run, tuple[Any, ...]]],
) -> tuple[Run, list[Any], list[Tensor]] | None:
    """`Kernel.join`. A `run` with the method `absorb` may take over the call before its own."""
    batch = _state.batch = _Batch()
    try:
        pending = list(calls)
        while pending:
            run, args = pending.pop(0)
            absorb = getattr(pending[0][0], "absorb", None) if pending else None
            if absorb is not None and absorb(run, args, pending[0][1]):
                del pending[0]
            else:
                run(*args)
    except _Misaligned:
        return None
    finally:
        _state.batch = None
    return batch.launcher(), batch.numbers, batch.workspace


def workspace(like: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Scratch memory, which lasts until the launches that use it have been made."""
    memory = like.new_empty(count, dtype=dtype)
    if _state.batch is not None:
        _state.batch.workspace.append(memory)
    return memory


def is_misaligned(*tensors: Tensor | None) -> bool:
    """Whether any is a view that starts between two vector boundaries."""
    return any(each is not None and each.data_ptr() % VECTOR_BYTES for each in tensors)


def run_on_aligned_copies(run: Run, outputs: tuple[Tensor | None, ...], *inputs: Any) -> None:
    """Calls `run` with a copy in place of each misaligned tensor."""
    if _state.batch is not None:
        raise _Misaligned

    def aligned(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) and is_misaligned(value) else value

    targets = [aligned(each) for each in outputs]
    run(*targets, *map(aligned, inputs))
    for output, target in zip(outputs, targets, strict=True):
        if output is not None and target is not output:
            output.copy_(target)
