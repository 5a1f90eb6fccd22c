"""Lets a test choose the method of each term."""

import itertools

import pytest

from opsdispatch.nn.fusion import orders


@pytest.fixture
def force(monkeypatch):
    """Overrides the choice of method for each term in turn, where the term allows it."""

    def set_methods(*choices):
        cheaper, turn = orders.cheaper_method, itertools.cycle(choices)

        def choose(term, *args):
            method, (sums_first, sources, targets) = cheaper(term, *args), next(turn)
            form, own, _ = term.attention
            if sums_first and orders.may_sum_first(term):
                method = method._replace(
                    form=form._replace(is_shared=True), width=term.source.shape[1]
                )
            has_targets = own.query_weight is not None
            return method._replace(copies_sources=sources, copies_targets=targets and has_targets)

        monkeypatch.setattr(orders, "cheaper_method", choose)

    return set_methods
