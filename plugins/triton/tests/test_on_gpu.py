"""What the conformance cases leave out. `opsdispatch check --backend triton` runs those."""

import pytest
import torch

from opsdispatch import segment_matmul

GPU = torch.accelerator.current_accelerator(check_available=True)

pytestmark = pytest.mark.skipif(GPU is None, reason="needs a GPU")
cuda_only = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA or ROCm")


def test_more_than_two_to_the_31_elements():
    width, tail = 64, 100
    rows = 2**31 // width + tail
    if torch.get_device_module(GPU).mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free memory")
    x = torch.zeros(rows, width, dtype=torch.float16, device=GPU)
    x[-tail:] = 1
    w = torch.ones(2, width, width, dtype=x.dtype, device=GPU, requires_grad=True)
    out = segment_matmul(x, [0, 5, rows], w, backend="triton")
    out.backward(x)
    assert (out[-tail:] == width).all() and not out[:-tail].any()
    assert (w.grad[1] == tail).all() and not w.grad[0].any()


@cuda_only
def test_a_captured_step_follows_new_segment_sizes():
    """Capture fails if anything waits for the GPU."""
    x, w = torch.randn(3000, 64, device=GPU), torch.randn(3, 64, 64, device=GPU)
    ptr = torch.tensor([0, 1000, 2000, 3000], device=GPU)

    def step(backend):
        leaf = w.detach().requires_grad_()
        out = segment_matmul(x, ptr, leaf, backend=backend)
        return out, torch.autograd.grad(out, leaf, x)[0]

    step("triton,auto")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step("triton,auto")
    ptr[1:3] = torch.tensor([0, 2990])
    graph.replay()
    torch.testing.assert_close(captured, step("reference"), rtol=1e-4, atol=1e-3)
