"""Where `auto` turns from `tensorop` to `wgmma`, as measured on an H100 and an H200."""

import pytest
import torch

from opsdispatch.backends.cuda.ops import hopper_tiles
from opsdispatch.dispatch.sizes import sizes_of_class
from opsdispatch.plugin import Device, Problem


@pytest.mark.parametrize(
    ("op", "k", "flags", "first_rows"),
    [
        ("segment_matmul", 256, [], 16_384),
        ("segment_matmul", 256, ["order"], 16_384),
        ("segment_matmul", 128, [], 32_768),
        ("segment_matmul", 128, ["order"], 65_536),
        ("segment_outer", 256, [], 32_768),
        ("segment_outer", 256, ["order"], 32_768),
    ],
)
def test_wgmma_is_left_out_only_below_so_many_rows(op, k, flags, first_rows):
    def reasons(rows):
        kind = {"device": torch.device("cuda:0"), "dtype": torch.bfloat16, "k": k, "n": 256}
        problem = Problem(op=op, flags=frozenset(flags), **kind, **sizes_of_class(op, rows, 12))
        return list(hopper_tiles.should_not(problem, Device(name="card")))

    assert reasons(first_rows - 1) == ["is slower on so few rows"]
    assert reasons(first_rows) == []
