"""The gated delta scan's derivatives: batched products within chunks, and passes across them.

Take a chunk that starts from the state `S`, with the tokens as rows. Token `j` writes its *error*
`z[j]` under the key `beta[j] * k[j]`, so whoever reads the state with the rows `x` gets

    read(x) = since_start * (x @ S) + (weights * (x @ k.T)) @ z

where `weights[i, j]` is `beta[j]` times the decay from token `j` to token `i`. The output is
`scale * read(q)`. The errors are `z = v - read(k)`, without the diagonal: a triangular system.
Without `beta` they are `v`. The state after the chunk is what its last token would read.

No decay is a quotient of two others, and no gradient of one is a difference of running sums, so a
`g` of any size is safe. All of this is differentiable, which gives the higher derivatives.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opsdispatch._compat import modes
from opsdispatch.core.operator import Args, Needs, Operator
from opsdispatch.core.settings import bounds_mode
from opsdispatch.ops.delta.chunk_states import chunk_states
from opsdispatch.ops.delta.chunks import Chunks
from opsdispatch.ops.delta.fused import fused_gradients
from opsdispatch.plugin import sum_dtype

ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor? initial, Tensor ptr, "
    "float? scale, str backend"
)


def leftover_value() -> float:
    return 0.0 if bounds_mode() == "warn" else math.nan


def actual_scale(scale: float | None, k: Tensor) -> float:
    return float(k.shape[2] ** -0.5) if scale is None else scale


def operand_dtype(v: Tensor) -> torch.dtype:
    """float16 cannot hold every state, and most processors multiply float32 the fastest."""
    return v.dtype if v.dtype == torch.bfloat16 and not v.is_cpu else sum_dtype(v.dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Uses up `total`, which saves a copy, unless something is following the calls."""
    if not torch.is_grad_enabled() and modes.is_plain_eager(total, left, right):
        return total.baddbmm_(left, right)
    return torch.baddbmm(total, left, right)


def _sums_between(x: Tensor) -> Tensor:
    """`[i, j]` is the sum of `x` after `j` up to `i`."""
    return x[:, :, None].expand(*x.shape, x.shape[1]).tril(-1).cumsum(1)


def _unit_lower_inverse(lower: Tensor) -> Tensor:
    """Of `I + lower.tril(-1)`."""
    wide = lower.to(sum_dtype(lower.dtype))
    identity = torch.eye(wide.shape[1], dtype=wide.dtype, device=wide.device)
    inverse: Tensor = torch.linalg.solve_triangular(wide, identity, upper=False, unitriangular=True)
    return inverse.to(lower.dtype)


class _Chunked:
    """The scan in chunked form, as far as the state before each chunk and the errors."""

    def __init__(self, args: Args) -> None:
        q, k, v, g, beta, initial, ptr, scale, self._backend = args
        self.chunks = chunks = Chunks(ptr, v.shape[0], v.shape[1], max(k.shape[2], v.shape[2]))
        self.dtype = dtype = operand_dtype(v)
        self._ptr: Tensor = ptr
        self._is_bad = ptr[-1] != v.shape[0]
        padding = g.new_zeros(()).masked_fill(self._is_bad, leftover_value())
        self.scales = torch.where(chunks.is_token, actual_scale(scale, k), padding)[..., None]

        self.q, self.k, values = (self.cut(each) for each in (q, k, v))
        logs = chunks.cut_with_zeros(g)
        rates = chunks.is_token if beta is None else chunks.cut_with_zeros(beta)
        self.rates = rates.to(dtype)[:, None]
        since_start = logs.cumsum(1).exp()
        self.decay = since_start[:, -1]
        self.since_start = since_start.to(dtype)[..., None]
        self.between = _sums_between(logs).exp().to(dtype).tril()
        self.weights = self.between * self.rates
        self.until_end = self.weights[:, -1:].mT
        self.writes = self.k * self.until_end

        self.solver = None
        if beta is None:
            self.reads = torch.zeros_like(self.k)
        else:
            self.overlaps = self.k.bmm(self.k.mT)
            self.solver = _unit_lower_inverse(self.overlaps * self.weights)
            self.recaller = self.solver * -self.since_start.mT
            self.reads, values = self.recaller.bmm(self.k), self.solver.bmm(values)
        self.states, self.errors, _ = self.carry(values, None, initial, False)

    @property
    def _is_empty(self) -> Tensor:
        return (self._ptr[1:] == self._ptr[:-1])[:, None, None, None]

    def cut(self, x: Tensor) -> Tensor:
        return self.chunks.cut(x).to(self.dtype)

    def carry(
        self, values: Tensor, extra: Tensor | None, first: Tensor | None, reverse: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`chunk_states` from the state `first`, or in reverse its transpose."""
        reads, writes = (self.writes, self.reads) if reverse else (self.reads, self.writes)
        operands = (
            None if each is None else self.chunks.by_head(each)
            for each in (reads, writes, values, self.decay, extra)
        )
        first = None if first is None else first.masked_fill(self._is_empty, 0)
        states, updates, last = chunk_states(
            *operands, first, self.chunks.ptr, reverse, self._backend
        )
        return self.chunks.as_batch(states), self.chunks.as_batch(updates), last

    def at_the_far_end(self, last: Tensor, first: Tensor | None) -> Tensor:
        """The `last` of a pass, put right for empty sequences and a bad `ptr`."""
        last = torch.where(self._is_empty, 0 if first is None else first, last)
        return last.masked_fill(self._is_bad, leftover_value())


class _Gradients:
    """Sums what each use of the state adds to the gradients of `g` and `beta`."""

    def __init__(self, scan: _Chunked, d_after: Tensor, wide: torch.dtype) -> None:
        """Starts with the state after each chunk, whose gradient is `d_after`."""
        self._scan, self._wide = scan, wide
        self._d_writes = scan.errors.bmm(d_after.mT)
        self._by_last = self._dot(self._d_writes, scan.k) * scan.between[:, -1]
        before, after = (each.reshape(each.shape[0], 1, -1) for each in (scan.states, d_after))
        self._by_chunk = torch.bmm(before, after.mT).view(-1) * scan.decay
        self._by_start: Tensor | None = None
        self._by_pair: Tensor | None = None

    def _dot(self, left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(-1, dtype=self._wide)

    def add_read(
        self, x: Tensor, scores: Tensor, grad: Tensor, decayed: Tensor, between: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of `x` and of `scores`, which is `x @ k.T`.

        `grad` is that of `read(x)`, and `decayed` is `since_start * grad`.
        """
        scan, start, pair = self._scan, self._by_start, self._by_pair
        d_x = decayed.bmm(scan.states.mT)
        self._by_start = self._dot(d_x, x) if start is None else start + self._dot(d_x, x)
        d_scores = grad.bmm(scan.errors.mT) * between
        self._by_pair = d_scores * scores if pair is None else pair.addcmul(d_scores, scores)
        d_scores = d_scores * scan.rates
        return _add_product(d_x, d_scores, scan.k), d_scores

    def plus_writes(self, d_k: Tensor | None) -> Tensor:
        """Adds what `k` does to the state after the chunk."""
        d_writes, until_end = self._d_writes, self._scan.until_end
        return d_writes * until_end if d_k is None else d_k.addcmul(d_writes, until_end)

    def g_and_beta(self) -> tuple[Tensor, Tensor]:
        """`g[t]` is in the decay of each pair `j < t <= i`, where `j` may be the chunk's start."""
        by_pair, rates = self._by_pair, self._scan.rates
        assert by_pair is not None and self._by_start is not None
        is_before = by_pair.new_ones(by_pair.shape[1:]).triu(1)
        d_g = ((by_pair * rates) @ is_before).tril().sum(1, dtype=self._wide)
        d_g = d_g + self._by_start.flip(1).cumsum(1).flip(1) + self._by_chunk[:, None]
        d_g = d_g + pad((self._by_last * rates[:, 0]).cumsum(1)[:, :-1], (1, 0))
        return d_g, by_pair.sum(1, dtype=self._wide) + self._by_last


def _gradients(args: Args, needs_grad: Needs, d_out: Any, d_final: Any) -> Args:
    scan = _Chunked(args)
    d_out = torch.zeros_like(scan.errors) if d_out is None else scan.cut(d_out)
    d_out = d_out * scan.scales.to(scan.dtype)
    scores, decayed = scan.q.bmm(scan.k.mT), d_out * scan.since_start
    d_after, d_v, d_initial = scan.carry(
        (scores * scan.weights).mT.bmm(d_out), scan.q.mT.bmm(decayed), d_final, True
    )
    sums = _Gradients(scan, d_after, args[3].dtype)
    del d_after  # as large as all the states
    d_q, d_scores = sums.add_read(scan.q, scores, d_out, decayed, scan.between)
    d_k = None
    if scan.solver is not None:
        d_v, decayed = scan.solver.mT.bmm(d_v), scan.recaller.mT.bmm(d_v)
        d_k, d_overlaps = sums.add_read(scan.k, scan.overlaps, d_v, decayed, -scan.between.tril(-1))
        d_k = _add_product(d_k, d_overlaps.mT, scan.k)
    d_k = _add_product(sums.plus_writes(d_k), d_scores.mT, scan.q)
    chunked = zip((d_q, d_k, d_v, *sums.g_and_beta()), args, needs_grad, strict=False)
    return [
        *(scan.chunks.join(grad, x) if is_needed else None for grad, x, is_needed in chunked),
        scan.at_the_far_end(d_initial, d_final) if needs_grad[5] else None,
    ]


def _needed_gradients(d_out: Any, d_final: Any, needs_grad: Needs, *args: Any) -> list[Tensor]:
    scale = actual_scale(args[7], args[1])
    with modes.without_autocast():
        grads: Args | None = fused_gradients(args, needs_grad, d_out, d_final, scale)
        if grads is None:
            grads = _gradients(args, needs_grad, d_out, d_final)
    return [grad.contiguous() for grad in grads if grad is not None]


def _gradient_shapes(d_out: Any, d_final: Any, needs_grad: Needs, *args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in itertools.compress(args, needs_grad)]


# A compiler would spend a long time on every layer's products, and again for each chunk size.
_opaque_gradients = Operator(
    "gated_delta_gradients(Tensor? d_out, Tensor? d_final, bool[] needs_grad, "
    f"{ARGUMENTS}) -> Tensor[]",
    _needed_gradients,
    _gradient_shapes,
)


def _is_compiled_and_final(v: Tensor) -> bool:
    """Whether the gradients are being traced, and will not be differentiated in turn."""
    is_followed = modes.is_transforming() or modes.in_forward_mode()
    return not (torch.is_grad_enabled() or is_followed) and bool(modes.is_fake(v))


def _tangents(args: Args, tangents: Args) -> tuple[Tensor, Tensor]:
    scan, d_initial = _Chunked(args), tangents[5]
    d_q, d_k, d_v, d_g, d_beta = (
        torch.zeros_like(x) if tangent is None else tangent
        for x, tangent in zip((*args[:4], args[3]), tangents, strict=False)
    )
    d_q, d_k, d_v = scan.cut(d_q), scan.cut(d_k), scan.cut(d_v)
    d_g, d_beta = scan.chunks.cut_with_zeros(d_g), scan.chunks.cut_with_zeros(d_beta)
    d_logs = d_g.cumsum(1)[..., None].to(scan.dtype)
    d_weights = (scan.weights * _sums_between(d_g) + scan.between * d_beta[:, None]).to(scan.dtype)

    def read(x: Tensor, d_x: Tensor, diagonal: int) -> Tensor:
        """The tangent of `read(x)`, were the state and the errors constant."""
        pairs = d_weights * (x @ scan.k.mT) + scan.weights * (d_x @ scan.k.mT + x @ d_k.mT)
        direct = scan.since_start * ((d_x + d_logs * x) @ scan.states)
        return direct + pairs.tril(diagonal) @ scan.errors

    if scan.solver is not None:
        d_v = scan.solver @ (d_v - read(scan.k, d_k, -1))
    d_writes = d_weights[:, -1:].mT * scan.k + scan.until_end * d_k
    extra = d_logs[:, -1:] * scan.since_start[:, -1:] * scan.states + d_writes.mT @ scan.errors
    d_states, d_errors, d_final = scan.carry(d_v, extra, d_initial, False)
    d_out = read(scan.q, d_q, 0) + scan.since_start * (scan.q @ d_states)
    d_out = d_out + (scan.weights * (scan.q @ scan.k.mT)) @ d_errors
    return scan.chunks.join(d_out * scan.scales, args[2]), scan.at_the_far_end(d_final, d_initial)


def _is_trivial(args: Args) -> bool:
    """Whether there is no token, no state or no sequence."""
    _, k, v, *_, ptr, _, _ = args
    return bool(k.numel() == 0 or v.numel() == 0 or ptr.shape[0] == 1)


def _without_chunks(x: Tensor, args: Args) -> Tensor:
    return torch.zeros_like(x).masked_fill(args[6][-1] != args[2].shape[0], leftover_value())


def _conjugates(tensors: Args) -> list[Any]:
    return [None if each is None else each.conj() for each in tensors]


class DeltaDerivatives:
    """Only the inputs are kept, so the outputs may be changed in place."""

    is_recordable = False

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, *grads: Any) -> Args:
        if _is_trivial(args):
            pairs = zip(args[:5], needs_grad, strict=False)
            zeros = [_without_chunks(x, args) if is_needed else None for x, is_needed in pairs]
            return [*zeros, grads[1] if needs_grad[5] else None]
        run = _opaque_gradients if _is_compiled_and_final(args[2]) else _needed_gradients
        needed = iter(run(*_conjugates(grads), needs_grad[:6], *args))
        return _conjugates([next(needed) if is_needed else None for is_needed in needs_grad])

    def jvp(self, args: Args, *tangents: Any) -> Any:
        if _is_trivial(args):
            _, k, v, g, *_, ptr, _, _ = args
            zeros = g.new_zeros(ptr.shape[0] - 1, v.shape[1], k.shape[2], v.shape[2])
            return _without_chunks(v, args), zeros if tangents[5] is None else tangents[5].clone()
        with modes.without_autocast():
            return _tangents(args, tangents)
