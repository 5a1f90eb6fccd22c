"""What is known of a physical device, as plain data that can cross from another process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

INTEL = 0x8086
AMD_OWN_DRIVERS = (1, 2)  # VkDriverId of the proprietary driver and of AMDVLK
MOLTENVK = 14


class MatrixShape(NamedTuple):
    """A product that the device sums in float32."""

    dtype: str
    m: int
    n: int
    k: int
    threads: int
    """0 for subgroup scope. Else the workgroup size, for which any multiples of the sizes work."""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    name: str
    identity: str
    """Names the device in any process."""
    kind: str
    """`discrete`, `integrated`, `virtual` or `software`."""
    lacks: Sequence[str]
    """What the backend cannot do without."""
    vendor: int = 0
    driver: int = 0
    subgroup_size: int = 0
    min_subgroup_size: int = 0
    shuffles: bool = False
    """Its subgroups can be made full, and can shuffle."""
    fast_packed_dot: bool = False
    max_threads: int = 0
    max_subgroups: int = 0
    max_groups: int = 0
    max_buffer_bytes: int = 0
    shared_bytes: int = 0
    reserved_shared_bytes: int = 0
    """What workgroup-scope matrices take of `shared_bytes`."""
    max_matrix_side: int = 0
    converts_matrices: bool = False
    """A matrix of sums can become an operand where it is."""
    import_alignment: int = 0
    """0 if host memory cannot be imported."""
    shapes: Sequence[MatrixShape] = ()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Adapter":
        shapes = tuple(MatrixShape(*shape) for shape in fields["shapes"])
        return cls(**{**fields, "lacks": tuple(fields["lacks"]), "shapes": shapes})

    @property
    def shares_host_memory(self) -> bool:
        return self.kind in ("integrated", "software")

    def shapes_for(self, tier: str, dtype: str) -> list[MatrixShape]:
        if self.distrusts("coopmat"):
            return []
        wide = tier == "coopmat2"
        return [each for each in self.shapes if each.dtype == dtype and bool(each.threads) == wide]

    def distrusts(self, feature: str) -> bool:
        return any(quirk.feature == feature and quirk.applies(self) for quirk in QUIRKS)

    @property
    def features(self) -> list[str]:
        present = {
            "software": self.kind == "software",
            "integrated": self.kind == "integrated",
            "host_import": self.import_alignment and not self.distrusts("host_import"),
            "subgroup.shuffle": self.shuffles,
            "coopmat.f16": self.shapes_for("coopmat", "float16"),
            "coopmat.bf16": self.shapes_for("coopmat", "bfloat16"),
            "coopmat2.conversions": self.converts_matrices and not self.distrusts("coopmat"),
            "coopmat2.workgroup": self.shapes_for("coopmat2", "float16"),
            "coopmat2.bf16": self.shapes_for("coopmat2", "bfloat16"),
        }
        return [feature for feature, has in present.items() if has]


class Quirk(NamedTuple):
    """A feature that some devices list and should not be taken up on."""

    feature: str
    applies: Callable[[Adapter], bool]


# All from llama.cpp's Vulkan backend; none has been tried here.
QUIRKS = (
    # AMD's own drivers list matrices on cards before RDNA3, which have neither them nor this dot.
    Quirk("coopmat", lambda it: it.driver in AMD_OWN_DRIVERS and not it.fast_packed_dot),
    # They slow down Intel's cards before Xe2, whose narrowest subgroup has 8 invocations.
    Quirk("coopmat", lambda it: it.vendor == INTEL and it.min_subgroup_size < 16),
    Quirk("host_import", lambda it: it.driver == MOLTENVK),
)
