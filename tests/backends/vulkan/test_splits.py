import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from opsdispatch.backends.vulkan.ops import splits

SIZES = st.lists(st.integers(0, 3) | st.integers(0, 200), max_size=20)


@given(SIZES, st.integers(1, 9), st.integers(1, 90), st.integers(1, 600))
def test_spans_cover_everything_once_within_the_budget(sizes, per_position, per_segment, budget):
    ptr = np.cumsum([0, *sizes])
    spans = list(splits.spans(ptr, per_position, per_segment, budget))
    owners, finished = [], []
    for span in spans:
        segments = np.arange(len(sizes))[span.segments]
        assert (span.positions.start, span.ptr[0]) == (len(owners), 0)
        owners += segments.repeat(np.diff(span.ptr)).tolist()
        finished += segments[: len(segments) - span.unfinished].tolist()
        assert span.positions.stop == len(owners)
        cost = span.ptr[-1] * per_position + len(segments) * per_segment
        assert cost <= max(budget, per_position + per_segment)
    assert owners == np.arange(len(sizes)).repeat(sizes).tolist()
    assert finished == list(range(len(sizes)))
    assert all(this.unfinished == then.continues for this, then in itertools.pairwise(spans))


@given(SIZES, st.integers(1, 70))
def test_splits_tile_their_segments(sizes, most):
    ptr = np.cumsum([0, *sizes])
    expected = [
        (begin, min(most, end - begin), segment, splits.NONE)
        for segment, (start, end) in enumerate(itertools.pairwise(ptr))
        for begin in range(start, end, most) or [start]
    ]
    assert list(zip(*splits.cut(ptr, most), strict=True)) == expected
