"""Cases large enough for a block to take many tiles, which would be too slow for every backend."""

import pytest

from opsdispatch.conformance import Status, run_case, targets
from opsdispatch.conformance.primitives.segment_matmul import ProductCase
from opsdispatch.conformance.primitives.segment_outer import OuterCase

pytestmark = pytest.mark.gpu

SIZES = (70_001, 0, 3, 20_000, *range(0, 400, 7), 128, 9000)
WIDTHS = (16, 16), (64, 64), (128, 128), (256, 256), (192, 72), (72, 520), (1032, 264)
ODD_WIDTHS = (128, 1), (100, 349), (7, 64), (130, 30), (1, 128)
KINDS = {
    "segment_matmul": (ProductCase, [(), ("transposed",), ("order", "bias")]),
    "segment_outer": (OuterCase, [(), ("bias",), ("order", "bias")]),
}
TARGETS = [
    target
    for target in targets()
    if target.backend == "cuda"
    and target.op in KINDS
    and target.kernel.name != "simt"
    and target.dtype in target.kernel.dtypes
    and set(target.kernel.features) <= set(target.device.features)
    and (target.tf32 or target.dtype.itemsize == 2 or target.kernel.name != "wgmma")
]


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_kernel_passes(target):
    kind, flag_sets = KINDS[target.op]
    widths = WIDTHS if target.kernel.name == "wgmma" else (*WIDTHS[:4], *ODD_WIDTHS)
    for place, (k, n) in enumerate(widths):
        sizes = SIZES if k < 1000 else SIZES[2:]
        flags = flag_sets[place % 3]
        for on in flag_sets if k == 256 else [flags]:
            case = kind(f"{k}x{n}-{on}", sizes, k, n, on, leftover=300)
            result = run_case(target, case)
            assert result.status is Status.PASSED, str(result)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_few_long_segments_are_cut_evenly(target):
    kind, flag_sets = KINDS[target.op]
    case = kind("few", (300_001, 0, 900, 250_000), 16, 8, flag_sets[-1], leftover=5)
    result = run_case(target, case)
    assert result.status is Status.PASSED, str(result)
