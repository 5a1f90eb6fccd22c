"""Checking offsets and indices, and grouping by key."""

import torch
from torch import Tensor

from opsdispatch.plugin import Fault


def report(fault: Tensor, *record: int) -> None:
    if not fault[0]:
        fault.copy_(torch.tensor(record, dtype=torch.int64, device="cpu"))


def check_ptr(out: Tensor, ptr: Tensor, rows: int, fault: Tensor, site: int) -> None:
    falls = (ptr[1:] < ptr[:-1]).nonzero()
    if ptr[0] != 0:
        kind, position, bound = Fault.START, 0, 0
    elif len(falls):
        kind, position, bound = Fault.FALL, int(falls[0]) + 1, int(ptr[falls[0]])
    elif rows >= 0 and ptr[-1] != rows:
        kind, position, bound = Fault.END, len(ptr) - 1, rows
    else:
        out.copy_(ptr)
        return
    out.zero_()
    report(fault, site, kind, position, int(ptr[position]), bound)


def check_index(
    out: Tensor, spoiled: Tensor, index: Tensor, ptr: Tensor, rows: int, fault: Tensor, site: int
) -> None:
    bad = ((index < 0) | (index >= rows)).nonzero()[:, 0]
    out.copy_(index).index_fill_(0, bad, 0)
    if ptr[-1] == len(index):
        spoiled.zero_().index_fill_(0, torch.searchsorted(ptr, bad, right=True) - 1, True)
    else:
        spoiled.fill_(True)
    if len(bad):
        report(fault, site, Fault.RANGE, int(bad[0]), int(index[bad[0]]), rows)


def group_by_key(ptr: Tensor, order: Tensor, keys: Tensor, fault: Tensor, site: int) -> None:
    count = len(ptr) - 1
    sorted_keys, positions = keys.masked_fill((keys < 0) | (keys > count), count).sort(stable=True)
    order.copy_(positions)
    ptr.copy_(torch.searchsorted(sorted_keys, torch.arange(count + 1, device=keys.device)))
    grouped = int(ptr[-1])
    if grouped < len(keys):
        position = int(order[grouped])
        report(fault, site, Fault.RANGE, position, int(keys[position]), count)
