"""Converts between the two forms of state that `to_optax` keeps, and an `OptimizerState`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from .._inspect.slots_and_params import match_shardings, with_weights
from .._matrices.owners import mesh_of
from .._numerics import arrays
from .._numerics.checks import as_whole_step, describe
from .._numerics.leaves import is_rows
from .._numerics.paths import by_keys, simple_paths, unboxed
from .._numerics.types import Array, Params, Step
from .._stage_wrappers.unfused import unfused
from .._state.layout import SHARE_LIMIT, Layout
from .._state.state import OptimizerState, is_optax_state, layout_and_root, make_state
from .._triple.regrouping import regrouped
from .._triple.triple import Optimizer, triple_of
from ._dicts import MISMATCH, arrays_by_path, from_optax_dicts, require_same_arrays, to_optax_dicts


def with_boxes_of(tree_def: PyTreeDef, tree: Any) -> Any:
    """Returns `tree` in the structure `tree_def`, if that only adds boxes. Else it is unchanged."""
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=is_rows)
    if structure == tree_def or len(leaves) != tree_def.num_leaves:
        return tree
    boxed = tree_def.unflatten(x for _, x in leaves)
    pairs = zip(leaves, jax.tree.leaves_with_path(boxed, is_leaf=is_rows), strict=True)
    return boxed if all(full[: len(path)] == path for (path, _), (full, _) in pairs) else tree


def _checked_and_unboxed(opt_state: Any) -> Any:
    """Returns a state of `to_optax` without Flax's boxes, or raises if it is anything else."""
    if is_optax_state(opt_state):
        return unboxed(opt_state)
    entries = enumerate(opt_state) if isinstance(opt_state, tuple | list) else ()
    if found := [n for n, entry in entries if is_optax_state(entry)]:
        raise TypeError(
            f"this is the state of an optax.chain: pass its entry, opt_state[{found[0]}]"
        )
    raise TypeError(
        f"opt_state must be the state of to_optax, got {describe(opt_state)}. If another optax "
        "transformation holds that state, pass the part that it holds"
    )


def get_state(opt: Optimizer, opt_state: Any, params: Params) -> tuple[OptimizerState, Array]:
    """`(state, step)`: the state of `to_optax(opt)`, in the form that minopt's functions take.

    `opt_state` may have either form, as `nnx.Optimizer` or a `TrainState` holds it. `params` are
    the model's parameters, which become the state's weights. The result shares its large
    arrays with both, so do not donate it, or use it after you have donated those.

    >>> opt, params = minopt.average_params(minopt.sgd(1.0), 0.5), {"w": jnp.zeros(())}
    >>> tx = minopt.interop.to_optax(opt)
    >>> updates, opt_state = tx.update({"w": 4.0}, tx.init(params), params)
    >>> state, step = minopt.interop.get_state(opt, opt_state, {"w": params["w"] + updates["w"]})
    >>> print(minopt.eval_params(state)["w"], step)
    -2.0 1
    """
    plain = _checked_and_unboxed(opt_state)
    if isinstance(plain, Mapping):
        like = jax.eval_shape(unfused(opt).init_fn, params)
        state, step = from_optax_dicts(plain, params, like), plain["step"]
    else:
        step, state = plain
        jax.eval_shape(triple_of(opt).params, state)  # This refuses another optimizer's state.
        params = with_boxes_of(state.tree_def, params)
    small = [x for x in jax.tree.leaves((opt_state, params)) if jnp.size(x) <= SHARE_LIMIT]
    return arrays.copy_aliased((with_weights(state, params), step), small)


def _without_evaluated(state: OptimizerState) -> OptimizerState:
    """Returns the state without its slot for the averages of frozen leaves, if that has none."""
    layout, root = layout_and_root(state)
    for key, x in root.slots.get("evaluated", {}).items():
        if arrays.is_traced(x) or jnp.any(x != root.slots["params"][key]):
            path = simple_paths(layout.tree_def)[layout.leaf_indices[key][0]]
            raise ValueError(
                f"the state of to_optax has no place for the slow or averaged weights of {path}, "
                "now frozen. To keep them, put eval_params(state) into the model before you freeze "
                "it. To drop them, give the frozen leaves -1 in the take of carry_over"
            )
    return make_state(layout, root.replace(slots={"params": root.slots["params"]}))


def _arrays_in_form_of(plain: Any, state: OptimizerState, step: Step) -> list[Any]:
    """Returns the arrays of `state` and `step` in the order of `plain`, which has no boxes."""
    layout, _ = layout_and_root(state)
    if isinstance(plain, Mapping):
        apart = Layout(layout.tree_def, [leaf._replace(group=None) for leaf in layout.leaves])
        params = unboxed(layout.tree_def.unflatten(range(len(layout.leaves))))
        given = arrays_by_path(to_optax_dicts(regrouped(state, apart), params))
        require_same_arrays(arrays_by_path(plain), given)
        return [given.get(path, step) for path in by_keys(plain)]
    old_layout, old_root = layout_and_root(plain.state)
    paths, old_paths = (simple_paths(x.tree_def) for x in (layout, old_layout))
    types, old_types = ([leaf[:2] for leaf in x.leaves] for x in (layout, old_layout))
    if (paths, types) != (old_paths, old_types):
        raise TypeError(MISMATCH)
    try:
        _, root = layout_and_root(regrouped(state, old_layout))
    except ValueError:  # Leaves that should share a buffer have different slots.
        raise TypeError(MISMATCH) from None
    if jax.tree.structure(root) != jax.tree.structure(old_root):
        raise TypeError(MISMATCH)
    return [step, *jax.tree.leaves(root)]


def _with_type_of(old: Array, x: Array) -> Array:
    """Returns `x` with the sharding that `old` has in its type, if the mesh is explicit."""
    mesh = mesh_of([old])
    if mesh is None or not mesh.explicit_axes or not arrays.is_traced(x):
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.typeof(old).sharding.spec))


def set_state(opt_state: Any, state: OptimizerState, step: Step) -> Any:
    """The inverse of `get_state`: `state` and `step`, with the form of `opt_state`.

    The result has the boxes and shardings of `opt_state` too. `state` may be any state of that
    optimizer. The weights belong to the model, so if `state` has other ones, as after `load` or
    `set_params`, write `get_params(state)` into the model as well:

    >>> opt, params = minopt.adam(0.1), {"w": jnp.zeros(())}
    >>> opt_state = minopt.interop.to_optax(opt).init(params)
    >>> minopt.save("run.npz", opt.init_fn({"w": jnp.ones(())}), step=7)
    >>> state, step = minopt.load("run.npz", like=opt.init_fn(params))
    >>> opt_state = minopt.interop.set_state(opt_state, state, step)
    >>> params = opt.params_fn(state)  # With Flax NNX: nnx.update(model, opt.params_fn(state)).
    >>> print(opt_state["step"], params["w"])
    7 1.0
    """
    plain, step = _checked_and_unboxed(opt_state), jnp.asarray(as_whole_step(step), jnp.int32)
    new = _arrays_in_form_of(plain, _without_evaluated(state), step)
    old, structure = jax.tree.flatten(opt_state)
    if arrays.shapes_and_dtypes(new) != arrays.shapes_and_dtypes(old):
        raise TypeError(MISMATCH)
    return structure.unflatten(
        match_shardings(list(map(_with_type_of, old, new)), old, (state, step))
    )
