"""Records a layer's dispatches, and the tables that they read; see kernels/layer/tables.glsl.

The operands are stand-ins. A number or an address that depends on one becomes a *patch*, which each
run fills in.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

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


@dataclass
class Base:
    """A tensor that the program uses, and the places of the first and last call that do."""

    tensor: Any
    first: int
    last: int
    number: int


@dataclass
class Builder:
    words: list[int] = field(default_factory=list)
    numbers: list[Any] = field(default_factory=list)
    number_patches: list[tuple[int, int]] = field(default_factory=list)
    """A word, and the place of its number."""
    address_patches: list[tuple[int, int, int]] = field(default_factory=list)
    """A word, the number of a base, and the place of the offset into that."""
    bases: dict[int, Base] = field(default_factory=dict)
    dispatches: list[Dispatch] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    call: int = 0
    _places: dict[object, int] = field(default_factory=dict)

    def place_of(self, number: Any) -> int:
        key = (number,) if isinstance(number, int) else id(number)
        if self._places.setdefault(key, len(self.numbers)) == len(self.numbers):
            self.numbers.append(number)
        return self._places[key]

    def base_of(self, tensor: Any) -> Base:
        base = tensor.base
        own = self.bases.setdefault(id(base), Base(base, self.call, self.call, len(self.bases)))
        own.last = self.call
        return own

    def table(self, kind: Struct, rows: Iterable[Fields]) -> int:
        """Gives its first word. An address that a row lacks is null."""
        start, (addresses, numbers, floats) = len(self.words), map(str.split, kind[1:])
        for row in rows:
            assert row.keys() <= {*addresses, *numbers, *floats}, f"{kind.name} lacks a field"
            for name in addresses:
                if (tensor := row.get(name)) is not None:
                    where = self.base_of(tensor).number, self.place_of(tensor.byte_offset)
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
        self.dispatches.append(Dispatch(variant, total, tables, len(groups), phase))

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
