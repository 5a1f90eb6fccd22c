"""Whole layers that stay on the GPU: what crosses the bus, autograd's ways, faults and leaks."""

import copy
import gc
import os
import random
from types import SimpleNamespace

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from opsdispatch import Edges, accelerate, edge_attention, edge_sum, explain, use_backend
from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.layer import calibration, rates
from opsdispatch.backends.vulkan.layer.offload import Offload
from opsdispatch.backends.vulkan.runtime import devices, probe
from opsdispatch.core import prepared
from opsdispatch.core.offload import weighing
from opsdispatch.dispatch.selector import forget_choices

EDGE_TYPES = [("a", "to", "b"), ("b", "to", "a"), ("a", "near", "a")]
METADATA, WIDTH = (["a", "b"], EDGE_TYPES), 8


def hetero(make):
    return lambda: pyg.HeteroConv({key: make() for key in EDGE_TYPES})


class Relational(torch.nn.Module):
    """A layer for one type of nodes, with the arguments of the others."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, xs, edges):
        index = edges[EDGE_TYPES[2]]
        if not hasattr(index, "types"):  # a plan is kept only for the same tensors
            index.types = index[0] % 3
        return {"a": self.conv(xs["a"], index, index.types), "b": xs["b"]}


LAYERS = {
    "sage": hetero(lambda: pyg.SAGEConv(WIDTH, WIDTH)),
    "gat": hetero(lambda: pyg.GATConv(WIDTH, WIDTH // 2, 2, add_self_loops=False)),
    "rgcn": lambda: Relational(pyg.RGCNConv(WIDTH, WIDTH, 3)),
    "han": lambda: pyg.HANConv(WIDTH, WIDTH, METADATA, 2),
    "hgt": lambda: pyg.HGTConv(WIDTH, WIDTH, METADATA, 2),
}
SOME = pytest.mark.parametrize("name", ["sage", "gat", "rgcn"])


class Model(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layers = torch.nn.ModuleList(LAYERS[name]() for _ in range(2))

    def forward(self, xs, edges):
        for each in self.layers:
            xs = {key: x.tanh() for key, x in each(xs, edges).items()}
        return xs["a"]


def models(name):
    stock = Model(name)
    return accelerate(copy.deepcopy(stock)), stock


def batch(a=30, b=20, edges=200):
    counts = {"a": a, "b": b}
    xs = {key: torch.randn(count, WIDTH, requires_grad=True) for key, count in counts.items()}
    ends = {key: [torch.randint(counts[key[i]], (edges,)) for i in (0, 2)] for key in EDGE_TYPES}
    return xs, {key: torch.stack(own) for key, own in ends.items()}


def gradients(model, out, xs, **options):
    leaves = [*xs.values(), *model.parameters()]
    return torch.autograd.grad(out.square().sum(), leaves, allow_unused=True, **options)


def step(model, xs, edges):
    out = model(xs, edges)
    return out, gradients(model, out, xs)


def assert_alike(ours, theirs):
    assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.fixture
def bus(adapter, monkeypatch):
    """Names Vulkan, and notes its programs and the tensors that go up and come down."""
    monkeypatch.setenv("OPSDISPATCH_BACKEND", "vulkan")
    seen = SimpleNamespace(up=[], down=[], runs=[])

    def spy(name, log):
        original = getattr(Offload, name)

        def noted(self, *args):
            log.extend([name] if name == "run" else [(x.shape, x.dtype) for x in args[-1]])
            return original(self, *args)

        monkeypatch.setattr(Offload, name, noted)

    for name, log in ("upload", seen.up), ("download", seen.down), ("run", seen.runs):
        spy(name, log)
    return seen


def bytes_in_use(gpu):
    gc.collect()
    gpu.memory.trim(0)
    return gpu.memory.allocated_bytes


@pytest.mark.parametrize("name", LAYERS)
def test_two_layers_train_on_new_graphs_as_in_pyg(bus, name):
    ours, stock = models(name)
    for sizes in (30, 20, 200), (41, 9, 700), (7, 33, 3), (30, 20, 0), (30, 20, 200):
        if sizes[2] or name != "hgt":
            inputs, before = batch(*sizes), len(bus.runs)
            assert_alike(step(ours, *inputs), step(stock, *inputs))
            assert len(bus.runs) >= before + 4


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


@SOME
@pytest.mark.parametrize("fails_from", ["forward", "backward"])
def test_a_layer_that_does_not_fit_runs_in_pieces(bus, gpu, monkeypatch, name, fails_from):
    from opsdispatch.backends.vulkan.runtime import resident

    (ours, stock), inputs = models(name), batch()
    out = ours(*inputs) if fails_from == "backward" else None
    small = SimpleNamespace(adapter=gpu.adapter, memory=SimpleNamespace(capacity=256))
    pack = resident.pack
    monkeypatch.setattr(resident, "pack", lambda _, sizes: pack(small, sizes))
    results = []
    ran = explain(
        lambda: results.append(gradients(ours, ours(*inputs) if out is None else out, inputs[0]))
    )
    forget_choices()
    assert {each.kernel for each in ran if each.backend == "vulkan"} == {"tiled", "rows"}
    assert_alike(results[0], step(stock, *inputs)[1])
    assert devices.is_open(gpu)


@pytest.mark.parametrize("failing", range(1, 8))
def test_a_lack_of_memory_at_any_point_spares_the_earlier_layers(bus, gpu, monkeypatch, failing):
    from opsdispatch.backends.vulkan.runtime.api import VulkanError

    (ours, stock), (xs, edges), take, taken = models("rgcn"), batch(), gpu.memory.take, []
    earlier = ours(xs, edges)

    def failing_once(size, on_host):
        taken.append(size)
        if len(taken) == failing:
            raise VulkanError("allocate", -2)
        return take(size, on_host)

    monkeypatch.setattr(gpu.memory, "take", failing_once)
    later = ours(xs, edges)
    forget_choices()
    assert len(taken) > failing and devices.is_open(gpu)
    for out in earlier, later:
        assert_alike((out, gradients(ours, out, xs)), step(stock, xs, edges))


def test_plans_give_way_when_they_have_filled_the_device(bus, gpu, monkeypatch):
    monkeypatch.setattr(gpu.memory, "capacity", bytes_in_use(gpu) + (4 << 20))
    x = torch.randn(9, 4)
    plans = [Edges(torch.randint(9, (2, 40)), (9, 9)) for _ in range(150)]
    for edges in plans:
        assert_alike(edge_sum(x, edges), edge_sum(x, edges, backend="cpu"))
    forget_choices()
    assert 60 < len(bus.runs) < len(plans)


def test_a_backward_pass_that_was_cut_short_cannot_be_repeated(bus, monkeypatch):
    out, original = accelerate(LAYERS["rgcn"]())(*batch())["a"], Offload.upload

    def interrupted(*_):
        monkeypatch.setattr(Offload, "upload", original)
        raise KeyboardInterrupt

    monkeypatch.setattr(Offload, "upload", interrupted)
    with pytest.raises(KeyboardInterrupt):
        out.backward(torch.ones_like(out))
    with pytest.raises(RuntimeError, match="an earlier backward pass has freed"):
        out.backward(torch.ones_like(out))


def test_a_hook_on_one_saved_tensor_is_refused(bus):
    out = accelerate(LAYERS["rgcn"]())(*batch())["a"]
    for saved in out.grad_fn._raw_saved_tensors:
        saved.register_hooks(torch.clone, lambda x: x)
    with pytest.raises(RuntimeError, match="a hook has replaced a saved tensor"):
        out.sum().backward()


def test_the_device_is_never_filled_to_the_brim(gpu, monkeypatch):
    monkeypatch.setattr(gpu.memory, "capacity", bytes_in_use(gpu) + (8 << 20))
    offload, megabyte, copies = Offload(probe.probe()[0]), [torch.zeros(1 << 18)], []
    with pytest.raises(torch.OutOfMemoryError, match="could not keep"):
        for _ in range(9):
            copies += offload.upload(megabyte)
    del copies[-1]
    assert all(map(offload.holds, copies)) and offload.upload(megabyte)


@SOME
@pytest.mark.parametrize("fault", ["interrupt", "loss"])
def test_a_fault_between_the_passes_is_named_and_the_next_step_is_right(
    bus, replace_call, name, fault
):
    (ours, stock), inputs = models(name), batch()
    out, faults = ours(*inputs), [fault]

    def submit(*args):
        if not faults:
            from opsdispatch.backends.vulkan.runtime.api import lib

            return lib.vkQueueSubmit(*args)
        if faults.pop() == "interrupt":
            raise KeyboardInterrupt
        return -4

    replace_call("queues", "vkQueueSubmit", submit)
    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else RuntimeError):
        ours(*inputs)
    with pytest.raises(RuntimeError, match="lost or interrupted after the forward pass"):
        gradients(ours, out, inputs[0])
    assert_alike(step(ours, *inputs), step(stock, *inputs))


@SOME
def test_memory_is_freed_with_the_node_and_with_the_plan(bus, gpu, name):
    (ours, _), (xs, edges), idle = models(name), batch(), bytes_in_use(gpu)
    step(ours, xs, edges)
    with_plan = bytes_in_use(gpu)
    out = ours(xs, edges)
    assert bytes_in_use(gpu) > with_plan
    gradients(ours, out, xs)
    assert bytes_in_use(gpu) == with_plan  # though `out` still has its nodes
    out = ours(xs, edges)
    del out, edges
    assert bytes_in_use(gpu) == idle


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_new_graphs_and_dropped_passes_leave_memory_flat(on_vulkan, gpu, is_exhaustive):
    conv, rng = accelerate(LAYERS["gat"]()), random.Random(0)
    steps = 300 if gpu.adapter.kind == "software" and not is_exhaustive else 5000

    def usage_after(count):
        for number in range(count):
            xs, edges = batch(rng.randint(9, 15), rng.randint(9, 15), rng.randint(33, 60))
            out = conv(xs, edges)["a"]
            if number % 3:
                gradients(conv, out, xs)
        return gpu.memory.allocated_bytes, len(os.listdir("/proc/self/fd"))

    gpu.memory.trim(0)
    early, late = on_vulkan(usage_after, 100), usage_after(steps)
    assert late[0] <= 1.1 * early[0] and late[1] <= early[1]


@pytest.fixture
def real_gpu(taken_for_real, monkeypatch, tmp_path, request):
    """Has `auto` weigh even small layers, by rates that are quickly measured."""
    monkeypatch.setenv("OPSDISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(weighing, "LEAST_BYTES", 0)
    monkeypatch.setattr(tuning, "LEAST_WEIGHED_SECONDS", 0)
    monkeypatch.setattr(tuning, "CALIBRATION_NODES", 64)
    rates.rates_of.cache_clear()
    request.addfinalizer(rates.rates_of.cache_clear)


def backends_of(model, inputs):
    return {each.backend for each in explain(step, model, *inputs)}


def test_auto_weighs_the_work_of_each_call_against_its_transfers(real_gpu, monkeypatch):
    cpu, gpu = rates.Costs(0, 1e-3, 0, 0), rates.Costs(0, 0, 0, 0)
    monkeypatch.setattr(rates, "rates_of", lambda *_: rates.Rates(cpu, gpu, 2e-3, 2e-3, 0))
    ours, stock = models("rgcn")
    for edges, expected in (40, "cpu"), (4000, "vulkan"), (40, "cpu"):
        inputs = batch(edges=edges)
        assert backends_of(ours, inputs) == {expected}
        assert_alike(step(ours, *inputs), step(stock, *inputs))


def test_auto_weighs_a_layer_whatever_other_calls_have_been_recorded(real_gpu, monkeypatch):
    monkeypatch.setattr(rates, "is_worth_it", lambda *_: True)
    monkeypatch.setattr(prepared.Prepared, "_spend_credit", lambda _: False)
    assert backends_of(models("sage")[0], batch(edges=90_000)) == {"vulkan"}


def test_a_call_like_one_that_was_declined_is_not_weighed(real_gpu, monkeypatch):
    weighed, conv = [], accelerate(LAYERS["rgcn"]())
    monkeypatch.setattr(rates, "is_worth_it", lambda *args: weighed.append(args))
    for edges, expected in (1000, 1), (1100, 1), (2000, 2), (950, 2):
        conv(*batch(edges=edges))
        assert len(weighed) == expected


def test_under_auto_a_layer_that_does_not_fit_runs_on_the_cpu(real_gpu, pretend, monkeypatch):
    monkeypatch.setattr(rates, "is_worth_it", lambda *_: True)
    (ours, stock), inputs = models("rgcn"), batch()
    assert backends_of(ours, inputs) == {"vulkan"}
    pretend(max_buffer_bytes=512)
    assert backends_of(ours, inputs) == {"cpu"}
    assert_alike(step(ours, *inputs), step(stock, *inputs))


def test_rates_are_measured_once_and_unseen_by_the_caller(real_gpu, monkeypatch):
    measured, measure = [], calibration.measure
    monkeypatch.setattr(
        calibration, "measure", lambda *a: measured.append(measure(*a)) or measured[0]
    )
    (ours, _), inputs = models("rgcn"), batch()
    state = torch.get_rng_state()
    for _ in range(2):
        ran = explain(step, ours, *inputs)
        assert "typed_attention" not in {each.op for each in ran}
        rates.rates_of.cache_clear()  # as in a new process
    (found,) = measured
    assert min(*found.cpu, *found.gpu, found.up, found.down, found.latency) > 0
    assert torch.equal(torch.get_rng_state(), state)


def test_a_gpu_that_cannot_be_timed_leaves_layers_on_the_cpu(real_gpu, replace_call):
    replace_call("queues", "vkQueueSubmit", lambda *_: -4)
    with pytest.warns(RuntimeWarning, match="leaves Vulkan out"):
        assert backends_of(models("rgcn")[0], batch()) == {"cpu"}


def test_rates_are_not_measured_under_a_stopwatch(real_gpu, monkeypatch):
    from opsdispatch.backends.vulkan.runtime import stopwatch

    monkeypatch.setattr(calibration, "measure", lambda *_: pytest.fail("it would never end"))
    with stopwatch.timing(0, 1):
        assert rates.rates_for(0, []) is None


def test_a_small_layer_is_not_even_weighed(real_gpu, monkeypatch):
    monkeypatch.setattr(weighing, "LEAST_BYTES", 1 << 20)
    monkeypatch.setattr(Offload, "record", lambda *_: pytest.fail("it was recorded"))
    assert backends_of(models("rgcn")[0], batch()) == {"cpu"}
