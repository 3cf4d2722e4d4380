"""Chooses the cases that `--sample` runs."""

import random
from collections import Counter


def _values(item):
    """A case's value for each parameter. Cases that share a value share the object."""
    return [(name, id(value)) for name, value in item.callspec.params.items()]


def _cover(cases, seed):
    """A few cases that between them have every value of every parameter, about equally often."""
    cases = random.Random(seed).sample(cases, len(cases))
    uses, chosen = Counter(), []

    def merit(case):
        counts = [uses[value] for value in _values(case)]
        return counts.count(0), -sum(counts)

    while merit(best := max(cases, key=merit))[0]:
        chosen.append(best)
        uses.update(_values(best))
    return chosen


def covering_sample(items):
    """All items, except that a test with the mark `sampled` keeps only a cover of its cases.

    The test's name seeds the choice, so each test pairs the values in its own way.
    """
    sampled = {}
    for item in items:
        if item.get_closest_marker("sampled"):
            sampled.setdefault(item.nodeid.partition("[")[0], []).append(item)
    dropped = set()
    for name, cases in sampled.items():
        dropped |= set(cases) - set(_cover(cases, name))
    return [item for item in items if item not in dropped]
