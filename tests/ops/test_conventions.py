"""What every function has in common with torch's own."""

import pytest
import torch

from opsdispatch import explain, segment_matmul, use_backend


def test_default_device_and_dtype_do_not_matter(device, example, typed_product):
    f = example(device, requires_grad=True)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            out = segment_matmul(f.x, [0, 1, 1, 3], f.w) + typed_product(f.x, [0, 2, 2], f.w)
            (out / 2).sum().backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert (out.dtype, (out / 2).tolist()) == (torch.float32, f.out)
    assert (f.x.grad.tolist(), f.w.grad.tolist()) == (f.dx, f.dw)


def test_output_may_be_changed_in_place(device, example, typed_product):
    f = example(device, requires_grad=True)
    typed_product(f.x, f.types, f.w).mul_(2).sum().backward()
    assert (f.w.grad / 2).tolist() == f.dw


@pytest.mark.parametrize("on_host", [False, True])
def test_meta_tensors_give_shapes(example, typed_product, on_host):
    f = example("meta", requires_grad=True)
    ptr, types = ([0, 1, 1, 3], [0, 2, 2]) if on_host else (f.ptr, f.types)
    for out in (segment_matmul(f.x, ptr, f.w), typed_product(f.x, types, f.w)):
        assert (out.shape, out.device.type) == ((3, 1), "meta")
        dx, dw = torch.autograd.grad(out.sum(), (f.x, f.w))
        assert (dx.shape, dw.shape) == (f.x.shape, f.w.shape)


def test_complex_tensors_go_to_the_reference(any_device, typed_product):
    x, w, b = (
        torch.randn(shape, dtype=torch.complex128, device=any_device, requires_grad=True)
        for shape in [(3, 2), (2, 2, 2), (2, 2)]
    )

    def call(x, w, b):
        return typed_product(x.conj(), [1, 0, 1], w, b)

    torch.testing.assert_close(call(x, w, b)[1], x[1].conj() @ w[0] + b[0])
    assert [entry.backend for entry in explain(call, x, w, b)] == ["reference"]
    assert torch.autograd.gradcheck(call, (x, w, b), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, (x, w, b), fast_mode=True)


def test_inference_mode(device, example, typed_product):
    f = example(device, requires_grad=True)
    with torch.inference_mode():
        out = typed_product(f.x, f.types, f.w)
    assert (out.tolist(), out.requires_grad) == (f.out, False)


def test_backend_of_a_call_governs_its_backward_pass(any_device, example, typed_product):
    f = example(any_device, requires_grad=True)

    def step():
        with use_backend("reference"):
            out = typed_product(f.x, f.types, f.w)
        out.sum().backward()

    ran = explain(step)
    assert len(ran) >= 3 and {entry.backend for entry in ran} == {"reference"}
    assert (f.x.grad.tolist(), f.w.grad.tolist()) == (f.dx, f.dw)
