"""What needs a process of its own: several ranks, a broken capture, and a count of all memory."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

RANK = """
    import copy, datetime, os, warnings
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    from opsdispatch import accelerate, graphed
    from opsdispatch.nn.replay import cuda_graphs
    from tests.nn.replay.models import Typed, step, typed_batch
    from tests.nn.replay.stand_in import Rerunner

    rank, device = int(os.environ["RANK"]), torch.device(os.environ["DEVICE"])
    if device.type == "cpu":
        cuda_graphs.Recorder = Rerunner
    store, limit = dist.FileStore(os.environ["STORE"], 2), datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
    torch.manual_seed(0)
    model = Typed().to(device, torch.float64)

    def shared(model):
        return DistributedDataParallel(model, find_unused_parameters=True)

    inner = graphed(accelerate(copy.deepcopy(model)))
    outer = graphed(shared(accelerate(copy.deepcopy(model))))
    models = shared(inner), outer, shared(model)
    torch.manual_seed(rank)
    with warnings.catch_warnings(record=True) as caught:
        for place in range(14):
            # Once, only one rank's batch is too large, so it runs eagerly beside a replay.
            batch = typed_batch(device, scale=3 if (rank, place) == (1, 12) else 1)
            *found, expected = (step(each, batch) for each in models)
            torch.testing.assert_close(found, [expected] * 2)
    assert (inner.stats.replayed, outer.stats.replayed) == (6 - rank, 0), inner.stats
    assert any("belongs around graphed" in str(each.message) for each in caught)
    dist.barrier()
    dist.destroy_process_group()
    print("equal")
"""


@pytest.mark.skipif(
    not (torch.distributed.is_available() and torch.distributed.is_gloo_available()),
    reason="needs gloo",
)
def test_two_ranks_get_the_eager_gradients(any_device, run_python, tmp_path):
    def run(rank):
        return run_python(
            RANK,
            RANK=str(rank),
            DEVICE=str(any_device),
            STORE=os.fspath(tmp_path / "store"),
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        )

    with ThreadPoolExecutor(2) as pool:
        assert [each.stdout.split()[-1] for each in pool.map(run, range(2))] == ["equal"] * 2


@pytest.mark.gpu
def test_a_broken_capture_leaves_a_usable_process(run_python):
    run_python("""
        import torch
        from tests.nn.replay.models import Pair, Typed
        from tests.nn.replay.test_refusals import assert_runs_eagerly

        def wait(model, x):
            torch.cuda.current_stream().synchronize()
            return x

        gpu = torch.device("cuda:0")
        assert_runs_eagerly(Pair(Typed(between=wait), gpu), "a trial run failed")
        assert torch.rand(9, device=gpu).sum() > 0
        assert Pair(Typed(), gpu).learn().stats.captures == 1
    """)


@pytest.mark.gpu
def test_memory_is_flat_and_is_freed_with_the_captures(run_python):
    run_python("""
        import gc, itertools
        import torch
        from tests.nn.replay.models import Pair, Typed, step, typed_batch

        gpu = torch.device("cuda:0")
        pair = Pair(Typed(), gpu).learn()
        batches = itertools.cycle([typed_batch(gpu) for _ in range(50)])

        def memory_after(steps):
            for batch in itertools.islice(batches, steps):
                step(pair.graphed, batch)
            gc.collect()
            return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

        early, objects = memory_after(200), len(gc.get_objects())
        assert memory_after(5000) == early
        assert len(gc.get_objects()) < objects + 500
        assert pair.stats.replayed > 5150
        pair.graphed.reset()
        assert memory_after(0)[0] < early[0]
    """)
