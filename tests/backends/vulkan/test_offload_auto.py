"""How `auto` weighs a layer, and measures the rates for that."""

from types import SimpleNamespace

import pytest
import torch

from opsdispatch import accelerate, explain
from opsdispatch.backends.vulkan import tuning
from opsdispatch.backends.vulkan.layer import calibration, rates
from opsdispatch.backends.vulkan.layer.builder import Work
from opsdispatch.backends.vulkan.layer.offload import Offload
from opsdispatch.core.offload import weighing
from opsdispatch.nn.fusion.program import convolve
from tests.backends.vulkan.models import LAYERS, assert_alike, batch, models, step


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
    monkeypatch.setattr(convolve.ration, "spend", lambda: False)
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


# The first layer of each benchmark model: its work, its tensors, and its bytes up and down.
MAG_GAT = Work(9e8, 1.7e7, 1.3e8, 3.8e8), 152, 108e6, 108e6
MAG_SAGE = Work(2.1e9, 3.9e7, 0, 1.4e8), 72, 108e6, 54e6
SHOP_SAGE = Work(4.4e8, 4.3e6, 0, 2.9e7), 47, 9e6, 8e6
CODEX_RGCN = Work(5e8, 3.1e7, 0, 6.7e7), 25, 6e6, 4.4e6


@pytest.mark.parametrize(
    ("layer", "threads", "is_quicker"),
    [
        (MAG_GAT, 4, True),
        (MAG_SAGE, 16, False),
        (SHOP_SAGE, 4, False),
        (CODEX_RGCN, 4, True),
        (CODEX_RGCN, 16, False),
    ],
)
def test_the_rule_agrees_with_what_was_measured(monkeypatch, layer, threads, is_quicker):
    cpu, up, down = {
        4: (rates.Costs(4.3e-12, 1.3e-10, 1.8e-10, 1.1e-10), 9.8e-11, 2.1e-10),
        16: (rates.Costs(1.6e-12, 2.3e-11, 6.3e-11, 5.9e-11), 7.5e-11, 1.6e-10),
    }[threads]
    measured = rates.Rates(cpu, rates.Costs(5e-14, 1e-12, 1.5e-12, 1.6e-12), up, down, 3e-4)
    monkeypatch.setattr(rates, "rates_of", lambda *_: measured)
    work, tensors, *moved = layer
    program = SimpleNamespace(work=lambda _: work, size=tensors)
    assert rates.is_worth_it(0, [(program, [])], *moved, trains=True) == is_quicker
