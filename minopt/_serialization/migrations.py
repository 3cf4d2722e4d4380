"""Opens what earlier releases stored: pickles, configs, and the entries of checkpoints and trees.

Before format 3, no rule kept a count. Bias correction read the counter `age` of `guarded` or
`accumulate`, the `since_restart` of a wrapper `restarted`, the `steps_since_sync` of a `lookahead`
that resets, or else the step: whichever was innermost. The first two become the rule's count here.
In the other cases the count is left unknown, and the next update takes it from the same source.
"""

import io
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, BinaryIO, NoReturn

import jax.numpy as jnp
import numpy as np

from .._base.axes import BY_RANK
from .._lift.counting import has_slots_that_need_calls
from .._lift.triple import Triple
from .._recipes.recipe import BUILT_IN, Recipe, load_made, unpickle_recipe
from .._schedules import constant
from .._selection import alternatives
from .._state import counts
from .._state.host import load_key
from .._state.node import Node, map_nodes, unpickle_node
from .._state.state import (
    OptimizerState,
    layout_and_root,
    load_join_point,
    make_state,
    unpickle_state,
)
from .archive import END_MARK, END_SIZE

_PACKAGE = __name__.partition(".")[0]
_UNKNOWN = np.float32(counts.UNKNOWN)


def _count_from_age(age: Any, is_behind_lookahead: bool) -> np.ndarray:
    """Returns the count to store for a rule. A state does not show whether a `lookahead` resets."""
    age = np.asarray(age)
    count = np.where(age > 0, counts.presumed(age), 0) if is_behind_lookahead else age
    return np.array(counts.encode(count))


# Entries by name: those of a checkpoint, a state dict, or a tree that another library stored.

_OLD_COUNTER = re.compile(r"(.*/)(age|since_restart|steps_since_sync)(?:_(\d+))?")
_COUNT = re.compile(rf"(?:.*/)?counters/(?:.*/)?({'|'.join(counts.NAMES)})(?:_\d+)?")


class Entries:
    """Says which stored entry each of today's is, and makes the counts that are not stored.

    `sources` maps today's name of each entry to its stored name, or to None for such a count. It
    lacks the entries that are gone, but keeps any that is merely unexpected.
    """

    def __init__(self, new_names: Mapping[str, str], wanted: Collection[str]) -> None:
        """`new_names` has each stored name's spelling once the wrapper `restarted` is left out."""
        self.sources: dict[str, str | None] = {
            name: None for name in wanted if _COUNT.fullmatch(name)
        }
        # For each old counter: how the names inside its wrapper begin, its kind, its name, and the
        # number with which the dicts of `to_optax` mark the inner ones of a kind.
        self._old_counters: list[tuple[str, str, str, int]] = []
        for old, new in new_names.items():
            counter = _OLD_COUNTER.fullmatch(new) if "counters/" in new else None
            is_gone = new not in wanted and (counter or _COUNT.fullmatch(new))
            if counter and counter[2] == "steps_since_sync":
                is_gone = False
            if counter and (is_gone or counter[2] == "steps_since_sync"):
                start, number = counter[1].removesuffix("counters/"), int(counter[3] or 1)
                self._old_counters.append((start, counter[2], old, number))
            if not is_gone:
                self.sources[new] = old

    def count(self, name: str, shape: tuple[int, ...], read: Callable[[str], Any]) -> np.ndarray:
        """Returns a count that is not stored. `read` gives an old counter by its stored name."""
        around = [
            (old.count("/"), kind, old)
            for start, kind, old, _ in sorted(self._old_counters, key=lambda counter: counter[3])
            if name.startswith(start) and counts.COUNT in name.rpartition("/")[2]
        ]
        ages = {(depth, kind): old for depth, kind, old in around if kind != "steps_since_sync"}
        if not ages:
            return np.full(shape, _UNKNOWN)
        # Those dicts do not show the order of two kinds of wrapper. The inner has the lesser count.
        innermost = max(ages)[0]
        age = np.min([read(old) for (depth, _), old in ages.items() if depth == innermost], axis=0)
        lookaheads = [depth for depth, kind, _ in around if kind == "steps_since_sync"]
        return _count_from_age(age, any(depth >= innermost for depth in lookaheads))


def entries_of_file(stored: Iterable[str], wanted: Collection[str]) -> Entries:
    """Matches the names in a checkpoint or a state dict, in which wrappers appear by name."""

    def without_restarted(name: str) -> str:
        while name not in wanted and "/restarted/" in name:
            name = "/".join(name.rsplit("/restarted/", 1))
        return name

    return Entries({name: without_restarted(str(name)) for name in stored}, wanted)


def entries_of_tree(stored: Collection[str], wanted: Collection[str]) -> Entries:
    """Matches the paths in a pytree, in which only its counter shows where `restarted` was."""
    counter = "counters/since_restart"
    is_users = any(name.endswith(counter) for name in wanted)
    nodes = [
        name.removesuffix(counter) for name in stored if name.endswith(counter) and not is_users
    ]

    def without_restarted(name: str) -> str:
        for node in sorted(nodes, key=len, reverse=True):
            if name.startswith(node + "inner/"):
                name = node + name.removeprefix(node + "inner/")
        return name

    return Entries({name: without_restarted(name) for name in stored}, wanted)


def is_same_optimizer(stored: str, expected: str) -> bool:
    """Returns whether a checkpoint's optimizer, such as `restarted(adam)`, is the expected one."""
    plain = re.compile(r"\brestarted\(|\)")
    return plain.sub("", stored) == plain.sub("", expected)


# Files.

# With `frozen=False`, one release listed an adjustable value named "params" but did not write it.
NEVER_WRITTEN = "counters/params"
_COMMENT_SIZE = 8


class _WithoutComment(io.BufferedReader):
    """A zip file that seems to end before its comment."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        super().__init__(io.FileIO(file.fileno(), closefd=False))
        self._size = size

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return (
            super().seek(self._size + offset)
            if whence == os.SEEK_END
            else super().seek(offset, whence)
        )

    def read(self, size: int | None = -1, /) -> bytes:
        start = self.tell()
        left = max(self._size - start, 0)
        data = super().read(left if size is None or size < 0 else min(size, left))
        # The last two bytes are the comment's length.
        return data if start + len(data) < self._size else data[:-2] + bytes(min(len(data), 2))


def without_comment(file: BinaryIO) -> BinaryIO:
    """Returns a checkpoint without the checksum that earlier releases put in the zip's comment.

    A comment makes `zipfile` search for the last record, and an offset in it may spell its mark.
    """
    size = file.seek(0, os.SEEK_END) - _COMMENT_SIZE
    file.seek(max(size - END_SIZE, 0))
    record = file.read(END_SIZE)
    has_comment = record.startswith(END_MARK) and record.endswith(
        _COMMENT_SIZE.to_bytes(2, "little")
    )
    return _WithoutComment(file, size) if has_comment else file


# Calls of makers, in configs and pickles.


def _unchecked(pattern: Any) -> Any:
    """Returns a pattern of `by_path` in a spelling whose alternatives may match nothing."""
    if not isinstance(pattern, str) or len(alternatives(pattern)) < 2:
        return pattern
    flags, rest = re.split(r"^((?:\(\?[a-zA-Z]+\))*)", pattern, maxsplit=1)[1:]
    return f"{flags}(?:{rest})"


def arguments_of_today(maker: Any, arguments: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns the arguments with which a maker does what these did in a config or a pickle."""
    name = maker.__name__
    if version > 1 or BUILT_IN.get(name) is not maker:
        return arguments
    match name, arguments:
        case ("muon" | "soap" | "per_matrix", _) if arguments.get("axes") is None:
            return arguments | {"axes": BY_RANK}
        case "decayed", _:
            return {"coupled": False} | arguments
        case "clipped", _:
            zeros = [k for k, x in arguments.items() if isinstance(x, int | float) and x == 0]
            return arguments | dict.fromkeys(zeros, constant(0.0))
        case "polynomial_decay", {"decay_steps": float(steps)} if 0 < steps < 1:
            return arguments | {"decay_steps": 1}
        case "by_path", {"patterns": dict(patterns)}:
            return arguments | {"patterns": {_unchecked(k): x for k, x in patterns.items()}}
        case "by_path", {"patterns": list(pairs)}:
            return arguments | {"patterns": [[_unchecked(k), *rest] for k, *rest in pairs]}
    return arguments


def restarted(inner: Any) -> NoReturn:
    """Stands for a wrapper that is gone. Old pickles look it up by this name."""
    raise TypeError(
        "restarted is gone, since every rule now counts its own updates: write opt in place of "
        "restarted(opt)"
    )


def load_recipe(version: int, maker: Any, arguments: dict[str, Any]) -> Recipe:
    """Returns the recipe in a pickle of format 1. The oldest hold a built-in maker's name."""
    if maker in (restarted, "restarted"):
        return arguments["inner"]
    maker = BUILT_IN[maker] if isinstance(maker, str) else maker
    return unpickle_recipe(version, maker, arguments_of_today(maker, arguments, version))


def without_restarted(entry: Any, custom: Collection[str]) -> Any:
    """Returns a config's entry, or the one inside it if it names the wrapper that is gone."""
    match entry:
        case {"name": "restarted", "args": {"inner": inner}} if "restarted" not in custom:
            return without_restarted(inner, custom)
    return entry


# Nodes in pickles.


def _built_in_roles(node: Node) -> Any:
    """Returns the roles that a node's maker declares today, or None if that is a user's."""
    return getattr(getattr(BUILT_IN.get(node.maker_name or ""), "_maker", None), "roles", None)


def _with_age(node: Node, age: Any, is_behind_lookahead: bool = False) -> Node:
    """Returns a nest in which each rule that has found no count further inside has this one."""
    if node.children:
        is_behind_lookahead |= "steps_since_sync" in node.counters
        return node.with_children(
            {k: _with_age(child, age, is_behind_lookahead) for k, child in node.children.items()}
        )
    roles = _built_in_roles(node)
    if (roles and not roles.reads_count) or np.any(
        node.counts.get(counts.COUNT, _UNKNOWN) != _UNKNOWN
    ):
        return node
    return node.with_counts({counts.COUNT: _count_from_age(age, is_behind_lookahead)})


def load_node(*fields: Any) -> Node:
    """Returns the node in a pickle of format 1, whose inner nodes have been loaded already.

    The arguments are the first six fields of `Node`, the names of the entries that a reset keeps,
    and the roles, which the oldest pickles lack. A count that only the maker's arguments show to be
    needed, as a seed's is, is left to the first update or to `migrate`.
    """
    lasting, *stored_roles = fields[6:]
    by_name = {name: role for name, role in dict(*stored_roles).items() if role != "age"}
    node = unpickle_node(1, list(fields[:6]), lasting, by_name)
    if node.maker_name == "restarted" and node.counters.keys() == {"since_restart"}:
        return _with_age(node.inner, node.counters["since_restart"])
    for name in dict(*stored_roles).keys() - by_name.keys():  # A user's wrapper kept the count.
        node = node.replace(inner=_with_age(node.inner, node.counters[name]))
    if roles := _built_in_roles(node):
        node = unpickle_node(1, list(fields[:6]), lasting, roles.for_pickle())
    if roles and roles.clock:
        counters = dict(node.counters)
        return node.replace(inner=_with_age(node.inner, counters.pop("age")), counters=counters)
    if roles.reads_count if roles else node.maker_name and node.slot_order:
        node = node.with_counts({counts.COUNT: _UNKNOWN})
    if any(node.role(name) == "point" for name in node.slots):
        node = node.with_counts({counts.CALLS: _UNKNOWN})
    return node


def load_state(version: int, marked: Any, root: Node | None) -> OptimizerState:
    """Returns the state in a pickle of format 1. Only now do all its nodes show their dtypes."""

    def with_calls(node: Node) -> Node:
        is_kit = node.maker_name and (node.slot_order or node.children)
        lacking = (
            {counts.CALLS: jnp.asarray(_UNKNOWN)}
            if is_kit and has_slots_that_need_calls(node)
            else {}
        )
        return node.with_counts(lacking | node.counts)

    layout, root = layout_and_root(unpickle_state(version, marked, root))
    return make_state(layout, map_nodes(with_calls, root))


# The modules that pickles name.

# Modules that a release had, and that are now gone or no longer define something that it pickled.
_OLD_MODULES = (
    "_core",
    "_core.decorators",
    "_core.host",
    "_core.lift",
    "_core.node",
    "_core.recipe",
    "_core.state",
    "_core.triple",
    "_norms",
    "_recipes.recipe",
    "_sharding",
    "_slots",
    "_state.node",
    "_state.state",
    "_tools.slots",
    "_training",
    "_wrappers.accumulate",
    "_wrappers.guarded",
    "_wrappers.restarted",
)
_PICKLED = (
    Triple,
    load_join_point,
    load_key,
    load_made,
    load_node,
    load_recipe,
    load_state,
    restarted,
)


def _resolve_in(path: str, known: Mapping[str, Any]) -> None:
    """Gives a module a `__getattr__` that finds these names. One that is gone is made anew."""

    def module_getattr(name: str) -> Any:
        if name not in known:
            raise AttributeError(f"module {path!r} has no attribute {name!r}")
        return known[name]

    vars(sys.modules.setdefault(path, types.ModuleType(path)))["__getattr__"] = module_getattr


def install_old_modules(public: Mapping[str, Any]) -> None:
    """Makes every old module path resolve the `public` names, and the private ones in pickles.

    A pickle stores a function or a class as a module and a name. Public functions now report a
    public module, but earlier releases stored the private one that defined them.
    """
    known: dict[str, Any] = {value.__name__: value for value in _PICKLED}
    for name in _OLD_MODULES:
        _resolve_in(f"{_PACKAGE}.{name}", known | {"Node": load_node, **public})
    _resolve_in(_PACKAGE, {"restarted": restarted})
