"""Offloaded layers when memory runs out or the device is lost, and what they leave behind."""

import gc
import os
import random
from types import SimpleNamespace

import pytest
import torch

from opsdispatch import Edges, accelerate, edge_sum, explain
from opsdispatch.backends.vulkan.layer.offload import Offload
from opsdispatch.backends.vulkan.runtime import devices, probe
from opsdispatch.dispatch.selector import forget_choices
from tests.backends.vulkan.models import LAYERS, SOME, assert_alike, batch, gradients, models, step


def bytes_in_use(gpu):
    gc.collect()
    gpu.memory.trim(0)
    return gpu.memory.allocated_bytes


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
