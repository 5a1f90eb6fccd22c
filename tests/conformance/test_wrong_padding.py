"""Kernels that pad a batch and are wrong on purpose."""

import pytest

from opsdispatch.reference.padding import pad_batch


def always_pads_with_zeros(outs, inputs, repeats, graphs, tally):
    pad_batch(outs, inputs, False, graphs, tally)


def ignores_strides(outs, inputs, repeats, graphs, tally):
    graphs = [(a, b, x.as_strided(x.shape, (x.shape[1], 1)), *rest) for a, b, x, *rest in graphs]
    pad_batch(outs, inputs, repeats, graphs, tally)


def makes_a_hub(outs, inputs, repeats, graphs, tally):
    pad_batch(outs, inputs, repeats, [(*each[:-2], 1, 1) for each in graphs], tally)


def hides_bad_edges(outs, inputs, repeats, graphs, tally):
    pad_batch(outs, inputs, repeats, graphs, tally)
    if graphs:
        tally[: 2 * len(graphs) : 2] = 0


def stops_at_a_full_table(outs, inputs, repeats, graphs, tally):
    pad_batch(outs[:200], inputs[:200], repeats, graphs, tally)


@pytest.mark.parametrize(
    "run",
    [always_pads_with_zeros, ignores_strides, makes_a_hub, hides_bad_edges, stops_at_a_full_table],
)
def test_a_wrong_kernel_fails(target_of, first_failure, run):
    assert first_failure(target_of("pad_batch", run=run)) != "none"


def test_the_right_kernel_passes(target_of, first_failure):
    assert first_failure(target_of("pad_batch", run=pad_batch)) == "none"
