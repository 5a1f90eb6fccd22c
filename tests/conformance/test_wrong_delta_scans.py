"""Delta scans that are wrong on purpose, to show that the cases can fail, and one that is right."""

import functools
import itertools
import re
from dataclasses import replace

import pytest
import torch

from opsdispatch.conformance import Status, cases, run_case
from opsdispatch.conformance.oracles import delta as delta_oracle
from opsdispatch.reference.delta import build_chunk_states, gated_delta_scan


def by_differences(g):
    sums = g.clamp(min=-120).double().cumsum(1)
    return (sums - sums.mT).float().exp().tril()


def by_solving(overlaps):
    identity = torch.eye(overlaps.shape[1])
    return torch.linalg.solve_triangular(identity + overlaps, identity, upper=False)


def chunked(
    out, final, q, k, v, g, beta, ptr, initial, scale, decays=by_differences, invert=by_solving
):
    """As on matrix cores: sums in float32, of operands that are rounded to the dtype."""

    def rounded(x):
        return x.to(v.dtype).float()

    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    final.copy_(torch.zeros_like(final) if initial is None else initial)
    for state, (start, end) in zip(final, itertools.pairwise(ptr.tolist()), strict=True):
        for first in range(start, end, 64):
            rows = slice(first, min(first + 64, end))
            query, key, u = (x[rows].transpose(0, 1).float() for x in (q, k, v))
            logs = g[rows].T[..., None]
            between, since_start = decays(logs), logs.cumsum(1).exp()
            if beta is not None:
                rate = beta[rows].T[..., None]
                solver = rounded(invert((rate * between * (key @ key.mT)).tril(-1)))
                reads = rounded(solver @ rounded(rate * since_start * key))
                u = rounded(solver @ rounded(rate * u)) - reads @ rounded(state)
            within = rounded(between * (query @ key.mT)) @ rounded(u)
            out[rows] = scale * (since_start * (query @ rounded(state)) + within).transpose(0, 1)
            written = key.mT @ rounded(between[:, -1:].mT * u)
            state.copy_(since_start[:, -1:] * state + written)


def divides_by_the_decay(*args):
    chunked(*args, decays=lambda g: (g.cumsum(1).exp() * (-g.cumsum(1)).exp().mT).tril())


def subtracts_running_sums(*args):
    chunked(*args, decays=lambda g: (g.cumsum(1) - g.cumsum(1).mT).exp().tril())


def inverts_by_powers(*args):
    def invert(overlaps):
        inverse, power = torch.eye(overlaps.shape[1]) - overlaps, overlaps
        for _ in range(5):
            power = power @ power
            inverse = inverse + inverse @ power
        return inverse

    chunked(*args, invert=invert)


def ignores_overlaps_within_a_chunk(*args):
    chunked(*args, invert=lambda overlaps: torch.eye(overlaps.shape[1]))


def carries_in_the_stored_type(out, final, q, k, v, g, beta, ptr, initial, scale):
    final.copy_(initial)
    for s, (start, end) in enumerate(itertools.pairwise(ptr.tolist())):
        for t in range(start, end):
            state, token = final[s : s + 1], [x[t : t + 1] for x in (q, k, v, g, beta)]
            before = state.to(v.dtype).float()
            gated_delta_scan(out[t : t + 1], state, *token, torch.tensor([0, 1]), before, scale)


def interleaves_the_heads(out, final, q, k, v, *args):
    gated_delta_scan(out, final, *(x.repeat(1, 3, 1) for x in (q, k)), v, *args)


def forgets_empty_sequences(out, final, q, k, v, g, beta, ptr, *args):
    gated_delta_scan(out, final, q, k, v, g, beta, ptr, *args)
    final[ptr.diff() == 0] = 0


def hides_nan(out, final, *args):
    gated_delta_scan(out, final, *args)
    out.nan_to_num_()


def masks_the_next_sequence_by_multiplying(out, final, q, k, v, *args):
    gated_delta_scan(out, final, q, k, v, *args)
    out += 0 * v.roll(-1, 0)


def writes_the_states_after(right, states, updates, final, *args):
    right(states, updates, final, *args)
    states[0] = states[1]


def never_reverses(right, states, updates, final, *args):
    right.func(False, states, updates, final, *args)


def decays_the_extra(right, states, updates, final, reads, writes, values, decay, extra, *args):
    extra = extra * decay[..., None, None]
    right(states, updates, final, reads, writes, values, decay, extra, *args)


def rounds_the_decay(right, states, updates, final, reads, writes, values, decay, *args):
    right(states, updates, final, reads, writes, values, decay.to(values.dtype).float(), *args)


def outcome(target, dtype, name):
    case = next(each for each in cases(target.op) if each.name.startswith(name))
    return run_case(replace(target, dtype=dtype), case)


def by_name(value):
    return getattr(value, "__name__", str(value))


@pytest.mark.parametrize(
    ("kernel", "dtype", "name"),
    [
        (divides_by_the_decay, torch.bfloat16, "strong_decay"),
        (subtracts_running_sums, torch.bfloat16, "resets"),
        (inverts_by_powers, torch.float32, "alike"),
        (ignores_overlaps_within_a_chunk, torch.bfloat16, "widths-128x128"),
        (carries_in_the_stored_type, torch.bfloat16, "faint"),
        (interleaves_the_heads, torch.bfloat16, "heads-2-6"),
        (forgets_empty_sequences, torch.float32, "mixed"),
        (hides_nan, torch.float32, "non_finite"),
        (masks_the_next_sequence_by_multiplying, torch.float32, "non_finite"),
    ],
    ids=by_name,
)
def test_a_wrong_scan_is_caught(kernel, dtype, name, target_of):
    result = outcome(target_of("gated_delta_scan", run=kernel), dtype, name)
    assert result.status is Status.FAILED
    assert re.match(r"(out|final)\[[\d, ]+\] is ", result.detail), result.detail


@pytest.mark.parametrize(
    ("kernel", "dtype", "name"),
    [
        (writes_the_states_after, torch.bfloat16, "mixed"),
        (never_reverses, torch.bfloat16, "many_heads"),
        (decays_the_extra, torch.float32, "many_heads"),
        (rounds_the_decay, torch.bfloat16, "faint"),
    ],
    ids=by_name,
)
def test_a_wrong_pass_over_chunks_is_caught(kernel, dtype, name, target_of):
    def build_wrong(problem, device):
        return functools.partial(kernel, build_chunk_states(problem, device))

    result = outcome(target_of("chunk_states", build=build_wrong), dtype, name)
    assert result.status is Status.FAILED
    assert re.match(r"states\[[\d, ]+\] is ", result.detail), result.detail


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_rounding_of_matrix_cores_is_allowed(dtype, target_of):
    target = replace(target_of("gated_delta_scan", run=chunked), dtype=dtype)
    results = [run_case(target, case) for case in cases(target.op) if len(case.sizes) < 100]
    assert [str(each) for each in results if each.status is not Status.PASSED] == []


@pytest.mark.parametrize("wrong", [None, "d_q", "d_k", "d_v", "d_g", "d_beta", "d_initial"])
def test_a_bfloat16_gradient_that_is_a_fifth_too_small_is_caught(wrong, target_of):
    def gradients(*args):
        names = "d_q", "d_k", "d_v", "d_g", "d_beta", "d_initial"
        with torch.enable_grad():
            grads = delta_oracle.gated_delta_gradients(*args[6:])
        for name, output, grad in zip(names, args[:6], grads, strict=True):
            output.copy_(0.8 * grad if name == wrong else grad)

    target = target_of("gated_delta_gradients", run=gradients)
    result = outcome(target, torch.bfloat16, "no_decay-16x32-beta-initial")
    assert result.status is (Status.FAILED if wrong else Status.PASSED), result.detail
    assert not wrong or result.detail.startswith(f"{wrong}[")
