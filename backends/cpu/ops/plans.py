"""Checking offsets and indices, and grouping by key; see kernels/plans/plans.c."""

import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime.loader import extension


def check_ptr(out: Tensor, ptr: Tensor, rows: int, fault: Tensor, site: int) -> None:
    threads = 1
    extension().check_ptr(
        threads, out.data_ptr(), ptr.data_ptr(), ptr.numel(), rows, fault.data_ptr(), site
    )


def check_index(
    out: Tensor, spoiled: Tensor, index: Tensor, ptr: Tensor, rows: int, fault: Tensor, site: int
) -> None:
    extension().check_index(
        torch.get_num_threads(),
        out.data_ptr(),
        spoiled.data_ptr(),
        index.data_ptr(),
        ptr.data_ptr(),
        index.numel(),
        ptr.numel() - 1,
        rows,
        fault.data_ptr(),
        site,
    )


def group_by_key(ptr: Tensor, order: Tensor, keys: Tensor, fault: Tensor, site: int) -> None:
    extension().group_by_key(
        torch.get_num_threads(),
        ptr.data_ptr(),
        order.data_ptr(),
        keys.data_ptr(),
        keys.numel(),
        ptr.numel() - 1,
        fault.data_ptr(),
        site,
    )
