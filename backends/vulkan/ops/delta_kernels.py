"""Declares the kernels of the matrix-state scans, and what they refuse."""

from collections.abc import Iterator
from functools import partial

import torch

from opsdispatch.backends.vulkan.ops import chunk_states, cost, delta, delta_tiling
from opsdispatch.backends.vulkan.runtime import devices, probe
from opsdispatch.backends.vulkan.runtime.variant import TYPES, name_of, padded
from opsdispatch.plugin import Device, Kernel, Problem

_MOST_CHUNK_ROWS = 64


def _cannot(problem: Problem, device: Device) -> Iterator[str]:
    if devices.is_forked():
        yield devices.FORKED
    if problem.k > delta_tiling.MAX_DEPTH:
        yield f"takes keys of at most {delta_tiling.MAX_DEPTH} elements"
    # Batches are cut between positions, never between heads.
    height, width = max(problem.k, _MOST_CHUNK_ROWS), padded(max(problem.n, _MOST_CHUNK_ROWS))
    needed = 4 * problem.heads * height * width
    limit = probe.adapters()[device.index].max_buffer_bytes
    if needed > limit:
        yield (
            f"needs {needed:,} bytes in one buffer for the {problem.heads} heads of a sequence, "
            f"and {device.name} allows {limit:,}"
        )


def _cannot_in_chunks(tier: str, problem: Problem, device: Device) -> Iterator[str]:
    reasons = list(_cannot(problem, device))
    yield from reasons
    adapter = probe.adapters()[device.index]
    is_wanted = problem.dtype.itemsize == 2 and adapter.shapes_for("coopmat", "float16")
    if is_wanted and not reasons and not delta_tiling.chunking(tier, problem, adapter):
        yield f"{device.name} lists no {name_of(problem.dtype)} matrices that suit it"


KERNELS = [
    *(
        Kernel(
            op="gated_delta_scan",
            name=tier,
            rank=rank,
            features=features,
            dtypes=(torch.float16, torch.bfloat16),
            cannot=partial(_cannot_in_chunks, tier),
            should_not=partial(cost.delta_should_not, tier),
            build=partial(delta.build_chunked, tier),
        )
        for tier, rank, features in [
            ("coopmat2", 100, ["coopmat.f16", "coopmat2.conversions"]),
            ("coopmat", 98, ["coopmat.f16"]),
        ]
    ),
    Kernel(
        op="gated_delta_scan",
        name="recurrent",
        rank=96,
        features=["subgroup.shuffle"],
        dtypes=tuple(TYPES),
        cannot=_cannot,
        should_not=partial(cost.delta_should_not, "recurrent"),
        build=delta.build_recurrent,
    ),
    Kernel(
        op="chunk_states",
        name="recurrent",
        rank=96,
        features=["subgroup.shuffle"],
        dtypes=(torch.float32, torch.bfloat16),
        cannot=_cannot,
        should_not=cost.chunk_states_should_not,
        build=chunk_states.build,
    ),
]
