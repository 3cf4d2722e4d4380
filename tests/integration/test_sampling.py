"""`--sample` loses no test, and no value of any parameter."""

import itertools
import types

from sampling import covering_sample


class Item:
    """What the sampler reads of a pytest item."""

    def __init__(self, test, marked, **params):
        self.test, self.nodeid = test, f"file.py::{test}[{params}]"
        self.callspec = types.SimpleNamespace(params=params)
        self.get_closest_marker = lambda name: marked


def grid(test, marked, **axes):
    rows = itertools.product(*axes.values())
    return [Item(test, marked, **dict(zip(axes, row, strict=True))) for row in rows]


def values(items):
    return {(item.test, *pair) for item in items for pair in item.callspec.params.items()}


def test_a_sample_has_every_value_in_as_few_cases_as_the_longest_parameter_has():
    items = grid("three", True, rule=range(40), how="abcd", flag=[False, True])
    items += grid("one", True, rule=range(3)) + grid("unmarked", False, a=range(4), b=range(4))
    kept = covering_sample(items)
    assert values(kept) == values(items) and len(kept) == 40 + 3 + 16
    assert kept == covering_sample(items)
    hows = [item.callspec.params["how"] for item in kept if item.test == "three"]
    assert [hows.count(how) for how in "abcd"] == [10] * 4
