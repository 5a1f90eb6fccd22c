"""Shows that padding and replay leave a model's results as they are, or raises `Refusal`.

Gradients are compared on a tiny batch, padded to several times its size. That takes little memory,
and magnifies whatever the padding does. The outputs are then compared at the real size.
"""

import contextlib
import math
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from opsdispatch._compat.modes import matmul_precision
from opsdispatch.nn.fusion.dropout import keeping_all_edges
from opsdispatch.nn.replay.batch import Batch
from opsdispatch.nn.replay.capture import Capture, reach_of
from opsdispatch.nn.replay.cuda_graphs import Recorder
from opsdispatch.nn.replay.model_state import ModelState
from opsdispatch.nn.replay.padded import PaddedBatch, Pass, run_on
from opsdispatch.nn.replay.refusal import Refusal
from opsdispatch.nn.replay.watcher import Guarded, WithoutChance
from opsdispatch.plans import bounds

_TINY_NODES, _TINY_EDGES = 48, 128
_COMPARED_AT_ONCE = 2**18
# Of outputs and of gradients, by the bytes of the coarsest numbers. Rounding may flip a ReLU.
_TOLERANCES = {8: (1e-8, 1e-6), 4: (5e-4, 0.05), 2: (0.05, 0.3)}
# A forward pass of over so many seconds may be the GPU's work alone, which padding only adds to.
_LONG_PASS, _LEAST_GAIN = 2e-3, 0.9
_SLOW_TIMINGS = 3  # in a row, since another process may have had the GPU for a moment

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_CHANGES = "padding changes its {}: it mixes the rows of a type, or reads a size"


class Inconclusive(Exception):
    """The batch's own results are NaN, so another batch must decide."""


class _Trial(NamedTuple):
    structure: Any
    outs: list[Tensor]
    grads: list[Tensor | None]
    buffers: list[Tensor | None]
    """Those that it has changed."""


def checked_capture(
    model: ModelState, batch: Batch, sizes: list[int], recorder: Recorder
) -> Capture:
    """A capture with room for batches of such sizes."""
    with _refusing(model, batch):
        tiny, expected_of_tiny = _check_tiny(model, batch)
        expected = _trial(model, batch)
        with _undisturbed(model, batch):
            eager_time = recorder.seconds(lambda: run_on(model, batch.layout, _new_tensors(batch)))
        recorder.free_cache()  # the padded tensors are larger than any that it has held
        padded = PaddedBatch(batch.layout, sizes)
        _compare(_trial(model, batch, padded), expected)
        del expected
        # This finds a branch on a size. The spare rows are the other nodes', and not repeats.
        edges = batch.layout.edge_kinds()
        tensors = [(tiny if p in edges else batch).tensors[p] for p in range(len(batch.tensors))]
        _compare(_trial(model, tiny._replace(tensors=tensors), padded), expected_of_tiny)
        capture = _capture(model, batch, padded, recorder)

        def replay() -> None:
            padded.fill(batch)
            capture.replay(batch.counts)

        limit = max(_LONG_PASS, _LEAST_GAIN * eager_time)
        with _undisturbed(model, batch):
            is_slow = all(recorder.seconds(replay) > limit for _ in range(_SLOW_TIMINGS))
        recorder.free_cache()
        if is_slow:
            raise Refusal("its time is the GPU's own work, so a replay would be no faster")
    return capture


def check_tiny(model: ModelState, batch: Batch) -> None:
    """For a batch in which a type is empty for the first time, since models branch on that."""
    with _refusing(model, batch):
        _check_tiny(model, batch)


def _check_tiny(model: ModelState, batch: Batch) -> tuple[Batch, _Trial]:
    _require_separate_rows(model)
    model.require_plain_tensors()
    tiny = _folded(batch)
    expected = _trial(model, tiny, with_grads=True)
    pairs = tiny.counts[batch.layout.edge_kinds().start :]
    padded = PaddedBatch(batch.layout, [*[2 * count for count in tiny.counts], *pairs])
    _compare(_trial(model, tiny, padded, with_grads=True), expected)
    return tiny, expected._replace(grads=[])


def _require_separate_rows(model: ModelState) -> None:
    """These must not even be tried: some wait for other ranks, and HAN starts out almost even."""
    for name, each in model.named:
        where = f"its {name}" if name else "it"
        if isinstance(each, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise Refusal(f"{where} is a {type(each).__name__}, which belongs around graphed")
        if isinstance(each, _BATCH_NORMS) and (each.training or not each.track_running_stats):
            raise Refusal(f"{where} takes batch statistics over the rows of a type")
        if isinstance(each, pyg.HANConv):
            raise Refusal(f"{where} is a HANConv, which takes a mean over the rows of a type")


def _folded(batch: Batch) -> Batch:
    """The first few nodes and edges of each type. The edges' ends wrap around to those nodes."""
    edges = batch.layout.edge_kinds()
    counts = [
        min(count, _TINY_EDGES if kind in edges else _TINY_NODES)
        for kind, count in enumerate(batch.counts)
    ]
    slots = zip(batch.tensors, batch.layout.slots, strict=True)
    tensors = [
        x.detach()[: counts[slot.kind]].clone() if slot.row is not None else x for x, slot in slots
    ]
    for kind, ends in zip(edges, batch.layout.ends(), strict=True):
        first = tensors[kind][:, : counts[kind]]
        tensors[kind] = first % first.new_tensor([[counts[end]] for end in ends])
    return Batch(batch.layout, tensors, counts)


def _new_tensors(batch: Batch) -> list[Tensor]:
    slots = zip(batch.tensors, batch.layout.slots, strict=True)
    return [x.data.requires_grad_(slot.requires_grad) for x, slot in slots]


def _trial(
    model: ModelState, batch: Batch, padded: PaddedBatch | None = None, with_grads: bool = False
) -> _Trial:
    """One pass with nothing left to chance. Of a padded one, it keeps the batch's own rows."""
    layout = batch.layout
    if padded is not None:
        padded.fill(batch)
    kept = {"one of its arguments": batch.tensors, "a parameter": model.parameters()}
    mode = (WithoutChance if padded is None else Guarded)(layout.device, kept)
    with _undisturbed(model, batch) as saved, keeping_all_edges():
        with mode:
            run = (
                run_on(model, layout, _new_tensors(batch)) if padded is None else padded.run(model)
            )
        outs = run.outs if padded is None else _own_rows(padded, run.outs, batch)
        grads = _gradients(run, outs, mode) if with_grads else []
        buffers = [None if torch.equal(now, before) else now.clone() for now, before in saved]
    for place, (grad, slot) in enumerate(zip(grads, layout.slots, strict=False)):
        grads[place] = None if grad is None else grad[: batch.counts[slot.kind]]
    if padded is None and any(out.isnan().any() for out in outs):
        raise Inconclusive
    return _Trial(run.structure, [out.detach() for out in outs], grads, buffers)


def _own_rows(padded: PaddedBatch, outs: list[Tensor], batch: Batch) -> list[Tensor]:
    kinds = padded.kinds_of(outs)
    return [out[: batch.counts[kind]] for out, kind in zip(outs, kinds, strict=True)]


def _gradients(run: Pass, outs: list[Tensor], mode: WithoutChance) -> list[Tensor | None]:
    reached = sorted(set().union(*reach_of(run)))
    if not reached:
        return []
    outs = [out for out in outs if out.requires_grad]
    # These depend on an element's place alone, and take nothing from torch's generator.
    given = [torch.arange(x.numel(), device=x.device).sin().view(x.shape).to(x.dtype) for x in outs]
    with torch.autocast(mode.device.type, enabled=False), mode:
        found = torch.autograd.grad(
            outs, [run.leaves[p] for p in reached], given, allow_unused=True
        )
    if any(each is not None and each.layout != torch.strided for each in found):
        raise Refusal("one of its gradients is sparse")
    by_place = dict(zip(reached, found, strict=True))
    return [by_place.get(place) for place in range(len(run.leaves))]


def _capture(model: ModelState, batch: Batch, padded: PaddedBatch, recorder: Recorder) -> Capture:
    """The replay has NaN for padding, and the same seed as the run that warms up for it."""
    padded.fill(batch)
    recorder.free_cache()
    with _undisturbed(model, batch), recorder.aside():
        expected = [out.detach() for out in _own_rows(padded, padded.run(model).outs, batch)]
    with _undisturbed(model, batch):
        capture = Capture(model, padded, recorder)
        for each, slot in zip(padded.tensors, batch.layout.slots, strict=True):
            if each.is_floating_point():
                each[batch.counts[slot.kind] :] = math.nan
        capture.forward.replay()
        found = [out.detach() for out in _own_rows(padded, capture.forward.result.outs, batch)]
    if not _are_close(found, expected, _tolerances(expected)[0]):
        raise Refusal(
            "a replay on other padding changes its results: it mixes the rows of a type, or "
            "depends on what a capture cannot see"
        )
    return capture


def _compare(found: _Trial, expected: _Trial) -> None:
    of_outputs, of_gradients = _tolerances(expected.outs)
    if found.structure != expected.structure or not _are_close(
        found.outs, expected.outs, of_outputs
    ):
        raise Refusal(_CHANGES.format("results"))
    if not _are_close(found.grads, expected.grads, of_gradients, share_of_largest=0.01):
        raise Refusal(_CHANGES.format("gradients") + ", or is not finite on spare rows")
    if not _are_close(found.buffers, expected.buffers, of_outputs):
        raise Refusal(_CHANGES.format("buffers"))


def _tolerances(outs: Sequence[Tensor]) -> tuple[float, float]:
    size = min((out.itemsize for out in outs if out.is_floating_point()), default=4)
    is_cast = any(torch.is_autocast_enabled(out.device.type) for out in outs)
    is_coarse = size < 4 or (size == 4 and (is_cast or matmul_precision() == "tf32"))
    return _TOLERANCES[2 if is_coarse else size]


def _are_close(
    found: Sequence[Any], expected: Sequence[Any], tolerance: float, share_of_largest: float = 0
) -> bool:
    """By norms. A gradient that cancels out is judged against a share of the largest one."""
    forms = [[x if x is None else (x.shape, x.dtype) for x in side] for side in (found, expected)]
    if forms[0] != forms[1]:
        return False
    norms = [_norms(a, b) for a, b in zip(found, expected, strict=True) if a is not None]
    floor = share_of_largest * max((size for _, size in norms), default=0)
    return all(error <= tolerance * (size + floor) for error, size in norms)


def _norms(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """Of the difference and of what is expected. It goes by pieces, to take little memory."""
    pieces = zip(*[x.flatten().split(_COMPARED_AT_ONCE) for x in (found, expected)], strict=True)
    error, size = torch.stack([_own_norms(*each) for each in pieces]).norm(dim=0).tolist()
    return error, size


def _own_norms(found: Tensor, expected: Tensor) -> Tensor:
    """What is not finite must be so in both."""
    wide = torch.promote_types(expected.dtype, torch.float32)
    found, expected = found.to(wide), expected.to(wide)
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    error = (found - expected).masked_fill_(is_same, 0).norm()
    return torch.stack([error, expected.nan_to_num(0, 0, 0).norm()])


@contextlib.contextmanager
def _undisturbed(model: ModelState, batch: Batch) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Puts the buffers and the random state back afterwards. It gives each buffer and its copy."""
    device = batch.layout.device
    buffers = [(each.data, each.detach().clone()) for each in model.buffers()]
    python, others = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield buffers
    finally:
        for each, before in buffers:
            each.copy_(before)
        now = random.getstate(), pickle.dumps(numpy.random.get_state())
        if has_drawn := now != (python, pickle.dumps(others)):
            random.setstate(python)
            numpy.random.set_state(others)
    if has_drawn:
        raise Refusal("it draws random numbers on the host")
    bounds.report_now(device)


@contextlib.contextmanager
def _refusing(model: ModelState, batch: Batch) -> Iterator[None]:
    """Sets the modes for trial runs, and takes any error in them for a reason to run eagerly."""
    device, has_grad = batch.layout.device, torch.is_grad_enabled()
    bounds.report_now(device)  # an earlier call's error belongs to the caller
    # A capture must cast the weights itself, or it would read the casts of an earlier step.
    is_cast = torch.is_autocast_enabled(device.type)
    casts = torch.autocast(device.type, enabled=is_cast, cache_enabled=False)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad), casts:
            yield
    except (Refusal, Inconclusive):
        raise
    except Exception as error:
        message = str(error).partition("\n")[0]
        raise Refusal(f"a trial run failed with {type(error).__name__}: {message}") from None
