import pytest
import torch
from hypothesis import strategies as st
from torch_geometric import Index

from opsdispatch import grouped_matmul, segment_sum, typed_matmul

LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor,
    "strided": lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
    "offset": lambda tensor: torch.cat([tensor.new_ones(1), tensor.flatten()])[1:].view_as(tensor),
    "negated": lambda tensor: torch._neg_view(-tensor),
}


@pytest.fixture
def draw_leaf():
    """Makes a random leaf tensor in a memory layout that hypothesis draws."""

    def make(data, shape, dtype, device):
        layout = data.draw(st.sampled_from(list(LAYOUTS)), label=f"layout of {list(shape)}")
        return LAYOUTS[layout](torch.randn(shape, dtype=dtype, device=device)).requires_grad_()

    return make


FORMS = {
    "int64": lambda vector: vector,
    "host": lambda vector: vector.cpu(),
    "int32": lambda vector: vector.int(),
    "uint8": lambda vector: vector.to(torch.uint8),
    "list": lambda vector: vector.tolist(),
    "numpy": lambda vector: vector.cpu().numpy(),
    "strided": lambda vector: vector.repeat_interleave(2)[::2],
    "negated": lambda vector: torch._neg_view(-vector),
    "Index": Index,
}


@pytest.fixture(params=FORMS)
def form(request):
    """Turns an int64 tensor into each form that offsets, types and indices may take."""
    return FORMS[request.param]


def by_sums(x, types, w, bias=None):
    """Each output row is the sum of its matrix's rows, weighted by the input row."""
    if isinstance(types, list):
        types = torch.tensor(types, device="cpu")
    rows, k = x.shape
    ptr = torch.arange(rows + 1, device=types.device) * k
    index = types[:, None] * k + torch.arange(k, device=types.device)
    out = segment_sum(w.flatten(0, 1), ptr, index.flatten(), x.flatten())
    return out if bias is None else out + bias[types]


def by_groups(x, types, w, bias=None):
    """Each row is a group."""

    def for_each_row(stack):
        if isinstance(types, list):
            return [stack[each] for each in types]
        return stack.index_select(0, types).unbind()

    biases = None if bias is None else for_each_row(bias)
    return torch.cat(grouped_matmul(x.split(1), for_each_row(w), biases))


@pytest.fixture
def typed_products():
    """`typed_matmul` as written with each function, so that one test serves them all."""
    return {"typed_matmul": typed_matmul, "segment_sum": by_sums, "grouped_matmul": by_groups}


@pytest.fixture(params=["typed_matmul", "segment_sum", "grouped_matmul"])
def typed_product(request, typed_products):
    return typed_products[request.param]
