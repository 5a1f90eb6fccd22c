"""Cases large enough for a block to take many tiles, which would be too slow for every backend."""

import pytest
import torch

import opsdispatch as od
from opsdispatch.conformance import Status, run_case, targets
from opsdispatch.conformance.primitives.segment_matmul import ProductCase
from opsdispatch.conformance.primitives.segment_outer import OuterCase

pytestmark = pytest.mark.gpu

SIZES = (70_001, 0, 3, 20_000, *range(0, 400, 7), 128, 9000)
WIDTHS = (16, 16), (32, 32), (64, 64), (128, 128), (256, 256), (192, 72), (72, 520), (1032, 264)
ODD_WIDTHS = (128, 1), (100, 349), (7, 64), (130, 30), (1, 128), (30, 17)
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
]


def takes_odd_widths(target):
    return target.kernel.name != "wgmma" or (target.dtype == torch.float32 and not target.tf32)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_kernel_passes(target):
    kind, flag_sets = KINDS[target.op]
    widths = WIDTHS if target.kernel.name == "wgmma" else WIDTHS[:5]
    if takes_odd_widths(target):
        widths += ODD_WIDTHS
    for place, (k, n) in enumerate(widths):
        sizes = SIZES if k < 1000 else SIZES[2:]
        flags = flag_sets[place % 3]
        for on in flag_sets if k == 256 else [flags]:
            case = kind(f"{k}x{n}-{on}", sizes, k, n, on, leftover=300)
            result = run_case(target, case)
            assert result.status is Status.PASSED, str(result)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_tiny_and_longer_segments_alternate(target):
    kind, flag_sets = KINDS[target.op]
    sizes = (1, 16, 17, 0, 80, 7, 64, 81, 2, 15) * 90
    widths = (128, 128), (256, 136), (72, 135 if takes_odd_widths(target) else 136)
    for on, (k, n) in zip(flag_sets, widths, strict=True):
        result = run_case(target, kind(f"{k}x{n}-{on}", sizes, k, n, on, leftover=9))
        assert result.status is Status.PASSED, str(result)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_few_long_segments_are_cut_evenly(target):
    kind, flag_sets = KINDS[target.op]
    case = kind("few", (300_001, 0, 900, 250_000), 16, 8, flag_sets[-1], leftover=5)
    result = run_case(target, case)
    assert result.status is Status.PASSED, str(result)


@pytest.mark.parametrize(
    "target", [each for each in TARGETS if each.op == "segment_matmul"], ids=str
)
def test_a_block_takes_many_runs_of_whole_tiles(target):
    sizes = 300_001, 0, *range(1, 900, 37), 260_000
    result = run_case(target, ProductCase("runs", sizes, 72, 136, (), leftover=700))
    assert result.status is Status.PASSED, str(result)


@pytest.mark.parametrize("kernel", ["wgmma", "tensorop"])
@pytest.mark.parametrize("product", ["ragged", "grouped"])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize(("k", "n"), [(64, 64), (100, 349), (2048, 256)])
def test_float32_errs_at_most_twice_as_much_as_torch(kernel, product, draw, k, n):
    """Numbers of one sign would show the bias of the tensor cores' rounding."""
    if kernel not in {target.kernel.name for target in TARGETS}:
        pytest.skip(f"this GPU lacks {kernel}")
    sizes, backend = [20_000, 4000], f"cuda/{kernel}"
    x, weights, grad = (draw(each, device="cuda") for each in [(24_000, k), (2, k, n), (24_000, n)])

    def by_torch(x, weights):
        return torch.cat(list(map(torch.mm, x.split(sizes), weights)))

    def ours(x, weights):
        if product == "ragged":
            return od.segment_matmul(x, [0, 20_000, 24_000], weights, backend=backend)
        return torch.cat(od.grouped_matmul(x.split(sizes), list(weights), backend=backend))

    def results(function, dtype):
        operands = [each.detach().to(dtype).requires_grad_() for each in (x, weights)]
        out = function(*operands)
        return out, *torch.autograd.grad(out, operands, grad.to(dtype))

    found = results(ours, torch.float32), results(by_torch, torch.float32)
    for own, theirs, exact in zip(*found, results(by_torch, torch.float64), strict=True):
        assert (own - exact).norm() <= 2 * (theirs - exact).norm()
