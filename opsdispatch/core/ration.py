"""Limits how often a function is recorded, since a recording takes as long as many calls."""

import weakref

CALLS_FOR_A_RECORDING = 64

_rations = weakref.WeakSet["Ration"]()


class Ration:
    """Each call earns one credit. The credit starts at, and is capped at, `free` recordings."""

    def __init__(self, free: int) -> None:
        self._free = free
        self.renew()
        _rations.add(self)

    def renew(self) -> None:
        self.credit = self._free * CALLS_FOR_A_RECORDING

    def spend(self) -> bool:
        """Spends the credit for one recording, or returns False if there is too little."""
        self.credit = min(self.credit, self._free * CALLS_FOR_A_RECORDING)
        if may := self.credit >= CALLS_FOR_A_RECORDING:
            self.credit -= CALLS_FOR_A_RECORDING
        return may


def renew_all() -> None:
    """Lets the next model be recorded at its first step, as it would be in a new process."""
    for each in list(_rations):
        each.renew()
