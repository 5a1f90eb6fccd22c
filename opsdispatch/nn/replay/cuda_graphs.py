"""All that `graphed` asks of CUDA: a stream to capture on, the graphs, and a clock."""

import contextlib
import functools
import gc
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opsdispatch._compat.tensors import stop_allocating_to_pool

_TIMINGS = 3


class Recording:
    """A function's work on the device. Each replay refills the tensors of its result."""

    def __init__(self, graph: torch.cuda.CUDAGraph, result: Any) -> None:
        self.graph, self.result = graph, result

    def replay(self) -> None:
        self.graph.replay()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all models, since torch keeps memory for each stream that it has seen."""
    return torch.cuda.Stream(device)


class Recorder:
    """Its graphs share a memory pool, so a replay may overwrite what any other has left."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _side_stream(device)
        self._living: weakref.WeakSet[Recording] = weakref.WeakSet()
        self._last_stream = torch.cuda.current_stream(device)

    def await_last_call(self) -> None:
        """That may have been on another stream, and be using the buffers still."""
        if (stream := torch.cuda.current_stream(self._device)) != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Work on the stream that captures, in order with that on the current one."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def free_cache(self) -> None:
        """Cached memory serves only the stream that freed it, and never a graph's pool."""
        torch.cuda.empty_cache()

    def record(self, function: Callable[[], Any]) -> Recording:
        graph, others = torch.cuda.CUDAGraph(), list(self._living)
        pool = others[0].graph.pool() if others else torch.cuda.graph_pool_handle()
        self.free_cache()  # which cannot be done during the capture
        with _without_collection(), self.aside():
            # A loader's threads may go on using the GPU.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                recording = Recording(graph, function())
            finally:
                self._end(graph, pool)
        self._living.add(recording)
        return recording

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # After a broken capture, torch's allocator and generator both take it to be going on.
            with contextlib.suppress(RuntimeError):
                stop_allocating_to_pool(self._device.index, pool)
            sound = torch.cuda.CUDAGraph()
            sound.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            sound.capture_end()
            raise

    def seconds(self, function: Callable[[], Any]) -> float:
        times = []
        for _ in range(_TIMINGS):
            torch.cuda.current_stream(self._device).synchronize()
            start = time.perf_counter()
            function()
            torch.cuda.current_stream(self._device).synchronize()
            times.append(time.perf_counter() - start)
        return min(times)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying another graph would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
