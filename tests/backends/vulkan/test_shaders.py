import os
import re
import subprocess
from pathlib import Path

import pytest

from opsdispatch.backends.vulkan.runtime import shaders


@pytest.fixture
def glslc(missing):
    """Another version would compile to other bytes."""
    return os.environ.get("GLSLC") or missing("needs the pinned glslc, which `make test` installs")


def test_the_shipped_spirv_is_fresh(glslc):
    fresh = shaders.compile_all(glslc)
    assert not shaders.stale(fresh), "run `make shaders`"
    assert shaders.stale({**fresh, "copy.spv": b""}) == ["copy.spv"]


def test_even_the_shaders_that_cannot_run_here_are_valid(glslc):
    binaries = list(shaders.BINARIES.glob("*.spv"))
    assert any("coopmat2" in binary.name for binary in binaries)
    for binary in binaries:
        version = "vulkan1.3" if "coopmat" in binary.name else "vulkan1.2"
        validator = Path(glslc).with_name("spirv-val")
        subprocess.run([validator, "--target-env", version, binary], check=True)


def test_no_shader_has_a_bfloat16_accumulator_which_devices_do_not_list(glslc):
    disassembler, uses = Path(glslc).with_name("spirv-dis"), set()
    for binary in shaders.BINARIES.glob("*.bfloat16.spv"):
        text = subprocess.check_output([disassembler, binary], text=True)
        uses.update(re.findall(r"OpTypeCooperativeMatrixKHR %bfloat16 .* %uint_(\d)$", text, re.M))
    assert uses == {"0", "1"}  # the left and the right operand
