"""Estimates whether a call is quicker on the GPU, transfers included, than on the CPU."""

from collections.abc import Iterator

import torch

from opsdispatch._compat.tensors import has_amx
from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.runtime import probe
from opsdispatch.plugin import Device, Problem

_TYPICAL = 0.75  # of a Problem's powers of two


def _unless_quicker(
    cpu: float, flops: float, moved: float, on_matrices: bool, device: Device
) -> Iterator[str]:
    is_discrete = probe.adapters()[device.index].kind == "discrete"
    gpu = tuning.LATENCY_SECONDS + flops / tuning.GPU_FLOPS[is_discrete, on_matrices]
    gpu += moved / min(
        tuning.BYTES_PER_SECOND, tuning.BYTES_PER_THREAD_SECOND * torch.get_num_threads()
    )
    if gpu >= cpu:
        yield f"would take about {gpu * 1e3:.1f} ms with the transfers, and the CPU {cpu * 1e3:.1f}"


def product_should_not(tier: str, problem: Problem, device: Device) -> Iterator[str]:
    k, n, threads = problem.k, problem.n, torch.get_num_threads()
    rows, segments = _TYPICAL * problem.rows, _TYPICAL * problem.segments
    flops = 2 * rows * k * n
    cpu = flops / (tuning.PRODUCT_FLOPS * threads**tuning.THREAD_POWER)
    if problem.dtype == torch.bfloat16 and has_amx():
        cpu /= tuning.AMX_GAIN
    moved = (rows * (k + n) + segments * k * n) * problem.dtype.itemsize
    yield from _unless_quicker(cpu, flops, moved, tier != "tiled", device)


def sum_should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "moving the rows takes longer than adding them on the CPU"


def is_too_short_for_chunks(problem: Problem) -> bool:
    """Chunks take a second dispatch, which counts for less the more states there are."""
    elements = problem.least_segments * problem.heads * problem.k * problem.n
    rounds = max(1, elements / tuning.STATE_ELEMENTS_AT_ONCE)
    most_tokens = tuning.SHORT_TOKENS + tuning.DISPATCH_TOKENS / rounds
    return problem.least_rows <= most_tokens * problem.least_segments


def delta_should_not(kernel: str, problem: Problem, device: Device) -> Iterator[str]:
    on_matrices, threads = kernel != "recurrent", torch.get_num_threads()
    if on_matrices and is_too_short_for_chunks(problem):
        yield "sequences this short are quicker token by token"
    k, n = problem.k, problem.n
    rows, states = (_TYPICAL * each * problem.heads for each in (problem.rows, problem.segments))
    flops = 8 * rows * k * n
    cpu = flops / (tuning.DELTA_FLOPS_PER_THREAD * threads)
    moved = 2 * rows * (k + n) * problem.dtype.itemsize
    moved += 4 * states * k * n * (2 if "initial" in problem.flags else 1)
    yield from _unless_quicker(cpu, flops, tuning.DELTA_SLOWDOWN * moved, on_matrices, device)


def chunk_states_should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "would move a state for each chunk, and the rest of the gradient is on the CPU"
