"""Chooses the cases that `--sample` runs."""

import random
from collections import Counter


def _values(item):
    """A case's value for each parameter, in a form that is the same in every test and process."""
    return [
        (name, value if isinstance(value, str) else (item.originalname, index))
        for name, value in item.callspec.params.items()
        for index in [item.callspec.indices[name]]
    ]


def sample(items):
    """All items, except that a test with the mark `sampled(n)` keeps only `n` of its cases.

    It keeps those whose values have been used least so far, so each optimizer meets several tests.
    With `sampled(0)`, which suits a slow test of one case, it keeps none.
    """
    sampled = {}
    for item in items:
        if item.get_closest_marker("sampled"):
            sampled.setdefault(item.nodeid.partition("[")[0], []).append(item)
    uses, dropped = Counter(), set()
    for name, cases in sampled.items():
        [count] = cases[0].get_closest_marker("sampled").args
        random.Random(name).shuffle(cases)
        for _ in range(min(count, len(cases))):
            best = min(cases, key=lambda case: sum(uses[value] for value in _values(case)))
            uses.update(_values(best))
            cases.remove(best)
        dropped.update(cases)
    return [item for item in items if item not in dropped]
