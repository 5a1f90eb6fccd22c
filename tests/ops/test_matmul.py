"""The values and gradients of `segment_matmul` and `typed_matmul`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from opsdispatch import Segments, segment_matmul, typed_matmul
from opsdispatch.conformance.harness.judge import require_close
from opsdispatch.conformance.oracles import products as oracle
from opsdispatch.plugin import FLOAT_DTYPES

widths = st.sampled_from([0, 1, 8, 64]) | st.integers(0, 70)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@settings(max_examples=40)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 127, 128, 129]) | st.integers(0, 40), max_size=8),
    k=widths,
    n=widths,
    typed=st.booleans(),
    biased=st.booleans(),
    data=st.data(),
)
def test_values_and_gradients_match_float64(
    device, poisoned_allocations, draw_leaf, dtype, sizes, k, n, typed, biased, data
):
    torch.manual_seed(sum(sizes) + k + n)
    rows, count = sum(sizes), len(sizes)
    shapes = [(rows, k), (count, k, n), (count, n), (rows, n)]
    x, w, b, grad = (draw_leaf(data, shape, dtype, device) for shape in shapes)
    bias, ptr, order = b if biased else None, torch.tensor([0, *sizes]).cumsum(0).to(device), None
    if typed:
        ordered = torch.arange(count).repeat_interleave(torch.tensor(sizes, dtype=torch.int64))
        types = ordered[torch.randperm(rows)].to(device)
        out, order = typed_matmul(x, types, w, bias), types.argsort(stable=True)
    else:
        out = segment_matmul(x, ptr, w, bias)
    out.backward(grad)
    assert (out.dtype, out.device) == (dtype, device)
    with torch.no_grad():
        require_close("out", out, oracle.product(x, ptr, order, w, bias))
        require_close("dx", x.grad, oracle.product(grad, ptr, order, w.mT, None))
        require_close("dw", w.grad, oracle.outer(x, grad, ptr, order))
        if biased:
            require_close("db", b.grad, oracle.sums(grad, ptr, order))


@pytest.mark.parametrize("typed", [False, True])
def test_forms_of_ptr_and_types(device, example, poisoned_allocations, form, typed):
    f = example(device, requires_grad=True)
    out = typed_matmul(f.x, form(f.types), f.w) if typed else segment_matmul(f.x, form(f.ptr), f.w)
    out.sum().backward()
    assert type(out) is torch.Tensor
    assert (out.tolist(), f.x.grad.tolist(), f.w.grad.tolist()) == (f.out, f.dx, f.dw)


def test_small_examples(device, example):
    f = example(device)
    assert typed_matmul(f.x, [2, 0, 1], f.w).tolist() == [[300], [7], [110]]
    assert segment_matmul(f.x, [0, 0, 3, 3], f.w).tolist() == [[30], [70], [110]]
    assert segment_matmul(f.x, None, f.w[:1]).tolist() == [[3], [7], [11]]


def test_non_finite_values_stay_in_their_segment(device, example):
    f = example(device, requires_grad=True)
    f.x.data[0, 0] = math.inf
    f.w.data[1] = math.nan
    out = segment_matmul(f.x, f.ptr, f.w)
    out.sum().backward()
    assert out.tolist() == [[math.inf], *f.out[1:]]
    assert (f.x.grad.tolist(), f.w.grad.tolist()) == (f.dx, [[[math.inf], [2]], *f.dw[1:]])


def test_writing_to_ptr_does_not_reach_the_backward_pass(device, example):
    f = example(device, requires_grad=True)
    out = segment_matmul(f.x, f.ptr, f.w)
    f.ptr.data.fill_(10**9)
    out.sum().backward()
    assert f.w.grad.tolist() == f.dw


def test_autocast_is_followed_as_by_mm(device, example):
    f, wide = example(device, requires_grad=True), example(device, torch.float64)
    with torch.autocast(device.type, torch.bfloat16):
        out = segment_matmul(f.x.bfloat16(), f.ptr, f.w)
        assert typed_matmul(wide.x, f.types, wide.w).dtype == torch.float64
    out.sum().backward()
    assert torch.equal(out, torch.tensor(f.out, dtype=torch.bfloat16, device=device))
    assert (out.dtype, f.w.grad.dtype, f.w.grad.tolist()) == (torch.bfloat16, torch.float32, f.dw)


def test_plans_built_in_inference_mode(device, example):
    f = example(device, requires_grad=True)
    with torch.inference_mode():
        out = typed_matmul(f.x, Segments.from_types(f.types, 3), f.w)
        assert segment_matmul(f.x, Segments.from_ptr(f.ptr), f.w).tolist() == f.out
    assert (out.tolist(), out.requires_grad) == (f.out, False)


def test_same_bits_on_every_run(device):
    x = torch.randn(20_000, 16, device=device, requires_grad=True)
    w = torch.randn(3, 16, 16, device=device, requires_grad=True)
    types = torch.randint(3, (len(x),), device=device)
    runs = [torch.autograd.grad(typed_matmul(x, types, w).square().sum(), (x, w)) for _ in range(3)]
    torch.testing.assert_close(runs[1:], runs[:-1], rtol=0, atol=0)


def test_memory_holds_no_weight_per_row(device):
    x = torch.ones(100_000, 128, device=device, requires_grad=True)
    w = torch.ones(4, 128, 128, device=device, requires_grad=True)
    types = torch.randint(4, (len(x),), device=device)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        typed_matmul(x, types, w).sum().backward()
    usage = [(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profiler.events()]
    assert x.nbytes <= sum(max(0, *pair) for pair in usage) < 6 * x.nbytes
