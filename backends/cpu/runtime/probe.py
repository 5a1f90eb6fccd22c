"""Describes the processor."""

import contextlib
import platform

from opsdispatch.backends.cpu.runtime import loader
from opsdispatch.plugin import Device


def probe() -> list[Device]:
    features = [name for name, present in loader.extension().features().items() if present]
    return [Device(name=_processor_name(), features=features)]


def _processor_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return f"{platform.machine()} processor"
