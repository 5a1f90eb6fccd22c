"""Estimates whether a call is quicker on the GPU, transfers included, than on the CPU."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from opsdispatch._compat.tensors import has_amx
from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.layer.builder import Work
from opsdispatch.backends.vulkan.layer.rates import rates_for
from opsdispatch.plugin import Device, Problem

_TYPICAL = 0.75  # of a Problem's powers of two


def _unless_quicker(device: Device, work: Work, up: float, cpu_factor: float) -> Iterator[str]:
    """All that is written comes down. The CPU's multiply-adds take so many times a product's."""
    if "software" in device.features:  # which `auto` never takes, so it need not be timed
        return
    if (rates := rates_for(device.index, [work])) is None:
        yield "is too small to repay its transfers, or the device could not be timed"
        return
    cpu = rates.cpu.of(replace(work, multiplied=cpu_factor * work.multiplied))
    gpu = rates.latency + rates.gpu.of(work) + up * rates.up + work.written * rates.down
    if gpu >= cpu:
        yield f"would take about {gpu * 1e3:.1f} ms with the transfers, and the CPU {cpu * 1e3:.1f}"


def product_should_not(problem: Problem, device: Device) -> Iterator[str]:
    k, n, size = problem.k, problem.n, problem.dtype.itemsize
    if k * n < tuning.LEAST_INTENSITY * (k + n):
        yield "moving rows this narrow takes longer than multiplying them on the CPU"
        return
    rows, segments = _TYPICAL * problem.rows, _TYPICAL * problem.segments
    moved = (rows * (k + n) + segments * k * n) * size
    written = (segments * k if problem.op == "segment_outer" else rows) * n * size
    factor = 1 / tuning.AMX_GAIN if problem.dtype == torch.bfloat16 and has_amx() else 1
    work = Work(multiplied=rows * k * n, written=written)
    yield from _unless_quicker(device, work, moved - written, factor)


def sum_should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "moving the rows takes longer than adding them on the CPU"


def is_too_short_for_chunks(problem: Problem) -> bool:
    """Chunks take a second dispatch, which counts for less the more states there are."""
    elements = problem.least_segments * problem.heads * problem.k * problem.n
    rounds = max(1, elements / tuning.STATE_ELEMENTS_AT_ONCE)
    most_tokens = tuning.SHORT_TOKENS + tuning.DISPATCH_TOKENS / rounds
    return problem.least_rows <= most_tokens * problem.least_segments


def delta_should_not(kernel: str, problem: Problem, device: Device) -> Iterator[str]:
    if kernel != "recurrent" and is_too_short_for_chunks(problem):
        yield "sequences this short are quicker token by token"
    k, n, size = problem.k, problem.n, problem.dtype.itemsize
    rows, states = (_TYPICAL * each * problem.heads for each in (problem.rows, problem.segments))
    up = rows * (2 * k + n) * size + 4 * states * k * n * ("initial" in problem.flags)
    work = Work(multiplied=4 * rows * k * n, written=rows * n * size + 4 * states * k * n)
    yield from _unless_quicker(device, work, tuning.DELTA_SLOWDOWN * up, tuning.DELTA_CPU_FACTOR)


def chunk_states_should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "would move a state for each chunk, and the rest of the gradient is on the CPU"
