"""Faults, threads, forks, leaks and shutdown."""

import concurrent.futures
import os
import random
import threading
from types import SimpleNamespace

import pytest
import torch

from opsdispatch import segment_matmul, segment_sum, typed_matmul
from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.runtime import devices

TIMEOUT, OUT_OF_DEVICE_MEMORY, DEVICE_LOST, MAP_FAILED, TOO_MANY_OBJECTS = 2, -2, -4, -5, -10


@pytest.fixture
def product(on_vulkan, example):
    def check():
        it = example()
        assert on_vulkan(segment_matmul, it.x, it.ptr, it.w).tolist() == it.out

    return check


@pytest.fixture
def fail(replace_call):
    """Has some calls of one Vulkan function, made from one module, return an error code."""
    from opsdispatch.backends.vulkan.runtime.api import lib

    def install(module_name, function, code, calls):
        made = []

        def failing(*arguments):
            made.append(function)
            return code if len(made) in calls else getattr(lib, function)(*arguments)

        replace_call(module_name, function, failing)
        return made

    return install


def test_the_validation_layers_are_listening(gpu, capfd, missing):
    from opsdispatch.backends.vulkan.runtime import api

    layers = api.listing("LayerProperties", api.lib.vkEnumerateInstanceLayerProperties)
    if not any("validation" in api.text(layer.layerName) for layer in layers):
        missing("the Vulkan validation layers are not installed")
    without_usage = api.struct("BufferCreateInfo", size=16)
    buffer = api.ffi.new("VkBuffer *")
    api.lib.vkCreateBuffer(gpu.device, without_usage, api.NULL, buffer)
    api.lib.vkDestroyBuffer(gpu.device, buffer[0], api.NULL)
    assert "Validation Error" in "".join(capfd.readouterr())


@pytest.mark.parametrize("first_failure", [1, 3])
def test_out_of_memory_leaves_the_device_usable(gpu, fail, monkeypatch, product, first_failure):
    gpu.memory.trim(0)
    fail("memory", "vkAllocateMemory", OUT_OF_DEVICE_MEMORY, [first_failure])
    with pytest.raises(torch.OutOfMemoryError, match=r"could not allocate [\d,]+ bytes"):
        product()
    gpu.memory.trim(0)
    assert gpu.memory.allocated_bytes == 0
    product()
    assert devices.is_open(gpu)


@pytest.mark.parametrize(
    ("function", "code"),
    [
        ("vkAllocateMemory", OUT_OF_DEVICE_MEMORY),
        ("vkAllocateMemory", TOO_MANY_OBJECTS),
        ("vkMapMemory", MAP_FAILED),
    ],
)
def test_idle_buffers_are_freed_before_giving_up(gpu, fail, product, function, code):
    gpu.memory.trim(0)
    gpu.memory.give_back([gpu.memory.take(8 << 20, on_host=False)])
    fail("memory", function, code, [1])
    product()
    assert gpu.memory.allocated_bytes < 8 << 20


def test_no_allocation_is_larger_than_its_heap(gpu, monkeypatch):
    from opsdispatch.backends.vulkan.runtime.api import VulkanError

    monkeypatch.setattr(gpu.memory, "_types", [(flags, 1 << 20) for flags, _ in gpu.memory._types])
    gpu.memory.trim(0)
    gpu.memory.give_back([gpu.memory.take(1 << 20, on_host=False)])
    with pytest.raises(
        VulkanError, match="2,097,152 bytes on the device: VkErrorOutOfDeviceMemory"
    ):
        gpu.memory.take(2 << 20, on_host=False)


def test_buffers_that_may_be_in_use_are_not_reused(gpu, fail, product):
    product()
    fail("queues", "vkWaitSemaphores", OUT_OF_DEVICE_MEMORY, [1, 2])
    fail("stream", "vkDeviceWaitIdle", OUT_OF_DEVICE_MEMORY, [1])
    with pytest.raises(torch.OutOfMemoryError):
        product()
    gpu.memory.trim(0)
    assert gpu.memory.allocated_bytes > 0
    devices.close_all()
    assert gpu.memory.allocated_bytes == 0


def test_a_wait_outlasts_its_timeouts(fail, product):
    made = fail("queues", "vkWaitSemaphores", TIMEOUT, [1, 2, 3])
    product()
    assert len(made) > 3


def test_a_refused_import_is_staged(gpu, pretend, fail, on_vulkan):
    if "host_import" not in gpu.adapter.features:
        pytest.skip("the device cannot import host memory")
    pretend(kind="integrated")
    x = torch.randn(5000, 64)
    made = fail("memory", "vkAllocateMemory", OUT_OF_DEVICE_MEMORY, [1, 2])
    assert torch.equal(on_vulkan(segment_matmul, x, [0, 5000], torch.eye(64)[None]), x)
    assert len(made) >= 2


@pytest.mark.parametrize(
    "function", ["vkQueueSubmit", "vkWaitSemaphores", "vkGetSemaphoreCounterValue"]
)
def test_a_lost_device_is_opened_afresh(gpu, fail, product, function):
    fail("queues", function, DEVICE_LOST, [1])
    with pytest.raises(RuntimeError, match="was lost, and the next call will open it afresh"):
        product()
    assert not devices.is_open(gpu)
    product()


def test_a_wait_that_succeeds_on_a_lost_device_gives_no_result(gpu, replace_call, product):
    def impossible_count(device, semaphore, value):
        value[0] = 2**64 - 1
        return 0

    replace_call("queues", "vkGetSemaphoreCounterValue", impossible_count)
    with pytest.raises(RuntimeError, match="was lost"):
        product()


@pytest.mark.parametrize("function", ["vkBeginCommandBuffer", "vkQueueSubmit"])
def test_an_alarm_just_after_a_vulkan_call_spoils_no_later_one(
    gpu, replace_call, product, function
):
    from opsdispatch.backends.vulkan.runtime.api import lib

    alarms = [TimeoutError]

    def interrupted(*arguments):
        result = getattr(lib, function)(*arguments)
        if alarms:
            raise alarms.pop()
        return result

    replace_call("queues", function, interrupted)
    with pytest.raises(TimeoutError):
        product()
    product()
    assert not devices.is_open(gpu)


def test_an_interrupt_with_batches_in_flight_closes_the_device(
    gpu, monkeypatch, on_vulkan, product
):
    from opsdispatch.backends.vulkan.runtime import staging

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tuning, "BATCH_BYTES", 10_000)
        patch.setattr(staging, "unpack", interrupt)
        on_vulkan(segment_matmul, torch.ones(2000, 8), [0, 2000], torch.ones(1, 8, 8))
    assert not devices.is_open(gpu)
    product()


def test_calls_from_many_threads(gpu):
    def work(value):
        x = torch.full((70 + value, 8), float(value))
        out = segment_matmul(x, [0, len(x)], torch.ones(1, 8, 3), backend="vulkan")
        return out.unique().tolist()

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(60))) == [[8 * value] for value in range(60)]


def test_threads_that_race_to_a_device_share_its_lock(monkeypatch):
    both_are_making_one = threading.Barrier(2, timeout=30)

    def new_lock():
        both_are_making_one.wait()
        return threading.RLock()

    monkeypatch.setattr(devices, "_locks", {})
    monkeypatch.setattr(devices, "threading", SimpleNamespace(RLock=new_lock))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(devices._lock, [0, 0])
    assert first is second


def test_modes_of_torch_do_not_reach_the_staging_buffers(example, on_vulkan, product):
    it = example()
    with torch.inference_mode(), torch.device("meta"):
        assert on_vulkan(typed_matmul, it.x, it.types, it.w).tolist() == it.out
    product()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_workers_forked_before_and_after_use_and_a_clean_exit(adapter, run_python):
    finished = run_python("""
        import functools, torch, opsdispatch
        def total(backend, _=None):
            x = torch.ones(4, 8)
            try:
                return int(opsdispatch.segment_matmul(x, [0, 4], x.T[None], backend=backend).sum())
            except RuntimeError as error:
                return "spawn" if "'spawn' method" in str(error) else repr(error)
        def in_a_worker(backend):
            options = dict(num_workers=1, multiprocessing_context="fork", timeout=60)
            work = functools.partial(total, backend)
            return next(iter(torch.utils.data.DataLoader([0], collate_fn=work, **options)))
        print(total("auto"), in_a_worker("vulkan"), total("vulkan"))
        print(in_a_worker("vulkan"), in_a_worker("vulkan,auto"), total("vulkan"))
    """)
    assert finished.stdout + finished.stderr == "128 128 128\nspawn 128 128\n"


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_changing_shapes_leave_memory_and_descriptors_flat(gpu, pretend, is_exhaustive):
    pretend(kind="discrete")
    rng, values = random.Random(0), torch.randn(1 << 20)
    is_software = gpu.physical.adapter.kind == "software"
    most_rows = 40 if is_software else 3000
    calls = 1500 if is_software and not is_exhaustive else 10_000

    def call(step, rows, k, n):
        x, ptr = values[: rows * k].view(rows, k), [0, rows // 3, rows]
        weights = values[: 2 * k * n].view(2, k, n)
        if step % 3 == 0:
            segment_matmul(x, ptr, weights, backend="vulkan")
        elif step % 3 == 1:
            segment_sum(x, ptr, backend="vulkan")
        else:
            weights = weights.clone().requires_grad_()
            segment_matmul(x, ptr, weights, backend="vulkan").sum().backward()

    def usage_after(count):
        for step in range(count):
            call(step, rng.randint(1, most_rows), rng.randint(1, 64), rng.randint(1, 64))
        return gpu.memory.allocated_bytes, len(os.listdir("/proc/self/fd"))

    gpu.memory.trim(0)
    early, late = usage_after(1000), usage_after(calls)
    print(f"bytes and descriptors: {early}, and {late} after {calls} more calls")
    assert late[0] <= 1.25 * early[0]  # a rare mix of sizes may still add a buffer
    assert late[1] <= early[1]


def test_the_pool_keeps_only_so_much(gpu, monkeypatch, product):
    monkeypatch.setattr(gpu.memory, "capacity", 16 << 20)
    gpu.memory.give_back([gpu.memory.take(1 << 20, on_host=False) for _ in range(9)])
    product()
    assert 0 < gpu.memory.allocated_bytes <= 4 << 20


def test_closing_destroys_every_object(gpu, product):
    product()
    devices.close_all()  # the validation layers name whatever is left
    assert gpu.memory.allocated_bytes == 0
    product()


@pytest.mark.parametrize(
    ("families", "expected"),
    [
        ([(15, 1)], [(0, 0), (0, 0), (0, 0)]),
        ([(15, 16), (44, 1), (12, 2), (14, 8)], [(2, 0), (3, 0), (2, 1)]),
        ([(15, 1), (14, 4), (12, 1)], [(2, 0), (1, 0), (2, 0)]),
    ],
)
def test_transfers_go_to_the_copy_engines(adapter, families, expected):
    from opsdispatch.backends.vulkan.runtime import api, queues

    listed = api.ffi.new("VkQueueFamilyProperties[]", families)
    assert list(queues.choose_queues(listed)) == expected
