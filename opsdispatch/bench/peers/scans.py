"""Other people's scans. Each gets its input ready made, in the layout and form that it likes."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from opsdispatch.bench.workloads.scan_inputs import Inputs, time_last

Call = Callable[[], Tensor]

# flash-linear-attention gives each column a thread, and takes up to a second a call with fewer.
_FLA_WIDTH = 32


class Peer(NamedTuple):
    name: str
    prepare: Callable[[Inputs], Call]
    is_time_last: bool = False
    is_slow: bool = False  # to compile and tune


def _function(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _accelerated_scan(inputs: Inputs) -> Call:
    """Its Triton kernel; the CUDA one needs nvcc, and lengths that are powers of two."""
    scan = _function("accelerated_scan.scalar", "scan")
    return partial(scan, time_last(inputs.cut_gates()), time_last(inputs.b))


def _fla_chunked(inputs: Inputs) -> Call:
    scan, log_gates = _function("fla.ops.hgrn", "chunk_hgrn"), inputs.cut_gates().log()
    return lambda: scan(inputs.b, log_gates)[0]


def _offsets(inputs: Inputs) -> Tensor | None:
    return inputs.ptr if inputs.shape.segments else None


def _fla_recurrent(inputs: Inputs) -> Call:
    scan, log_gates = _function("fla.ops.hgrn", "fused_recurrent_hgrn"), inputs.a.log()
    return lambda: scan(inputs.b, log_gates, cu_seqlens=_offsets(inputs))[0]


def _fla_cumsum(inputs: Inputs) -> Call:
    scan = _function("fla.ops.utils", "chunk_global_cumsum")
    x = inputs.b[:, :, None] if inputs.shape.width >= _FLA_WIDTH else inputs.b
    return lambda: scan(x, cu_seqlens=_offsets(inputs)).view(inputs.b.shape)


def installable(inputs: Inputs) -> Iterator[Peer]:
    """The peers outside torch, which all need a GPU."""
    if not inputs.b.is_cuda:
        return
    yield Peer("accelerated-scan, time last", _accelerated_scan, is_time_last=True)
    if inputs.is_sum:
        yield Peer("fla cumsum", _fla_cumsum, is_slow=True)
        return
    # Of its two forms, the one that is made for the input is always run.
    is_narrow, is_cut = inputs.shape.width < _FLA_WIDTH, inputs.shape.segments is not None
    yield Peer("fla chunked", _fla_chunked, is_slow=is_narrow or is_cut)
    yield Peer("fla recurrent", _fla_recurrent, is_slow=is_narrow or not is_cut)
