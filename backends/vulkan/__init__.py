"""Any GPU with a Vulkan driver: GLSL kernels on cooperative matrices, for tensors on the host."""

from collections.abc import Iterator
from functools import partial

from opsdispatch.backends.vulkan import layer
from opsdispatch.backends.vulkan.layer.offload import Offload
from opsdispatch.backends.vulkan.ops import (
    cost,
    delta_kernels,
    gathered_dot,
    scan,
    segment_matmul,
    segment_outer,
    segment_sum,
    tiling,
)
from opsdispatch.backends.vulkan.runtime import devices
from opsdispatch.backends.vulkan.runtime.probe import probe as list_devices
from opsdispatch.backends.vulkan.runtime.variant import TYPES
from opsdispatch.plugin import API_VERSION, Backend, Device, Kernel, Problem, hookimpl

_PRODUCTS = {"segment_matmul": segment_matmul.build, "segment_outer": segment_outer.build}
_SUMS = {"segment_sum": segment_sum.build, "gathered_dot": gathered_dot.build}
_MAX_WIDTH = 1 << 20  # rows are never cut, and a few of them must fit in a batch


def _cannot(tier: str | None, problem: Problem, device: Device) -> Iterator[str]:
    if devices.is_forked():
        yield devices.FORKED
    if max(problem.k, problem.n) > _MAX_WIDTH:
        yield f"takes rows of at most {_MAX_WIDTH:,} elements"
    if tier is not None:
        yield from tiling.cannot(tier, problem, device)


@hookimpl
def opsdispatch_backends() -> list[Backend]:
    kernels = [
        Kernel(
            op=op,
            name=tier,
            rank=rank,
            features=features,
            dtypes=dtypes,
            cannot=partial(_cannot, tier),
            should_not=cost.product_should_not,
            build=partial(build, tier),
        )
        for op, build in _PRODUCTS.items()
        for tier, rank, features, dtypes in tiling.TIERS
    ]
    kernels += [
        Kernel(
            op=op,
            name="rows",
            rank=96,
            dtypes=tuple(TYPES),
            cannot=partial(_cannot, None),
            should_not=cost.sum_should_not,
            build=build,
        )
        for op, build in _SUMS.items()
    ]
    return [
        Backend(
            name="vulkan",
            api_version=API_VERSION,
            device_types=["cpu"],
            probe=list_devices,
            kernels=[*kernels, *scan.KERNELS, *delta_kernels.KERNELS, *layer.KERNELS],
            offload=Offload,
        )
    ]
