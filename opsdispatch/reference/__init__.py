"""Every primitive in plain torch: it runs anywhere, and in float64 it is the oracle."""

from opsdispatch.plugin import API_VERSION, Backend, Device, Kernel, Run, hookimpl
from opsdispatch.reference import delta, gather, graphs, plans, products, scans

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
]


@hookimpl
def opsdispatch_backends() -> list[Backend]:
    return [
        Backend(
            name="reference",
            api_version=API_VERSION,
            probe=lambda: [Device(name="any torch device")],
            kernels=[Kernel(op=run.__name__, name="torch", run=run, rank=0) for run in _RUNS]
            + [
                Kernel(op=op, name="torch", build=scans.build, rank=0)
                for op in ("scan", "linear_scan")
            ]
            + [Kernel(op="typed_sum", name="torch", build=gather.build_typed_sum, rank=0)]
            + [Kernel(op="check_edges", name="torch", build=graphs.build_check_edges, rank=0)]
            + [Kernel(op="chunk_states", name="torch", build=delta.build_chunk_states, rank=0)],
        )
    ]
