"""Kernels read a uint64 as an int64, but a message gives the value that the caller wrote."""

import pytest
import torch

import opsdispatch as od

CALLS = {
    "segment_matmul": lambda x, v: od.segment_matmul(x, v, x[:, :, None]),
    "typed_matmul": lambda x, v: od.typed_matmul(x[[0, 1, 1]], v, x[:, :, None]),
    "segment_sum's ptr": lambda x, v: od.segment_sum(x, v),
    "segment_sum's index": lambda x, v: od.segment_sum(x, None, v),
    "scan": lambda x, v: od.scan(x, v),
    "linear_scan": lambda x, v: od.linear_scan(x, x, v),
    "gated_delta_scan": lambda x, v: od.gated_delta_scan(*[x[:, None]] * 3, x, x, v),
    "from_ptr": lambda x, v: od.Segments.from_ptr(v),
    "from_sizes": lambda x, v: od.Segments.from_sizes(v),
    "from_types": lambda x, v: od.Segments.from_types(v, 2),
    "Edges": lambda x, v: od.Edges(v.expand(2, 3), (2, 2)),
    "edge_sum": lambda x, v: od.edge_sum(x, v.expand(2, 3)),
    "edge_dot": lambda x, v: od.edge_dot(x, x, v.expand(2, 3)),
}


@pytest.mark.parametrize("value", [2**63, 2**64 - 1])
@pytest.mark.parametrize("name", CALLS)
def test_message_has_the_true_value(any_device, monkeypatch, name, value):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "strict")
    vector = torch.tensor([0, 1, value], dtype=torch.uint64)
    for where in any_device, "cpu":
        with pytest.raises(ValueError, match=rf"\[2\] is {value},"):
            CALLS[name](torch.ones(2, 1, device=any_device), vector.to(where))


def test_sizes_whose_sum_overflows_are_not_called_negative():
    with pytest.raises(ValueError, match=rf"sizes\[1\] is {2**62}, which makes too many rows"):
        od.Segments.from_sizes([2**62, 2**62])
    with pytest.raises(ValueError, match=r"sizes\[1\] is -3, but must not be negative"):
        od.Segments.from_sizes([5, -3])
