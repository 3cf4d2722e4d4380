"""`--sample` keeps as many cases as a mark says, and spreads the optimizers over the tests."""

import itertools
import types
from collections import Counter

from sampling import sample


class Item:
    """What the sampler reads of a pytest item."""

    def __init__(self, test, count, **params):
        self.originalname, self.nodeid = test, f"file.py::{test}[{params}]"
        self.callspec = types.SimpleNamespace(params=params, indices=params)
        mark = None if count is None else types.SimpleNamespace(args=(count,))
        self.get_closest_marker = lambda name: mark


def grid(test, count, **axes):
    rows = itertools.product(*axes.values())
    return [Item(test, count, **dict(zip(axes, row, strict=True))) for row in rows]


def test_a_sample_has_every_test_and_each_optimizer_equally_often():
    names = [f"rule {n}" for n in range(8)]
    items = [item for n in range(6) for item in grid(f"wide {n}", 4, name=names, flag=[0, 1])]
    items += grid("short", 4, size=range(3)) + grid("unmarked", None, a=range(4), b=range(4))
    kept = sample(items)
    tests = Counter(item.originalname for item in kept)
    assert list(tests.values()) == [4] * 6 + [3, 16] and kept == sample(items)
    assert Counter(item.callspec.params.get("name") for item in kept[:24]) == dict.fromkeys(
        names, 3
    )


def test_a_test_of_one_case_can_be_left_out_of_the_sample():
    slow, quick = Item("slow", 0), Item("quick", None)
    del slow.callspec, quick.callspec
    assert sample([slow, quick]) == [quick]
