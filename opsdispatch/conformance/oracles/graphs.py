"""A graph's plans, by other means than any backend's. All integers here are int64."""

import torch
from torch import Tensor


def _offsets(keys: Tensor, count: int) -> Tensor:
    counts = keys.bincount(minlength=count + 1)
    return counts.cumsum(0) - counts


def _padded(values: Tensor, length: int, fill: int = 0) -> Tensor:
    return torch.cat([values, values.new_full((length - len(values),), fill)])


def _kept_in_order(is_kept: Tensor, *keys: Tensor) -> tuple[Tensor, Tensor]:
    """The kept positions sorted by the keys, the last of which counts most, and then all."""
    kept = is_kept.nonzero()[:, 0]
    for key in keys:
        kept = kept[key[kept].argsort(stable=True)]
    return kept, torch.cat([kept, (~is_kept).nonzero()[:, 0]])


def csr(
    count: int, rows: Tensor, columns: Tensor | None, values: Tensor | None, limit: int
) -> dict[str, Tensor]:
    """Those outputs of `coo_to_csr` that it is given."""
    is_kept = rows >= 0
    is_kept[limit:] = False
    truth = {}
    if columns is not None:
        truth["spoiled"] = rows[is_kept & (columns < 0)].bincount(minlength=count) > 0
        is_kept &= columns >= 0
    kept, truth["order"] = _kept_in_order(is_kept, rows)
    truth["ptr"] = _offsets(rows[kept], count)
    for name, given in ("owner", rows), ("index", columns), ("sorted_values", values):
        if given is not None:
            truth[name] = _padded(given.flatten()[kept], len(rows)).view(given.shape)
    return truth


def pairs(
    type_count: int, room: int, types: Tensor, targets: Tensor, sources: Tensor
) -> dict[str, Tensor]:
    """The outputs of `group_pairs` in their order, with `inverse_degree` in float64."""
    edges = len(types)
    kept, order = _kept_in_order(
        torch.stack([types, targets, sources]).amin(0) >= 0, targets, types
    )
    types, targets = types[kept], targets[kept]
    is_first = torch.ones_like(kept, dtype=torch.bool)
    is_first[1:] = (types.diff() != 0) | (targets.diff() != 0)
    firsts, pair = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    return {
        "type_ptr": _offsets(types[firsts], type_count),
        "pair_ptr": _padded(firsts, room + 1, len(kept)),
        "pair_target": _padded(targets[firsts], room),
        "unit_ptr": _padded(pair[firsts], room + 1, len(firsts)),
        "order": order,
        "edge_pair": _padded(pair, edges),
        "edge_source": _padded(sources[kept], edges),
        "inverse_degree": _padded(1 / pair.bincount().double()[pair], edges)[:, None],
        "counts": kept.new_tensor([len(firsts), len(kept)]),
    }
