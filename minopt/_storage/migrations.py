"""Opens what earlier releases stored: pickles, configs, and the entries of checkpoints and trees.

Before format 3, no rule kept a count. Bias correction read the counter `age` of `guarded` or
`accumulate`, the `since_restart` of a wrapper `restarted`, the `steps_since_sync` of a `lookahead`
that resets, or else the step: whichever was innermost. The first two become the rule's count here.
In the other cases the count is left unknown, and the next update takes it from the same source.
"""

import itertools
import math
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .. import _pickle_names
from .._arguments.by_path import alternatives
from .._arguments.recipe import BUILT_IN, Recipe, unpickle_recipe
from .._arguments.schedules import constant
from .._matrices.axes import BY_RANK
from .._numerics.arrays import is_narrow
from .._numerics.paths import by_keys, format_path, leaf_paths, unboxed
from .._stages.stage import has_slots_that_need_calls
from .._state import counts, flat
from .._state.host import to_numpy
from .._state.layout import shared_key
from .._state.node import Node, map_nodes, named_counters, named_entries, unpickle_node
from .._state.state import OptimizerState, layout_and_root, make_state, unpickle_state
from ..interop._from_optax import Place, places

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
_SKIP_NAMES = "skipped", "skipped_in_a_row"  # `accumulate` has gained these.
_SKIPS = re.compile(r"(?:.*/)?counters/(?:.*/)?skipped(_in_a_row)?(?:_\d+)?")


class Entries:
    """Says which stored entry each of today's is, and makes the counts that are not stored.

    `sources` maps today's name of each entry to its stored name, or to None for such a count. It
    lacks the entries that are gone, but keeps any that is merely unexpected.
    """

    def __init__(self, new_names: Mapping[str, str], wanted: Collection[str]) -> None:
        """`new_names` has each stored name's spelling once the wrapper `restarted` is left out."""
        self.sources: dict[str, str | None] = {
            name: None for name in wanted if _COUNT.fullmatch(name) or _SKIPS.fullmatch(name)
        }
        # For each old counter: how the names inside its wrapper begin, its kind, its name, and the
        # number with which the dicts of `to_optax` mark the inner ones of a kind.
        self._old_counters: list[tuple[str, str, str, int]] = []
        for old, new in new_names.items():
            counter = _OLD_COUNTER.fullmatch(new) if "counters/" in new else None
            is_sync = counter and counter[2] == "steps_since_sync"
            is_gone = new not in wanted and not is_sync and (counter or _COUNT.fullmatch(new))
            if counter and (is_gone or is_sync):
                start, number = counter[1].removesuffix("counters/"), int(counter[3] or 1)
                self._old_counters.append((start, counter[2], old, number))
            if not is_gone:
                self.sources[new] = old

    def count(self, name: str, shape: tuple[int, ...], read: Callable[[str], Any]) -> np.ndarray:
        """Returns a count that is not stored. `read` gives an old counter by its stored name."""
        if _SKIPS.fullmatch(name):
            return np.zeros(shape, np.int32)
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


# Trees of the bridges to optax, as dicts by the keys of their arrays.

Keys = tuple[str, ...]
_SEARCH_LIMIT = 200_000  # The most steps in the search for the leaves of one shared buffer.
_OWN_STATE_ADVICE = (
    "\nThis is the form of to_optax(opt, like_params=False), which may not show which group a leaf "
    "is in. Make `like` with that keyword, and migrate into it. Then go on in that form, or "
    "convert the result with set_state(tx.init(params), *get_state(opt, opt_state, params)). "
    'CHANGELOG.md has the lines for Flax, under "Stored states"'
)


def _below(arrays: Mapping[Keys, Any], start: Keys) -> dict[Keys, Any]:
    """Returns the arrays whose keys begin with `start`, by the rest of their keys."""
    return {keys[len(start) :]: x for keys, x in arrays.items() if keys[: len(start)] == start}


def _from_pair(old: Mapping[Keys, Any], like: OptimizerState) -> dict[Keys, Any]:
    """Returns the arrays of a state of `from_optax`, which was `(params, optax's state)`."""
    layout, root = layout_and_root(like)
    paths = arrays_by_keys(layout.tree_def.unflatten(layout.paths))
    weights, arrays = _below(old, ("0",)), _below(old, ("1",))
    new: dict[Keys, Any] = {}
    found = {("0", *leaf): Place("params", leaf) for leaf in weights}
    found |= {("1", *keys): place for keys, place in places(arrays, weights).items()}
    for keys, (name, leaf, index) in found.items():
        path = "" if leaf is None else paths.get(leaf, "/".join(leaf))
        if leaf is None:
            new["_root", "inner", "counters", name] = old[keys]
        elif path not in root.slots["params"]:
            new["_root", "inner", "slots", name, path, *index] = old[keys]
        elif name == "params":  # optax kept moments for an integer too.
            new["_root", "slots", name, path] = old[keys]
    for keys, x in arrays_by_keys(like).items():
        if is_narrow(getattr(new.get(keys), "dtype", int)):  # It now has float32 in most places.
            new[keys] = new[keys].astype(x.dtype)
    return new


def _by_first_key(arrays: Mapping[Keys, Any]) -> dict[str, dict[Keys, Any]]:
    """Returns the arrays by their first key, and then by the rest of their keys."""
    groups: dict[str, dict[Keys, Any]] = {}
    for keys, x in arrays.items():
        groups.setdefault(keys[0], {})[keys[1:]] = x
    return groups


def _to_node(arrays: Mapping[Keys, Any]) -> Any:
    """Returns the node that was stored as these arrays. Each entry holds its own by their keys."""
    parts = _by_first_key(arrays)
    if not parts.keys() <= {"inner", "slots", "counters"}:  # The groups of a partition.
        return {label: _to_node(group) for label, group in parts.items()}
    slots, counters = (_by_first_key(parts.get(part, {})) for part in ("slots", "counters"))
    if "should_skip" in counters and counters.keys() & {"mini_step", *_SKIP_NAMES}:
        # Inner counters are numbered after all that this wrapper has today, even an empty report.
        zeros: Any = {(): np.zeros(np.shape(counters["should_skip"][()]), np.int32)}
        counters = dict.fromkeys(_SKIP_NAMES, zeros) | {"report": {}} | counters
    return Node(_to_node(parts["inner"]) if "inner" in parts else None, slots, counters)


def _leaves_of_buffer(key: str, size: int, leaves: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Returns those of the `(path, shape)` pairs that have this key as a shared buffer, if any.

    The key is a digest, and the dicts of `to_optax` do not say which group a leaf is in. So this
    searches, beginning with runs of neighbours.
    """
    sizes = [math.prod(shape) for _, shape in leaves]
    size_from = list(itertools.accumulate(reversed(sizes), initial=0))[::-1]
    index_from = {left: n for n, left in enumerate(size_from)}
    stack: list[tuple[int, int, Sequence[int]]] = [(0, size, ())]
    for n, left in enumerate(size_from):
        if left - size in index_from:
            stack.append((len(leaves), 0, range(n, index_from[left - size])))
    for _ in range(_SEARCH_LIMIT):
        if not stack:
            break
        n, left, chosen = stack.pop()
        if left == 0 and shared_key([leaves[m] for m in chosen]) == key:
            return [leaves[m] for m in chosen]
        if 0 < left <= size_from[n]:
            stack += [(n + 1, left, chosen), (n + 1, left - sizes[n], (*chosen, n))]
    return []


def _split_buffers(
    slots: Mapping[str, Mapping[Keys, Any]], like: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[Keys, Any]]:
    """Returns the arrays of each slot, with its shared buffers split into leaves.

    `slots` has them by a buffer's key, and `like` has those that are wanted by a leaf's path.
    A buffer whose leaves are not found stays whole, and `migrate` then reports a difference.
    """
    split = {name: dict(slot) for name, slot in slots.items()}
    shared = {keys[0] for slot in slots.values() for keys in slot if keys[0].startswith("shared-")}
    for key in shared:
        buffers = {name: to_numpy(x[key,]) for name, x in slots.items() if (key,) in x}
        if not (names := [name for name in buffers if name in like]):
            continue
        name = min(names, key=lambda name: (name == "master", buffers[name].ndim))
        # Leaves share a buffer only if they have the same slots, and a master copy or none.
        classes: dict[Any, list[tuple[str, Any]]] = {}
        for path, x in like[name].items():
            own = frozenset(other for other in like if path in like[other])
            if own | {"master"} == {*names, "master"} and (path,) not in split[name]:
                classes.setdefault(own, []).append((path, x.shape[buffers[name].ndim - 1 :]))
        size = buffers[name].shape[-1]
        leaves = next(filter(None, (_leaves_of_buffer(key, size, x) for x in classes.values())), [])
        for name in names if leaves else ():
            del split[name][key,]
            pieces = flat.split(buffers[name], tuple(shape for _, shape in leaves))
            split[name] |= {(path,): x for (path, _), x in zip(leaves, pieces, strict=True)}
    return split


def _from_own_state(old: Mapping[Keys, Any], like_slots: Any) -> dict[Keys, Any]:
    """Returns the arrays of the dicts of `to_optax`, from those of its earlier default form."""
    root = _to_node(_below(old, ("state", "_root")))
    nest = root.inner or Node()
    new: dict[Keys, Any] = {("step",): old["step",]}
    for name, arrays in (named_counters(nest) | root.counters).items():
        new |= {("counters", name, *keys): x for keys, x in arrays.items()}
    slots: dict[str, dict[Keys, Any]] = {}
    for public, node, name in named_entries(nest, "slots"):
        for keys, x in node.slots[name].items():
            slot = {"params": "master"}.get(public, public) + "_scales" * (keys[-1] == "scales")
            is_coded = keys[-1] in ("codes", "scales")
            slots.setdefault(slot, {})[keys[:-1] if is_coded else keys] = x
    wanted = {
        name: dict(zip(leaf_paths(jax.tree.structure(tree)), jax.tree.leaves(tree), strict=True))
        for name, tree in like_slots.items()
    }
    for name, by_leaf in _split_buffers(slots, wanted).items():
        spellings = _keys_by_leaf(like_slots.get(name))
        for (leaf, *rest), x in by_leaf.items():
            unboxed_leaf = leaf.removesuffix(".value") or "."
            found = spellings.get((leaf, *rest), spellings.get((unboxed_leaf, *rest)))
            if found is not None or name != "master":  # Other weights belong to the model.
                new["slots", name, *((leaf, *rest) if found is None else found)] = x
    return new


def _keys_by_leaf(slot: Any) -> dict[Keys, Keys]:
    """Returns the keys of each array in a slot, by a leaf's path and the array's keys within that.

    The slot does not show where a leaf's path ends, so this has every possible place.
    """
    found: dict[Keys, Keys] = {}
    paths = jax.tree.leaves_with_path(plain := unboxed(slot))
    for (path, _), keys, stored in zip(paths, by_keys(plain), arrays_by_keys(slot), strict=True):
        found |= {(format_path(path[:n]), *keys[n:]): stored for n in range(len(path) + 1)}
    return found


def _subtree(tree: Any, keys: Keys) -> Any:
    """Returns the part of a pytree that is at these keys, or None."""
    for key in keys:
        children = jax.tree.leaves_with_path(tree, lambda x, parent=tree: x is not parent)
        by_key = {jax.tree_util.keystr(path, simple=True): x for path, x in children}
        tree = by_key.get(key)
    return tree


def arrays_by_keys(tree: Any) -> dict[Keys, Any]:
    """Returns each leaf by its keys, but for the `value` of a Flax box, which may not be stored."""
    arrays, leaves = {}, by_keys(tree)
    # A box has no other key.
    no_boxes = {keys[:n] for keys in leaves for n, key in enumerate(keys) if key != "value"}
    for keys, x in leaves.items():
        while keys[-1:] == ("value",) and keys[:-1] not in no_boxes:
            keys = keys[:-1]
        arrays[keys] = x
    return arrays


def _give_skips_to_guarded(arrays: dict[Keys, Any], wanted: Collection[Keys]) -> None:
    """Renames the counters of skips in old dicts of `accumulate(guarded(...), skip=)`.

    Those have the same keys as the dicts of `guarded(accumulate(..., skip=))`, in which the name
    is right. But only inside does `guarded` lag behind the other clock by no more than its skips.
    """
    for *start, name in [keys for keys in wanted if "counters" in keys and keys not in arrays]:
        if found := re.fullmatch(r"(.*)skipped_(\d)", name):
            old, group = _below(arrays, tuple(start)), found[1]
            outer, inner = f"_{int(found[2]) - 1}".removesuffix("_1"), f"_{found[2]}"
            clock, inner_clock = (old.get((f"{group}gradient_step{n}",), 0) for n in (outer, inner))
            if np.all(clock - inner_clock <= old.get((f"{group}skipped{outer}",), -np.inf)):
                for counter in (group + skips for skips in _SKIP_NAMES):
                    arrays[*start, counter + inner] = arrays.pop((*start, counter + outer))


def arrays_of_today(like: Any, stored: Any) -> tuple[dict[Keys, Any], str]:
    """Returns the stored arrays, with each state of a bridge to optax in the form of `like`.

    The second result is advice for the case that they do not fit.
    """
    arrays, wanted, advice = arrays_by_keys(stored), arrays_by_keys(like), ""
    _give_skips_to_guarded(arrays, wanted)

    def nests(tree: Mapping[Keys, Any]) -> set[Keys]:
        return {keys[: keys.index("_root")] for keys in tree if "_root" in keys}

    def replace(start: Keys, new: Mapping[Keys, Any]) -> None:
        for keys in _below(arrays, start):
            del arrays[start + keys]
        arrays.update({start + keys: x for keys, x in new.items()})

    for start in nests(arrays) ^ nests(wanted):
        outer, state = start[:-1], _subtree(like, start)
        if start[-1:] == ("state",) and state is None and (*outer, "step") in arrays:
            like_slots = _subtree(like, (*outer, "slots")) or {}
            replace(outer, _from_own_state(_below(arrays, outer), like_slots))
            advice = _OWN_STATE_ADVICE
        elif state is not None and layout_and_root(state)[1].inner.maker_name == "from_optax":
            replace(start, _from_pair(_below(arrays, start), state))
    return arrays, advice


# Files.

# With `frozen=False`, one release listed an adjustable value named "params" but did not write it.
NEVER_WRITTEN = "counters/params"
_COMMENT_SIZE = 8
_END_MARK, _END_SIZE = b"PK\5\6", 22  # Of the record with which a zip ends, before its comment.


def without_comment(file: BinaryIO) -> Any:
    """Returns a checkpoint without the checksum that earlier releases put in the zip's comment.

    A comment makes `zipfile` search for the last record, and an offset in it may spell its mark.
    """
    end = file.seek(0, os.SEEK_END) - _COMMENT_SIZE
    start = file.seek(max(end - _END_SIZE, 0))
    record = file.read(_END_SIZE)  # Its last two bytes are the comment's length.
    if not record.startswith(_END_MARK) or record[-2:] != bytes([_COMMENT_SIZE, 0]):
        return file

    def seek(offset: int, whence: int = os.SEEK_SET) -> int:
        return file.seek(offset - _COMMENT_SIZE * (whence == os.SEEK_END), whence)

    def read(size: int = -1) -> bytes:
        return record[:-2] + bytes(2) if file.tell() == start else file.read(size)

    return types.SimpleNamespace(read=read, seek=seek, tell=file.tell, seekable=file.seekable)


# Calls of makers, in configs and pickles.


def _unchecked(pattern: Any) -> Any:
    """Returns a pattern of `by_path` in a spelling whose alternatives may match nothing."""
    if not isinstance(pattern, str) or len(alternatives(pattern)) < 2:
        return pattern
    flags, rest = re.split(r"^((?:\(\?[a-zA-Z]+\))*)", pattern, maxsplit=1)[1:]
    return f"{flags}(?:{rest})"


def arguments_of_today(maker: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments with which a maker does what these did in format 1."""
    if BUILT_IN.get(name := maker.__name__) is not maker:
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
        case "by_path", {"patterns": [*pairs]}:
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
    return unpickle_recipe(version, maker, arguments_of_today(maker, arguments))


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
        inner = {k: _with_age(x, age, is_behind_lookahead) for k, x in node.children.items()}
        return node.with_children(inner)
    roles = _built_in_roles(node)
    count = node.counts.get(counts.COUNT, _UNKNOWN)
    if (roles and not roles.reads_count) or np.any(count != _UNKNOWN):
        return node
    return node.with_counts({counts.COUNT: _count_from_age(age, is_behind_lookahead)})


def load_node(*fields: Any) -> Node:
    """Returns the node in a pickle of format 1, whose inner nodes have been loaded already.

    The arguments are the first six fields of `Node`, the names of the entries that a reset keeps,
    and the roles, which the oldest pickles lack. A count that only the maker's arguments show to be
    needed, as a seed's is, is left to the first update or to `migrate`.
    """
    lasting, *stored_roles = fields[6:]
    stored = dict(*stored_roles)  # It marks the clock, and a user's count, as if by roles.
    by_name = {name: role for name, role in stored.items() if role not in ("age", "clock")}
    clock = next((name for name, role in stored.items() if role == "clock"), None)
    old_roles = dict(by_name=by_name, lasting=lasting, clock=clock, axes=None)
    node = unpickle_node(1, list(fields[:6]), old_roles)
    if node.maker_name == "restarted" and node.counters.keys() == {"since_restart"}:
        return _with_age(node.inner, node.counters["since_restart"])
    for name in (name for name, role in stored.items() if role == "age"):
        node = node.replace(inner=_with_age(node.inner, node.counters[name]))
    if roles := _built_in_roles(node):
        node = unpickle_node(1, list(fields[:6]), roles.with_axes(None).for_pickle(node.entries))
    if roles and roles.clock:
        counters = dict(node.counters)
        for name in _SKIP_NAMES if "should_skip" in counters else ():
            counters.setdefault(name, np.zeros(np.shape(counters["should_skip"]), np.int32))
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
        if is_kit and has_slots_that_need_calls(node) and counts.CALLS not in node.counts:
            return node.with_counts({counts.CALLS: jnp.asarray(_UNKNOWN)})
        return node

    layout, root = layout_and_root(unpickle_state(version, marked, root))
    return make_state(layout, map_nodes(with_calls, root))


# The modules that pickles name.

# The names that an earlier release's pickles look up in a module which no longer defines them.
_OLD_NAMES = {
    "_base.coding": "Coded",
    "_base.leaves": "Rows",
    "_core.decorators": "optimizer wrapper",
    "_core.host": "load_key",
    "_core.lift": "optimizer",
    "_core.node": "Node",
    "_core.recipe": "load_made load_recipe",
    "_core.state": "JoinPoint OptimizerState load_join_point load_state pack_optimizer_state "
    "unpack_optimizer_state",
    "_core.triple": "Optimizer Triple",
    "_hyperparams": "adjustable per_leaf product",
    "_lift.inner": "Inner",
    "_lift.triple": "Optimizer Triple",
    "_norms": "clip_grads l2_norm",
    "_recipes.annotations": "Argument",
    "_recipes.recipe": "load_made load_recipe",
    "_rules.adam_variants": "ademamix lamb radam",
    "_rules.lbfgs": "lbfgs",
    "_rules.rmsprop": "rmsprop rmsprop_momentum",
    "_schedules": "constant cosine_decay exponential_decay inverse_time_decay join_schedules "
    "make_schedule piecewise_constant polynomial_decay warmup",
    "_serialization.checkpoint": "load save",
    "_serialization.config": "from_config get_config",
    "_serialization.state_dict": "load_state_dict state_dict",
    "_sharding": "state_shardings",
    "_slots": "counters eval_params get_slot set_params slot_names",
    "_state.node": "load_node",
    "_state.state": "load_state",
    "_tools.carry_over": "carry_over",
    "_tools.hyperparams": "adjust hyperparams",
    "_tools.minimize": "Minimum minimize",
    "_tools.sharding": "state_shardings",
    "_tools.slots": "counters eval_params get_slot set_params set_slot slot_names",
    "_tools.summary_table": "Summary",
    "_tools.training": "make_step",
    "_training": "make_step",
    "_wrappers.accumulate": "has_updated",
    "_wrappers.compact": "compact",
    "_wrappers.guarded": "has_updated",
    "_wrappers.partition": "frozen partition",
    "_wrappers.restarted": "restarted",
    "_wrappers.skip": "skip_large_updates skip_not_finite",
    "_wrappers.unfused": "unfused",
    "interop": "_NumPyroTriple _OptaxState",
}


def install_old_modules(public: Mapping[str, Any]) -> None:
    """Puts each of `_OLD_NAMES` into its module, and makes anew any module or folder that is gone.

    A pickle stores a function or a class as a module and a name. Public functions now report a
    public module, but earlier releases stored the private one that defined them.
    """
    loaders = {f.__name__: f for f in (load_node, load_recipe, load_state, restarted)}
    known = {**public, **_pickle_names.BY_NAME, **loaders, "Node": load_node}
    for module, names in _OLD_NAMES.items():
        for path in (f"{_PACKAGE}.{x}" for x in (module.partition(".")[0], module)):
            sys.modules.setdefault(path, types.ModuleType(path))
        vars(sys.modules[path]).update({name: known[name] for name in names.split()})
