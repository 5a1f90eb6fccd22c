"""Reads a knowledge graph from a folder of (head, relation, tail) files."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

SPLITS = ("train", "valid", "test")
SUFFIXES = (".txt", ".tsv", ".csv", ".txt.gz", ".tsv.gz", ".csv.gz")
COLUMN_NAMES = (
    {"head", "h", "subject", "subj", "s", "source", "src", "from"},
    {"relation", "rel", "r", "predicate", "pred", "p", "edge", "type", "label"},
    {"tail", "t", "object", "obj", "o", "target", "destination", "dst", "to"},
)
# Signs of binary data, of joined files, or of a quote that swallowed a separator or a line.
NOT_IN_NAMES = re.compile("[\x00-\x1f\ufeff]")

Triple = tuple[str, ...]


class TriplesError(ValueError):
    """Input that cannot be read for certain. The message says where and why."""


@dataclass(frozen=True)
class Graph:
    entities: list[str]
    relations: list[str]
    train: Tensor  # [triples, 3]: positions in entities, relations and entities
    valid: Tensor
    test: Tensor


def read_graph(folder: Path, header: bool | None = None) -> Graph:
    """Reads train, valid and test. `header` is as for `read_triples`."""
    paths = [_find(folder, split) for split in SPLITS]
    splits = [read_triples(path, header) for path in paths]
    trained = {relation for _, relation, _ in splits[0]}
    for path, split in zip(paths, splits, strict=True):
        if trained.isdisjoint(relation for _, relation, _ in split):
            raise TriplesError(
                f"{path}: shares no relation with {paths[0].name}; check the order of its columns"
            )
    everything = [triple for split in splits for triple in split]
    entities = sorted({name for head, _, tail in everything for name in (head, tail)})
    relations = sorted({relation for _, relation, _ in everything})
    entity = {name: index for index, name in enumerate(entities)}
    relation = {name: index for index, name in enumerate(relations)}
    numbered = [[(entity[h], relation[r], entity[t]) for h, r, t in split] for split in splits]
    return Graph(entities, relations, *map(torch.tensor, numbered))


def read_triples(path: Path, header: bool | None = None) -> list[Triple]:
    """Reads one UTF-8 file, separated by tabs, commas or semicolons.

    A header with the usual names is recognised and gives the order of the columns. Any other first
    row that shares no name with the rest might be a header too, and `header` must then say.
    """
    rows = list(_rows(path))
    order = [0, 1, 2]
    if rows and header is not False:
        line, first = rows[0]
        named = _column_order(first)
        if named or header:
            order = named or order
            rows = [row for row in rows if row[1] != first]  # joined files repeat their header
        elif len(rows) > 1 and all(set(first).isdisjoint(row) for _, row in rows[1:]):
            raise TriplesError(
                f"{path}:{line}: cannot tell whether {first} is a header, as these names occur "
                "nowhere else; pass --header or --no-header"
            )
    if not rows:
        raise TriplesError(f"{path}: holds no triples")
    return [tuple(row[column] for column in order) for _, row in rows]


def _find(folder: Path, split: str) -> Path:
    if not folder.is_dir():
        raise TriplesError(f"{folder}: is not a folder")
    names = [split + suffix for suffix in SUFFIXES]
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names)
    if len(found) != 1:
        have = " and ".join(path.name for path in found) or "none"
        raise TriplesError(f"{folder}: expected one of {', '.join(names)}; found {have}")
    return found[0]


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return (gzip.decompress(data) if path.suffix.lower() == ".gz" else data).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TriplesError(f"{path}:{line}: is not UTF-8 text; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise TriplesError(f"{path}: cannot be read: {error}") from error


def _rows(path: Path) -> Iterator[tuple[int, Triple]]:
    """Each line that is not blank, with its number."""
    separator = None
    for number, line in enumerate(io.StringIO(_text(path), newline=None), start=1):
        if not line.replace(",", "").replace(";", "").replace('"', "").strip():
            continue
        try:
            separator = separator or _separator(line)
            yield number, _fields(line, separator)
        except (ValueError, csv.Error) as error:
            raise TriplesError(f"{path}:{number}: {error}: {line.rstrip()[:100]!r}") from error


def _separator(line: str) -> str:
    unquoted = re.sub('"[^"]*"', "", line)
    if "\t" in unquoted:
        return "\t"
    found = [mark for mark in ",;" if unquoted.count(mark) >= 2]
    if len(found) != 1:
        raise ValueError("expected head, relation and tail, split by tabs, commas or semicolons")
    return found[0]


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line:  # far faster than a csv reader for each line
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise ValueError(f"badly quoted or overlong field ({error})") from error


def _fields(line: str, separator: str) -> Triple:
    fields = [field.strip() for field in _split(line.rstrip(), separator)]
    while len(fields) > 3 and not fields[-1]:  # spreadsheets pad rows with empty cells
        fields.pop()
    if len(fields) != 3:
        raise ValueError(f"expected 3 fields split by {separator!r}, got {len(fields)}")
    if not all(fields):
        raise ValueError("a field is empty")
    if NOT_IN_NAMES.search("".join(fields)):
        raise ValueError("a name holds a control character")
    return tuple(fields)


def _column_order(row: Triple) -> list[int] | None:
    """Where head, relation and tail are, if the row names them, as in `Head ID` or `tail_name`."""
    words = [re.findall("[a-z0-9]+", field.lower()) for field in row]
    filler = {"id", "name", "entity", "node"}
    names = [{word for word in field if word not in filler} for field in words]
    order = [
        [column for column, name in enumerate(names) if name and name <= known]
        for known in COLUMN_NAMES
    ]
    return [columns[0] for columns in order] if all(order) else None
