"""The scans where threads share a segment, and at the edges of tiles and bands."""

import math

import pytest
import torch
from torch import Tensor

from opsdispatch import linear_scan, scan

LINK = 1 << 16  # the most elements that a link of a chain has


def offsets(sizes: list[int]) -> Tensor:
    return torch.tensor([0, *sizes]).cumsum(0)


def chained_sizes(width: int) -> list[int]:
    """Two segments that are cut into links, among short ones and a long run of empty ones."""
    rows = LINK // min(width, 1024)
    return [3, 0, 3 * rows + 5, *[0] * 600, 1, 2, 2 * rows, 1, 0]


def whole(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Small integers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(dtype)


def signs(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return whole(*shape, dtype=dtype).clamp(0, 1) * 2 - 1


def assert_same(ours: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [1, 3, 37])
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("sum", torch.float32),
        ("sum", torch.bfloat16),
        ("prod", torch.float64),
        ("min", torch.float32),
        ("sum", torch.int64),
        ("prod", torch.int64),
        ("max", torch.int64),
    ],
    ids=str,
)
def test_threads_hand_on_the_state(build: str, op: str, dtype: torch.dtype, width: int) -> None:
    ptr, backend = offsets(chained_sizes(width)), f"cpu/{build}"
    x = (signs if op == "prod" else whole)(int(ptr[-1]), width, dtype=dtype)
    if op in ("min", "max"):
        x = x.cumsum(0)  # so that an extreme lasts from one link into the next
    elif dtype == torch.int64:
        x = x * (2**61 + 1)
    for turned in (False, True):
        torch.set_num_threads(1)
        alone = scan(x, ptr, op=op, exclusive=turned, reverse=turned, backend=backend)
        torch.set_num_threads(3)
        shared = scan(x, ptr, op=op, exclusive=turned, reverse=turned, backend=backend)
        torch.set_num_threads(1)
        assert_same(shared, alone)


def test_a_link_of_minus_infinity_adds_nothing(build: str) -> None:
    x = whole(4 * LINK)
    x[: LINK + 9] = x[2 * LINK : 3 * LINK] = -math.inf
    expected = x.double().logcumsumexp(0).float()
    torch.set_num_threads(3)
    ours = scan(x, op="logsumexp", backend=f"cpu/{build}")
    torch.testing.assert_close(ours, expected, rtol=3e-7, atol=3e-7)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("heads", "depth"), [(1, 1), (3, 1), (5, 7), (3, 347)])
def test_threads_hand_on_a_recurrence(
    build: str, dtype: torch.dtype, heads: int, depth: int
) -> None:
    ptr, backend = offsets(chained_sizes(2 * heads * depth)), f"cpu/{build}"
    a = signs(2, int(ptr[-1]), heads, 1, dtype=dtype)
    b = whole(2, int(ptr[-1]), heads, depth, dtype=dtype)
    for initial in (None, whole(len(ptr) - 1, 2, heads, depth, dtype=dtype)):
        reverse = initial is not None
        alone = linear_scan(a, b, ptr, initial=initial, reverse=reverse, dim=1, backend=backend)
        torch.set_num_threads(4)
        shared = linear_scan(a, b, ptr, initial=initial, reverse=reverse, dim=1, backend=backend)
        torch.set_num_threads(1)
        assert_same(shared, alone)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("width", [1, 5])
def test_overflowing_gates_leave_a_zero_state(build: str, dtype: torch.dtype, width: int) -> None:
    a = torch.full((5 * LINK // width, width), torch.finfo(dtype).max, dtype=dtype)
    b = torch.zeros_like(a)
    b[-1] = 1
    torch.set_num_threads(3)
    assert_same(linear_scan(a, b, backend=f"cpu/{build}"), b)
    a[0] = 0
    assert_same(scan(a, op="prod", backend=f"cpu/{build}"), torch.zeros_like(a))


def test_growing_gates_keep_a_fixed_point(build: str) -> None:
    # A link's gain and its sum are both huge here, and would have to cancel exactly.
    a, b = torch.full((4 * LINK,), 1 + 2**-8), torch.full((4 * LINK,), 2**-8)
    torch.set_num_threads(3)
    states = linear_scan(a, b, initial=torch.tensor([-1.0]), backend=f"cpu/{build}")
    assert_same(states, torch.full_like(a, -1))


@pytest.mark.parametrize(("heads", "depth"), [(3, 347), (1, 65_537), (65_537, 1)])
def test_heads_across_bands(build: str, heads: int, depth: int) -> None:
    """The last band of 65,537 columns has a single one."""
    a, b, initial = signs(7, heads, 1), whole(7, heads, depth), whole(2, heads, depth)
    ours, expected = (
        linear_scan(a, b, [0, 1, 7], initial=initial, backend=backend)
        for backend in (f"cpu/{build}", "reference")
    )
    assert_same(ours, expected)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("width", [1, 3, 64])
def test_a_float32_sum_is_rounded_once(build: str, width: int, threads: int) -> None:
    x = torch.full((8 * LINK // width, width), 0.1)
    expected = (torch.arange(1, len(x) + 1).double()[:, None] * x).float()
    torch.set_num_threads(threads)
    assert_same(scan(x, backend=f"cpu/{build}"), expected)


def test_the_bits_do_not_depend_on_timing(build: str) -> None:
    x = torch.randn(12 * LINK, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.set_num_threads(5)
    first, *others = (scan(x, backend=f"cpu/{build}") for _ in range(5))
    assert all(torch.equal(first, other) for other in others)
