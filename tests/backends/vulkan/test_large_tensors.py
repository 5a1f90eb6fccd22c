"""Tensors of nearly the largest buffer's size, whose last rows need all 31 bits of an offset."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg

from opsdispatch import accelerate, segment_sum

WIDTH, PICKED = 512, 64
CONVS = {
    "sage": lambda: pyg.SAGEConv(WIDTH, WIDTH),
    "gat": lambda: pyg.GATConv(WIDTH, WIDTH // 4, 4, add_self_loops=False),
}


@pytest.fixture
def large(gpu):
    """Makes 1.7 GB of features that are zero but for some rows, and gives those rows' numbers."""
    if gpu.adapter.kind != "discrete" or gpu.memory.capacity < 32 << 30:
        pytest.skip("needs a GPU with 32 GiB")

    def make(dtype):
        x = torch.zeros(1_700_000_000 // WIDTH // dtype.itemsize, WIDTH, dtype=dtype)
        rows = torch.linspace(0, len(x) - 1, PICKED, dtype=torch.float64).long()
        x[rows] = torch.randn(PICKED, WIDTH, dtype=dtype)
        return x, rows

    return make


def assert_near(ours, exact):
    assert (ours - exact).norm() <= max(8 * torch.finfo(ours.dtype).eps, 1e-5) * exact.norm()


@pytest.mark.parametrize(
    ("name", "dtype"), [("sage", torch.float32), ("gat", torch.float32), ("sage", torch.float16)]
)
def test_a_layer_is_offloaded_and_equals_pyg_on_the_rows_with_edges(large, bus, name, dtype):
    (x, rows), conv = large(dtype), CONVS[name]().to(dtype)
    edges, upstream = torch.randint(PICKED, (2, 500)), torch.randn(PICKED, WIDTH, dtype=dtype)

    def results(layer, x, edges, rows):
        out = layer(x.requires_grad_(), edges)[rows]
        d_x, *rest = torch.autograd.grad(out, [x, *layer.parameters()], upstream.to(x.dtype))
        return out, d_x[rows], torch.cat([each.flatten() for each in rest])

    exact = results(copy.deepcopy(conv).double(), x[rows].double(), edges, slice(None))
    for pair in zip(results(accelerate(conv), x, rows[edges], rows), exact, strict=True):
        assert_near(*pair)
    assert len(bus.runs) == 2


def test_a_sum_gathers_from_a_table_that_stays_on_the_device(large, on_vulkan):
    x, rows = large(torch.float32)
    index = rows.repeat_interleave(len(x) // PICKED + 1)  # longer than the table, so that goes up
    ptr = torch.arange(PICKED + 1) * (len(index) // PICKED)
    assert_near(on_vulkan(segment_sum, x, ptr, index), x[rows].double() * ptr[1])
