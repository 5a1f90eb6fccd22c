"""Runs a gated recurrence over the nodes of each graph in a batch, with and without padding."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_batch

import opsdispatch

Recurrence = Callable[[Tensor, Tensor, Batch], Tensor]


def straight_from_ptr(keep: Tensor, write: Tensor, batch: Batch) -> Tensor:
    """`h[t] = keep[t] * h[t - 1] + write[t]`, starting afresh at each graph."""
    return opsdispatch.linear_scan(keep, write, batch.ptr)


def padded_loop(keep: Tensor, write: Tensor, batch: Batch) -> Tensor:
    """The usual way: pad every graph to the largest, and step through them together."""
    keep, mask = to_dense_batch(keep, batch.batch, batch_size=batch.num_graphs)
    write, _ = to_dense_batch(write, batch.batch, batch_size=batch.num_graphs)
    h, states = torch.zeros_like(write[:, 0]), []
    for keep_t, write_t in zip(keep.unbind(1), write.unbind(1), strict=True):
        h = torch.addcmul(write_t, keep_t, h)
        states.append(h)
    return torch.stack(states, 1)[mask]


def padded_scan(keep: Tensor, write: Tensor, batch: Batch) -> Tensor:
    """Padding with a fast scan in place of the loop, which shows what the padding itself costs."""
    keep, mask = to_dense_batch(keep, batch.batch, batch_size=batch.num_graphs)
    write, _ = to_dense_batch(write, batch.batch, batch_size=batch.num_graphs)
    return opsdispatch.linear_scan(keep, write, dim=1)[mask]


RECURRENCES: dict[str, Recurrence] = {
    "linear_scan on batch.ptr": straight_from_ptr,
    "to_dense_batch, linear_scan": padded_scan,
    "to_dense_batch, loop": padded_loop,
}


class GatedRecurrence(nn.Module):
    """Each node blends its own candidate into a state that runs through its graph."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, width)
        self.candidate = nn.Linear(width, width)

    def forward(self, batch: Batch, recurrence: Recurrence = straight_from_ptr) -> Tensor:
        keep = self.gate(batch.x).sigmoid()
        return recurrence(keep, (1 - keep) * self.candidate(batch.x), batch)


def random_batch(graphs: int, width: int) -> Batch:
    """Log-normal sizes around 60 nodes: as in real batches, a few graphs are far larger."""
    sizes = torch.empty(graphs).log_normal_(4.1, 0.8).ceil().int().tolist()
    return Batch.from_data_list([Data(x=torch.randn(size, width)) for size in sizes])


def step(model: GatedRecurrence, batch: Batch, recurrence: Recurrence) -> list[Tensor]:
    """The states, and the gradients of a loss on them."""
    states = model(batch, recurrence)
    return [states.detach(), *torch.autograd.grad(states.square().mean(), list(model.parameters()))]


def difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(results, expected, strict=True)
    return float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max())


def median_seconds(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    torch.manual_seed(0)
    batch = random_batch(options.graphs, options.width).to(options.device)
    model = GatedRecurrence(options.width).to(options.device)
    padded = batch.num_graphs * int(batch.ptr.diff().max())
    print(f"{batch.num_graphs} graphs on {options.device}: ", end="")
    print(f"{batch.num_nodes:,} nodes, or {padded:,} with padding")
    print(f"{'Forward and backward':30}{'ms':>9}{'difference':>12}")
    expected = step(model, batch, padded_loop)
    for name, recurrence in RECURRENCES.items():
        call = partial(step, model, batch, recurrence)
        error = difference(call(), expected)
        if not error < 1e-4:
            raise SystemExit(f"error: {name} differs from the padded loop by {error:.1e}")
        seconds = median_seconds(call, options.device, options.repeats)
        print(f"{name:30}{seconds * 1e3:9.2f}{error:12.0e}")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=device)
    parser.add_argument("--graphs", type=positive, default=256)
    parser.add_argument("--width", type=positive, default=64)
    parser.add_argument("--repeats", type=positive, default=7)
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
