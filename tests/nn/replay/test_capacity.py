import random

import pytest

from opsdispatch.nn.replay.capacity import LEARNING_BATCHES, Capacity


def learned(sizes):
    capacity = Capacity()
    for size in sizes:
        capacity.add([size])
    return capacity


@pytest.mark.parametrize("spread", [0, 0.002, 0.02, 0.08])
def test_nearly_all_later_batches_fit_in_little_more_room(spread):
    generator, misfits = random.Random(0), 0
    for _ in range(100):
        sizes = [round(generator.gauss(1, spread) * 50_000) for _ in range(108)]
        (bound,) = learned(sizes[:LEARNING_BATCHES]).bounds()
        misfits += sum(size > bound for size in sizes[LEARNING_BATCHES:])
        assert bound <= 50_000 * (1.05 + 10 * spread)
    assert misfits < 50  # of 10,000


def test_an_epochs_last_batch_adds_no_room():
    assert learned([10_000] * 7 + [50]).bounds() == learned([10_000] * 8).bounds()


def test_a_type_that_was_always_empty_has_room():
    assert learned([0] * 8).bounds()[0] > 0


@pytest.mark.parametrize(("gap", "grows"), [(10, True), (100, False)])
def test_only_frequent_overflows_grow_it(gap, grows):
    capacity = learned([100] * 8)
    assert not capacity.must_grow()
    for _ in range(gap):
        capacity.add([100])
    assert capacity.must_grow() == grows
