"""Threads, forks and DataLoader workers."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from opsdispatch import segment_sum, typed_matmul

THREADS = 8


def test_first_calls_come_from_many_threads_at_once(device, example, fresh_registry):
    barrier = threading.Barrier(THREADS)

    def work(number):
        stream = torch.cuda.Stream() if device.type == "cuda" and number % 2 else None
        barrier.wait(60)
        with torch.cuda.stream(stream):
            for _ in range(20):
                f = example(device, requires_grad=True)
                out = typed_matmul(f.x * number, f.types, f.w)
                dx, dw = torch.autograd.grad(out.sum(), (f.x, f.w))
                for found, expected in (out, f.out), (dx, f.dx), (dw, f.dw):
                    assert found.tolist() == (torch.tensor(expected) * number).tolist()
                sums = segment_sum(f.x.detach() * number, f.ptr)
                assert sums[:, 0].tolist() == [number, 0, 8 * number]

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(1, THREADS + 1)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_forked_while_a_thread_holds_our_locks(run_python):
    finished = run_python("""
        import os, signal, threading
        import torch, opsdispatch
        from opsdispatch.dispatch import registry
        from opsdispatch.plans import bounds

        held, forked = threading.Event(), threading.Event()

        def hold():
            with registry._lock, bounds._lock:
                held.set()
                forked.wait()

        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            signal.alarm(60)  # ends a deadlock
            with bounds._lock:
                pass
            out = opsdispatch.typed_matmul(torch.ones(1, 2), [0], torch.ones(1, 2, 1))
            print(out.tolist(), flush=True)
            os._exit(0)
        forked.set()
        os.wait()
    """)
    assert finished.stdout.strip() == "[[2.0]]"


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_loader_workers_beside_a_parent_that_trains(any_device):
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    finished = subprocess.run(
        [sys.executable, Path(__file__).with_name("loading.py"), str(any_device)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.split() == ["fork", any_device.type, "spawn", any_device.type]
    assert "Traceback" not in finished.stderr
