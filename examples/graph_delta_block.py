"""Trains a Gated DeltaNet block to recall values within each graph of a batch, and times its step.

Every node has a name. Half of them also hold a value, and the others must answer with the latest
value that their name had in their own graph.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
from graph_recurrence import median_seconds, positive
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, silu, softplus
from torch_geometric.data import Batch, Data

import opsdispatch

NAMES = VALUES = 8
BLANK, UNASKED = VALUES, -100


class DeltaBlock(nn.Module):
    """Each node corrects a memory that runs through its graph, and reads from it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.vectors = nn.Linear(width, 4 * width)
        self.gates = nn.Linear(width, 2 * heads)
        self.merge = nn.Linear(width, width)

    def forward(self, x: Tensor, ptr: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v, opening = self.vectors(normed).unflatten(1, (4, self.heads, -1)).unbind(1)
        forget, write = self.gates(normed).float().chunk(2, dim=1)
        q, k, g = normalize(q, dim=2), normalize(k, dim=2), -softplus(forget - 4)
        read, _ = opsdispatch.gated_delta_scan(q, k, v, g, write.sigmoid(), ptr, scale=1)
        out: Tensor = x + self.merge((read * silu(opening)).flatten(1))
        return out


class Recall(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.names, self.values = nn.Embedding(NAMES, width), nn.Embedding(VALUES + 1, width)
        self.block = DeltaBlock(width, heads)
        self.answer = nn.Linear(width, VALUES)

    def forward(self, batch: Batch) -> Tensor:
        x = self.names(batch.name) + self.values(batch.value)
        scores: Tensor = self.answer(self.block(x, batch.ptr))
        return scores


def random_graph(size: int) -> Data:
    name = torch.randint(NAMES, (size,))
    value = torch.randint(2 * VALUES, (size,)).clamp(max=BLANK)
    latest: dict[int, int] = {}
    answers = []
    for own_name, own_value in zip(name.tolist(), value.tolist(), strict=True):
        answers.append(latest.get(own_name, UNASKED) if own_value == BLANK else UNASKED)
        if own_value != BLANK:
            latest[own_name] = own_value
    return Data(name=name, value=value, y=torch.tensor(answers), num_nodes=size)


def random_batch(options: argparse.Namespace) -> Batch:
    sizes = (options.nodes * torch.empty(options.graphs).log_normal_(0, 0.5)).ceil().int().tolist()
    return Batch.from_data_list([random_graph(size) for size in sizes]).to(options.device)


def step(model: Recall, optimizer: torch.optim.Optimizer, batch: Batch, bfloat16: bool) -> None:
    with torch.autocast(batch.ptr.device.type, torch.bfloat16, enabled=bfloat16):
        loss = cross_entropy(model(batch), batch.y, ignore_index=UNASKED)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def accuracy(model: Recall, batch: Batch) -> float:
    return float((model(batch).argmax(1) == batch.y)[batch.y != UNASKED].float().mean())


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    torch.manual_seed(0)
    model = Recall(options.heads * options.head_size, options.heads).to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5 / model.answer.in_features)
    unseen = random_batch(options)
    print(f"{unseen.num_graphs} graphs on {options.device}: {unseen.num_nodes:,} nodes")
    print(f"Recalled before training: {accuracy(model, unseen):.0%}")
    for _ in range(options.steps):
        step(model, optimizer, random_batch(options), options.bfloat16)
    print(f"Recalled after {options.steps} steps: {accuracy(model, unseen):.0%}")

    print(f"{'Whole step with':20}{'ran':20}{'ms':>9}")
    call = partial(step, model, optimizer, unseen, options.bfloat16)
    for backend in options.backends:
        with opsdispatch.use_backend(backend):
            choice = opsdispatch.explain(call)[0]
            seconds = median_seconds(call, options.device, options.repeats)
        print(f"{backend:20}{f'{choice.backend}/{choice.kernel}':20}{seconds * 1e3:9.2f}")


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=device)
    parser.add_argument("--graphs", type=positive, default=32)
    parser.add_argument("--nodes", type=positive, default=40, help="in the median graph")
    parser.add_argument("--heads", type=positive, default=2)
    parser.add_argument("--head-size", type=positive, default=32)
    parser.add_argument("--bfloat16", action="store_true", help="run under autocast")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--repeats", type=positive, default=7)
    parser.add_argument(
        "--backends", nargs="+", default=["auto", "reference"], help="each backend[/kernel] to time"
    )
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
