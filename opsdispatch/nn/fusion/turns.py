"""Cuts a layer into turns, where the rows of all its pairs would take more memory than PyG does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opsdispatch.nn.fusion import tuning
from opsdispatch.nn.fusion.matrices import Numbers
from opsdispatch.nn.fusion.program import ATTEND, MULTIPLY_FIRST
from opsdispatch.nn.fusion.term import Term

_PLAN_BYTES_PER_EDGE = 50


class Row(NamedTuple):
    """A term, and how it is to be computed."""

    term: Term
    order: int
    how: Any
    """The weighting of a sum, or the `Method` of attention."""
    numbers: Numbers
    first_edge: int


def starts_of_turns(rows: Sequence[Row], results: int, has_grad: bool) -> list[int]:
    """The place of each turn's first row.

    `results` is the number of rows of all the outputs. PyG holds a result for each edge type, the
    messages of one, and for a backward pass each one's aggregate. Without gradients, twice that is
    allowed.
    """
    like = rows[0].term
    least = tuning.LEAST_TURN_BYTES["cpu" if like.source.is_cpu else "gpu"] // like.dtype.itemsize
    needs, widths = [], []
    for term, order, how, numbers, _ in rows:
        n, k = (term.source.shape[1],) * 2 if term.weight is None else term.weight.shape
        first = term.source.shape[0] * n if order == MULTIPLY_FIRST else numbers.pairs * k
        if order == ATTEND:  # PyG's widest rows by edge are the messages
            first, k = _scratch_of_attention(term, how, numbers, k, n), n
        is_kept = has_grad and order != MULTIPLY_FIRST
        needs.append(numbers.pairs * n + first * (not is_kept))
        widths.append((k, n))
    if sum(needs) <= least:
        return [0]

    held = messages = spared = edges = 0
    for (term, _, _, (*_, pairs, own_edges), _), (k, n) in zip(rows, widths, strict=True):
        held, messages = held + term.targets * n, max(messages, own_edges * k)
        spared, edges = spared + (term.targets - pairs) * k, edges + own_edges
    room = held + messages + (spared if has_grad else held + messages)
    room -= results * widths[0][1] + edges * _PLAN_BYTES_PER_EDGE // like.dtype.itemsize
    starts, used = [0], 0
    for place, need in enumerate(needs):
        if used and used + need > max(room, least):
            starts.append(place)
            used = 0
        used += need
    return starts


def _scratch_of_attention(term: Any, method: Any, numbers: Any, k: int, n: int) -> int:
    *_, pairs, edges = numbers
    form, rows = method.form, edges if method.copies_sources else term.source.shape[0]
    values = pairs * form.heads * k if form.is_shared else rows * n
    queries = (form.score != "additive") * (pairs if method.copies_targets else term.targets) * n
    copies = method.copies_sources * edges * k + method.copies_targets * pairs * k
    total: int = values * (2 if form.score == "dot" else 1) + queries + copies
    return total
