"""A recorded layer, and how a run finds memory for it and fills in its tables."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from opsdispatch.backends.vulkan.layer.builder import NO_TABLE, Builder, Work

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from opsdispatch.backends.vulkan.runtime.gpu import Gpu
    from opsdispatch.backends.vulkan.runtime.memory import Buffer
    from opsdispatch.backends.vulkan.runtime.resident import Copy
    from opsdispatch.backends.vulkan.runtime.stream import Batch, Stream

Tensors = list[tuple[int, int]]
"""The number of each one's base, and the place of its size among the numbers."""


class Program:
    """It keeps no stand-in. Those that it needs numbers for are left in `builder.numbers`."""

    def __init__(
        self, builder: Builder, inputs: Sequence[Any], results: Sequence[Sequence[Any]]
    ) -> None:
        def sized(tensors: Sequence[Any]) -> Tensors:
            sizes = [builder.place_of(x.numel() * x.element_size()) for x in tensors]
            return list(zip([builder.base_of(x).number for x in tensors], sizes, strict=True))

        lasting = {id(each) for each in itertools.chain(inputs, *results)}
        by_life: dict[tuple[int, int], list[Any]] = {}
        for base in builder.bases.values():
            if id(base.tensor) not in lasting:
                by_life.setdefault(base.life, []).append(base.tensor)
        self._scratch = [(life, sized(by_life[life])) for life in sorted(by_life)]
        self._inputs = [builder.base_of(each).number for each in inputs]
        self._results = list(map(sized, results))
        self._bases, self._stages = len(builder.bases), builder.stages
        self._work = list(map(builder.place_of, vars(builder.work).values()))
        self._words = np.array(builder.words, np.uint32)
        self._numbers = np.array(builder.number_patches, np.int64).reshape(-1, 2).T
        self._addresses = np.array(builder.address_patches, np.int64).reshape(-1, 3).T
        self.size = self._bases + sum(map(len, self._stages))
        """How many things the host handles one by one in each run."""

    def work(self, numbers: Sequence[int]) -> Work:
        return Work(*[numbers[place] for place in self._work])

    def run(
        self, stream: "Stream", numbers: Sequence[int], inputs: Sequence["Copy"]
    ) -> list["Copy"]:
        """It makes one submission."""
        from opsdispatch.backends.vulkan.runtime import resident

        gpu = stream.gpu
        addresses, results = np.zeros(self._bases, np.uint64), list["Copy"]()
        addresses[self._inputs] = [each.address for each in inputs]
        for group in self._results:
            made = resident.allocate(gpu, [numbers[size] for _, size in group])
            addresses[[base for base, _ in group]] = [each.address for each in made]
            results += made
        with stream.batch() as batch:
            self._place_scratch(gpu, batch, numbers, addresses)
            start = batch.upload(self._tables(numbers, addresses), pad=False)
            batch.barrier()  # for the operands, which went up apart from any batch
            for stage in self._stages:
                for variant, groups, tables, entries, phase in stage:
                    where = [0 if word == NO_TABLE else start + 4 * word for word in tables]
                    batch.start(variant, numbers[groups], where, (entries, phase))
                batch.barrier()
        stream.finish()
        return results

    def _place_scratch(
        self, gpu: "Gpu", batch: "Batch", numbers: Sequence[int], addresses: "NDArray[np.uint64]"
    ) -> None:
        """Tensors that live equally long share a buffer, which later ones then take over."""
        from opsdispatch.backends.vulkan.runtime import resident

        last_uses: dict[Buffer, int] = {}
        for (first, last), tensors in self._scratch:
            places, totals = resident.pack(gpu, [numbers[size] for _, size in tensors])
            starts = []
            for total in totals:
                free = [own for own, use in last_uses.items() if use < first and own.size >= total]
                buffer = min(free, key=lambda own: own.size) if free else batch.scratch(total)
                last_uses[buffer] = last
                starts.append(buffer.address)
            addresses[[base for base, _ in tensors]] = [starts[own] + at for own, at in places]

    def _tables(self, numbers: Sequence[int], addresses: "NDArray[np.uint64]") -> torch.Tensor:
        words, values = self._words.copy(), np.array(numbers, np.int64).astype(np.uint64)
        at, place = self._numbers
        words[at] = values[place]
        at, base, offset = self._addresses
        words.view(np.uint64)[at // 2] = addresses[base] + values[offset]
        return torch.from_numpy(words.view(np.int32)).view(1, len(words))
