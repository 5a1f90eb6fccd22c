"""A batch, copied into buffers of a fixed size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pad_batch(
    outs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    repeats: bool,
    graphs: Sequence[Sequence[Any]],
    tally: Any,
) -> None:
    for out, given in zip(outs, inputs, strict=True):
        out, given = out.detach(), given.detach()
        rows = min(len(out), len(given))
        out[:rows] = given[:rows]
        spare = torch.arange(rows, len(out), device=out.device)
        out[rows:] = given[spare % rows] if repeats and rows else 0
    for place, (padded, masked, edge_index, first_mark, *nodes) in enumerate(graphs):
        counts, spares = edge_index.new_tensor(nodes).view(2, 2, 1)
        is_good = ((edge_index >= 0) & (edge_index < counts)).all(0)
        masked.fill_(-1)[:, : len(is_good)] = edge_index.where(is_good, -1)
        columns = torch.arange(padded.shape[1], device=padded.device)
        padded.copy_(masked.where(masked >= 0, counts + columns % spares))
        targets = edge_index[1, is_good].unique()
        tally[first_mark + targets] = 1
        tally[2 * place], tally[2 * place + 1] = ~is_good.all(), len(targets)
