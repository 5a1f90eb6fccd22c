"""Times the same sum, product, attention and copy on the CPU and on a GPU, and the transfers."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opsdispatch
from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.layer import attention, elementwise, products, sums
from opsdispatch.backends.vulkan.layer.builder import Workspace
from opsdispatch.backends.vulkan.layer.offload import Offload
from opsdispatch.backends.vulkan.layer.rates import Costs, Rates
from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.plugin import Problem

VERSION = 1
"""Of the method. Rates that another has measured are not used."""

_HEADS, _DEPTH, _DEGREE = 4, 32, 8
_WIDTH = _HEADS * _DEPTH
_TIMINGS = 3
_REPEATS = 16  # of a call that a GPU ends too soon to be timed
_ON_CPU = "cpu,reference"


def _seconds(call: Callable[[], object]) -> float:
    """The first call compiles, and is never the quickest."""
    times = []
    for _ in range(1 + _TIMINGS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(index: int, threads: int) -> Rates:
    offload = Offload(probe.probe()[index])
    torch.set_num_threads(threads)  # OpenMP keeps a count for each thread
    nodes, random = tuning.CALIBRATION_NODES, torch.Generator().manual_seed(0)
    on_host: Any = {"device": "cpu", "generator": random}
    x = torch.rand(nodes, _WIDTH, dtype=torch.float32, **on_host)
    sources = torch.randint(nodes, (nodes * _DEGREE,), **on_host)
    entries = len(sources) * _WIDTH
    amounts = x.numel() * _WIDTH, entries, entries, x.nbytes

    def round_trip(tensor: Tensor) -> None:
        offload.download(offload.upload([tensor]), [torch.empty_like(tensor)])

    copies = offload.upload([x])
    up = _seconds(partial(offload.upload, [x]))
    down = _seconds(lambda: offload.download(copies, [torch.empty_like(x)]))
    latency = 1.5 * _seconds(partial(round_trip, x[0]))  # a run takes about as long as either half
    cpu, gpu = (
        Costs(*[seconds / amount for seconds, amount in zip(times, amounts, strict=True)])
        for times in (_on_cpu(x, sources), _on_gpu(offload, x, sources, latency))
    )
    return Rates(cpu, gpu, up / x.nbytes, down / x.nbytes, latency)


def _without_writing(times: list[float]) -> list[float]:
    """Each call writes as much as the last, which does nothing else and is counted apart."""
    *others, writing = times
    return [*[max(each - writing, each / 2) for each in others], writing]


def _on_cpu(x: Tensor, sources: Tensor) -> list[float]:
    targets = torch.arange(len(sources), device="cpu") // _DEGREE
    edges = opsdispatch.Edges(torch.stack([sources, targets]), (len(x), len(x)))
    heads, weight = x.view(-1, _HEADS, _DEPTH), x.new_ones(1, _WIDTH, _WIDTH)
    calls: list[Callable[[], object]] = [
        partial(opsdispatch.segment_matmul, x, None, weight, backend=_ON_CPU),
        partial(opsdispatch.edge_sum, x, edges, backend=_ON_CPU),
        partial(opsdispatch.edge_attention, heads, heads, heads, edges, backend=_ON_CPU),
        partial(opsdispatch.segment_matmul, x[:, :0], None, weight[:, :0], backend=_ON_CPU),
    ]
    return _without_writing(list(map(_seconds, calls)))


def _on_gpu(offload: Offload, x: Tensor, sources: Tensor, latency: float) -> list[float]:
    ptr, whole = torch.arange(len(x) + 1, device="cpu") * _DEGREE, sources.new_tensor([0, len(x)])
    tensors = x, x.new_ones(_WIDTH, _WIDTH), ptr, sources.int(), whole
    rows, weight, offsets, index, type_ptr = inputs = [Workspace(t.shape, t.dtype) for t in tensors]
    out, copies, device = Workspace(x.shape), offload.upload(tensors), offload.device

    def kernel(record: Any, op: str, **sizes: Any) -> Any:
        return partial(record, Problem(op=op, device=x.device, dtype=x.dtype, **sizes), device)

    def seconds(run: Any, *args: Any) -> float:
        def each_of(repeats: int) -> float:
            program, numbers = offload.record([(run, args)] * repeats, inputs, [[out]])
            return _seconds(partial(offload.run, program, numbers, copies)) / repeats

        return once if (once := each_of(1)) > 4 * latency else each_of(_REPEATS)

    multiply = kernel(partial(products.grouped_matmul, "tiled"), "grouped_matmul")
    add_up = kernel(sums.segment_sum, "segment_sum")
    times = [
        seconds(multiply, [out], [rows], [weight], None),
        seconds(add_up, out, rows, offsets, index, None, None),
    ]
    if "subgroup.shuffle" in device.features:
        sizes = {"k": _DEPTH, "n": _DEPTH, "heads": _HEADS, "flags": frozenset(["dot"])}
        term = rows, rows, rows, None, None, None, 0, 0, 0, len(sources)
        rest = offsets, index, None, type_ptr, None, 1.0, 0.0, 0.0
        attend = kernel(attention.forward, "typed_attention", **sizes)
        times.append(seconds(attend, [out], [term], *rest))
    else:  # no program attends there
        times.append(0)
    times.append(seconds(kernel(elementwise.convert, "convert"), out, rows, None))
    return _without_writing(times)
