"""A program's kernels are compiled side by side. The driver is a mock, and no kernel runs."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import opsdispatch as od
from opsdispatch.backends import cuda
from opsdispatch.backends.cuda.ops import attention, plans, transpose
from opsdispatch.backends.cuda.ops.attention_shapes import Pass, choose
from opsdispatch.backends.cuda.runtime import compiler, gpu, launches, nvrtc_call, workers
from opsdispatch.plugin import Device, Problem, Unavailable, hookimpl

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the test tools include NVRTC there"
)

QUICK = [(transpose.variant(torch.float32, 64), f"sm_{each}") for each in (75, 80, 90)]


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSDISPATCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_compiled_ahead", {})
    monkeypatch.setattr(os, "cpu_count", lambda: 2)


@pytest.fixture
def processes(monkeypatch):
    """Those that are started, each with the number of earlier ones that had not been awaited."""
    started = []

    class Process(subprocess.Popen):
        def __init__(self, *args, **options):
            self.beside = sum(each.returncode is None for each in started)
            super().__init__(*args, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Process)
    return started


def test_processes_give_the_same_code_and_fill_the_cache(processes, monkeypatch):
    compiler.compile_ahead(QUICK)
    assert [each.beside for each in processes] == [0, 1, 1]
    assert all(compiler.is_compiled(*each) for each in QUICK)
    job = compiler._job(*QUICK[1])
    assert compiler.compile_variant(*QUICK[1]) == compiler._run_nvrtc(*job[1:])


def test_code_is_not_lost_with_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *_: pytest.fail("compiled again"))
    with pytest.warns(RuntimeWarning, match="cannot be kept"):
        compiler.compile_ahead(QUICK[:2])
    assert compiler.compile_variant(*QUICK[0]).startswith(b"\x7fELF")


def test_a_failure_spares_the_others_and_is_raised_for_its_own_variant():
    compiler.compile_ahead([(plans.VARIANT, "sm_1"), QUICK[0]])
    assert compiler.is_compiled(*QUICK[0])
    with pytest.raises(Unavailable, match=r"plans\.cu.*gpu-architecture"):
        compiler.compile_variant(plans.VARIANT, "sm_1")


@pytest.mark.parametrize("obstacle", ["no interpreter", "frozen", "another NVRTC"])
def test_without_usable_processes_the_caller_compiles(obstacle, monkeypatch, tmp_path):
    if obstacle == "no interpreter":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    elif obstacle == "frozen":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    else:
        nvrtc = SimpleNamespace(nvrtcVersion=lambda: (0, 11, 0))
        monkeypatch.setattr(workers, "toolchain", lambda: SimpleNamespace(nvrtc=nvrtc))
    compiler.compile_ahead(QUICK[:2])
    assert not compiler.is_compiled(*QUICK[0])
    assert compiler.compile_variant(*QUICK[0]).startswith(b"\x7fELF")


def test_ctrl_c_ends_the_processes(processes, tmp_path, monkeypatch):
    os.mkfifo(ready := tmp_path / "ready")
    script = tmp_path / "endless.py"
    script.write_text(f"import time\nopen({str(ready)!r}, 'w').close()\ntime.sleep(600)")
    monkeypatch.setattr(nvrtc_call, "__file__", str(script))
    main = threading.get_ident()

    def interrupt():
        ready.read_bytes()
        while len(processes) < 2:
            os.sched_yield()
        signal.pthread_kill(main, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt, daemon=True).start()
            compiler.compile_ahead(QUICK)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert [each.returncode for each in processes] == [-signal.SIGKILL] * 2


@pytest.fixture
def card(mock_driver, install, monkeypatch):
    """The products on host tensors, with a compiler that only writes down what it is given."""
    card = SimpleNamespace(together=[], alone=[], broken=None, batches=[])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 0))
    monkeypatch.setattr(gpu, "Chip", lambda real=gpu.Chip, **_: real(108, 163 * 1024))
    monkeypatch.setattr(
        launches, "launcher", lambda: lambda _, batch, *__: card.batches.append(batch)
    )

    def compiles(source, text_or_flags):
        return not (source == card.broken and "kSplit" in str(text_or_flags))

    def compile_all(jobs):
        card.together.append(sorted(source for source, *_ in jobs))
        if card.broken == "all":
            raise KeyboardInterrupt
        yield from (b"code" if compiles(source, flags) else None for source, _, flags in jobs)

    def run_nvrtc(source, flags, assertions):
        card.alone.append(source)
        if not compiles(source, flags):
            raise Unavailable("it does not compile")
        return b"code"

    monkeypatch.setattr(workers, "compile_all", compile_all)
    monkeypatch.setattr(compiler, "_run_nvrtc", run_nvrtc)
    (backend,) = cuda.opsdispatch_backends()
    backend = replace(
        backend,
        kernels=[
            each for each in backend.kernels if each.op in ("segment_matmul", "segment_outer")
        ],
        probe=lambda: [Device(name="card", features=["sm70", "sm80"])],
        device_types=None,
    )

    def start_afresh():
        gpu.open_gpu.cache_clear()
        hook = hookimpl(lambda: backend)
        install(("cuda", lambda: type("Plugin", (), {"opsdispatch_backends": hook})))

    card.start_afresh = start_afresh
    start_afresh()
    yield card
    gpu.open_gpu.cache_clear()
    handles = [int.from_bytes(batch[:8], "little") for batch in card.batches]
    assert handles and all(handles), "a kernel of the trial was launched"


PRODUCT, OUTER = "matmul/segment_matmul.cu", "matmul/segment_outer.cu"


def backward_pass():
    x, w = torch.zeros(50, 16, requires_grad=True), torch.zeros(2, 16, 16, requires_grad=True)
    out = od.segment_matmul(x, od.Segments.from_sizes([20, 30]), w)
    return {step.op: step for step in od.explain(lambda: out.backward(torch.ones_like(out)))}


def test_both_gradients_are_compiled_together_and_only_once(card):
    for _ in range(2):
        assert {step.kernel for step in backward_pass().values()} == {"tensorop"}
        assert (card.together, card.alone) == ([[PRODUCT, OUTER]], [PRODUCT])
        card.start_afresh()


def test_a_failed_build_is_one_more_reason_for_rejection(card):
    card.broken = OUTER
    with pytest.warns(RuntimeWarning, match="cuda/tensorop could not be built"):
        steps = backward_pass()
    assert (steps["segment_matmul"].kernel, steps["segment_outer"].kernel) == ("tensorop", "simt")
    (reason,) = steps["segment_outer"].rejected["cuda/tensorop"]
    assert "could not be built" in reason and "it does not compile" in reason


def test_an_interrupted_call_leaves_no_unfinished_choice(card):
    card.broken = "all"
    with pytest.raises(KeyboardInterrupt):
        backward_pass()
    card.broken = None
    assert {step.kernel for step in backward_pass().values()} == {"tensorop"}
    assert card.together == [[PRODUCT, OUTER]] * 2


def test_attention_asks_for_one_variant_by_one_name():
    sizes = {"heads": 4, "k": 32, "n": 32, "flags": frozenset(["dot"])}
    posed = Problem(op="", device=torch.device("cuda"), dtype=torch.float32, **sizes)
    shape = choose(posed, Pass.FORWARD, is_aligned=True)
    assert len({attention.variant(posed, Pass.FORWARD, shape) for _ in range(2)}) == 1
