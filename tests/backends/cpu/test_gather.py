"""The sums and dot products at the edges of their vectors, blocks, bands and splits."""

import math

import pytest
import torch
from torch import Tensor

from opsdispatch.dispatch import select
from opsdispatch.plugin import FLOAT_DTYPES, sum_dtype

# Empty segments, one and two batches, and one that is cut into parts at any width.
SIZES = [0, 1, 2, 64, 65, 0, 0, 4200, 3, 1, 0]
ROWS = 37


def operands(sizes: list[int], width: int, heads: int, dtype: torch.dtype) -> list[Tensor]:
    """Inputs, offsets, index and weights. Small integers make every sum exact."""
    generator = torch.Generator().manual_seed(width)
    ptr = torch.tensor([0, *sizes]).cumsum(0)
    inputs = torch.randint(-2, 3, (ROWS, width), generator=generator).to(dtype)
    index = torch.randint(ROWS, (sum(sizes),), generator=generator)
    weight = torch.randint(-2, 3, (sum(sizes), heads), generator=generator)
    return [inputs, ptr, index, weight.to(sum_dtype(dtype))]


def run(backend: str, inputs: Tensor, ptr: Tensor, index: Tensor, weight: Tensor) -> list[Tensor]:
    """The weighted sums, and the dot product of each position's row with another's."""
    (positions, heads), width, segments = weight.shape, inputs.shape[1], len(ptr) - 1
    sizes = inputs, 0, width, positions, segments
    sums, dots = inputs.new_full((segments, width), 7), torch.full_like(weight, 7)
    summing = select(backend, "segment_sum", *sizes, ("index", "weight"), heads)
    summing.run(sums, inputs, ptr, index, weight, None)
    multiplying = select(backend, "gathered_dot", *sizes, ("index",), heads)
    multiplying.run(dots, inputs, index.flip(0), inputs, index)
    return [sums, dots]


def assert_exact(build: str, *case: Tensor) -> None:
    ours, expected = run(f"cpu/{build}", *case), run("reference", *case)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_every_number_of_vectors(build: str, dtype: torch.dtype) -> None:
    for width in [*range(1, 18), *range(23, 210, 8), 64, 96, 192]:
        assert_exact(build, *operands([0, 1, 70, 2, *[1, 0] * 20], width, 1, dtype))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "head_width"), [(70, 1), (9, 3), (4, 16), (5, 23), (2, 200)])
def test_heads_across_vectors(build: str, dtype: torch.dtype, heads: int, head_width: int) -> None:
    assert_exact(build, *operands(SIZES, heads * head_width, heads, dtype))


def test_rows_of_several_bands(build: str) -> None:
    assert_exact(build, *operands([2, 300, 0, 1], 3 * 1101, 3, torch.float32))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(("width", "heads"), [(3, 1), (9, 3), (57, 3)])
def test_spare_lanes_spread_no_nan(build: str, dtype: torch.dtype, width: int, heads: int) -> None:
    inputs, ptr, index, weight = operands([1] * 200, width, heads, dtype)
    inputs[3, 0], inputs[9, -1], inputs[-1, width // 2] = math.nan, math.inf, -math.inf
    inputs[20, width // heads - 4] = math.inf  # where a head's last two vectors overlap
    weight[5, 0], weight[-1, -1] = math.inf, math.nan
    assert_exact(build, inputs, ptr, index, weight)


@pytest.mark.parametrize("width", [64, 80, 208])
def test_an_output_that_bypasses_the_cache(build: str, width: int) -> None:
    sizes = [4200, *[1, 0, 0, 0] * (2**20 // width + 1)]  # just over 16 MiB
    assert_exact(build, *operands(sizes, width, 1, torch.float32))


def test_a_long_segment_keeps_its_accuracy(build: str) -> None:
    # Equal terms round the same way at every step: one running float32 sum ends about 1% off.
    inputs, ptr, index, weight = operands([1_000_000], 3, 1, torch.float32)
    sums, _ = run(f"cpu/{build}", inputs.fill_(1), ptr, index, weight.fill_(0.1))
    torch.testing.assert_close(sums, torch.full_like(sums, 100_000), rtol=2e-6, atol=0)


@pytest.mark.parametrize(("width", "heads"), [(1, 1), (5, 1), (132, 4)])
def test_the_bits_do_not_depend_on_the_threads(build: str, width: int, heads: int) -> None:
    case = operands([20_000, *[0, 1, 2] * 9000], width, heads, torch.float32)
    case[0].normal_()
    alone = run(f"cpu/{build}", *case)
    for threads in (2, 3, 7):
        torch.set_num_threads(threads)
        assert all(map(torch.equal, alone, run(f"cpu/{build}", *case)))
