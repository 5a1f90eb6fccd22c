"""Suspends attention's dropout, so that runs on a padded and an unpadded batch can be compared."""

import contextlib
import threading
from collections.abc import Iterator

import torch

NO_CHANCE = 2.0**-64
"""It takes the steps of dropout, but is too little for any draw."""


class _State(threading.local):
    keeps_all = False


_state = _State()


def keeps_all_edges() -> bool:
    return not torch.compiler.is_compiling() and _state.keeps_all


@contextlib.contextmanager
def keeping_all_edges() -> Iterator[None]:
    outer, _state.keeps_all = _state.keeps_all, True
    try:
        yield
    finally:
        _state.keeps_all = outer
