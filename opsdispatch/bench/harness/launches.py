"""Counts what a call has a GPU do."""

from collections.abc import Callable

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile


def count_launches(call: Callable[[], object]) -> int:
    """Its kernels, copies and fills."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    return sum(
        event.device_type == DeviceType.CUDA and not event.is_user_annotation
        for event in profiler.events()
    )
