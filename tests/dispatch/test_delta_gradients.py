"""`gated_delta_gradients` is optional, and serves only the backend that ran the scan."""

import pytest
import torch
from torch.testing import assert_close

from opsdispatch import explain, gated_delta_scan
from opsdispatch.conformance.oracles import delta as delta_oracle
from opsdispatch.plugin import Device
from opsdispatch.reference import delta

SCAN = {"op": "gated_delta_scan", "run": delta.gated_delta_scan}
STATES = {"op": "chunk_states", "run": None, "build": delta.build_chunk_states}
COMPOSED = ["chunk_states"] * 2


def fused(*args):
    inputs = (each.detach() if isinstance(each, torch.Tensor) else each for each in args[6:])
    with torch.enable_grad():
        grads = delta_oracle.gated_delta_gradients(*inputs)
    for output, grad in zip((x for x in args[:6] if x is not None), grads, strict=True):
        output.copy_(grad)


GRADIENTS = {"op": "gated_delta_gradients", "run": fused}


def backward(backend, used=(0, 1), is_bare=False, ran_on=None, **options):
    """The gradients, and the ops that gave them. Each key head serves three value heads."""
    torch.manual_seed(0)
    shapes = (9, 2, 4), (9, 2, 4), (9, 6, 3), (9, 6), (9, 6), (3, 6, 4, 3)
    leaves = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    q, k, v, g, beta, initial = [*leaves[:4], None, None] if is_bare else leaves
    outputs = gated_delta_scan(q, k, v, -g, beta, [0, 4, 4, 9], initial=initial, backend=backend)
    loss, grads = sum(outputs[index].square().sum() for index in used), []
    wanted = leaves[:4] if is_bare else leaves
    ran = explain(lambda: grads.extend(torch.autograd.grad(loss, wanted, **options)))
    assert {each.backend for each in ran} == {ran_on or backend}
    return grads, [each.op for each in ran]


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["out", "final", "both"])
@pytest.mark.parametrize("is_bare", [False, True])
def test_one_call_gives_the_composed_gradients(install, plugin, used, is_bare):
    install(plugin("fused", SCAN, GRADIENTS))
    grads, ops = backward("fused", used, is_bare)
    assert ops == ["gated_delta_gradients"]
    assert_close(grads, backward("reference", used, is_bare)[0])


def test_another_backends_kernel_is_not_borrowed(install, plugin):
    install(plugin("fused", SCAN, GRADIENTS), plugin("plain", SCAN, STATES))
    assert backward("plain")[1] == COMPOSED


def test_a_kernel_that_declines_leaves_the_composed_pass(install, plugin):
    install(plugin("fused", SCAN, STATES, GRADIENTS | {"dtypes": [torch.bfloat16]}))
    assert backward("fused")[1] == COMPOSED


def test_gradients_that_will_be_differentiated_are_composed(install, plugin):
    install(plugin("fused", SCAN, STATES, GRADIENTS))
    grads, ops = backward("fused", create_graph=True)
    assert ops == COMPOSED
    assert all(grad.requires_grad for grad in grads)


def test_the_gradients_stay_on_the_scans_device_and_kernel(install, plugin):
    built = []

    def gradients(name, rank):
        def build(problem, device):
            built.append((name, device.index, "d_final" in problem.flags))
            return fused

        return GRADIENTS | {"name": name, "rank": rank, "run": None, "build": build}

    devices = [Device(name="first"), Device(name="second", index=1)]
    install(plugin("fused", SCAN, gradients("a", 20), gradients("b", 10), probe=lambda: devices))
    backward("fused:1", ran_on="fused")
    backward("fused/b", used=(0,), ran_on="fused")
    assert built == [("a", 1, True), ("b", 0, False)]


def test_only_auto_passes_a_doubted_kernel_over(install, plugin):
    doubted = GRADIENTS | {"should_not": lambda problem, device: ["is slow"]}
    install(plugin("fused", SCAN | {"rank": 200}, STATES | {"rank": 200}, doubted))
    assert backward("auto", ran_on="fused")[1] == COMPOSED
    assert backward("fused")[1] == ["gated_delta_gradients"]


def test_a_bad_ptr_zeroes_the_gradients_whatever_the_kernel_writes(
    install, plugin, monkeypatch, any_device
):
    def sevens(*args):
        for output in args[:4]:
            output.fill_(7)

    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    install(plugin("fused", SCAN, STATES, GRADIENTS | {"run": sevens}))
    x = torch.rand(5, 2, 4, device=any_device, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="ptr must"):
        out, _ = gated_delta_scan(x, x, x, -x[..., 0], None, [0, 9, 5], backend="fused")
    assert not torch.autograd.grad(out.sum(), x)[0].any()
