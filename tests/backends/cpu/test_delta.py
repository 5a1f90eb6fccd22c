"""What the conformance cases leave open about the gated delta scan: threads and long decays."""

import math

import pytest
import torch
from torch.testing import assert_close

from opsdispatch import explain, gated_delta_scan


@pytest.mark.parametrize("ptr", [[0, 300], [0, 280, 280, 300], range(0, 301, 20)], ids=str)
def test_threads_do_not_change_the_bits(build, ptr):
    q, k, v = torch.randn(300, 1, 32), torch.randn(300, 1, 32) / 8, torch.randn(300, 2, 150)
    initial = torch.randn(len(ptr) - 1, 2, 32, 150)
    operands = [x.requires_grad_() for x in (q, k, v, -torch.rand(300, 2), torch.rand(300, 2))]
    results = []

    def step(threads):
        torch.set_num_threads(threads)
        outputs = gated_delta_scan(*operands, list(ptr), initial=initial, backend=f"cpu/{build}")
        grads = torch.autograd.grad(sum(x.square().sum() for x in outputs), operands)
        results.append((outputs, grads))

    for threads in (1, 3):
        assert [each.kernel for each in explain(step, threads)] == [build] * 3
    (outputs, grads), (threaded_outputs, threaded_grads) = results
    assert_close(threaded_outputs, outputs, rtol=0, atol=0)
    assert_close(threaded_grads, grads, rtol=1e-4, atol=1e-4)  # torch's own sums take part in these


def test_the_rounding_of_a_slow_decay_does_not_add_up(build):
    g = math.log1p(-167.45 * 2**-24)  # whose decay lies nearly halfway between two floats
    zeros, initial = torch.zeros(8192, 1, 8), torch.rand(1, 1, 8, 8)
    logs = torch.full((8192, 1), g)
    _, final = gated_delta_scan(*[zeros] * 3, logs, None, initial=initial, backend=f"cpu/{build}")
    assert_close(final, initial * math.exp(8192 * g), rtol=3e-5, atol=0)
