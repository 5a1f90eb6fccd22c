"""Whole layers that stay on the GPU: their results, and what crosses the bus."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from opsdispatch import Edges, accelerate, edge_attention, edge_sum, explain, use_backend
from opsdispatch.backends.vulkan.layer.program import Program
from opsdispatch.dispatch.selector import forget_choices
from tests.backends.vulkan.models import (
    EDGE_TYPES,
    LAYERS,
    SOME,
    assert_alike,
    batch,
    gradients,
    models,
    step,
)


@pytest.mark.parametrize("name", LAYERS)
def test_two_layers_train_on_new_graphs_as_in_pyg(bus, name):
    ours, stock = models(name)
    for sizes in (30, 20, 200), (41, 9, 700), (7, 33, 3), (30, 20, 0), (30, 20, 200):
        if sizes[2] or name != "hgt":
            inputs, before = batch(*sizes), len(bus.runs)
            assert_alike(step(ours, *inputs), step(stock, *inputs))
            assert len(bus.runs) >= before + 4


@pytest.mark.parametrize("name", LAYERS)
def test_the_dispatches_of_a_stage_may_run_in_any_order(bus, monkeypatch, request, name):
    """Lavapipe runs them in turn, so only another order shows a barrier that is missing."""
    record, widths = Program.__init__, []

    def backwards(self, builder, *args):
        for stage in builder.stages:
            stage.reverse()
            widths.append(len(stage))
        record(self, builder, *args)

    monkeypatch.setattr(Program, "__init__", backwards)
    forget_choices()
    request.addfinalizer(forget_choices)
    ours, stock = models(name)
    for inputs in batch(41, 9, 700), batch(30, 20, 200):
        assert_alike(step(ours, *inputs), step(stock, *inputs))
    assert max(widths) > 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["sage", "gat"])
def test_autocast(bus, name, dtype):
    (ours, stock), inputs = models(name), batch()
    with torch.autocast("cpu", dtype):
        out = ours(*inputs)
    found, expected = gradients(ours, out, inputs[0]), step(stock, *inputs)[1]
    assert len(bus.runs) == 5
    assert [each is None for each in found] == [each is None for each in expected]
    found, expected = (
        torch.cat([x.flatten() for x in own if x is not None]) for own in (found, expected)
    )
    assert (found - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


@SOME
def test_only_features_parameters_and_their_gradients_cross_the_bus(bus, name):
    conv, (xs, edges) = accelerate(LAYERS[name]()), batch(edges=500)
    for _ in range(2):  # the first step sends the plan
        del bus.up[:], bus.down[:], bus.runs[:]
        out = conv(xs, edges)["a"]
        sent = len(bus.up)
        gradients(conv, out, xs)
    shapes = {each.shape for each in (*xs.values(), *conv.parameters())}
    shapes |= {torch.Size([1, *shape]) for shape in shapes}
    assert {shape for shape, _ in bus.up + bus.down} <= shapes
    assert bus.up[sent:] == [(out.shape, out.dtype)]
    assert len(bus.runs) == 2


@SOME
def test_a_write_that_leaves_no_trace_reaches_the_next_step(bus, name):
    (ours, stock), (xs, edges) = models(name), batch()
    held = ours(xs, edges)
    xs["a"].detach().numpy()[:] *= 2
    edges[EDGE_TYPES[2]].numpy()[0, :50] = 0
    for model in ours, stock:
        for each in model.parameters():
            each.data.mul_(0.5)
    assert_alike(step(ours, xs, edges), step(stock, xs, edges))
    assert held.grad_fn is not None and bus.runs


def twice(model, xs, edges):
    out = model(xs, edges)
    return gradients(model, out, xs, retain_graph=True), gradients(model, out, xs)


def interleaved(model, xs, edges):
    other = {key: (x * 3).detach().requires_grad_() for key, x in xs.items()}
    first, second = model(xs, edges), model(other, edges)
    return gradients(model, first, xs), gradients(model, second, other)


def second_derivatives(model, xs, edges):
    first = gradients(model, model(xs, edges), xs, create_graph=True)
    return gradients(model, torch.cat([x.flatten() for x in first if x is not None]), xs)


def checkpointed(model, xs, edges):
    return gradients(model, checkpoint(model, xs, edges, use_reentrant=False), xs)


def saved_as_copies(model, xs, edges):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        out = model(xs, edges)
    return gradients(model, out, xs)


def watched_backwards(model, xs, edges):
    out = model(xs, edges)
    with FlopCounterMode(display=False):
        return gradients(model, out, xs)


def batched(model, xs, edges):
    out = model(xs, edges)
    upstream = torch.stack([out.detach(), out.detach().cos()])
    return torch.autograd.grad(out, xs["a"], upstream, is_grads_batched=True)


def compiled_backwards(model, xs, edges):
    loss, xs["a"].grad = model(xs, edges).square().sum(), None
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(loss.backward, backend="eager")()
    return xs["a"].grad


def in_inference_mode(model, xs, edges):
    with torch.inference_mode():
        out = model(xs, edges)
    return out, step(model, xs, edges)


WAYS = [twice, interleaved, second_derivatives, checkpointed, saved_as_copies, watched_backwards]


@SOME
@pytest.mark.parametrize("way", [*WAYS, batched, in_inference_mode])
@pytest.mark.usefixtures("poisoned_allocations")
def test_nothing_reads_a_tensor_that_is_only_on_the_gpu(bus, name, way):
    (ours, stock), inputs = models(name), batch()
    assert_alike(way(ours, *inputs), way(stock, *inputs))
    assert bus.runs


@pytest.mark.usefixtures("poisoned_allocations")
def test_nor_does_compiled_autograd(bus):
    (ours, stock), inputs = models("rgcn"), batch()
    assert_alike(compiled_backwards(ours, *inputs), compiled_backwards(stock, *inputs))
    assert bus.runs


def test_edge_functions_with_dropout_and_a_bias_match_the_cpu(bus):
    edges, results = Edges(torch.randint(9, (2, 900)), (9, 9)), []
    x, bias = (torch.randn(shape, requires_grad=True) for shape in [(9, 2, 3), (900, 2)])
    for backend in "vulkan", "cpu":
        torch.manual_seed(1)
        with use_backend(backend):
            out = edge_attention(
                x, x, edge_sum(x, edges, reduce="mean"), edges, bias=bias, dropout=0.4
            )
        results.append((out, torch.autograd.grad(out.sin().sum(), (x, bias))))
    assert_alike(*results)
    assert len(bus.runs) == 4


def test_naming_a_kernel_that_is_not_resident_gets_that_kernel(bus):
    ours, _ = models("rgcn")
    with use_backend("vulkan/tiled"):
        assert {each.kernel for each in explain(step, ours, *batch())} == {"tiled", "rows"}
    assert not bus.runs
