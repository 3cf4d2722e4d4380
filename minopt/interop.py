"""Bridges to optax and NumPyro. Each imports its library when it is called."""

import functools
import re
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.example_libraries import optimizers

from . import Optimizer, OptimizerState, Params, State, Step, Updates, set_params, unfused
from ._base.arrays import widen
from ._base.leaves import is_rows
from ._base.paths import is_box
from ._lift.triple import accepted_keywords
from ._lift.variables import accepting_variables, with_boxes_of
from ._recipes.recipe import recipe_of
from ._tools.bridging import get_state, set_state
from ._tools.plain import from_optax_dicts, to_optax_dicts

__all__ = ["from_optax", "get_state", "set_state", "to_numpyro", "to_optax"]


class _OptaxState(NamedTuple):
    """The state of `to_optax` without `like_params`. Pickles name this class."""

    step: jax.Array
    state: OptimizerState


def _for_flax(opt: Optimizer) -> Optimizer:
    """Returns the triple with masks and labels that fit parameters in NNX's Variables too.

    A triple that minopt did not make is returned unchanged.
    """
    recipe = recipe_of(opt)
    return opt if recipe is None else accepting_variables(recipe)


def _difference(new: jax.Array, old: jax.Array) -> jax.Array:
    """Returns the update that `optax.apply_updates` must add to the weights `old`, to get `new`."""
    # `apply_updates` adds something to every leaf, and a leaf may be an integer.
    if not jnp.issubdtype(new.dtype, jnp.inexact):
        return jnp.zeros_like(new)
    dtype, new, old = jnp.result_type(new, old), widen(new), widen(jnp.asarray(old))
    # A frozen mask, say, may be infinite.
    return jnp.where(jnp.isinf(old) & (new == old), 0, new - old).astype(dtype)


def _step(
    opt: Optimizer, i: Step, grads: Updates, state: OptimizerState, params: Params, extra: Any
) -> tuple[Updates, OptimizerState]:
    """Runs one update on `params`, and returns optax's `updates` and the new state.

    `params` replace the state's own weights, if they are not None. `extra` holds the keywords of
    optax's `update`, which supply the `given` values.
    """
    _, opt_update, get_params = opt
    structure = jax.tree.structure(grads if params is None else params, is_leaf=is_rows)
    if structure.num_leaves != state.tree_def.num_leaves:  # None stands for frozen leaves.
        structure = state.tree_def
    loss = {"loss": extra["value"]} if "value" in extra else {}  # optax's name for it.
    if params is None:
        params = get_params(state)
    else:
        state = set_params(state, with_boxes_of(state.tree_def, params))
    state = opt_update(
        i,
        with_boxes_of(state.tree_def, grads),
        state,
        **accepted_keywords(opt_update, **loss | extra),
    )
    changes = map(_difference, jax.tree.leaves(get_params(state)), jax.tree.leaves(params))
    return structure.unflatten(changes), state


def _is_annotated(box: Any) -> bool:
    """Returns whether this is one of Flax's boxes, and has a sharding annotation."""
    metadata = box.get_metadata() if hasattr(box, "get_metadata") else {}
    # NNX has used each of these.
    names = ("optimizer_sharding", "out_sharding", "sharding_names", "sharding")
    return hasattr(box, "unbox") or any(metadata.get(name) for name in names)


def _with_own_state(opt: Optimizer, increment: Any) -> tuple[Any, Any]:
    """Returns optax's `init` and `update`, for a state that holds the triple's own."""
    opt = _for_flax(opt)

    def init(params: Params) -> _OptaxState:
        if any(map(_is_annotated, jax.tree.leaves(params, is_leaf=is_box))):
            warnings.warn(
                "this state loses the parameters' sharding annotations, so each device would "
                "hold all of it: use to_optax(opt, like_params=True)",
                stacklevel=2,
            )
        return _OptaxState(jnp.zeros((), jnp.int32), opt[0](params))

    def update(grads: Updates, old: _OptaxState, params: Params = None, **extra: Any) -> Any:
        updates, state = _step(opt, old.step, grads, old.state, params, extra)
        return updates, _OptaxState(increment(old.step), state)

    return init, update


@functools.lru_cache(maxsize=64)
def _last_slots(description: str) -> list[str]:
    """Returns the list of the slots that an optimizer with this `repr` last made, to read or fill.

    This is an LRU cache, which equal transformations share.
    """
    return []


def _like_params(opt: Optimizer, increment: Any) -> tuple[Any, Any]:
    """Returns optax's `init` and `update`, for a state of dicts of trees like the parameters."""
    # A mask's function that is made again differs only in its address.
    shared = _last_slots(re.sub(r" at 0x\w+", "", repr(opt)))
    opt, names = unfused(_for_flax(opt)), shared

    def init(params: Params) -> dict[str, Any]:
        nonlocal names
        plain = to_optax_dicts(opt.init_fn(params), params)
        if jax.tree.leaves(params):
            shared[:] = names = list(plain["slots"])
        elif names:
            # `optax.tree_map_params` finds the slots with an empty tree, which cannot tell
            # whether there are master copies or scales. The last real parameters do: this
            # transformation's, or else an equal one's.
            plain["slots"] = dict.fromkeys(names, params)
        return plain | {"step": jnp.zeros((), jnp.int32)}

    def update(grads: Updates, old: dict[str, Any], params: Params = None, **extra: Any) -> Any:
        if params is None:
            raise ValueError("with like_params=True the state has no weights: pass params")
        state = from_optax_dicts(old, params, jax.eval_shape(opt.init_fn, params))
        updates, state = _step(opt, old["step"], grads, state, params, extra)
        new = to_optax_dicts(state, params) | {"step": increment(old["step"])}
        return updates, jax.tree.structure(old).unflatten(jax.tree.leaves(new))

    return init, update


def to_optax(opt: Optimizer, *, like_params: bool = False) -> Any:
    """The triple `opt` as an `optax.GradientTransformation`. It must come last in a chain.

    `get_state` converts its state for minopt's own functions, such as `eval_params` and `save`. Its
    update's extra keywords supply `given` values, with optax's `value` for `"loss"`.

    Args:
        like_params: makes the state a dict of `step`, `counters` and `slots`, each slot a tree
            like the parameters, with Flax's boxes and no second copy of a float32 weight.
            Without it, the state has the fields `step` and `state`, which is the triple's own:
            small leaves share buffers, and the weights are held twice.

    >>> tx = minopt.interop.to_optax(minopt.momentum(0.5, 0.9), like_params=True)
    >>> updates, state = tx.update({"w": 2.0}, tx.init({"w": 0.0}), {"w": 0.0})
    >>> print(updates["w"], state["slots"]["velocity"]["w"])
    -1.0 2.0
    """
    import optax

    functions = _like_params if like_params else _with_own_state
    return optax.GradientTransformationExtraArgs(*functions(opt, optax.safe_increment))


def from_optax(tx: Any) -> Optimizer:
    """The optax transformation `tx` as a triple whose state is `(params, optax_state)`.

    optax counts its own steps, so `i` is ignored. minopt's wrappers and checkpoints do not
    take this triple; `make_step` and `minopt.meta` do.

    >>> import optax
    >>> opt_init, opt_update, get_params = minopt.interop.from_optax(optax.sgd(0.5))
    >>> print(get_params(opt_update(0, 2.0, opt_init(3.0))))
    2.0
    """
    import optax

    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"expected an optax transformation, got a {type(tx).__name__}")

    def init(params: Params) -> State:
        # Copies of their own, so that the state can be donated.
        params = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), params)
        return params, jax.tree.map(jnp.copy, tx.init(params))

    def update(i: Step, grads: Updates, state: State) -> State:
        params, inner = state
        updates, inner = tx.update(grads, inner, params)
        return optax.apply_updates(params, updates), inner

    return Optimizer(init, update, lambda state: jax.tree.map(jnp.copy, state[0]))


class _NumPyroTriple(optimizers.Optimizer):
    """SVI converts JAX's class. SteinVI does not, and calls these methods."""

    def init(self, params: Params) -> tuple[Step, State]:
        return jnp.array(0), self.init_fn(params)

    def update(self, grads: Updates, state: tuple[Step, State], value: Any = None) -> Any:
        given = {} if value is None else accepted_keywords(self.update_fn, loss=value)
        return state[0] + 1, self.update_fn(state[0], grads, state[1], **given)

    def get_params(self, state: tuple[Step, State]) -> Params:
        return self.params_fn(state[1])


def to_numpyro(opt: Optimizer) -> Any:
    """The triple `opt` as the `optim` of NumPyro's `SVI` or `SteinVI`. They supply `given("loss")`.

    >>> optim = minopt.interop.to_numpyro(minopt.sgd(0.5))
    >>> print(optim.get_params(optim.update(2.0, optim.init(3.0))))
    2.0
    """
    if not accepted_keywords(opt[1], loss=None):
        return _NumPyroTriple(*opt)
    from numpyro.optim import _NumPyroOptim

    class WithLoss(_NumPyroTriple, _NumPyroOptim):
        """SVI passes the loss only to an instance of NumPyro's own class."""

        __init__ = object.__init__

        def __reduce__(self) -> tuple[Any, ...]:
            return to_numpyro, (opt,)

    return WithLoss(*opt)
