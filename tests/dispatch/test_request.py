from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opsdispatch import BackendError, explain, typed_matmul, use_backend


@pytest.mark.parametrize(
    ("text", "backend"),
    [("", "a"), (" Reference ", "reference"), ("b:0 / ONLY", "b"), ("b:1,reference", "reference")],
)
def test_request_strings(install, plugin, choose, monkeypatch, text, backend):
    install(plugin("a", {"rank": 99}), plugin("b"))
    monkeypatch.setenv("OPSDISPATCH_BACKEND", text)
    assert choose().backend == choose(text).backend == backend


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("auto,cdua", "unknown backend 'cdua'.*reference"),
        ("reference/x", "unknown kernel 'x'.*torch"),
        ("reference:x", "neither auto nor"),
        ("reference:4", "has no device 4"),
    ],
)
def test_bad_request_raises(choose, text, message):
    with pytest.raises(BackendError, match=message):
        choose(text)


def test_argument_beats_scope_beats_variable(install, plugin, choose, monkeypatch):
    install(plugin("a"), plugin("b"), plugin("c"))
    monkeypatch.setenv("OPSDISPATCH_BACKEND", "c")
    with use_backend("b"), ThreadPoolExecutor(1) as other_thread:
        assert (choose("a").backend, choose().backend) == ("a", "b")
        assert other_thread.submit(choose).result().backend == "c"
    assert choose().backend == "c"


@pytest.mark.parametrize("compiled", [False, True])
def test_scope_governs_a_later_backward_pass(any_device, example, compiled):
    torch.compiler.reset()
    f = example(any_device, requires_grad=True)
    call = torch.compile(typed_matmul, fullgraph=True, backend="aot_eager", disable=not compiled)
    before = call(f.x, f.types, f.w)
    with use_backend("reference"):
        inside = call(f.x, f.types, f.w)
    after, native = call(f.x, f.types, f.w), any_device.type
    for out, backend in ((before, native), (inside, "reference"), (after, native)):
        assert [entry.backend for entry in explain(out.sum().backward)] == [backend] * 2


def test_forward_only_plugin_trains_with_auto_after_it(install, plugin, example):
    install(plugin("a"))
    f = example(requires_grad=True)
    report = explain(lambda: typed_matmul(f.x, f.types, f.w, backend="a,auto").sum().backward())
    assert [(entry.op, entry.backend) for entry in report] == [
        ("segment_matmul", "a"),
        ("segment_matmul", "a"),
        ("segment_outer", "reference"),
    ]
    assert "on cpu) -> a/only\n  reference/torch" in str(report)
    assert f.w.grad.tolist() == f.dw
