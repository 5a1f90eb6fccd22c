"""A prepared call serves all operands that its checks cannot tell apart, and no others."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from opsdispatch import Edges, Segments, edge_sum, explain, segment_matmul, typed_matmul
from opsdispatch.core import prepared
from opsdispatch.core.settings import bounds_mode

pytestmark = pytest.mark.usefixtures("either_guard")


def product(rows, device, width=4):
    x, w = (
        torch.randn(size, device=device).requires_grad_() for size in [(rows, width), (2, width, 3)]
    )
    out = segment_matmul(x, torch.tensor([0, 3, rows], device=device), w)
    expected = torch.cat([x[:3] @ w[0], x[3:] @ w[1]])
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), (x, w)) for each in (out, expected)))


def test_row_counts_of_a_class_share_both_passes(device, recordings):
    product(16, device)
    assert len(recordings) == 2
    for rows in 17, 21, 16:
        product(rows, device)
    assert len(recordings) == 2
    product(32, device)
    assert len(recordings) == 4


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor)


def describe(x):
    if x is None or not hasattr(type(x), "dim"):
        return x if x is None else x + 0
    is_aligned = bool(x.data_ptr() % 16 == 0)
    return str(x.dtype), x.dim(), x.requires_grad, x.is_contiguous(), is_aligned, int(x.shape[-1])


@pytest.mark.parametrize("place", [0, 1])
def test_no_operand_gets_the_program_of_another_kind(observe, recordings, place):
    x = torch.ones(4, 4)
    kinds = [x, x.double(), x.T, x[None], x.clone().requires_grad_(), misaligned(x), None, 4]
    kinds += [torch.ones(4, 5), torch.ones(4, 8)[:, ::2], x[:1].expand(4, 4), x.int()]
    program, other = observe(lambda *operands: describe(operands[place])), x.clone()
    for _ in range(2):
        for kind in kinds:
            assert program(*[kind, other][:: -1 if place else 1]) == describe(kind)
        assert len(recordings) <= len(kinds)


def test_address_that_became_a_number_is_guarded(observe):
    program, tensors = observe(lambda x: int(x.data_ptr())), [torch.ones(2), torch.ones(2)]
    assert [program(each) for each in tensors] == [each.data_ptr() for each in tensors]


@pytest.mark.parametrize("first", ["same", "distinct"])
def test_the_same_tensor_twice(observe, first):
    program = observe(lambda x, y: (x.shape[0], y.shape[0], bool(x.data_ptr() == y.data_ptr())))
    x, y = torch.ones(2), torch.ones(3)
    cases = [((x, x), (2, 2, True)), ((x, y), (2, 3, False)), ((y, y), (3, 3, True))]
    for operands, expected in cases if first == "same" else cases[1:] + cases:
        assert program(*operands) == expected


def test_one_tensor_as_two_operands_gets_both_gradients(device):
    x, w = torch.randn(2, 2, device=device).requires_grad_(), torch.randn(2, 2, 2, device=device)
    for bias in x, x.detach(), x:
        out, expected = typed_matmul(x, [0, 1], w, bias), (x[:, None] @ w)[:, 0] + bias
        assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (out, expected)))


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda x: torch.nested.nested_tensor(list(x)), "nested"),
        (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), "nested"),
        (torch.Tensor.to_sparse, "sparse_coo"),
        (torch.Tensor.to_sparse_csr, "sparse_csr"),
        (torch.Tensor.tolist, "got list"),
        (len, "got int"),
        (lambda x: None, "got NoneType"),
    ],
)
def test_what_is_no_dense_tensor_is_refused_after_one_was_taken(example, make, kind):
    f = example()
    assert segment_matmul(f.x, f.ptr, f.w).tolist() == f.out
    with pytest.raises(TypeError, match=f"inputs must be .*{kind}"):
        segment_matmul(make(f.x), f.ptr, f.w)
    with pytest.raises(TypeError, match=f"other must be .*{kind}"):
        segment_matmul(f.x, f.ptr, make(f.w))


def test_lazy_conjugate_is_not_read_as_its_memory():
    x, w = torch.randn(3, 2, dtype=torch.complex64), torch.randn(1, 2, 2, dtype=torch.complex64)
    for each in x, x.conj(), torch._neg_view(x), x:
        assert_close(segment_matmul(each, None, w), each @ w[0])


def test_modes_of_autograd(device, example):
    f = example(device, requires_grad=True)
    for mode in [torch.enable_grad, torch.no_grad, torch.inference_mode] * 2:
        with mode():
            out = segment_matmul(f.x, f.ptr, f.w)
        assert (out.tolist(), out.requires_grad) == (f.out, mode is torch.enable_grad)
    for x, w in (f.x, f.w.detach()), (f.x.detach(), f.w), (f.x, f.w):
        segment_matmul(x, f.ptr, w).sum().backward()
    assert ((f.x.grad / 2).tolist(), (f.w.grad / 2).tolist()) == (f.dx, f.dw)


def test_settings(observe, monkeypatch, request):
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    program = observe(lambda x: (bounds_mode(), matmul.fp32_precision))
    for settings in [("raise", "ieee"), ("warn", "ieee"), ("warn", "tf32")] * 2:
        monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", settings[0])
        matmul.fp32_precision = settings[1]
        assert program(torch.ones(1)) == settings


def test_autocast_has_a_program_for_each_dtype(device, example, recordings):
    f = example(device)
    for dtype in [torch.bfloat16, torch.float16, torch.float32] * 2:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            out = segment_matmul(f.x, f.ptr, f.w)
        assert_close(out, torch.tensor(f.out, dtype=dtype, device=device))
    assert len(recordings) == 3


@pytest.mark.parametrize("casts", [False, True])
def test_profiler_runs_the_same_program_and_names_it(device, example, recordings, casts):
    f = example(device, requires_grad=True)

    def step():
        with torch.autocast(device.type, torch.bfloat16, enabled=casts):
            out = segment_matmul(f.x, f.ptr, f.w)
        assert type(out.grad_fn).__name__ == "NodeBackward"
        out.sum().backward()

    kernels, count = list(explain(step)), len(recordings)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert list(explain(step)) == kernels
    assert len(recordings) == count == 2
    names = {event.name for event in profile.events()}
    assert {"opsdispatch::product", "opsdispatch::product backward"} <= names


@pytest.mark.parametrize("outcome", ["forward", "backward", "error"])
def test_recording_keeps_no_tensor_alive(device, example, outcome):
    gc.disable()
    try:
        f = example(device, requires_grad=True)
        out = edge_sum(segment_matmul(f.x, f.ptr, f.w), Edges([[0], [1]], (3, 2)))
        if outcome == "backward":
            out.backward(f.x[:2, :1].detach())
        elif outcome == "error":
            with pytest.raises(ValueError, match="other must be"):
                segment_matmul(f.x, f.ptr, f.w.mT)
        alive = [weakref.ref(each) for each in (f.x, f.w, f.ptr, out)]
        del f, out
        assert [each() for each in alive] == [None] * 4
    finally:
        gc.enable()


def test_variants_of_one_key_are_bounded(observe, monkeypatch):
    monkeypatch.setattr(prepared, "_MAX_VARIANTS", 3)
    program = observe(int)
    assert [program(number) for number in range(8)] == list(range(8))
    assert [len(variants) for variants in prepared._variants.values()] == [3]


def test_threads_prepare_and_run_at_once(device):
    barrier, interval = threading.Barrier(4), sys.getswitchinterval()
    shared = Segments.from_types(torch.tensor([1, 0, 1], device=device), 2)

    def work(number):
        barrier.wait(60)
        for width in range(1, 7):
            product(8 + number, device, width)
            with torch.autocast(device.type, torch.bfloat16, enabled=number % 2 == 1):
                ones = torch.ones(3, width, device=device)
                out = typed_matmul(ones, shared, ones[:2, :, None])
            assert (out.tolist(), out.element_size()) == ([[width]] * 3, 2 if number % 2 else 4)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
