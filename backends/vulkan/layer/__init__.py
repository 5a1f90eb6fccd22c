"""Whole layers in one submission: kernels that work on copies in the GPU's own memory.

They record into a `Builder`, which `offload` gives them before the arguments of their primitive.
"""

from collections.abc import Callable, Iterator
from functools import partial

from opsdispatch.backends.vulkan.layer import attention, elementwise, products, sums
from opsdispatch.backends.vulkan.ops import tiling
from opsdispatch.backends.vulkan.runtime import devices
from opsdispatch.backends.vulkan.runtime.variant import TYPES
from opsdispatch.plugin import Device, Kernel, Problem, Run

_PRODUCTS: dict[str, Callable[..., None]] = {
    "segment_matmul": products.segment_matmul,
    "segment_outer": products.segment_outer,
    "grouped_matmul": products.grouped_matmul,
    "grouped_outer": products.grouped_outer,
}
_OTHERS: dict[str, Callable[..., None]] = {
    "segment_sum": sums.segment_sum,
    "typed_sum": sums.typed_sum,
    "typed_attention": attention.forward,
    "typed_attention_gradients": attention.gradients,
    "convert": elementwise.convert,
    "grouped_add": elementwise.grouped_add,
    "grouped_transpose": elementwise.grouped_transpose,
}


def _cannot(tier: str | None, problem: Problem, device: Device) -> Iterator[str]:
    if devices.is_forked():
        yield devices.FORKED
    if "from_float64" in problem.flags:
        yield "takes no float64"
    if tier == "coopmat2" and "order" in problem.flags:
        yield "cannot follow an order"
    if tier is not None:
        yield from tiling.cannot(tier, products.as_ragged(problem), device)


def _build(record: Callable[..., None], *options: object) -> Run:
    return partial(record, *options)


_kernel = partial(Kernel, resident=True, extensions=["index32", "spare"])

KERNELS = [
    _kernel(
        op=op,
        name="layer",
        rank=96,
        features=["subgroup.shuffle"] * op.startswith("typed_attention"),
        dtypes=tuple(TYPES),
        cannot=partial(_cannot, None),
        build=partial(_build, record),
    )
    for op, record in _OTHERS.items()
]
KERNELS += [
    _kernel(
        op=op,
        name="layer" if tier == "tiled" else f"layer-{tier}",
        rank=rank,
        features=features,
        dtypes=dtypes,
        cannot=partial(_cannot, None if tier == "tiled" else tier),
        build=partial(_build, record, tier),
        fills_leftover=op == "segment_matmul",
    )
    for op, record in _PRODUCTS.items()
    for tier, rank, features, dtypes in tiling.TIERS
]
