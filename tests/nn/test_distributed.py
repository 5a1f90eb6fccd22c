"""DistributedDataParallel needs no special setting when a rank lacks some type."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

RANK = """
    import copy
    import datetime
    import os

    import torch
    import torch.distributed as dist
    import torch_geometric.nn as pyg

    from opsdispatch import accelerate, explain

    EDGE_TYPES = [("a", "to", "a"), ("b", "to", "a"), ("a", "to", "b")]


    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = pyg.HeteroLinear(8, 8, 3)
            self.rgcn = pyg.RGCNConv(8, 8, 3)
            self.hgt = pyg.HGTConv(8, 8, (["a", "b"], EDGE_TYPES), heads=2)
            self.sage = pyg.HeteroConv({key: pyg.SAGEConv(8, 8) for key in EDGE_TYPES})

        def forward(self, a, b, types, edges):
            a = self.rgcn(self.linear(a, types), edges[EDGE_TYPES[0]], types)
            outs = self.sage(self.hgt({"a": a, "b": b}, edges), edges)
            return sum(out.sin().sum() for out in outs.values())


    def batch(rank):
        # Rank 1 has no node of type "b", and no row or edge of type 2.
        a, b = torch.randn(9, 8), torch.randn(0 if rank else 9, 8)
        edges = {key: torch.randint(9, (2, len(b) if "b" in key else 9)) for key in EDGE_TYPES}
        return a, b, torch.arange(9) % (3 - rank), edges


    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    rank, single = int(os.environ["RANK"]), Model()
    store = dist.FileStore(os.environ["STORE"], 2)
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
    shared = torch.nn.parallel.DistributedDataParallel(accelerate(copy.deepcopy(single)))
    for _ in range(2):  # a parameter that got no gradient is reported at the next step
        batches = [batch(0), batch(1)]
        shared.zero_grad()
        single.zero_grad()
        shared(*batches[rank]).backward()
        (sum(single(*each) for each in batches) / 2).backward()
        for ours, theirs in zip(shared.parameters(), single.parameters(), strict=True):
            assert ours.grad is not None
            torch.testing.assert_close(ours.grad, theirs.grad)
    assert all(layer.fused for layer in explain(shared.module, *batches[rank]).layers)
    dist.barrier()
    dist.destroy_process_group()
    print("equal")
"""


@pytest.mark.skipif(
    not (torch.distributed.is_available() and torch.distributed.is_gloo_available()),
    reason="needs gloo",
)
def test_two_ranks_give_the_gradients_of_one_process(run_python, tmp_path):
    def run(rank):
        return run_python(
            RANK,
            RANK=str(rank),
            STORE=os.fspath(tmp_path / "store"),
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        )

    with ThreadPoolExecutor(2) as pool:
        assert [each.stdout.split()[-1] for each in pool.map(run, range(2))] == ["equal"] * 2
