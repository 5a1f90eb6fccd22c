"""Tells `FlopCounterMode` what the operators cost.

Importing its module would import Triton, so a counter learns the formulas when a call finds it.
"""

from collections.abc import Callable
from typing import Any

from opsdispatch._compat.modes import flop_registries

_formulas: dict[Any, Callable[..., int]] = {}


def register(operator: Any, formula: Callable[..., int]) -> None:
    """`formula` takes the operator's arguments."""
    _formulas[operator] = lambda *args, out_val=None: formula(*args)


def teach_counters() -> None:
    for registry in flop_registries():
        for operator, formula in _formulas.items():
            registry.setdefault(operator, formula)
