"""Ties a replay's outputs into the caller's autograd graph.

Each output gets two nodes. The upper one notes its gradient. The lower one is linked to only what
that output reaches, and hands those their gradients. Autograd runs younger nodes first, so one
backward pass of the capture serves all outputs of a loss. In another order several add up.
"""

from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.autograd import Function
from opsdispatch._compat.modes import backward_pass_id, is_plain, keeps_autograd_graph
from opsdispatch._compat.tensors import versions
from opsdispatch.core.prepared import picker
from opsdispatch.nn.replay.batch import Batch
from opsdispatch.nn.replay.capture import Capture


class Step:
    """One replayed forward pass. Only its outputs' nodes keep it alive."""

    def __init__(self, capture: Capture, counts: list[int]) -> None:
        self._capture: Capture | None = capture
        self._counts, self._versions = counts, versions(capture.model.tensors)
        self._noted: dict[int, Tensor] = {}
        self._found: dict[int, Tensor] = {}
        self._pass_id: int | None = None
        self.awaits_backward = True

    def attach(self, outs: list[Tensor], batch: Batch) -> list[Tensor]:
        assert self._capture is not None
        leaves, reaches = [*batch.tensors, *self._capture.model.tensors], self._capture.reaches
        for place, reach in enumerate(reaches):
            if reach:
                outs[place] = _Lower.apply(self, reach, [outs[place]], *picker(reach)(leaves))
        return [_Upper.apply(self, p, out) if reaches[p] else out for p, out in enumerate(outs)]

    def end(self) -> None:
        """Another replay is about to overwrite what the backward pass would read."""
        self._capture = None

    def note(self, output: int, grad: Tensor) -> None:
        if (pass_id := backward_pass_id()) != self._pass_id:  # the last may have been cut short
            self._pass_id, self._noted, self._found = pass_id, {}, {}
        self._noted[output] = grad.to_dense().resolve_conj().resolve_neg()

    def gradients(self, reach: list[int]) -> list[Tensor | None]:
        if self._noted:
            noted, self._noted = self._noted, {}
            found = self._usable_capture(noted).backward(noted, self._counts)
            for place in found.keys() & self._found.keys():
                found[place] = found[place] + self._found[place]
            self._found |= found
        self.awaits_backward = self.awaits_backward and keeps_autograd_graph()
        return [self._found.pop(place, None) for place in reach]

    def _usable_capture(self, grads: dict[int, Tensor]) -> Capture:
        if (capture := self._capture) is None:
            raise RuntimeError(
                "graphed: a later call has overwritten what this backward pass needs; give the "
                "first backward pass retain_graph=True"
            )
        if torch.is_grad_enabled() or not all(map(is_plain, grads.values())):
            raise RuntimeError(
                "graphed: a replay has no second or batched derivatives; call its .module for them"
            )
        tensors, first = capture.model.tensors, len(capture.padded.tensors)
        if (now := versions(tensors)) != self._versions:
            reached = {place - first for output in grads for place in capture.reaches[output]}
            if any(now[place] != self._versions[place] for place in reached if place >= 0):
                raise RuntimeError(
                    "graphed: a parameter was modified by an inplace operation, such as an "
                    "optimizer's step, between the forward and the backward pass"
                )
        return capture


class _Lower(Function):
    @staticmethod
    def forward(
        ctx: Any, step: Step, reach: list[int], out: list[Tensor], *leaves: Tensor
    ) -> Tensor:
        """`out` is in a list, or autograd would take it for an input."""
        ctx.set_materialize_grads(False)
        ctx.step, ctx.reach = step, reach
        return out[0]

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Any:
        return None, None, None, *ctx.step.gradients(ctx.reach)


class _Upper(Function):
    @staticmethod
    def forward(ctx: Any, step: Step, output: int, out: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.step, ctx.output = step, output
        return out.detach()  # not a view, which could not be written to

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is not None:
            ctx.step.note(ctx.output, grad)
        return None, None, grad  # which keeps the lower node on this device's thread
