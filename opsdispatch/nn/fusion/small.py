"""Calls so small that a plan and an autograd node in Python would cost more than they save.

Under `auto` they run PyG's code, and a bad index still gets our error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.layers import GCN_CACHE
from opsdispatch._compat.modes import is_eager, needs_operators
from opsdispatch.core.arguments import autocast_dtype
from opsdispatch.core.settings import bounds_mode
from opsdispatch.dispatch import requested_backend, selector
from opsdispatch.dispatch.request import AUTO
from opsdispatch.nn.fusion import tuning
from opsdispatch.nn.fusion.term import Adapter
from opsdispatch.plans import bounds, cache
from opsdispatch.plans.checks import is_capturing
from opsdispatch.plans.csr import check_ends

REASON = "it has so few edges that PyG's code is quicker; name a backend to fuse it anyway"

_WIDE = torch.float32, torch.float64  # PyG would sum half precision in half precision


def is_small(
    adapter: Adapter, conv: Any, x: Any = None, edge_index: Any = None, *_: Any, **__: Any
) -> bool:
    source = x[0] if type(x) is tuple and x else x
    if needs_operators() or type(edge_index) is not Tensor or not isinstance(source, Tensor):
        return False
    if source.dtype not in _WIDE or source.dim() != 2 or edge_index.dim() != 2:
        return False
    least = tuning.LEAST_GATHERED["cpu" if source.is_cpu else "gpu"][adapter.has_own_steps]
    (sources, width), edges = source.shape, edge_index.shape[1]
    return (
        (edges + sources) * width < least
        and (requested_backend(None) or selector.default_request()) == AUTO
        and bounds_mode() != "warn"
        and is_eager(edge_index)
        and not is_capturing(edge_index)
        and not (adapter.normalises_first and autocast_dtype(source))
    )


def run_small(adapter: Adapter, conv: Any, args: Sequence[Any], size: Any) -> Tensor:
    """On the CPU, torch refuses a bad index itself, so the check waits until it has."""
    is_checked = adapter.normalises_first or not args[1].is_cpu
    if is_checked:
        _check(conv, args[0], args[1], size)
    try:
        out: Tensor = conv._pyg_forward(*args)
    except (IndexError, RuntimeError, ValueError):
        if not is_checked:
            _check(conv, args[0], args[1], size)
        raise
    return out


def _check(conv: Any, x: Any, edge_index: Tensor, size: Any) -> None:
    """It waits for a GPU, once for each graph. Calls that have another fault are left to PyG."""
    source, target = x if type(x) is tuple and len(x) == 2 else (x, x)
    if conv.flow != "source_to_target" or conv.node_dim not in (0, -2):
        return
    if conv.__dict__.get(GCN_CACHE) is not None or not isinstance(source, Tensor):
        return
    if target is not None and not (isinstance(target, Tensor) and target.dim() == 2):
        return
    targets = source.shape[0] if size is None or size[1] is None else size[1]
    counts = source.shape[0], int(targets) if target is None else target.shape[0]
    if edge_index.shape[0] != 2 or edge_index.dtype not in (torch.int64, torch.int32):
        return
    # After a write that leaves no trace, torch's own check still stops a bad index.
    if edge_index.is_cpu or cache.find([edge_index], counts) is None:
        label = f"{type(conv).__name__}:edge_index[0]|edge_index[1]|"
        bounds.begin_call()
        check_ends.directly(edge_index, *counts, True, label)
        bounds.report_now(edge_index.device)
        if not edge_index.is_cpu:
            cache.keep([edge_index], counts, True, 0)
