"""Inductor generates its own code for the torch operations in a backward pass.

That code differs on a GPU, so each function is compared there with eager mode, on uneven data.
"""

import itertools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import opsdispatch as od
from opsdispatch.plugin import SCAN_OPS


def products(x, ptr, index, w):
    groups = od.grouped_matmul([x[:9], x[9:]], [w[0], w[1]], [w[2, 0], w[3, 0]])
    typed = od.typed_matmul(x, index % 5, w, w[:, 1])
    return od.segment_matmul(x, ptr, w.mT) * typed + torch.cat(groups)


def sums(x, ptr, index, w):
    return od.segment_sum(x, ptr) * od.segment_sum(x, ptr, index, x[:, 0].sin())


def scans(x, ptr, index, w):
    options = [{}, {"exclusive": True, "reverse": True}]
    return sum(od.scan(x, ptr, op=op, **each).tanh() for op in SCAN_OPS for each in options)


def recurrences(x, ptr, index, w):
    forwards = od.linear_scan(x.cos(), x, ptr, initial=w[:, 0])
    return od.linear_scan(x[:, :1].cos(), forwards, ptr, initial=w[:, 1], reverse=True)


def delta_scan(x, ptr, index, w):
    head, gate = x[:, None] / 3, x[:, :1]
    out, final = od.gated_delta_scan(head, head, head.cos(), -gate, gate, ptr, initial=w[:, None])
    return out * final.sum()


programs = pytest.mark.parametrize("program", [products, sums, scans, recurrences, delta_scan])


def step(program, sizes, device):
    torch.manual_seed(0)
    rows, options = sum(sizes), {"dtype": torch.float64, "device": device, "requires_grad": True}
    x, w = torch.rand(rows, 8, **options), torch.rand(5, 8, 8, **options)
    ptr = torch.tensor([0, *itertools.accumulate(sizes)], device=device)
    out = program(x, ptr, torch.randint(rows, (rows,), device=device), w)
    return out, torch.autograd.grad(out.square().sum(), (x, w), materialize_grads=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@programs
def test_compiled_gradients_equal_eager_ones(cuda, program, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, dynamic=dynamic)
    for sizes in (3, 0, 70, 1, 26), (0, 40, 40, 20 + 7 * dynamic, 0):
        assert_close(step(compiled, sizes, cuda), step(program, sizes, cuda))


@pytest.mark.parametrize("program", [sums, recurrences, delta_scan])
def test_no_slice_is_searched(program):
    """On a GPU, the inductor of torch 2.11 would ignore its offset."""
    offsets = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            if function.overloadpacket is torch.ops.aten.searchsorted:
                offsets.append(args[0].storage_offset())
            return function(*args, **kwargs or {})

    with Watch():
        step(program, (3, 0, 7, 1, 2), "cpu")
    assert set(offsets) == {0}
