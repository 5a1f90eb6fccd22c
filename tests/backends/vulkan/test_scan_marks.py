import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from opsdispatch.backends.vulkan.ops import scan_marks

SIZES = st.lists(st.integers(0, 3) | st.integers(0, 70), max_size=12).filter(any)


@given(SIZES, st.integers(1, 4), st.booleans(), st.data())
def test_any_rows_get_their_restarts_and_states(sizes, batches, reverse, data):
    ptr, length = np.cumsum([0, *sizes]), sum(sizes)
    begin = data.draw(st.integers(0, batches * length - 1))
    end = data.draw(st.integers(begin + 1, batches * length))
    everywhere = [
        (batch * length + (stop - 1 if reverse else start), segment * batches + batch)
        for batch in range(batches)
        for segment, (start, stop) in enumerate(itertools.pairwise(ptr))
        if start < stop
    ]
    expected = [(row - begin, state) for row, state in everywhere if begin <= row < end]
    restarts = scan_marks.Segmentation(ptr, batches, reverse).within(slice(begin, end))
    assert list(zip(*restarts, strict=True)) == expected


def test_rows_before_a_runs_last_restart_are_spared():
    marked = np.array([1, 3, 8, 9])
    for reverse, expected in [(False, ([3, 4, 9], 4)), (True, ([1, 7, 8], 4))]:
        lasts, spared = scan_marks.last_in_runs(marked, 11, 4, reverse)
        assert (lasts.tolist(), spared) == expected
