"""Streams, graphs, threads and settings that only a GPU has."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opsdispatch import Segments, explain, segment_matmul, typed_matmul
from opsdispatch.conformance import oracle
from opsdispatch.conformance.judge import require_close

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 200_000_000


def step(f, function, plan):
    out = function(f.x, plan, f.w)
    return out.detach(), *torch.autograd.grad(out.sum(), (f.x, f.w))


def as_lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def test_calls_do_not_wait_for_the_gpu(cuda, example):
    f = example(cuda, requires_grad=True)
    host_ptr = f.ptr.cpu()

    def steps():
        ptrs = [f.ptr, host_ptr, [0, 1, 1, 3], Segments.from_ptr(f.ptr)]
        types = [f.types, [0, 2, 2], Segments.from_types(f.types, 3)]
        by_ptr = [step(f, segment_matmul, ptr) for ptr in ptrs]
        return by_ptr + [step(f, typed_matmul, each) for each in types]

    steps()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [as_lists(result) for result in results] == [[f.out, f.dx, f.dw]] * 7


def test_runs_on_the_current_stream(cuda, example):
    f = example(cuda, requires_grad=True)
    step(example(cuda, requires_grad=True), typed_matmul, f.types)
    types = torch.zeros_like(f.types)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)  # a kernel on another stream would overtake the copy
        result = as_lists(step(f, typed_matmul, types.copy_(f.types)))
    assert result == [f.out, f.dx, f.dw]


@pytest.mark.parametrize("typed", [False, True])
def test_graph_replays_with_another_plan(cuda, example, typed):
    f, graph = example(cuda, requires_grad=True), torch.cuda.CUDAGraph()
    function, wanted = (typed_matmul, f.types) if typed else (segment_matmul, f.ptr)
    plan = torch.tensor([1, 1, 1] if typed else [0, 0, 3, 3], device=cuda)
    step(example(cuda, requires_grad=True), function, plan)
    with torch.cuda.graph(graph):
        result = step(f, function, plan)
    graph.replay()
    assert result[0].tolist() == [[30], [70], [110]]
    plan.copy_(wanted)
    graph.replay()
    assert as_lists(result) == [f.out, f.dx, f.dw]
    plan[1] = 9
    graph.replay()
    assert result[0][1].isnan()
    with pytest.raises(ValueError, match=f"{function.__name__}: .*9"):
        function(f.x, wanted, f.w)


def test_call_from_a_fresh_thread(cuda, example):
    f = example(cuda, requires_grad=True)
    step(f, typed_matmul, f.types)  # so that no allocation makes the context current by the way
    with ThreadPoolExecutor(1) as pool:
        assert as_lists(pool.submit(step, f, typed_matmul, f.types).result()) == [f.out, f.dx, f.dw]


def test_more_than_2_to_the_31_elements(cuda):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    x = torch.zeros(2**25 + 1, 64, dtype=torch.float16, device=cuda)
    x[-1] = 1
    w = x.new_ones(1, 64, 64).requires_grad_()
    out = segment_matmul(x, None, w)
    assert out[-1].tolist() == [64] * 64
    assert out[:-1].max() == out[:-1].min() == 0
    assert torch.autograd.grad(out, w, x)[0].eq(1).all()
    del x, out
    torch.cuda.empty_cache()


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_only_where_torch_allows_it(cuda, monkeypatch, precision):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    x, w = torch.randn(300, 64, device=cuda), torch.randn(2, 64, 64, device=cuda)
    ptr, allowed = torch.tensor([0, 100, 300], device=cuda), precision == "tf32"
    assert ("tf32" in explain(segment_matmul, x, ptr, w)[0].problem.flags) == allowed
    require_close("out", segment_matmul(x, ptr, w), oracle.product(x, ptr, None, w, None), allowed)
