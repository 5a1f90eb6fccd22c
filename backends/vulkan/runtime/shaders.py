"""Compiles kernels/ into spirv/. Only those who change a shader need glslc."""

import argparse
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "kernels"
BINARIES = Path(__file__).parents[1] / "spirv"

_ANY_DEVICE = ("--target-env=vulkan1.2",)
_MATRIX_TIERS = {
    f"{tier}.{dtype}": (
        "--target-env=vulkan1.3",
        f"-DTIER_{tier.upper()}",
        f"-DMATRIX_{dtype.upper()}",
    )
    for tier in ("coopmat", "coopmat2")
    for dtype in ("float16", "bfloat16")
}
# The shaders that are not just for any device. "tiled" stands for that.
_TIERS_OF = {
    "segment_matmul": ("tiled", "coopmat", "coopmat2"),
    "segment_outer": ("tiled", "coopmat", "coopmat2"),
    "layer_matmul": ("tiled", "coopmat", "coopmat2"),
    "layer_outer": ("tiled", "coopmat", "coopmat2"),
    "delta_prepare": ("coopmat",),
    "delta_chunked": ("coopmat", "coopmat2"),
}


def _variants(sources: Path) -> Iterator[tuple[str, Path, Sequence[str]]]:
    for source in sorted(sources.rglob("*.comp")):
        tiers = _TIERS_OF.get(source.stem, ("tiled",))
        if "tiled" in tiers:
            yield source.stem, source, _ANY_DEVICE
        for suffix, options in _MATRIX_TIERS.items():
            if suffix.partition(".")[0] in tiers:
                yield f"{source.stem}.{suffix}", source, options


def compile_all(glslc: str, sources: Path = SOURCES) -> dict[str, bytes]:
    """The contents of spirv/, by file name. Optimising is left to the driver."""
    command = glslc, "-Werror", f"-I{sources}"
    return {
        f"{name}.spv": subprocess.check_output([*command, *options, source, "-o", "-"])
        for name, source, options in _variants(sources)
    }


def stale(fresh: dict[str, bytes]) -> list[str]:
    """The files of spirv/ that differ, are missing or have no source."""
    shipped = {path.name: path.read_bytes() for path in BINARIES.glob("*.spv")}
    return sorted(name for name in {*fresh, *shipped} if fresh.get(name) != shipped.get(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--glslc", default="glslc", help="the compiler (default: %(default)s)")
    fresh = compile_all(parser.parse_args().glslc)
    BINARIES.mkdir(exist_ok=True)
    for name in stale(fresh):
        if name in fresh:
            (BINARIES / name).write_bytes(fresh[name])
        else:
            (BINARIES / name).unlink()
        print(name)


if __name__ == "__main__":
    main()
