"""`to_optax`: a triple as an optax transformation, with either of two forms of state."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._arguments.recipe import recipe_of
from .._inspect.slots_and_params import set_params
from .._numerics.arrays import cast, compute_dtype, is_inexact, is_key, widen
from .._numerics.checks import as_flag
from .._numerics.jaxprs import only_offsets
from .._numerics.leaves import is_rows
from .._numerics.paths import by_keys, is_box, is_variable, unboxed
from .._numerics.types import Array, Buffers, Params, Step, Updates
from .._numerics.workarounds import depends_on
from .._stage_wrappers.unfused import unfused
from .._state.node import Node, read_params, write_params
from .._state.state import OptimizerState, is_optax_state, layout_and_root, make_state
from .._triple.triple import Optimizer, accepted_keywords, triple_of
from ._dicts import from_optax_dicts, to_optax_dicts
from ._states import with_boxes_of

_NEEDS_PARAMS = (
    "this update reads the weights, so pass params. If a library calls it without them, use "
    "to_optax(opt, like_params=False), which keeps weights of its own"
)


class _OptaxState(NamedTuple):
    """The state of `to_optax(like_params=False)`."""

    step: Array
    state: OptimizerState


def _is_none(value: Any) -> bool:
    return value is None


def _is_abstract(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def _fresh_state(opt: Optimizer, params: Params) -> OptimizerState:
    """Returns `opt`'s fresh state, for parameters that may be `ShapeDtypeStruct`s, as in optax.

    The weights are then NaN. The first update replaces them, and the points that follow them.
    """
    if not any(map(_is_abstract, jax.tree.leaves(params))):
        return opt[0](params)

    def other_slots(params: Params) -> list[Any]:
        nodes = layout_and_root(opt[0](params))[1].walk()
        slots = [(node, name) for node in nodes for name in node.slots if name != "params"]
        return [node.slots[name] for node, name in slots if node.role(name) != "point"]

    def zeros(x: Any) -> Any:
        return jnp.zeros(x.shape, x.dtype, device=x.sharding) if _is_abstract(x) else x

    def unknown(x: Array) -> Array:
        return jnp.full_like(x, jnp.nan) if is_inexact(x.dtype) else x

    params = jax.tree.map(zeros, params)
    if depends_on(other_slots, params):
        raise TypeError("this optimizer starts a slot from the weights, so init needs real ones")
    layout, root = layout_and_root(opt[0](params))
    return make_state(layout, write_params(root, jax.tree.map(unknown, read_params(root))))


def _difference(new: Array, old: Array) -> Array:
    """Returns the update that `optax.apply_updates` must add to the weights `old`, to get `new`."""
    # `apply_updates` adds something to every leaf, and a leaf may be an integer.
    if not is_inexact(new.dtype):
        return jnp.zeros_like(new)
    dtype, new, old = jnp.result_type(new, old), widen(new), widen(jnp.asarray(old))
    # A frozen mask, say, may be infinite.
    return jnp.where(jnp.isinf(old) & (new == old), 0, new - old).astype(dtype)


def _update(
    opt: Optimizer, i: Step, grads: Updates, state: OptimizerState, extra: dict[str, Any]
) -> OptimizerState:
    """Runs one update. `extra` holds the keywords of optax's `update`, for the `given` values."""
    loss = {"loss": extra["value"]} if "value" in extra else {}  # optax's name for it.
    given = accepted_keywords(opt[1], **loss | extra)
    return opt[1](i, with_boxes_of(state.tree_def, grads), state, **given)


def _changes(opt: Optimizer, state: OptimizerState, params: Params) -> Updates:
    """Returns the updates that take `params` to the weights of `state`."""
    old, structure = jax.tree.flatten(params)
    return structure.unflatten(map(_difference, jax.tree.leaves(opt[2](state)), old))


def _is_annotated(box: Any) -> bool:
    """Returns whether this is one of Flax's boxes, and has a sharding annotation."""
    metadata = box.get_metadata() if is_variable(box) else {}
    # NNX has used each of these.
    names = ("optimizer_sharding", "out_sharding", "sharding_names", "sharding")
    return hasattr(box, "unbox") or any(metadata.get(name) for name in names)


class _WithOwnState:
    """optax's `init` and `update`, for a state that holds the triple's own."""

    def __init__(self, opt: Optimizer, increment: Any) -> None:
        self._opt, self._increment = opt, increment

    def init(self, params: Params) -> _OptaxState:
        if any(map(_is_annotated, jax.tree.leaves(params, is_leaf=is_box))):
            warnings.warn(
                "with like_params=False the state loses the parameters' sharding annotations, so "
                "each device would hold all of it",
                stacklevel=2,
            )
        return _OptaxState(jnp.zeros((), jnp.int32), _fresh_state(self._opt, params))

    def update(self, grads: Updates, old: Any, params: Params = None, **extra: Any) -> Any:
        if isinstance(old, Mapping):
            raise TypeError("this is the state of to_optax(opt): leave out like_params=False")
        opt, (step, state) = self._opt, old
        if params is None:
            params = opt[2](state)
            if not any(map(is_variable, jax.tree.leaves(grads, is_variable))):
                params = unboxed(params, is_variable)
        else:
            if len(jax.tree.leaves(params)) > state.tree_def.num_leaves:  # An unfiltered model.
                known = state.tree_def.unflatten([True] * state.tree_def.num_leaves)
                params = jax.tree.map(lambda k, x: k and x, known, params, is_leaf=_is_none)
            state = set_params(state, with_boxes_of(state.tree_def, params))
        state = _update(opt, step, grads, state, extra)
        return _changes(opt, state, params), _OptaxState(self._increment(step), state)


class _LikeParams:
    """optax's `init` and `update`, for a state of dicts of trees like the parameters."""

    def __init__(self, opt: Optimizer, increment: Any) -> None:
        if recipe_of(opt) is None:
            raise TypeError("to_optax needs a triple made by minopt, or else like_params=False")
        self._opt, self._increment = unfused(opt), increment
        self._slot_names: list[str] | None = None  # Those of the last real parameters.

    def init(self, params: Params) -> dict[str, Any]:
        dicts = to_optax_dicts(_fresh_state(self._opt, params), params)
        # `optax.tree_map_params` finds the slots with an empty tree, which cannot tell whether
        # there are master copies or scales.
        if jax.tree.leaves(params):
            self._slot_names = list(dicts["slots"])
        elif self._slot_names is not None:
            dicts["slots"] = dict.fromkeys(self._slot_names, params)
        elif type(params).__module__.startswith("optax") and self._has_injected_values():
            raise TypeError(
                "inside inject_hyperparams, tree_map_params cannot find the slots of to_optax: "
                "leave inject_hyperparams out, and make the value minopt.adjustable(name, value)"
            )
        return dicts | {"step": jnp.zeros((), jnp.int32)}

    def _has_injected_values(self) -> bool:
        """Returns whether an argument is an array, as from `optax.inject_hyperparams`."""
        inputs = triple_of(self._opt).split_recipe.constant_inputs
        return any(isinstance(x, jax.Array) for x in inputs)

    def update(self, grads: Updates, old: Any, params: Params = None, **extra: Any) -> Any:
        if not isinstance(old, Mapping) and is_optax_state(old):
            raise TypeError(
                "this state has the form of like_params=False, which was the default of to_optax: "
                "pass that keyword, or convert it with minopt.migrate(tx.init(params), opt_state)"
            )
        if params is None:
            updates, new = self._update_without_params(grads, old, extra)
        else:
            params, like = self._own_params(grads, params)
            state = set_params(from_optax_dicts(old, params, like), params)
            state = _update(self._opt, old["step"], grads, state, extra)
            updates, new = _changes(self._opt, state, params), to_optax_dicts(state, params)
        new["step"] = self._increment(old["step"])
        return updates, jax.tree.structure(old).unflatten(jax.tree.leaves(new))

    def _own_params(self, grads: Updates, params: Params) -> tuple[Params, OptimizerState]:
        """Returns the parameters that `init` got, and an abstract state for them.

        An Equinox model may be passed whole. What was filtered out of it has no gradient, and is
        either no array, or one that the optimizer does not freeze.
        """
        if not any(map(_is_none, jax.tree.leaves(grads, _is_none))):
            return params, jax.eval_shape(self._opt.init_fn, params)

        def keep_where(is_kept: Any, params: Params) -> Params:
            def keep(g: Any, subtree: Any) -> Any:
                if g is not None:
                    return subtree
                return jax.tree.map(lambda x: x if is_kept(x) else None, subtree)

            return jax.tree.map(keep, grads, params, is_leaf=lambda g: g is None or is_rows(g))

        params = keep_where(lambda x: hasattr(x, "dtype") and not is_key(x), params)
        layout, root = layout_and_root(jax.eval_shape(self._opt.init_fn, params))
        leaves = zip(layout.paths, jax.tree.leaves(params), strict=True)
        frozen = {id(x) for path, x in leaves if path in root.slots["params"]}
        params = keep_where(lambda x: id(x) in frozen, params)
        return params, jax.eval_shape(self._opt.init_fn, params)

    def _update_without_params(self, grads: Updates, old: Any, extra: Any) -> tuple[Updates, Any]:
        """Returns the updates and the new dicts, by taking the step from weights of zero."""
        if any(map(is_rows, jax.tree.leaves(grads, is_rows))):
            raise ValueError(_NEEDS_PARAMS)
        masters = by_keys(unboxed(old["slots"].get("master")))
        stand_in = jax.tree.structure(grads).unflatten(
            _stand_in_weights(g, masters.get(keys)) for keys, g in by_keys(unboxed(grads)).items()
        )
        like = jax.eval_shape(self._opt.init_fn, stand_in)
        layout, root = layout_and_root(from_optax_dicts(old, stand_in, like))

        def step_from(weights: Buffers) -> tuple[Buffers, Node]:
            state = make_state(layout, write_params(root, weights))
            new = layout_and_root(_update(self._opt, old["step"], grads, state, extra))[1]
            return read_params(new), write_params(new, dict.fromkeys(weights))

        zeros = jax.tree.map(jnp.zeros_like, weights := read_params(root))
        if not only_offsets(step_from, zeros):
            raise ValueError(_NEEDS_PARAMS)
        changes, new = step_from(zeros)
        new = write_params(new, jax.tree.map(jnp.add, weights, changes))
        updates = jax.tree.map(_in_dtype_of, layout.tree(changes), grads)
        return updates, to_optax_dicts(make_state(layout, new), stand_in)


def _stand_in_weights(gradient: Any, master: Any) -> Array:
    """Returns zeros that stand for a leaf. They are in half precision if it has a master copy."""
    dtype = jnp.result_type(gradient)
    if dtype == jax.dtypes.float0:
        return jnp.zeros(gradient.shape, int)
    if master is None:
        return jnp.zeros_like(gradient, compute_dtype(dtype))
    return jnp.zeros_like(gradient, dtype if dtype == jnp.float16 else jnp.bfloat16)


def _in_dtype_of(change: Array, gradient: Any) -> Array:
    """Returns a leaf's update in the dtype of its gradient, as optax does, if that is a float."""
    dtype = jnp.result_type(gradient)
    return cast(change, dtype) if is_inexact(dtype) else change


def to_optax(opt: Optimizer, *, like_params: bool = True) -> Any:
    """The triple `opt` as an `optax.GradientTransformation`. It must come last in a chain.

    `get_state` converts its state for minopt's own functions, such as `eval_params` and `save`. Its
    update's extra keywords supply `given` values, with optax's `value` for `"loss"`. As in optax,
    the update needs `params` only if it reads the weights.

    Args:
        like_params: makes the state a dict of `step`, `counters` and `slots`, each slot a tree
            like the parameters, with Flax's boxes and no second copy of a float32 weight.
            If False, the state has the fields `step` and `state`, which is the triple's own:
            small leaves share buffers, which is faster, and the weights are held twice.

    >>> tx = minopt.interop.to_optax(minopt.momentum(0.5, 0.9))
    >>> updates, state = tx.update({"w": 2.0}, tx.init({"w": 0.0}))
    >>> print(updates["w"], state["slots"]["velocity"]["w"])
    -1.0 2.0
    """
    import optax

    form = _LikeParams if as_flag(like_params=like_params) else _WithOwnState
    functions = form(opt, optax.safe_increment)
    return optax.GradientTransformationExtraArgs(functions.init, functions.update)
