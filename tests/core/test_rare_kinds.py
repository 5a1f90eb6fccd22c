"""Calls of ever new kinds run without being recorded, and a kind that recurs gets a program."""

import pytest
import torch
from torch.testing import assert_close

from opsdispatch import explain, grouped_matmul
from opsdispatch.core import ration


@pytest.fixture(autouse=True)
def _no_free_recordings(_isolated, monkeypatch):
    monkeypatch.setattr(ration.Ration, "spend", lambda _: False)


def step(device, widths, rows=5):
    xs, ws = (
        [torch.randn(*shape(k), dtype=torch.float64, device=device) for k in widths]
        for shape in (lambda k: (rows, k), lambda k: (k, 8))
    )
    leaves = [each.requires_grad_() for each in (*xs, *ws)]
    results = [
        (outs, torch.autograd.grad(sum(out.sin().sum() for out in outs), leaves))
        for outs in (grouped_matmul(xs, ws), list(map(torch.mm, xs, ws)))
    ]
    assert_close(*results)


def test_new_widths_are_not_recorded(device, recordings):
    step(device, [8, 16])
    before = len(recordings)
    for width in range(17, 27):
        step(device, [width, width + 20])
    assert len(recordings) == before


def test_a_kind_that_recurs_is_recorded_once(device, recordings):
    counts = []
    for _ in range(12):
        with torch.no_grad():
            ones = [torch.ones(8, 8, dtype=torch.float64, device=device)] * 3
            assert_close(grouped_matmul(ones, ones), [8 * ones[0]] * 3)
        counts.append(len(recordings))
    assert counts == [0] * 3 + [1] * 9


def test_an_unrecorded_call_is_explained():
    (choice,) = explain(grouped_matmul, [torch.ones(2, 3)], [torch.ones(3, 4)])
    assert (choice.op, choice.backend) == ("grouped_matmul", "cpu")
