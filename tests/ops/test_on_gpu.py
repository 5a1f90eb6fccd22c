"""Streams, graphs, threads and settings that only a GPU has."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opsdispatch import Segments, explain, grouped_matmul, segment_matmul, segment_sum, typed_matmul
from opsdispatch.conformance.harness.judge import require_close
from opsdispatch.conformance.oracles import products as oracle

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 200_000_000


def step(f, function, plan):
    out = function(f.x, plan, f.w)
    return out.detach(), *torch.autograd.grad(out.sum(), (f.x, f.w))


def as_lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def without_waiting(steps):
    """The results of a second call, after the first has built the kernels."""
    steps()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_calls_do_not_wait_for_the_gpu(cuda, example, typed_products):
    f = example(cuda, requires_grad=True)
    host_ptr = f.ptr.cpu()

    def steps():
        ptrs = [f.ptr, host_ptr, [0, 1, 1, 3], Segments.from_ptr(f.ptr)]
        types = [f.types, [0, 2, 2], Segments.from_types(f.types, 3)]
        by_ptr = [step(f, segment_matmul, ptr) for ptr in ptrs]
        by_types = [step(f, typed_matmul, each) for each in types]
        others = [typed_products[name] for name in ("segment_sum", "grouped_matmul")]
        return by_ptr + by_types + [step(f, other, each) for other in others for each in types[:2]]

    assert [as_lists(result) for result in without_waiting(steps)] == [[f.out, f.dx, f.dw]] * 11


def test_sums_do_not_wait_wherever_their_plan_is(cuda, example):
    f, index = example(cuda, requires_grad=True), torch.arange(3, device=cuda)

    def steps():
        ptrs = [f.ptr, [0, 1, 1, 3], Segments.from_ptr(f.ptr)]
        outs = [segment_sum(f.x, ptr, rows) for ptr in ptrs for rows in (None, index, [0, 1, 2])]
        return [(out, *torch.autograd.grad(out.sum(), f.x)) for out in outs]

    expected = [[[1, 2], [0, 0], [8, 10]], [[1, 1]] * 3]
    assert [as_lists(result) for result in without_waiting(steps)] == [expected] * 9


def test_runs_on_the_current_stream(cuda, example, typed_product):
    f = example(cuda, requires_grad=True)
    step(example(cuda, requires_grad=True), typed_product, f.types)
    types = torch.zeros_like(f.types)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)  # a kernel on another stream would overtake the copy
        result = as_lists(step(f, typed_product, types.copy_(f.types)))
    assert result == [f.out, f.dx, f.dw]


@pytest.mark.parametrize(
    "name", ["segment_matmul", "typed_matmul", "segment_sum", "grouped_matmul"]
)
def test_graph_replays_with_another_plan(cuda, example, typed_products, name):
    f, graph = example(cuda, requires_grad=True), torch.cuda.CUDAGraph()
    typed = name in typed_products
    function, wanted = (typed_products[name], f.types) if typed else (segment_matmul, f.ptr)
    plan = torch.tensor([1, 1, 1] if typed else [0, 0, 3, 3], device=cuda)
    step(example(cuda, requires_grad=True), function, plan)
    with torch.cuda.graph(graph):
        result = step(f, function, plan)
    graph.replay()
    assert result[0].tolist() == [[30], [70], [110]]
    plan.copy_(wanted)
    graph.replay()
    assert as_lists(result) == [f.out, f.dx, f.dw]
    if name == "grouped_matmul":  # it has no plan of its own to find fault with
        return
    plan[1] = 9
    graph.replay()
    assert result[0][1].isnan()
    with pytest.raises(ValueError, match=f"{name}: .* (9|18)"):
        function(f.x, wanted, f.w)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="it refuses a host plan in a capture")
def test_graph_keeps_a_plan_that_came_from_the_host(cuda, example):
    f, graph = example(cuda), torch.cuda.CUDAGraph()
    segment_matmul(f.x, [0, 1, 1, 3], f.w)
    with torch.cuda.graph(graph):
        out = segment_matmul(f.x, [0, 1, 1, 3], f.w)
    segment_matmul(f.x, [0, 3, 3, 3], f.w)
    graph.replay()
    assert out.tolist() == f.out


def test_streams_that_fault_at_once_give_one_whole_message(cuda, example):
    f, streams = example(cuda), [torch.cuda.Stream() for _ in range(4)]
    segment_matmul(f.x, f.ptr, f.w)
    bad = [torch.tensor([0, 1, 1, 3]).index_fill_(0, torch.tensor(i), -9 - i) for i in range(4)]
    bad = [ptr.to(cuda) for ptr in bad]
    for stream in streams:  # so that no allocation makes a stream wait later on
        with torch.cuda.stream(stream):
            segment_matmul(f.x, f.ptr, f.w)
    torch.cuda._sleep(BUSY_CYCLES)
    for stream, ptr in zip(streams, bad, strict=True):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            segment_matmul(f.x, ptr, f.w)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="|".join(rf"ptr\[{i}\] is {-9 - i}" for i in range(4))):
        segment_matmul(f.x, f.ptr, f.w)


def test_call_from_a_fresh_thread(cuda, example, typed_product):
    f = example(cuda, requires_grad=True)
    step(f, typed_product, f.types)  # so that no allocation makes the context current by the way
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(step, f, typed_product, f.types).result()
    assert as_lists(result) == [f.out, f.dx, f.dw]


@pytest.fixture
def huge(cuda):
    """More than 2**31 elements, all zero but for a last row of ones."""
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    x = torch.zeros(2**25 + 1, 64, dtype=torch.float16, device=cuda)
    x[-1] = 1
    yield x
    x.data = x.new_empty(0)  # pytest still holds the tensor
    torch.cuda.empty_cache()


@pytest.mark.parametrize("grouped", [False, True])
def test_product_of_more_than_2_to_the_31_elements(huge, grouped):
    w = huge.new_ones(1, 64, 64).requires_grad_()
    out = grouped_matmul([huge], [w[0]])[0] if grouped else segment_matmul(huge, None, w)
    assert out[-1].tolist() == [64] * 64
    assert out[:-1].max() == out[:-1].min() == 0
    assert torch.autograd.grad(out, w, huge)[0].eq(1).all()


def test_sum_of_more_than_2_to_the_31_elements(huge):
    assert segment_sum(huge, [0, 5, len(huge)]).tolist() == [[0] * 64, [1] * 64]
    weight = huge.new_tensor([2, 3]).requires_grad_()
    out = segment_sum(huge.requires_grad_(), None, [len(huge) - 1, 0], weight)
    dx, d_weight = torch.autograd.grad(out.sum(), (huge, weight))
    assert (out.tolist(), d_weight.tolist()) == ([[2] * 64], [64, 0])
    assert (dx[0].tolist(), dx[-1].tolist()) == ([3] * 64, [2] * 64)
    assert dx[1:-1].max() == dx[1:-1].min() == 0


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_only_where_torch_allows_it(cuda, request, precision):
    # Not with `monkeypatch`, which would undo it by deleting the attribute.
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    matmul.fp32_precision = precision
    x, w = torch.randn(300, 64, device=cuda), torch.randn(2, 64, 64, device=cuda)
    ptr, allowed = torch.tensor([0, 100, 300], device=cuda), precision == "tf32"
    assert ("tf32" in explain(segment_matmul, x, ptr, w)[0].problem.flags) == allowed
    require_close("out", segment_matmul(x, ptr, w), oracle.product(x, ptr, None, w, None), allowed)
    assert ("tf32" in explain(grouped_matmul, [x], [w[0]])[0].problem.flags) == allowed
    require_close("out", grouped_matmul([x], [w[0]])[0], oracle.matmul(x, w[0]), allowed)
