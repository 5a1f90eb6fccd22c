import pytest

from opsdispatch.dispatch.sizes import sizes_of_class


@pytest.mark.parametrize(("op", "nearness"), [("segment_matmul", 0.5), ("gated_delta_scan", 8 / 9)])
def test_a_class_holds_its_counts(op, nearness):
    for count in [*range(600), 2**40 - 1, 2**40]:
        sizes = sizes_of_class(op, count, count)
        assert nearness * count <= sizes["least_rows"] <= count < sizes["rows"]
        assert (sizes["least_segments"], sizes["segments"]) == (sizes["least_rows"], sizes["rows"])
        assert sizes_of_class(op, sizes["least_rows"], count) == sizes
