"""Records a layer's dispatches, and the tables that they read; see kernels/layer/tables.glsl.

The operands are stand-ins. A number or an address that depends on one becomes a *patch*, which each
run fills in.

A *stage* is the dispatches between two barriers, which the GPU may run side by side. Many of a
layer's dispatches are too small to fill it, so each joins the earliest stage that it can.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.runtime.variant import PLAIN_THREADS, TYPES, Variant, ceil_div

Fields = dict[str, Any]

PARTIALS, RESULTS = range(2)
NO_TABLE = -1


class Struct(NamedTuple):
    """A row of a table, with the name and the fields that it has in the shader."""

    name: str
    addresses: str
    numbers: str = ""
    floats: str = ""
    read_only: str = ""
    """The addresses through which no shader writes."""


class Dispatch(NamedTuple):
    variant: Variant
    groups: int
    """The place of their count among the numbers."""
    tables: tuple[int, ...]
    """The first word of the header, the entries, the terms and the starts, or `NO_TABLE`."""
    entries: int
    phase: int


@dataclass(eq=False)
class Workspace:
    """Memory on the device, with as much of a tensor's stand-in as the kernels use."""

    shape: tuple[Any, ...]
    dtype: torch.dtype = torch.float32
    byte_offset = 0

    @property
    def base(self) -> "Workspace":
        return self

    def numel(self) -> Any:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize


@dataclass
class Work:
    """What a program does, as the estimates of its time count it."""

    multiplied: Any = 0
    """Multiply-adds."""
    gathered: Any = 0
    """Numbers that sums read."""
    attended: Any = 0
    """Numbers of values that passes of attention go over."""
    written: Any = 0
    """Bytes."""


@dataclass(eq=False)
class Base:
    """A tensor that the program uses."""

    tensor: Any
    number: int
    stages: set[int] = field(default_factory=set)
    """Those that use it."""
    last_write: int = -1

    @property
    def life(self) -> tuple[int, int]:
        return min(self.stages, default=-1), max(self.stages, default=-1)


class _Uses(NamedTuple):
    read: set[Base]
    written: set[Base]


@dataclass
class Builder:
    words: list[int] = field(default_factory=list)
    numbers: list[Any] = field(default_factory=list)
    number_patches: list[tuple[int, int]] = field(default_factory=list)
    """A word, and the place of its number."""
    address_patches: list[tuple[int, int, int]] = field(default_factory=list)
    """A word, the number of a base, and the place of the offset into that."""
    bases: dict[int, Base] = field(default_factory=dict)
    stages: list[list[Dispatch]] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    _places: dict[object, int] = field(default_factory=dict)
    _uses: dict[int, _Uses] = field(default_factory=dict)
    """Of each table, by its first word."""

    def place_of(self, number: Any) -> int:
        key = (number,) if isinstance(number, int) else id(number)
        if self._places.setdefault(key, len(self.numbers)) == len(self.numbers):
            self.numbers.append(number)
        return self._places[key]

    def base_of(self, tensor: Any) -> Base:
        base = tensor.base
        return self.bases.setdefault(id(base), Base(base, len(self.bases)))

    def table(self, kind: Struct, rows: Iterable[Fields]) -> int:
        """Gives its first word. An address that a row lacks is null."""
        start, (addresses, numbers, floats, read_only) = len(self.words), map(str.split, kind[1:])
        uses = self._uses[start] = _Uses(set(), set())
        for row in rows:
            assert row.keys() <= {*addresses, *numbers, *floats}, f"{kind.name} lacks a field"
            for name in addresses:
                if (tensor := row.get(name)) is not None:
                    base = self.base_of(tensor)
                    (uses.read if name in read_only else uses.written).add(base)
                    where = base.number, self.place_of(tensor.byte_offset)
                    self.address_patches.append((len(self.words), *where))
                self.words += 0, 0
            self._put([*[row[name] for name in numbers], *[_bits(row[name]) for name in floats]])
        return start

    def _put(self, numbers: Sequence[Any]) -> None:
        """It ends where an address could follow."""
        for number in (*numbers, *[0] * (len(numbers) % 2)):
            if not isinstance(number, int):
                self.number_patches.append((len(self.words), self.place_of(number)))
            self.words.append(number if isinstance(number, int) else 0)

    def dispatch(
        self,
        variant: Variant,
        entries: int,
        groups: Sequence[Any],
        *,
        header: int = NO_TABLE,
        terms: int = NO_TABLE,
        phase: int = RESULTS,
    ) -> None:
        """So many workgroups for each row of the table `entries`."""
        if not groups:
            return
        first, starts = len(self.words), [0]
        for count in groups:
            starts.append(starts[-1] + count)
        self._put(starts[:-1])
        tables = header, entries, terms, first
        total = self.place_of(starts[-1])
        stage = self._join_stage([self._uses[each] for each in tables[:3] if each != NO_TABLE])
        stage.append(Dispatch(variant, total, tables, len(groups), phase))

    def _join_stage(self, uses: Sequence[_Uses]) -> list[Dispatch]:
        """It follows all that write what it reads, and all that use what it writes."""
        read = [base for each in uses for base in each.read]
        written = [base for each in uses for base in each.written]
        awaited = [base.last_write for base in read] + [base.life[1] for base in written]
        stage = max(0, len(self.stages) - tuning.OPEN_STAGES, *[each + 1 for each in awaited])
        for base in read + written:
            base.stages.add(stage)
        for base in written:
            base.last_write = stage
        if stage == len(self.stages):
            self.stages.append([])
        return self.stages[stage]

    def note_written(self, tensors: Iterable[Any]) -> None:
        self.work.written += sum([x.numel() * x.element_size() for x in tensors if x is not None])


def _bits(value: float) -> int:
    return int(np.array(value, np.float32).view(np.uint32))


def are_multiples(of: int, widths: Iterable[Any], tensors: Iterable[Any]) -> bool:
    """Whether all rows of these widths and tensors start at a multiple of so many elements."""
    starts = (x.byte_offset % (of * x.element_size()) for x in tensors if x is not None)
    return all(width % of == 0 for width in widths) and all(start == 0 for start in starts)


def plain_variant(shader: str, dtype: torch.dtype, quads: bool, *others: int) -> Variant:
    """For a shader whose invocations each take one vector."""
    return Variant(shader, (PLAIN_THREADS, TYPES[dtype], quads, *others))


def plain_groups(elements: Any, quads: bool) -> Any:
    return ceil_div(elements, PLAIN_THREADS * (4 if quads else 1))


def index_words(index: Any) -> int:
    return 1 if index is None or index.dtype == torch.int32 else 2
