"""A call's arguments and results, as flat lists of tensors whose rows are nodes or edges.

A *kind* is what a tensor has a row for. The node types are numbered first, then the edge types.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch._compat.modes import is_plain
from opsdispatch.nn.replay.refusal import Refusal

UNTYPED = "node", "to", "node"
_FIRST_KEYWORDS = {"x": 0, "x_dict": 0, "edge_index": 1, "edge_index_dict": 1}


class Slot(NamedTuple):
    kind: int
    row: tuple[int, ...] | None
    """The shape of a row, or None for an edge index."""
    dtype: torch.dtype
    requires_grad: bool


class Layout(NamedTuple):
    """All that there is to a batch, but for its counts and values."""

    node_types: tuple[Any, ...]
    edge_types: tuple[Any, ...]
    arguments: tuple[tuple[int | str, Any], ...]
    """Each one's place or name, with its keys if it is a dict, True for a tensor, or None."""
    slots: tuple[Slot, ...]
    """The first are the features and the edge indices, each at the place of its kind."""
    device: torch.device

    def edge_kinds(self) -> range:
        return range(len(self.node_types), len(self.node_types) + len(self.edge_types))

    def ends(self) -> list[tuple[int, int]]:
        """The kinds of each edge type's sources and targets."""
        place = self.node_types.index
        return [(place(source), place(target)) for source, _, target in self.edge_types]

    def call(self, model: Any, tensors: Sequence[Tensor]) -> Any:
        rest, given = iter(tensors), dict[Any, Any]()
        for name, keys in self.arguments:
            if isinstance(keys, tuple):
                given[name] = {key: next(rest) for key in keys}
            else:
                given[name] = None if keys is None else next(rest)
        args = [given.pop(name) for name in list(given) if isinstance(name, int)]
        return model(*args, **given)


class Batch(NamedTuple):
    layout: Layout
    tensors: list[Tensor]
    counts: list[int]
    """The number of each kind."""

    def bad_edge(self) -> str:
        """Describes an end that is out of range, if there is one. It waits for the device."""
        layout = self.layout
        for kind, name, ends in zip(
            layout.edge_kinds(), layout.edge_types, layout.ends(), strict=True
        ):
            for row, (index, end) in enumerate(zip(self.tensors[kind], ends, strict=True)):
                if len(places := ((index < 0) | (index >= self.counts[end])).nonzero()):
                    place, where = int(places[0]), "" if name is UNTYPED else f"in {name}, "
                    return (
                        f"{where}edge_index[{row}][{place}] is {int(index[place])}, but must be "
                        f"at least 0 and less than {self.counts[end]}"
                    )
        return ""


def read_batch(args: Sequence[Any], kwargs: dict[str, Any]) -> Batch:
    """Raises `Refusal` for arguments that cannot be padded."""
    by_name = sorted(kwargs.items(), key=lambda item: _FIRST_KEYWORDS.get(item[0], 2))
    named: list[tuple[Any, Any]] = [*enumerate(args), *by_name]
    values: list[Any] = [value for _, value in named]
    nodes, edges, *_ = values + [None] * 2
    is_typed = isinstance(nodes, dict) and isinstance(edges, dict) and bool(nodes)
    if not is_typed:
        if not (isinstance(nodes, Tensor) and isinstance(edges, Tensor)):
            raise Refusal("its arguments do not start with x and edge_index, or with dicts of them")
        nodes, edges = {UNTYPED[0]: nodes}, {UNTYPED: edges}
    tensors = [*nodes.values(), *edges.values()]
    counts = [_rows(named[0][0], x) for x in nodes.values()]
    slots = [
        Slot(kind, x.shape[1:], x.dtype, x.requires_grad) for kind, x in enumerate(nodes.values())
    ]
    for key, edge_index in edges.items():
        if not (type(key) is tuple and len(key) == 3 and key[0] in nodes and key[2] in nodes):
            raise Refusal(f"its edge type {key} does not join two of its node types")
        if not _is_edge_index(edge_index):
            raise Refusal("an edge_index is not a plain [2, E] tensor of int64 or int32")
        slots.append(Slot(len(counts), None, edge_index.dtype, False))
        counts.append(edge_index.shape[1])

    kinds = {key: kind for kind, key in enumerate([*nodes, *edges])} if len(named) > 2 else {}
    for name, value in named[2:]:
        if value is not None and isinstance(value, dict) != is_typed:
            raise Refusal(f"its argument {name!r} is a {type(value).__name__}")
        for key, x in () if value is None else value.items() if is_typed else [(UNTYPED, value)]:
            if key not in kinds or _rows(name, x) != counts[kinds[key]]:
                rows = f"node or edge of {key!r}" if is_typed else "edge"
                raise Refusal(f"its argument {name!r} does not have a row for each {rows}")
            tensors.append(x)
            slots.append(Slot(kinds[key], x.shape[1:], x.dtype, x.requires_grad))
    devices = {each.device for each in tensors}
    if len(devices) > 1:
        raise Refusal("its arguments are on several devices")
    arguments = tuple(
        [(name, None if x is None else tuple(x) if is_typed else True) for name, x in named]
    )
    layout = Layout(tuple(nodes), tuple(edges), arguments, tuple(slots), devices.pop())
    return Batch(layout, tensors, counts)


def _rows(name: int | str, value: Any) -> int:
    if not is_plain(value) or value.dim() == 0:
        raise Refusal(f"its argument {name!r} holds a {type(value).__name__} without plain rows")
    rows: int = value.shape[0]
    return rows


def _is_edge_index(value: Any) -> bool:
    is_integer = is_plain(value) and value.dtype in (torch.int64, torch.int32)
    return bool(is_integer and value.dim() == 2 and value.shape[0] == 2)


def flatten(result: Any, tensors: list[Tensor]) -> Any:
    """Adds the tensors of a model's result to the list, and returns the rest for `unflatten`."""
    if result is None:
        return None
    if isinstance(result, Tensor) and is_plain(result) and result.dim():
        tensors.append(result)
        return Tensor
    if type(result) in (list, tuple):
        return type(result), None, [flatten(each, tensors) for each in result]
    if type(result) is dict:
        return dict, list(result), [flatten(each, tensors) for each in result.values()]
    raise Refusal(f"it returns a {type(result).__name__} that does not have a row for each node")


def unflatten(structure: Any, tensors: Iterator[Tensor]) -> Any:
    if structure is None:
        return None
    if structure is Tensor:
        return next(tensors)
    container, keys, parts = structure
    values = [unflatten(each, tensors) for each in parts]
    return container(values if keys is None else zip(keys, values, strict=True))
