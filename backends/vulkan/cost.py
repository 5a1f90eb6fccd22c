"""Estimates whether a call is quicker on the GPU, transfers included, than on the CPU.

The latency, the transfer rate and the CPU's rates are fitted to `make bench ARGS=vulkan-transfers`
on an H100 beside 16 threads of a Xeon. The GPUs' rates are cautious guesses for each class.
"""

from collections.abc import Iterator

import torch

from opsdispatch.backends.vulkan import probe
from opsdispatch.plugin import Device, Problem

_LATENCY_SECONDS = 0.6e-3
_BYTES_PER_SECOND = 10.5e9  # through the staging copies and the bus
_BYTES_PER_THREAD_SECOND = 5e9  # of a staging copy, and of the CPU's writing a weight gradient
_CPU_FLOPS_PER_THREAD = 55e9
# By whether the GPU is discrete, and whether the tier has matrix units.
_GPU_FLOPS = {(True, True): 30e12, (True, False): 8e12, (False, True): 1e12, (False, False): 0.1e12}
_LEAST_CHUNKED_TOKENS = 8
_TYPICAL = 0.75  # of a Problem's powers of two


def product_should_not(tier: str, problem: Problem, device: Device) -> Iterator[str]:
    k, n, threads = problem.k, problem.n, torch.get_num_threads()
    rows, segments = _TYPICAL * problem.rows, _TYPICAL * problem.segments
    flops = 2 * rows * k * n
    cpu = flops / (_CPU_FLOPS_PER_THREAD * threads)
    if problem.op == "segment_outer":
        cpu += 4 * segments * k * n / _BYTES_PER_THREAD_SECOND

    moved = (rows * (k + n) + segments * k * n) * problem.dtype.itemsize
    is_discrete = probe.adapters()[device.index].kind == "discrete"
    gpu = _LATENCY_SECONDS + flops / _GPU_FLOPS[is_discrete, tier != "tiled"]
    gpu += moved / min(_BYTES_PER_SECOND, _BYTES_PER_THREAD_SECOND * threads)
    if gpu >= cpu:
        yield f"would take about {gpu * 1e3:.1f} ms with the transfers, and the CPU {cpu * 1e3:.1f}"


def sum_should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "moving the rows takes longer than adding them on the CPU"


def delta_should_not(kernel: str, problem: Problem, device: Device) -> Iterator[str]:
    tokens, sequences = _TYPICAL * problem.rows, _TYPICAL * problem.segments
    if kernel != "recurrent" and tokens < _LEAST_CHUNKED_TOKENS * sequences:
        yield "sequences this short are quicker token by token"
    yield "moving the rows takes longer than scanning them on the CPU"


def chunk_states_should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "moving a state for each chunk takes longer than computing it on the CPU"
