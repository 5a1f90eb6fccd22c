"""The conformance cases on the kernels of whole layers, and their tables' layout."""

import dataclasses
import re

import pytest
import torch

from opsdispatch.backends.vulkan import layer, tuning
from opsdispatch.backends.vulkan.layer import attention, columns, elementwise, products, sums
from opsdispatch.backends.vulkan.layer.builder import Builder, Struct, Workspace
from opsdispatch.backends.vulkan.runtime import probe, shaders
from opsdispatch.conformance import Status, cases, run_case, targets
from opsdispatch.plugin import Device, Problem

KERNELS = [(each.op, each.name, dtype) for each in layer.KERNELS for dtype in each.dtypes]
STRUCTS = [
    each
    for module in (attention, columns, elementwise, products, sums)
    for each in vars(module).values()
    if isinstance(each, Struct)
]


def outcomes(op, name, dtype, chosen):
    wanted = 0, name, dtype
    (target,) = (
        t for t in targets("vulkan", op) if (t.device.index, t.kernel.name, t.dtype) == wanted
    )
    results = [run_case(target, case) for case in chosen]
    wrong = [str(result) for result in results if result.status is Status.FAILED]
    assert not wrong, "\n".join(wrong)
    return [result for result in results if result.status is Status.UNSUPPORTED]


@pytest.mark.parametrize(("op", "name", "dtype"), KERNELS, ids=str)
def test_kernel_passes_every_case(adapter, missing, is_exhaustive, op, name, dtype):
    """Lavapipe is slow to compile, so there the types take some of the cases in turn."""
    if name != "layer" and not adapter.shapes_for(name[6:], str(dtype)[6:]):
        is_promised = (name, dtype) == ("layer-coopmat", torch.float16)
        (missing if is_promised else pytest.skip)(f"{adapter.name} lacks such matrices")
    chosen = cases(op)
    if adapter.kind == "software" and not is_exhaustive and len(chosen) > 10:
        turns = {torch.float32: chosen[::11], torch.float16: chosen[1::41]}
        chosen = turns.get(dtype, chosen[5::41])
    declined = outcomes(op, name, dtype, chosen)
    assert len(declined) < len(chosen)
    assert {each.detail for each in declined} <= {"takes no float64", "cannot follow an order"}


@pytest.mark.parametrize("op", ["typed_sum", "grouped_outer", "typed_attention_gradients"])
def test_small_limits_of_a_device_and_small_chunks(pretend, monkeypatch, op):
    pretend(kind="discrete", max_groups=3)
    monkeypatch.setattr(tuning, "STAGED_BYTES", 4096)
    chosen = [case for case in cases(op) if "huge" not in case.name][7::28]
    assert not outcomes(op, "layer", torch.float32, chosen)


@pytest.mark.parametrize("kind", STRUCTS, ids=lambda kind: kind.name)
def test_a_tables_fields_are_the_shaders(kind):
    text = "".join(path.read_text() for path in (shaders.SOURCES / "layer").iterdir())
    (body,) = re.findall(rf"^struct {kind.name} {{(.*?)}};", text, re.S | re.M)
    lines = re.findall(r"(\w+) ([^;]+);", re.sub(r"//.*", "", body))
    declared = [(type_, name) for type_, names in lines for name in names.split(", ")]
    by_type = zip(("Address", "uint", "float"), kind[1:4], strict=True)
    assert declared == [(type_, name) for type_, names in by_type for name in names.split()]


@pytest.mark.parametrize("subgroup_size", [8, 16, 32, 64])
@pytest.mark.parametrize("width", [1, 6, 32, 100, 1024])
def test_a_team_of_attention_lies_within_a_subgroup(adapter, monkeypatch, subgroup_size, width):
    other = dataclasses.replace(adapter, subgroup_size=subgroup_size)
    monkeypatch.setattr(probe, "adapters", lambda: (other,))
    sizes = {"k": width, "n": width, "flags": frozenset(["dot"])}
    problem = Problem(
        op="typed_attention", device=torch.device("cpu"), dtype=torch.float32, **sizes
    )
    x, builder = Workspace((5, width)), Builder()
    term = x, x, x, None, None, None, 0, 0, 0, 9
    rest = x, x, None, x, None, 1.0, 0.0, 0.0
    attention.forward(problem, Device(name="card"), builder, [x], [term], *rest)
    variant = builder.stages[-1][-1].variant
    threads, *_, pinned, lanes, slots = variant.constants[:7]
    assert pinned == variant.subgroup_size == subgroup_size
    assert threads % subgroup_size == subgroup_size % lanes == 0 and slots <= 4
