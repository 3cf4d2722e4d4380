"""Names for the leaves of a tree, and errors that use them."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, PyTreeDef, SequenceKey

from .checks import as_python_scalar


def _name(entry: Any) -> str:
    # Checkpoints store these names, so they do not rely on how JAX prints a path.
    if isinstance(entry, GetAttrKey):
        return f".{entry.name}"
    if isinstance(entry, SequenceKey):
        return f"[{entry.idx}]"
    if isinstance(entry, DictKey):
        key = entry.key
        return f"[{key.item() if isinstance(key, np.generic) else key!r}]"
    return f"[{getattr(entry, 'key', entry)}]"


def leaf_paths(tree_def: PyTreeDef) -> list[str]:
    """A distinct name for each leaf, such as `['dense'][0].bias`."""
    found, _ = jax.tree.flatten_with_path(tree_def.unflatten(range(tree_def.num_leaves)))
    names = ["".join(map(_name, path)) or "." for path, _ in found]
    repeats = Counter(names)
    return [f"{name}#{n}" if repeats[name] > 1 else name for n, name in enumerate(names)]


def flatten_like_params(tree_def: PyTreeDef, tree: Any, what: str) -> list[Any]:
    """The leaves of `tree`, which must have the parameters' structure."""
    leaves, given = jax.tree.flatten(tree)
    if given == tree_def:
        return leaves
    wanted, found = leaf_paths(tree_def), leaf_paths(given)
    in_both = set(wanted) & set(found)
    problems = [f"{path} is missing" for path in wanted if path not in in_both][:1]
    problems += [f"{path} is no parameter" for path in found if path not in in_both][:1]
    problem = " and ".join(problems) or f"expected {tree_def}, got {given}"
    raise TypeError(f"{what} must have the parameters' tree structure: {problem}")


def broadcast_prefix(name: str, prefix: Any, params: Any) -> list[Any]:
    """One entry for each parameter, from a tree or a tree prefix. None is an entry too."""
    entries: list[Any] = []

    def repeat(entry: Any, part: Any) -> None:
        entries.extend([entry] * len(jax.tree.leaves(part)))

    try:
        jax.tree.map(repeat, prefix, params, is_leaf=lambda entry: entry is None)
    except ValueError as error:
        raise ValueError(f"{name} does not fit the parameters: {error}") from None
    return entries


def python_values_per_leaf(name: str, value: Any, params: Any) -> list[Any]:
    """A Python value for each parameter, from a tree, a prefix or a function giving one."""
    if not jax.tree.leaves(params):  # Such as the stand-in that optax probes an `init` with.
        return []
    if not is_function(value):
        entries = broadcast_prefix(name, value, params)
    else:
        entries = []

        def call(tracers: Any) -> None:
            with jax.ensure_compile_time_eval():
                entries.extend(
                    map(as_python_scalar, broadcast_prefix(name, value(tracers), tracers))
                )

        # Tracers keep the answer independent of values, so every init and update agrees.
        jax.eval_shape(call, params)
    if any(isinstance(entry, jax.core.Tracer) for entry in entries):
        raise TypeError(f"{name} must hold Python values, not results of JAX operations")
    return entries


def is_function(value: Callable[..., Any] | Any) -> bool:
    """Callable and no container: a tree of labels may be a callable model."""
    return callable(value) and (
        jax.tree_util.all_leaves([value]) or isinstance(value, jax.tree_util.Partial)
    )
