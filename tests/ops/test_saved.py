"""A saved tensor that has been replaced gets an error, and never reaches a kernel."""

import pytest
import torch

import opsdispatch as od
from opsdispatch.nn import RGCNConv

CHANGED = "saved for the backward pass has changed from"


def convolve(x, w, ptr):
    edges = torch.stack([ptr[:2], ptr[:2]])
    return RGCNConv(4, 4, 2).to(x.device)(x, edges, ptr[:2].sign()) @ w


CALLS = {
    "segment_matmul": lambda x, w, ptr: od.segment_matmul(x, ptr, w),
    "segment_matmul_as_operator": lambda x, w, ptr: od.segment_matmul(x, ptr, w[:, :, ::2]),
    "typed_matmul": lambda x, w, ptr: od.typed_matmul(x, ptr.sign().repeat(2), w),
    "grouped_matmul": lambda x, w, ptr: od.grouped_matmul([x], [w[0]])[0],
    "segment_sum": lambda x, w, ptr: od.segment_sum(x, ptr, [5, 4, 3, 2, 1, 0], w.flatten()[:6]),
    "gated_delta_scan": lambda x, w, ptr: od.gated_delta_scan(*[x[:, :, None]] * 3, x, None, ptr)[
        0
    ],
    "RGCNConv": convolve,
}
CHANGES = {"pruned": lambda t: t[:1].clone(), "cast": torch.Tensor.half}


def operands(device):
    x, w = (torch.rand(size, device=device, requires_grad=True) for size in [(6, 4), (2, 4, 4)])
    return x, w, torch.tensor([0, 2, 6], device=device)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("call", CALLS)
def test_new_data_for_the_rows_is_refused(device, call, change):
    x, w, ptr = operands(device)
    out = CALLS[call](x, w, ptr)
    x.data = CHANGES[change](x.data)
    with pytest.raises(RuntimeError, match=rf"{CHANGED} \[6, 4\] torch.float32"):
        out.sum().backward()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("call", ["segment_matmul", "typed_matmul"])
def test_new_data_for_the_weights_is_refused(device, call, change):
    x, w, ptr = operands(device)
    out = CALLS[call](x, w, ptr)
    w.data = CHANGES[change](w.data)
    with pytest.raises(RuntimeError, match=rf"{CHANGED} \[2, 4, 4\] torch.float32"):
        out.sum().backward()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("of_plan", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_hook_has_changed_is_refused(device, change, of_plan, frozen):
    def unpack(tensor):
        return tensor if tensor.is_floating_point() == of_plan else CHANGES[change](tensor)

    x, w, ptr = operands(device)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
        out = od.segment_matmul(x.detach() if frozen else x, ptr, w)
    with pytest.raises(RuntimeError, match=CHANGED):
        out.sum().backward()


def test_new_data_in_another_layout_is_read_rightly(device):
    x, w, ptr = operands(device)
    loss = od.segment_matmul(x, ptr, w).square().sum()
    expected = torch.autograd.grad(loss, (x, w), retain_graph=True)
    x.data, w.data = (each.data.mT.contiguous().mT for each in (x, w))
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), expected)
