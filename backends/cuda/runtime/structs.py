"""The Python side of a kernel's argument, which is one C struct.

Each description is compiled into assertions beside the kernel, so the two cannot drift apart.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple


class Scalar(NamedTuple):
    c_type: str
    format: str
    """As the module `struct` has it."""

    @property
    def size(self) -> int:
        return struct.calcsize(self.format)

    @property
    def alignment(self) -> int:
        return 64 if self is TENSOR_MAP else self.size


ADDRESS = Scalar("void*", "Q")
"""Any pointer. Its value is given as a tensor, None or a number."""
I64 = Scalar("long long", "q")
U64 = Scalar("unsigned long long", "Q")
INT = Scalar("int", "i")
UNSIGNED = Scalar("unsigned", "I")
BOOL = Scalar("bool", "?")
FLOAT = Scalar("float", "f")
DOUBLE = Scalar("double", "d")
TENSOR_MAP = Scalar("TensorMap", "128s")
"""Its value is given as a `launches.TensorMap`, or None."""


class Array(NamedTuple):
    """Its value is a list, which may be shorter."""

    entry: "Struct"
    length: int

    @property
    def size(self) -> int:
        return self.length * self.entry.size

    @property
    def alignment(self) -> int:
        return self.entry.alignment


class Struct:
    """A struct by its name in C, with its fields in order. Its value is a dict of them all."""

    def __init__(self, name: str, /, **fields: "Scalar | Array | Struct") -> None:
        self.name, self.fields = name, fields
        self.alignment: int = max(kind.alignment for kind in fields.values())
        self.offsets: dict[str, int] = {}
        end = 0
        for field, kind in fields.items():
            self.offsets[field] = end + -end % kind.alignment
            end = self.offsets[field] + kind.size
        self.size: int = end + -end % self.alignment

    def assertions(self) -> Iterator[str]:
        """C++ that compiles only if the real struct is as described."""
        yield f'static_assert(sizeof({self.name}) == {self.size}, "the size of {self.name}");'
        for field, kind in self.fields.items():
            if isinstance(kind, Scalar):
                c_type = kind.c_type
            else:
                inner = kind.entry if isinstance(kind, Array) else kind
                c_type = inner.name + (f"[{kind.length}]" if isinstance(kind, Array) else "")
                yield from inner.assertions()
            place = f"FIELD_OFFSET({field}, {self.name}) == {self.offsets[field]}"
            fits = f"Matches<decltype({self.name}::{field}), {c_type}>::value"
            yield f'static_assert({place} && {fits}, "{self.name}::{field}");'


def addresses(names: str) -> dict[str, Scalar]:
    """So many pointer fields, named by the words."""
    return dict.fromkeys(names.split(), ADDRESS)
