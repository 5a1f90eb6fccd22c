"""Every primitive in plain torch: it runs anywhere, and in float64 it is the oracle."""

from opsdispatch.plugin import API_VERSION, Backend, Device, Kernel, Run, hookimpl
from opsdispatch.reference import attention, delta, gather, graphs, padding, plans, products, scans

_RUNS: list[Run] = [
    products.segment_matmul,
    products.segment_outer,
    products.grouped_matmul,
    products.grouped_outer,
    gather.segment_sum,
    gather.gathered_dot,
    delta.gated_delta_scan,
    plans.check_ptr,
    plans.check_index,
    plans.group_by_key,
    graphs.coo_to_csr,
    graphs.group_pairs,
    products.convert,
    products.grouped_add,
    products.grouped_transpose,
    padding.pad_batch,
]
_BUILDS = {
    "scan": scans.build,
    "linear_scan": scans.build,
    "typed_sum": gather.build_typed_sum,
    "check_edges": graphs.build_check_edges,
    "chunk_states": delta.build_chunk_states,
    "typed_attention": attention.build_forward,
    "typed_attention_gradients": attention.build_gradients,
}


@hookimpl
def opsdispatch_backends() -> list[Backend]:
    return [
        Backend(
            name="reference",
            api_version=API_VERSION,
            probe=lambda: [Device(name="any torch device")],
            kernels=[Kernel(op=run.__name__, name="torch", run=run, rank=0) for run in _RUNS]
            + [Kernel(op=op, name="torch", build=build, rank=0) for op, build in _BUILDS.items()],
        )
    ]
