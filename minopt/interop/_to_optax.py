"""`to_optax`: a triple as an optax transformation, with either of two forms of state."""

import warnings
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._arguments.recipe import recipe_of
from .._inspect.slots_and_params import set_params
from .._numerics.arrays import cast, is_inexact, is_key, widen
from .._numerics.checks import as_flag
from .._numerics.jaxprs import only_offsets
from .._numerics.leaves import is_none, is_rows, read_references
from .._numerics.paths import by_keys, is_box, is_variable, keys_where, unboxed
from .._numerics.types import Array, Buffers, Params, Step, Updates
from .._numerics.workarounds import depends_on
from .._stage_wrappers.unfused import Unfused, unfused
from .._stages.context import StageContext
from .._state.node import Node, read_params, write_params
from .._state.state import OptimizerState, is_optax_state, layout_and_root, make_state
from .._triple.decorators import OneTriple, stage_maker
from .._triple.triple import Optimizer, accepted_keywords, triple_of
from ..kit.ops import increment
from ._dicts import arrays_by_path, from_optax_dicts, in_structure_of, to_optax_dicts
from ._states import filtered_like, with_boxes_of

_PASS_PARAMS = (
    "so pass params. If a library calls it without them, use to_optax(opt, like_params=False), "
    "which keeps weights of its own"
)


class _OptaxState(NamedTuple):
    """The state of `to_optax(like_params=False)`."""

    step: Array
    state: OptimizerState


def _is_abstract(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def _fresh_state(opt: Optimizer, params: Params) -> OptimizerState:
    """Returns `opt`'s fresh state, for parameters that may be `ShapeDtypeStruct`s, as in optax.

    The weights are then NaN. The first update replaces them, and the points that follow them.
    """
    params = read_references(params)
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


@jax.jit  # Traced once for each shape.
def _difference(new: Array, old: Array) -> Array:
    """Returns the update that `optax.apply_updates` must add to the weights `old`, to get `new`."""
    # `apply_updates` adds something to every leaf, and a leaf may be an integer.
    if not is_inexact(new.dtype):
        return jnp.zeros_like(new)
    dtype, new, old = jnp.result_type(new, old), widen(new), widen(old)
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


def _is_placeholder(params: Params) -> bool:
    """Returns whether a tree without leaves is a mere mark, and no empty container."""
    return jax.tree.structure(params).num_nodes == 1 and not isinstance(params, Sized | None)


def _require_gradients(grads: Updates, dicts: Any) -> None:
    """Raises if a gradient is None, although the state has a slot for that leaf or subtree."""
    if absent := keys_where(is_none, grads):
        paths = [path[2:] for path in arrays_by_path(dicts) if path[0] == "slots"]
        if trained := absent & {path[:n] for path in paths for n in range(len(path) + 1)}:
            raise TypeError(
                f"the gradient of {'/'.join(min(trained)) or 'params'} is None, which is only for "
                "a frozen leaf: pass zeros, or give it minopt.frozen() in a minopt.partition"
            )


class _WithOwnState:
    """optax's `init` and `update`, for a state that holds the triple's own."""

    def __init__(self, opt: Optimizer) -> None:
        self._opt = opt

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
            params = filtered_like(state.tree_def, params)
            state = set_params(state, with_boxes_of(state.tree_def, params))
        state = _update(opt, step, grads, state, extra)
        return _changes(opt, state, params), _OptaxState(increment(step), state)


class _BesideOldWeights(Unfused):
    """Tells the stages inside that the old weights are needed again, to compute the changes."""

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        return super().update(context._replace(keeps_old_weights=True), grads, node)


@stage_maker(_BesideOldWeights, has_node=False)
def _beside_old_weights(opt: OneTriple) -> None:
    """The optimizer `opt`, with the layout of `unfused(opt)`."""


class _LikeParams:
    """optax's `init` and `update`, for a state of dicts of trees like the parameters."""

    def __init__(self, opt: Optimizer) -> None:
        if recipe_of(opt) is None:
            raise TypeError("to_optax needs a triple made by minopt, or else like_params=False")
        self._opt, self._with_params = unfused(opt), _beside_old_weights(opt)
        self._slot_names: list[str] | None = None  # Only `tree_map_params` gets to see them.

    def init(self, params: Params) -> dict[str, Any]:
        dicts = to_optax_dicts(_fresh_state(self._opt, params), params)
        # `optax.inject_hyperparams` makes a new transformation at each call, from arrays.
        inputs = triple_of(self._opt).split_recipe.constant_inputs
        # `optax.tree_map_params` finds the slots by calling `init` on a placeholder. Whether there
        # are master copies or scales depends on dtypes and sizes, and it has none. So the answer
        # can only be that for the last real parameters. If it is not the state's, optax raises.
        if jax.tree.leaves(params):
            self._slot_names = list(dicts["slots"])
        elif _is_placeholder(params) and self._slot_names is not None:
            dicts["slots"] = dict.fromkeys(self._slot_names, params)
        elif _is_placeholder(params) and any(isinstance(x, jax.Array) for x in inputs):
            raise TypeError(
                "inside inject_hyperparams, tree_map_params cannot find the slots of to_optax: "
                "leave inject_hyperparams out, and make the value minopt.adjustable(name, value)"
            )
        return dicts | {"step": jnp.zeros((), jnp.int32)}

    def update(self, grads: Updates, old: Any, params: Params = None, **extra: Any) -> Any:
        if not isinstance(old, Mapping) and is_optax_state(old):
            raise TypeError(
                "this state has the form of like_params=False: pass that keyword. If a release in "
                "which it was the default stored it, use minopt.migrate(tx.init(params), opt_state)"
            )
        _require_gradients(grads, old)
        if params is None:
            updates, new = self._update_without_params(grads, old, extra)
        else:
            params, like = self._own_params(grads, params)
            state = set_params(from_optax_dicts(old, params, like), params)
            state = _update(self._with_params, old["step"], grads, state, extra)
            updates, new = _changes(self._opt, state, params), to_optax_dicts(state, params)
        return updates, in_structure_of(old, new | {"step": increment(old["step"])})

    def _own_params(self, grads: Updates, params: Params) -> tuple[Params, OptimizerState]:
        """Returns the parameters that `init` got, and an abstract state for them.

        An Equinox model may be passed whole. What was filtered out of it has no gradient, and is
        either no array, or one that the optimizer does not freeze.
        """
        if not any(map(is_none, jax.tree.leaves(grads, is_none))):
            return params, jax.eval_shape(self._opt.init_fn, params)

        def only(kept: Any, params: Params) -> Params:
            """Keeps the leaves that have a gradient, or for which the tree `kept` has True."""

            def keep(g: Any, *trees: Any) -> Any:
                return jax.tree.map(lambda k, x: x if k or g is not None else None, *trees)

            return jax.tree.map(
                keep, grads, kept, params, is_leaf=lambda g: g is None or is_rows(g)
            )

        params = only(jax.tree.map(lambda x: hasattr(x, "dtype") and not is_key(x), params), params)
        layout, root = layout_and_root(like := jax.eval_shape(self._opt.init_fn, params))
        is_frozen = [path in root.slots["params"] for path in layout.paths]
        own = only(jax.tree.structure(params).unflatten(is_frozen), params)
        is_same = len(jax.tree.leaves(own)) == len(is_frozen)
        return own, like if is_same else jax.eval_shape(self._opt.init_fn, own)

    def _stand_ins(self, grads: Updates, old: Any) -> tuple[Params, OptimizerState]:
        """Returns zeros with the dtypes that the weights must have, and an abstract state for them.

        A weight has its gradient's dtype, unless the state lacks the master copy that it would get.
        """
        zeros = jax.tree.map(_zeros_like_gradient, grads)
        like = jax.eval_shape(self._opt.init_fn, zeros)
        stored, expected = map(_leaves_with_masters, (old, to_optax_dicts(like, zeros)))
        if stored - expected:
            raise ValueError(
                f"a half-precision weight has a gradient of another dtype, {_PASS_PARAMS}"
            )
        if wide := expected - stored:
            plain = by_keys(unboxed(zeros))
            leaves = (widen(x) if keys in wide else x for keys, x in plain.items())
            zeros = jax.tree.structure(zeros).unflatten(leaves)
            like = jax.eval_shape(self._opt.init_fn, zeros)
        return zeros, like

    def _update_without_params(self, grads: Updates, old: Any, extra: Any) -> tuple[Updates, Any]:
        """Returns the updates and the new dicts, by taking the step from weights of zero."""
        if any(map(is_rows, jax.tree.leaves(grads, is_rows))):
            raise ValueError(f"this update reads the weights, {_PASS_PARAMS}")
        stand_ins, like = self._stand_ins(grads, old)
        layout, root = layout_and_root(from_optax_dicts(old, stand_ins, like))

        def step_from(weights: Buffers) -> tuple[Buffers, Node]:
            state = make_state(layout, write_params(root, weights))
            new = layout_and_root(_update(self._opt, old["step"], grads, state, extra))[1]
            return read_params(new), write_params(new, dict.fromkeys(weights))

        zeros = jax.tree.map(jnp.zeros_like, weights := read_params(root))
        if not only_offsets(step_from, zeros):
            raise ValueError(f"this update reads the weights, {_PASS_PARAMS}")
        changes, new = step_from(zeros)
        new = write_params(new, jax.tree.map(jnp.add, weights, changes))
        # A half-precision weight moves when its rounded master copy does. That copy is NaN if
        # `init` had only shapes, and then the weight gets the plain change, as all others do.
        start = jax.tree.map(lambda x: jnp.where(jnp.isnan(x), 0, x), weights)
        ends = map(layout.to_user_dtypes, (jax.tree.map(jnp.add, start, changes), start))
        updates = jax.tree.map(_in_dtype_of, layout.tree(jax.tree.map(_difference, *ends)), grads)
        return updates, to_optax_dicts(make_state(layout, new), stand_ins)


def _leaves_with_masters(dicts: Any) -> set[tuple[str, ...]]:
    """Returns the keys of the leaves that have a master copy."""
    return set(by_keys(unboxed(dicts["slots"].get("master"))))


def _zeros_like_gradient(gradient: Any) -> Array:
    """Returns zeros that stand for a weight. An integer's gradient has the dtype `float0`."""
    if jnp.result_type(gradient) == jax.dtypes.float0:
        return jnp.zeros(gradient.shape, int)
    return jnp.zeros_like(gradient, jnp.result_type(gradient))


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

    functions = _LikeParams(opt) if as_flag(like_params=like_params) else _WithOwnState(opt)
    return optax.GradientTransformationExtraArgs(functions.init, functions.update)
