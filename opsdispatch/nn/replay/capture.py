"""A model's forward pass as one graph, and a backward pass for each set of outputs in a loss.

The autograd graph of the captured pass is kept. What it has saved lies where each replay writes, so
a backward pass may go through it at any time, captured or not.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.tensors import views_like
from opsdispatch.nn.replay.cuda_graphs import Recorder, Recording
from opsdispatch.nn.replay.model_state import ModelState
from opsdispatch.nn.replay.padded import PaddedBatch, Pass
from opsdispatch.nn.replay.refusal import Refusal
from opsdispatch.ops.padding import cut_rows, pad_with_zeros

_MOST_BACKWARD_PASSES = 4


def reach_of(run: Pass) -> list[list[int]]:
    """For each output, the places of the leaves that a backward pass from it would reach."""
    places = {id(each): place for place, each in enumerate(run.leaves)}
    reaches = []
    for out in run.outs:
        leaves, seen, pending = [out] * (out.requires_grad and out.is_leaf), set(), [out.grad_fn]
        while pending:
            node: Any = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                pending += [each for each, _ in node.next_functions]
                leaves += [node.variable] if hasattr(node, "variable") else []
        if any(id(each) not in places for each in leaves):
            raise Refusal("it trains a tensor that is neither an argument nor one of its own")
        reaches.append(sorted({places[id(each)] for each in leaves}))
    return reaches


class Capture:
    def __init__(self, model: ModelState, padded: PaddedBatch, recorder: Recorder) -> None:
        self.model, self.padded, self.recorder = model, padded, recorder
        self.forward = recorder.record(lambda: padded.run(model))
        run: Pass = self.forward.result
        self.structure, self.kinds, self.reaches = (
            run.structure,
            padded.kinds_of(run.outs),
            reach_of(run),
        )
        self._backward_passes: dict[tuple[int, ...], _Backward] = {}
        self._uncaptured: list[_Backward] = []

    def replay(self, counts: Sequence[int]) -> list[Tensor]:
        """The outputs for what the buffers hold, as new tensors."""
        while self._uncaptured:  # here, and not on autograd's thread
            self._uncaptured.pop().record()
        self.forward.replay()
        return cut_rows(self.forward.result.outs, [counts[kind] for kind in self.kinds])

    def backward(self, grads: dict[int, Tensor], counts: Sequence[int]) -> dict[int, Tensor]:
        """The leaves' gradients, given some outputs'. Both go by their places."""
        used = tuple(sorted(grads))
        if (backward := self._backward_passes.get(used)) is None:
            reached = sorted({place for output in used for place in self.reaches[output]})
            backward = _Backward(self.forward, self.padded, self.recorder, used, reached)
            if len(self._backward_passes) < _MOST_BACKWARD_PASSES:
                self._backward_passes[used] = backward
                self._uncaptured.append(backward)
        return backward.run([grads[output] for output in used], counts)


class _Backward:
    """Its first run is not captured, and warms up for the capture."""

    def __init__(
        self,
        forward: Recording,
        padded: PaddedBatch,
        recorder: Recorder,
        used: Sequence[int],
        reached: Sequence[int],
    ) -> None:
        self._forward, self._layout, self._recorder = forward, padded.layout, recorder
        self._used, self._reached = used, reached
        outs = forward.result.outs
        self._given = [outs[output].new_empty(outs[output].shape) for output in used]
        self._recording: Recording | None = None

    def record(self) -> None:
        with contextlib.suppress(RuntimeError), torch.inference_mode(False):  # it stays uncaptured
            self._recording = self._recorder.record(self._gradients)

    def _gradients(self) -> tuple[dict[int, Tensor], list[tuple[list[int], Tensor]]]:
        """Those of the batch's tensors, and the model's as one vector for each dtype."""
        run: Pass = self._forward.result
        outs, leaves = [run.outs[p] for p in self._used], [run.leaves[p] for p in self._reached]
        with torch.autocast(self._layout.device.type, enabled=False):
            found = torch.autograd.grad(
                outs, leaves, self._given, retain_graph=True, allow_unused=True
            )
            inputs, by_dtype = {}, dict[torch.dtype, dict[int, Tensor]]()
            for place, grad in zip(self._reached, found, strict=True):
                if grad is not None and place < len(self._layout.slots):
                    inputs[place] = grad.contiguous()
                elif grad is not None:
                    by_dtype.setdefault(grad.dtype, {})[place] = grad.flatten()
            return inputs, [(list(own), torch.cat(list(own.values()))) for own in by_dtype.values()]

    def run(self, grads: list[Tensor], counts: Sequence[int]) -> dict[int, Tensor]:
        pad_with_zeros(self._given, grads)
        if self._recording is None:
            with self._recorder.aside():
                inputs, vectors = self._gradients()
        else:
            self._recording.replay()
            inputs, vectors = self._recording.result
        rows = [counts[self._layout.slots[place].kind] for place in inputs]
        found = dict(zip(inputs, cut_rows(list(inputs.values()), rows), strict=True))
        leaves = self._forward.result.leaves
        for places, vector in vectors:
            views = views_like(vector.clone(), [leaves[place] for place in places])
            found.update(zip(places, views, strict=True))
        return found
