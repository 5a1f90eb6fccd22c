"""Estimates whether a call is quicker on the GPU, transfers included, than on the CPU.

The latency, the transfer rate and the CPU's rates are fitted to `make bench ARGS=vulkan-transfers`
on an H100 beside 1 and 16 threads of a Xeon. The GPUs' rates are cautious guesses for each class.
"""

from collections.abc import Iterator

import torch

from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.plugin import Device, Problem

_LATENCY_SECONDS = 0.6e-3
_BYTES_PER_SECOND = 10.5e9  # through the staging copies and the bus
_BYTES_PER_THREAD_SECOND = 2.5e9  # of a staging copy
_PRODUCT_FLOPS, _THREAD_POWER = 100e9, 0.8  # of one thread, and how that grows with their number
_AMX_GAIN = 2.5
_DELTA_FLOPS_PER_THREAD = 55e9
_DELTA_SLOWDOWN = 1.4  # of its transfers, beside a product's
# By whether the GPU is discrete, and whether the tier has matrix units.
_GPU_FLOPS = {(True, True): 30e12, (True, False): 8e12, (False, True): 1e12, (False, False): 0.1e12}
_STATE_ELEMENTS_AT_ONCE = 32 * 128 * 128  # fewer take an H100 no less time
_TYPICAL = 0.75  # of a Problem's powers of two


def _unless_quicker(
    cpu: float, flops: float, moved: float, on_matrices: bool, device: Device
) -> Iterator[str]:
    is_discrete = probe.adapters()[device.index].kind == "discrete"
    gpu = _LATENCY_SECONDS + flops / _GPU_FLOPS[is_discrete, on_matrices]
    gpu += moved / min(_BYTES_PER_SECOND, _BYTES_PER_THREAD_SECOND * torch.get_num_threads())
    if gpu >= cpu:
        yield f"would take about {gpu * 1e3:.1f} ms with the transfers, and the CPU {cpu * 1e3:.1f}"


def product_should_not(tier: str, problem: Problem, device: Device) -> Iterator[str]:
    k, n, threads = problem.k, problem.n, torch.get_num_threads()
    rows, segments = _TYPICAL * problem.rows, _TYPICAL * problem.segments
    flops = 2 * rows * k * n
    cpu = flops / (_PRODUCT_FLOPS * threads**_THREAD_POWER)
    if problem.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported():
        cpu /= _AMX_GAIN
    moved = (rows * (k + n) + segments * k * n) * problem.dtype.itemsize
    yield from _unless_quicker(cpu, flops, moved, tier != "tiled", device)


def sum_should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "moving the rows takes longer than adding them on the CPU"


def is_too_short_for_chunks(problem: Problem) -> bool:
    """Chunks take a second dispatch, which counts for less the more states there are."""
    elements = problem.least_segments * problem.heads * problem.k * problem.n
    most_tokens = 7 + 36 / max(1, elements / _STATE_ELEMENTS_AT_ONCE)
    return problem.least_rows <= most_tokens * problem.least_segments


def delta_should_not(kernel: str, problem: Problem, device: Device) -> Iterator[str]:
    on_matrices, threads = kernel != "recurrent", torch.get_num_threads()
    if on_matrices and is_too_short_for_chunks(problem):
        yield "sequences this short are quicker token by token"
    k, n = problem.k, problem.n
    rows, states = (_TYPICAL * each * problem.heads for each in (problem.rows, problem.segments))
    flops = 8 * rows * k * n
    cpu = flops / (_DELTA_FLOPS_PER_THREAD * threads)
    moved = 2 * rows * (k + n) * problem.dtype.itemsize
    moved += 4 * states * k * n * (2 if "initial" in problem.flags else 1)
    yield from _unless_quicker(cpu, flops, _DELTA_SLOWDOWN * moved, on_matrices, device)


def chunk_states_should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "would move a state for each chunk, and the rest of the gradient is on the CPU"
