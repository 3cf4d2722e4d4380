"""Names for the leaves of a pytree, and the matching of other pytrees to the parameters."""

import functools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, PyTreeDef, SequenceKey

from .checks import as_python_scalar


def _format_path_entry(entry: Any) -> str:
    """Returns one entry of a key path as text, such as `.bias`, `[0]` or `['dense']`."""
    # Checkpoints store these names, so they do not rely on how JAX prints a path.
    if isinstance(entry, GetAttrKey):
        return f".{entry.name}"
    if isinstance(entry, SequenceKey):
        return f"[{entry.idx}]"
    if isinstance(entry, DictKey):
        key = entry.key
        return f"[{key.item() if isinstance(key, np.generic) else key!r}]"
    return f"[{getattr(entry, 'key', entry)}]"


def format_path(path: tuple[Any, ...]) -> str:
    """Returns a key path as text, or `.` if it is empty."""
    return "".join(map(_format_path_entry, path)) or "."


def leaf_paths(tree_def: PyTreeDef) -> list[str]:
    """Returns a distinct name for each leaf, such as `['dense'][0].bias`.

    A tree that is a single leaf is named `.`. Leaves whose paths print alike get `#` and their
    index appended.
    """
    with_paths, _ = jax.tree.flatten_with_path(tree_def.unflatten(range(tree_def.num_leaves)))
    names = [format_path(path) for path, _ in with_paths]
    repeats = Counter(names)
    return [f"{name}#{n}" if repeats[name] > 1 else name for n, name in enumerate(names)]


def leaf_name(path: str) -> str:
    """Returns what a message calls the leaf at this path. Parameters that are one array are `.`."""
    return "params" if path == "." else path


def leaf_names(tree_def: PyTreeDef) -> list[str]:
    """Returns what a message calls each leaf."""
    return list(map(leaf_name, leaf_paths(tree_def)))


def is_box(value: Any) -> bool:
    """Returns whether this is one of Flax's boxes, which hold an array and its sharding."""
    return hasattr(value, "unbox") or is_variable(value)


def is_variable(value: Any) -> bool:
    """Returns whether this is a Variable of Flax NNX.

    `nnx.Optimizer` gives `init` each array in a Variable, and gives `update` the arrays alone. An
    argument that follows the parameters must mean the same to both, so it never sees a Variable.
    """
    return hasattr(value, "get_metadata")


def unboxed(tree: Any, is_box: Callable[[Any], bool] = is_box) -> Any:
    """Returns the pytree with the content of each of Flax's boxes in that box's place."""

    def content(x: Any) -> Any:
        return jax.tree.leaves(x, is_leaf=lambda child: child is not x)[0] if is_box(x) else x

    return jax.tree.map(content, tree, is_leaf=is_box)


@functools.lru_cache(maxsize=8)  # Each `by_path` in an optimizer asks for them.
def simple_paths(tree_def: PyTreeDef) -> tuple[str, ...]:
    """Returns the path of each leaf as `by_path` spells it, such as `encoder/layers/0/kernel`."""
    tree = unboxed(tree_def.unflatten(range(tree_def.num_leaves)))
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return tuple(jax.tree_util.keystr(path, simple=True, separator="/") for path in paths)


def by_keys(tree: Any) -> dict[tuple[str, ...], Any]:
    """Returns each leaf by its keys as text, which stay the same when a tree is stored as dicts."""
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def keys_where(is_wanted: Callable[[Any], bool], tree: Any) -> set[tuple[str, ...]]:
    """Returns the keys of the leaves, or of the subtrees such as None, that `is_wanted` accepts."""
    marks = by_keys(jax.tree.map(is_wanted, unboxed(tree), is_leaf=is_wanted))
    return {keys for keys, mark in marks.items() if mark}


def flatten_like_params(tree_def: PyTreeDef, tree: Any, what: str) -> list[Any]:
    """Returns the leaves of `tree`, which must have the parameters' structure, `tree_def`.

    Otherwise it raises a `TypeError` about `what`, which names a missing or an extra leaf.
    """
    leaves, given = jax.tree.flatten(tree)
    if given == tree_def:
        return leaves
    expected, actual = leaf_names(tree_def), leaf_names(given)
    in_both = set(expected) & set(actual)
    problems = [f"{path} is missing" for path in expected if path not in in_both][:1]
    problems += [f"{path} is no parameter" for path in actual if path not in in_both][:1]
    problem = " and ".join(problems) or f"expected {tree_def}, got {given}"
    raise TypeError(f"{what} must have the parameters' tree structure: {problem}")


def broadcast_prefix(name: str, prefix: Any, params: Any) -> list[Any]:
    """Returns a list with the entry of the pytree `prefix` that covers each leaf of `params`.

    None counts as an entry here, and not as an empty subtree.
    """
    if jax.tree.structure(prefix) == jax.tree.structure(params):
        return jax.tree.leaves(prefix)
    prefix, params = unboxed((prefix, params), is_variable)
    try:
        full = jax.tree.broadcast(prefix, params, is_leaf=lambda entry: entry is None)
    except ValueError as error:
        raise ValueError(f"{name} does not fit the parameters: {error}") from None
    return jax.tree.structure(params).flatten_up_to(full)


def python_values_per_leaf(arguments: list[tuple[str, Any]], params: Any) -> list[list[Any]]:
    """Returns a Python value for each leaf of `params`, from each named argument such as a mask.

    An argument is a pytree prefix of the parameters, or a function from the parameters to one. The
    function is called on tracers, so it can read their shapes and dtypes but not their values.
    """
    if not jax.tree.leaves(params):  # Such as the stand-in that optax probes an `init` with.
        return [[] for _ in arguments]
    results: list[list[Any]] = []

    def collect(params: Any) -> None:
        for name, value in arguments:
            with jax.ensure_compile_time_eval():
                prefix = value(params) if is_function(value) else value
                entries = broadcast_prefix(name, prefix, params)
                if not set(map(type, entries)) <= {bool, int, float, str}:
                    entries = list(map(as_python_scalar, entries))
                    if any(isinstance(entry, jax.core.Tracer) for entry in entries):
                        raise TypeError(
                            f"{name} must hold Python values, not results of JAX operations"
                        )
            results.append(entries)

    # Tracers keep the answer independent of values, so every init and update agrees.
    has_functions = any(is_function(value) for _, value in arguments)
    (jax.eval_shape if has_functions else operator.call)(collect, unboxed(params, is_variable))
    return results


def is_function(value: Callable[..., Any] | Any) -> bool:
    """Returns whether `value` is a function to call, rather than a pytree of values.

    Being callable is not enough: a pytree of labels may have the class of a callable model.
    """
    is_partial = isinstance(value, jax.tree_util.Partial)
    return is_partial or (callable(value) and jax.tree_util.all_leaves([value]))
