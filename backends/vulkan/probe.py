"""Lists the Vulkan devices without loading a driver into this process.

`auto` probes on ordinary CPU calls. Drivers start threads that do not survive a fork, print
warnings and sometimes crash, so a short-lived process asks them instead.
"""

import functools
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from opsdispatch.backends.vulkan.adapter import Adapter
from opsdispatch.plugin import Device, Unavailable

_TIMEOUT_SECONDS = 30
_BEST_FIRST = ("discrete", "integrated", "virtual", "software")
_ANSWER, _NO_LOADER = "adapters: ", "no loader"
_INSTALL_DRIVER = "install your GPU's Vulkan driver (on Debian or Ubuntu, mesa-vulkan-drivers)"

# This folder is imported as a package of its own, since opsdispatch would bring torch with it.
_PROGRAM = f"""
import sys, types
package = sys.modules["surveyor"] = types.ModuleType("surveyor")
package.__path__, sys.path[:] = sys.argv[1:2], sys.argv[2:]
try:
    import vulkan
except OSError:
    sys.exit({_NO_LOADER!r})
from surveyor import api, survey
try:
    print("\\n" + {_ANSWER!r} + survey.report())
except api.VulkanError as error:
    sys.exit(str(error))
"""


def _survey() -> list[Adapter]:
    if importlib.util.find_spec("vulkan") is None:
        raise Unavailable(
            "the package `vulkan` is not installed",
            remedy="run `pip install '.[vulkan]'` in a clone of opsdispatch",
        )
    if not sys.executable or getattr(sys, "frozen", False):
        raise Unavailable("there is no Python interpreter to ask the drivers from")
    command = [
        sys.executable,
        "-S",
        "-c",
        _PROGRAM,
        str(Path(__file__).parent),
        *map(str, sys.path),
    ]
    try:
        finished = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error if isinstance(error, OSError) else f"no answer in {_TIMEOUT_SECONDS} s"
        raise Unavailable(f"the Vulkan drivers could not be asked: {cause}") from error
    for line in finished.stdout.splitlines():
        if line.startswith(_ANSWER):
            return [Adapter.from_json(each) for each in json.loads(line.removeprefix(_ANSWER))]
    last_words = finished.stderr.strip().rpartition("\n")[2]
    if last_words == _NO_LOADER:
        raise Unavailable(
            "there is no Vulkan loader", remedy="install it (on Debian or Ubuntu, libvulkan1)"
        )
    if finished.returncode < 0:
        last_words = f"it crashed with signal {-finished.returncode}"
    raise Unavailable(f"no Vulkan driver works ({last_words})", remedy=_INSTALL_DRIVER)


@functools.cache
def adapters() -> tuple[Adapter, ...]:
    """The usable devices, the likely fastest first. A `Device.index` is a place in this."""
    found = _survey()
    usable = [adapter for adapter in found if not adapter.lacks]
    if not usable:
        reasons = "; ".join(f"{each.name} lacks {' and '.join(each.lacks)}" for each in found)
        raise Unavailable(reasons or "the Vulkan drivers list no device", remedy=_INSTALL_DRIVER)
    return tuple(sorted(usable, key=lambda adapter: _BEST_FIRST.index(adapter.kind)))


def probe() -> list[Device]:
    return [
        Device(name=adapter.name, index=index, features=adapter.features)
        for index, adapter in enumerate(adapters())
    ]
