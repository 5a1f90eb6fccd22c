"""A program whose DataLoader workers call the ops, after their parent has and while it does."""

import sys

import torch
from torch.utils.data import DataLoader

from opsdispatch import Segments, explain, typed_matmul

ROWS, WIDTH, TYPES = 2000, 32, 3  # enough to wake torch's threads


def multiply(value, types, device, train=True):
    """Checks a product and its gradient, and returns the backend that made them."""
    x = torch.full((ROWS, WIDTH), float(value), device=device)
    w = torch.ones(TYPES, WIDTH, WIDTH, device=device, requires_grad=train)

    def step():
        out = typed_matmul(x, types, w)
        assert out.eq(value * WIDTH).all()
        if train:
            out.sum().backward()
            assert w.grad.sum(0).eq(value * ROWS).all()

    (backend,) = {entry.backend for entry in explain(step)}
    return backend


def prepare(value):
    plan = Segments.from_types(torch.randint(TYPES, (ROWS,)), TYPES)
    # torch allows no backward pass in a child of a process that has run one beside a GPU.
    return value, plan, multiply(value, plan, "cpu", train=False)


def main(device):
    torch.set_num_threads(2)
    *_, on_the_host = prepare(1)
    multiply(1, torch.randint(TYPES, (ROWS,), device=device), device)
    for method, workers in ("fork", 2), ("spawn", 1):
        loader = DataLoader(
            range(1, 5),
            batch_size=None,
            collate_fn=prepare,
            num_workers=workers,
            multiprocessing_context=method,
            timeout=200,
        )
        ((theirs, ours),) = {(ran, multiply(value, plan, device)) for value, plan, ran in loader}
        assert theirs == on_the_host
        print(method, ours, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
