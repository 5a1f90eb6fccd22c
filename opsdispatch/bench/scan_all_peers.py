"""The scans on a GPU, also beside the peers' kernels that take minutes to compile and tune."""

from collections.abc import Iterator

from opsdispatch.bench import scan
from opsdispatch.bench.comparison import Comparison, Settings


def run(settings: Settings) -> Iterator[Comparison]:
    if settings.device.type == "cuda":
        for shape in scan.shapes(settings):
            yield scan.measure(shape, settings, slow_peers=True)
