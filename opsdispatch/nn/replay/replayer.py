"""Decides at each call whether to learn from the batch, to capture the model, or to replay it."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from opsdispatch._compat import layers, modes
from opsdispatch.core import settings
from opsdispatch.dispatch import layer_log, requested_backend
from opsdispatch.nn.replay import cuda_graphs, self_check
from opsdispatch.nn.replay.batch import Batch, read_batch, unflatten
from opsdispatch.nn.replay.capacity import LEARNING_BATCHES, Capacity, sizes_of
from opsdispatch.nn.replay.capture import Capture
from opsdispatch.nn.replay.model_state import ModelState
from opsdispatch.nn.replay.refusal import Refusal
from opsdispatch.nn.replay.step import Step
from opsdispatch.plans import bounds
from opsdispatch.plans.checks import is_capturing

EAGER: Any = object()
"""What `Replayer.replay` gives for a call that the model itself must take."""

MOST_CAPTURES = 8
_MOST_SITUATIONS = 64
_PAYBACK_CALLS = 256  # about so many replays repay a capture


@dataclass
class Stats:
    """How many calls were replayed, how many ran eagerly, and how many captures were made."""

    replayed: int = 0
    eager: int = 0
    captures: int = 0


@dataclass
class _Situation:
    """The calls that one capture can serve."""

    capacity: Capacity = field(default_factory=Capacity)
    capture: Capture | None = None
    refusal: str = ""
    wait: int = LEARNING_BATCHES
    """So many more batches run eagerly before it is captured."""
    patience: int = 1
    """The next wait. It doubles while captures are lost before they have paid."""
    last_call: int = 0
    replays: int = 0
    tried_empty: set[int] = field(default_factory=set)
    """The kinds that have been empty in a self-check."""

    def start_over(self) -> None:
        self.patience = 1 if self.replays >= _PAYBACK_CALLS else self.patience
        self.capture, self.replays, self.wait = None, 0, self.patience - 1
        self.patience *= 2


class Replayer:
    def __init__(self) -> None:
        self._model: ModelState | None = None
        self._situations: dict[Hashable, _Situation] = {}
        self._recorders: dict[torch.device, cuda_graphs.Recorder] = {}
        self._last_step: Callable[[], Step | None] = _no_step
        self._calls = 0

    def replay(self, module: Module, args: Sequence[Any], kwargs: Any, stats: Stats) -> Any:
        """The model's result, or `EAGER`. It raises `Refusal` with a reason worth telling."""
        if modes.needs_operators() or modes.is_watched() or modes.may_be_recomputed():
            return EAGER
        batch = read_batch(args, kwargs)
        if batch.layout.device.type != cuda_graphs.Recorder.device_type:
            if self._model is not None:
                self._current(module)  # a model that has left the GPU frees its memory there
            return EAGER
        if layer_log.is_heard() or is_capturing(batch.tensors[0]):
            return EAGER
        if not (layers.CAN_REPLAY and modes.CAN_WATCH):
            raise Refusal("this release of torch or PyG hides too much; see `opsdispatch info`")
        # A refused model may change at every call, and need not pay for a snapshot each time.
        known = self._model or self._current(module)
        situation = self._situation(known, batch)
        if not situation.refusal and (model := self._current(module)) is not known:
            situation = self._situation(model, batch)
        if situation.refusal:
            raise Refusal(situation.refusal)
        model.require_no_hooks()
        if (step := self._last_step()) is not None and step.awaits_backward:
            return EAGER
        try:
            capture = self._filled_capture(model, batch, situation, stats)
        except Refusal as refusal:
            situation.capture, situation.refusal = None, str(refusal)
            raise
        except self_check.Inconclusive:
            situation.start_over()
            return EAGER
        if capture is None:
            return EAGER
        self._end_last_step()
        situation.replays += 1
        outs = capture.replay(batch.counts)
        if any(capture.reaches):
            step = Step(capture, batch.counts)
            outs, self._last_step = step.attach(outs, batch), weakref.ref(step)
        return unflatten(capture.structure, iter(outs))

    def _current(self, module: Module) -> ModelState:
        model = self._model
        if model is None or model.module is not module or not model.is_current():
            self._model = model = ModelState(module)
            for each in self._situations.values():
                if each.capture is not None:
                    each.start_over()
        return model

    def _situation(self, model: ModelState, batch: Batch) -> _Situation:
        kind = batch.layout.device.type
        cast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        of_torch = torch.is_grad_enabled(), cast, torch.are_deterministic_algorithms_enabled()
        ours = settings.current(), requested_backend(None), modes.ddp_expects_every_parameter()
        key = batch.layout, model.switches(), of_torch, ours
        if (situation := self._situations.get(key)) is None:
            if len(self._situations) >= _MOST_SITUATIONS:
                idle = (key for key, each in self._situations.items() if each.capture is None)
                del self._situations[min(idle, key=lambda key: self._situations[key].last_call)]
            situation = self._situations[key] = _Situation()
        situation.last_call = self._calls = self._calls + 1
        return situation

    def _filled_capture(
        self, model: ModelState, batch: Batch, situation: _Situation, stats: Stats
    ) -> Capture | None:
        """A capture whose buffers now hold the batch, or None."""
        empty = {kind for kind, count in enumerate(batch.counts) if not count}
        if (capture := situation.capture) is None:
            if batch.bad_edge():  # the model is not known yet to take it for one
                return None
            situation.capacity.add(sizes_of(batch))
            situation.wait -= 1
            if situation.wait >= 0 or not self._make_room():
                return None
            capture = situation.capture = self._new_capture(model, batch, situation)
            situation.tried_empty = empty
            stats.captures += 1

        capture.recorder.await_last_call()
        self._end_last_step()
        sizes = capture.padded.fill(batch)
        bounds.begin_call()
        if sizes is None:
            self._note_misfit(batch, situation)
            return None
        situation.capacity.add(sizes)
        if not empty <= situation.tried_empty:
            self_check.check_tiny(model, batch)
            situation.tried_empty |= empty
        return capture

    def _note_misfit(self, batch: Batch, situation: _Situation) -> None:
        if fault := batch.bad_edge():
            if settings.bounds_mode() != "warn":
                raise ValueError(f"graphed: {fault}")
            return
        situation.capacity.add(sizes_of(batch))
        if situation.capacity.must_grow():
            situation.start_over()

    def _new_capture(self, model: ModelState, batch: Batch, situation: _Situation) -> Capture:
        device = batch.layout.device
        if device not in self._recorders:
            self._recorders[device] = cuda_graphs.Recorder(device)
        recorder = self._recorders[device]
        recorder.await_last_call()
        self._end_last_step()
        return self_check.checked_capture(model, batch, situation.capacity.bounds(), recorder)

    def _make_room(self) -> bool:
        """Only a capture that has long been idle gives way, or they would drive each other out."""
        captured = [each for each in self._situations.values() if each.capture is not None]
        if len(captured) < MOST_CAPTURES:
            return True
        oldest = min(captured, key=lambda each: each.last_call)
        if is_idle := self._calls - oldest.last_call >= _PAYBACK_CALLS:
            oldest.start_over()
        return is_idle

    def _end_last_step(self) -> None:
        if (step := self._last_step()) is not None:
            step.end()
        self._last_step = _no_step


def _no_step() -> None:
    """Stands for a dead reference."""
