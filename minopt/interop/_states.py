"""Converts between the two forms of state that `to_optax` keeps, and an `OptimizerState`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from .._inspect.slots_and_params import match_shardings, with_weights
from .._matrices.owners import mesh_of
from .._numerics import arrays
from .._numerics.checks import as_whole_step
from .._numerics.leaves import is_none, is_rows, read_references
from .._numerics.paths import by_keys, is_variable, keys_where, simple_paths, unboxed
from .._numerics.types import Array, Params, Step
from .._stage_wrappers.unfused import unfused
from .._state.layout import SHARE_LIMIT, Layout
from .._state.node import optimizer_name, read_params, require_findable_weights
from .._state.state import OptimizerState, is_optax_state, layout_and_root, make_state
from .._triple.regrouping import regrouped
from .._triple.triple import Optimizer, triple_of
from . import _dicts, _holders


def with_boxes_of(tree_def: PyTreeDef, tree: Any) -> Any:
    """Returns `tree` in the structure `tree_def`, if that only adds boxes. Else it is unchanged."""
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=is_rows)
    if structure == tree_def or len(leaves) != tree_def.num_leaves:
        return tree
    boxed = tree_def.unflatten(x for _, x in leaves)
    pairs = zip(leaves, jax.tree.leaves_with_path(boxed, is_leaf=is_rows), strict=True)
    return boxed if all(full[: len(path)] == path for (path, _), (full, _) in pairs) else tree


def _is_masked(value: Any) -> bool:
    """Returns whether this is the empty tuple that optax puts in place of another group's leaf."""
    return isinstance(value, tuple) and not value


def filtered_like(tree_def: PyTreeDef, params: Params) -> Params:
    """Returns `params` without the leaves that were filtered out of `tree_def`, if it has more."""
    if len(jax.tree.leaves(params)) > tree_def.num_leaves:
        known = tree_def.unflatten([True] * tree_def.num_leaves)
        with contextlib.suppress(ValueError):  # They are other parameters, as the caller will say.
            return jax.tree.map(lambda k, x: k and x, known, params, is_leaf=is_none)
    return params


def _own_leaves(opt: Optimizer, dicts: Any, params: Params) -> Params:
    """Returns `params` with None for what `init` did not get, as far as the slots show that.

    Those are the leaves of optax's other groups, and what was filtered out of an Equinox model.
    """
    blank = keys_where(_is_masked, dicts["slots"])
    if any(map(callable, jax.tree.leaves(params, callable))):
        params = jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, params)
        blank |= keys_where(is_none, dicts["slots"])
    if not blank:
        return params
    fresh = _dicts.to_optax_dicts(jax.eval_shape(unfused(opt).init_fn, params), params)
    others = {path[2:] for path in _dicts.arrays_by_path(fresh) if path[1:] in blank}
    leaves = (None if keys in others else x for keys, x in by_keys(unboxed(params)).items())
    return jax.tree.structure(params).unflatten(leaves)


def get_state(opt: Optimizer, opt_state: Any, params: Any = None) -> tuple[OptimizerState, Array]:
    """`(state, step)`: a run of `to_optax(opt)`, in the form that minopt's functions take.

    The result shares its large arrays with the run, so do not donate it, or use it after a step
    that has donated those.

    Args:
        opt: the triple that `to_optax` was given.
        opt_state: an `nnx.Optimizer`, a `TrainState`, or a state of optax that has one of
            `to_optax` in it.
        params: the model of an `nnx.Optimizer`, an Equinox model, or the parameters. They become
            the state's weights. A `TrainState` has its own.

    >>> opt, params = minopt.average_params(minopt.sgd(1.0), 0.5), {"w": jnp.zeros(())}
    >>> tx = minopt.interop.to_optax(opt)
    >>> updates, opt_state = tx.update({"w": 4.0}, tx.init(params), params)
    >>> state, step = minopt.interop.get_state(opt, opt_state, {"w": params["w"] + updates["w"]})
    >>> print(minopt.eval_params(state)["w"], step)
    -2.0 1
    """
    triple = triple_of(opt)
    found = _holders.find_state(opt_state)
    if _holders.is_nnx_optimizer(opt_state):
        params = None if params is None else _holders.parameters(opt_state, params)
    elif _holders.is_holder(opt_state) and params is None:
        params = _holders.parameters(opt_state, None)
    # Only the optimizer of an NNX model knows which of its Variables are trained.
    is_nnx = any(map(is_variable, jax.tree.leaves(found, is_variable)))
    if params is None or (callable(params) and (is_nnx or jax.tree_util.all_leaves([params]))):
        raise TypeError(
            "get_state needs the weights: call get_state(opt, optimizer, model) with NNX, "
            "get_state(opt, train_state) with linen, and else get_state(opt, opt_state, params)"
        )
    plain, params = read_references((unboxed(found), params))
    if isinstance(plain, Mapping):
        params = _own_leaves(opt, plain, params)
        like = jax.eval_shape(unfused(opt).init_fn, params)
        state, step = _dicts.from_optax_dicts(plain, params, like), plain["step"]
    else:
        step, state = plain
        jax.eval_shape(triple.params, state)  # This refuses another optimizer's state.
        params = with_boxes_of(state.tree_def, filtered_like(state.tree_def, params))

    def copy_if_small(x: Array) -> Array:
        return arrays.copy_aliased(x, x) if jnp.size(x) <= SHARE_LIMIT else x

    return jax.tree.map(copy_if_small, (with_weights(state, params), step))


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


def _in_form_of(plain: Any, state: OptimizerState, step: Step) -> Any:
    """Returns `state` and `step` in the same form of `to_optax` as `plain`, which has no boxes."""
    layout, root = layout_and_root(state)
    if isinstance(plain, Mapping):
        apart = Layout(layout.tree_def, [leaf._replace(group=None) for leaf in layout.leaves])
        params = unboxed(layout.tree_def.unflatten(range(len(layout.leaves))))
        dicts = _dicts.to_optax_dicts(regrouped(state, apart), params)
        _dicts.require_same_arrays(*map(_dicts.arrays_by_path, (plain, dicts)))
        return dicts | {"step": step}
    old_layout, old_root = layout_and_root(plain.state)
    leaves, old_leaves = (
        [(path, leaf[:2]) for path, leaf in zip(simple_paths(x.tree_def), x.leaves, strict=True)]
        for x in (layout, old_layout)
    )
    if leaves != old_leaves:
        differing = (path for path, _ in set(leaves) ^ set(old_leaves))
        raise _dicts.mismatch(_dicts.OTHER_PARAMETERS, min(differing, default="their order"))
    with contextlib.suppress(ValueError):  # Leaves that should share a buffer have different slots.
        _, root = layout_and_root(regrouped(state, old_layout))
    if jax.tree.structure(root) != jax.tree.structure(old_root):
        raise _dicts.mismatch(_dicts.OTHER_OPTIMIZER, optimizer_name(root.inner))
    return plain._replace(step=step, state=make_state(old_layout, root))


def _with_type_of(old: Array, x: Array) -> Array:
    """Returns `x` with the sharding that `old` has in its type, if the mesh is explicit."""
    mesh = mesh_of([old])
    if not mesh.explicit_axes or not arrays.is_traced(x):
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.typeof(old).sharding.spec))


def _written_over(old: Any, new: Any, cause: str) -> Any:
    """Returns `old` with the arrays of `new` at their paths, each with the old one's sharding."""
    leaves = by_keys(unboxed(read_references(old)))
    for keys, x in by_keys(unboxed(new)).items():
        was: Any = leaves.get(keys)
        if arrays.shapes_and_dtypes(x) != arrays.shapes_and_dtypes(was):
            raise _dicts.mismatch(cause, "/".join(keys))
        if x is not was:
            leaves[keys] = match_shardings(_with_type_of(was, x), was, x)
    return jax.tree.structure(old).unflatten(leaves.values())


def set_state(opt_state: Any, state: OptimizerState, step: Step, model: Any = None) -> Any:
    """The inverse of `get_state`: `opt_state` with `state` and `step`, in its boxes and shardings.

    `state` may be any state of that optimizer. An `nnx.Optimizer` and its `model` are changed in
    place, and a `TrainState` is returned anew. Both get the weights of `state`, and their own count
    of steps moves along. A mere state of optax has no weights, so take those from `get_params`:

    >>> opt, params = minopt.adam(0.1), {"w": jnp.zeros(())}
    >>> opt_state = minopt.interop.to_optax(opt).init(params)
    >>> minopt.save("run.npz", opt.init_fn({"w": jnp.ones(())}), step=7)
    >>> state, step = minopt.load("run.npz", like=opt.init_fn(params))
    >>> opt_state, params = minopt.interop.set_state(opt_state, state, step), opt.params_fn(state)
    >>> print(opt_state["step"], params["w"])
    7 1.0
    """
    found = _holders.find_state(opt_state)
    is_only_weights = isinstance(model, Mapping) and not hasattr(type(model), "eval")  # No Module.
    if is_only_weights or _holders.is_nnx_optimizer(opt_state) == (model is None):
        raise TypeError(
            "set_state writes the weights into the model itself of an nnx.Optimizer, and takes a "
            "model for nothing else: call set_state(optimizer, state, i, model) with NNX, and "
            "train_state = set_state(train_state, state, i) with linen"
        )
    plain, step = read_references(unboxed(found)), jnp.asarray(as_whole_step(step), jnp.int32)
    new = _in_form_of(plain, _without_evaluated(state), step)
    new = _written_over(found, new, _dicts.OTHER_OPTIMIZER)
    whole = opt_state.opt_state if _holders.is_holder(opt_state) else opt_state
    new = jax.tree.map(lambda x: new if is_optax_state(x) else x, whole, is_leaf=is_optax_state)
    if whole is opt_state:
        return arrays.copy_aliased(new, state)
    layout, root = layout_and_root(state)
    require_findable_weights(root)
    weights = layout.tree(layout.to_user_dtypes(read_params(root)))
    params = _written_over(_holders.parameters(opt_state, model), weights, _dicts.OTHER_PARAMETERS)
    return _holders.written(opt_state, model, new, params, step - by_keys(plain)["step",])
