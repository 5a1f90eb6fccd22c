import torch
from hypothesis import given
from hypothesis import strategies as st

from opsdispatch.backends.vulkan.ops.scan_tiling import Tiler, pitch_of
from opsdispatch.backends.vulkan.runtime.adapter import Adapter


@given(
    st.sampled_from([(128, 16 << 10), (1024, 16 << 10), (384, 64 << 10), (1024, 48 << 10)]),
    st.sampled_from([(torch.float32, 12), (torch.int64, 16)]),
    st.integers(1, 9000) | st.integers(1, 1 << 28),
    st.integers(1, 40) | st.integers(1, 5000),
    st.booleans(),
)
def test_tiles_fit_the_device_and_start_at_whole_quads(limits, carried, rows, width, may_be_tall):
    (threads, shared), (dtype, stretch_bytes) = limits, carried
    adapter = Adapter(
        name="", identity="", kind="discrete", lacks=(), max_threads=threads, shared_bytes=shared
    )
    tiling = Tiler(adapter, dtype).choose(rows, width, may_be_tall)
    assert 0 < tiling.teams * tiling.columns <= tiling.threads <= threads
    assert tiling.threads * (tiling.items * dtype.itemsize + 2 * stretch_bytes) <= shared
    assert tiling.teams * tiling.items * pitch_of(width) % 4 == 0
    assert tiling.columns == pitch_of(width) or tiling.columns in (4, 8, 16, 32, 64, 128)
