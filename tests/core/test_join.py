"""`Kernel.join`, with a backend whose kernel adds one to the floats at an address."""

import ctypes
import weakref
from types import SimpleNamespace

import pytest
import torch

from opsdispatch import hookimpl, reference
from opsdispatch.core import program
from opsdispatch.core.prepared import Prepared, _variants
from opsdispatch.core.recording import launch, on_tensors
from opsdispatch.core.sizes import NotRecordable
from opsdispatch.dispatch import registry, select
from opsdispatch.plugin import API_VERSION, Backend, Device, Kernel


def floats(address, count):
    return (ctypes.c_float * count).from_address(address)


@pytest.fixture
def mock(monkeypatch):
    log = SimpleNamespace(joins=[], runs=[], single_runs=0, declines=False)
    log.inspect = lambda out, x: None

    def run(out, x):
        log.single_runs += 1
        torch.add(x, 1, out=out)

    def run_all(scratch, count, *addresses):
        log.runs.append(len(addresses) // 2)
        for out, x in zip(addresses[::2], addresses[1::2], strict=True):
            floats(scratch, count)[:] = [each + 1 for each in floats(x, count)]
            floats(out, count)[:] = floats(scratch, count)

    def join(kernels):
        log.joins.append([function for function, _ in kernels])
        if log.declines:
            return None
        log.inspect(*kernels[0][1])
        x = kernels[0][1][1]
        scratch = x.new_empty(x.shape)
        addresses = [each.data_ptr() for _, args in kernels for each in args]
        return run_all, [scratch.data_ptr(), x.numel(), *addresses], [scratch]

    kernels = [Kernel(op="scan", name="one", run=run, join=join)]
    backend = Backend(
        name="mock", api_version=API_VERSION, probe=lambda: [Device(name="chip")], kernels=kernels
    )
    plugin = type("Plugin", (), {"opsdispatch_backends": hookimpl(lambda: backend)})
    sources = [("reference", lambda: reference), ("mock", lambda: plugin)]
    monkeypatch.setattr(registry, "_registry", registry.Registry(sources))
    log.run = run
    return log


def add_one(x):
    out = x.new_empty(x.shape)
    launch(select("mock", "scan", x, 0, 0, 0, 0), out, x)
    return out


def prepare(function):
    prepared = Prepared("chain", function)
    return lambda *values: prepared((), [torch.tensor(values, dtype=torch.float32)]).tolist()


def add_three(x):
    return add_one(add_one(add_one(x)))


def test_consecutive_kernels_are_joined_once_and_run_in_one_call(mock):
    call = prepare(add_three)
    assert [call(1, 2), call(5, 6, 7), call(0, 0)] == [[4, 5], [8, 9, 10], [3, 3]]
    assert (mock.joins, mock.runs, mock.single_runs) == ([[mock.run] * 3], [3, 3, 3], 0)


def test_another_step_keeps_its_place_between_them(mock):
    def function(x):
        middle = add_one(add_one(x))
        on_tensors(torch.Tensor.mul_, middle, 10)
        return add_one(middle)

    assert prepare(function)(1, 2) == [31, 41]
    assert mock.runs == [2, 1]


def test_kernels_are_split_where_much_memory_can_be_freed(mock, monkeypatch):
    monkeypatch.setattr(program, "_BYTES_WORTH_A_CALL", 16)
    call = prepare(add_three)
    assert (call(1, 2), call(1, 2, 3, 4)) == ([4, 5], [4, 5, 6, 7])
    assert mock.runs == [3, 1, 1, 1]


def test_buffer_is_freed_after_its_last_use(mock):
    watched, alive = [], []

    def function(x):
        middle = add_one(x)
        on_tensors(lambda tensor: watched.append(weakref.ref(tensor)), middle)
        out = add_one(middle)
        on_tensors(lambda: alive.append(watched[0]() is not None))
        return out

    assert (prepare(function)(1), alive) == ([3], [False])


def test_kernels_run_one_by_one_if_join_declines(mock):
    mock.declines, call = True, prepare(add_three)
    assert [call(1, 2), call(3, 4)] == [[4, 5], [6, 7]]
    assert (len(mock.joins), mock.runs, mock.single_runs) == (1, [], 6)


def test_join_cannot_freeze_the_address_of_a_new_buffer(mock):
    mock.inspect = lambda out, x: int(out.data_ptr())
    with pytest.raises(NotRecordable):
        prepare(add_three)(1, 2)


def test_what_join_branches_on_becomes_a_guard(mock):
    seen = []
    mock.inspect = lambda out, x: seen.append([bool(t.data_ptr() % 16 == 0) for t in (out, x)])
    prepared, values = Prepared("chain", add_three), torch.arange(8.0)
    for start in 0, 4, 1, 2, 0:
        assert prepared((), [values[start : start + 2]]).tolist() == [start + 3, start + 4]
    assert seen == [[True, True], [True, False]]


def test_scratch_of_one_call_shares_an_allocation_without_overlapping(mock):
    def chain(x):
        for _ in range(4):
            x = add_one(x)
        return x

    prepared = Prepared("chain", chain)
    for count in 130, 131, 200:
        x = torch.arange(float(count))
        assert torch.equal(prepared((), [x]), x + 4)
    ((variant,),) = _variants.values()
    assert variant.program.source.count("= allocate0(") == 2  # the scratch and the result
