"""Finds the state of `to_optax` and the parameters in what holds them, and writes them back.

A holder is an `nnx.Optimizer` or a `TrainState`. Each has a `step` of its own, and an `opt_state`
in which optax's chains and wrappers may lie around the state of `to_optax`.
"""

import re
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._numerics.checks import describe
from .._numerics.paths import format_path, is_variable, unboxed
from .._numerics.types import Array, Params
from .._state.state import is_optax_state

# With this key beside it, a `TrainState` gives the optimizer only the entry "params".
_OVERWRITTEN = "_overwrite_with_gradient"


def is_nnx_optimizer(holder: Any) -> bool:
    """Returns whether this is an `nnx.Optimizer`, whose parameters are in a model of their own."""
    return hasattr(holder, "opt_state") and hasattr(holder, "wrt")


def is_holder(value: Any) -> bool:
    """Returns whether this is an `nnx.Optimizer`, or a `TrainState` of linen or of NNX."""
    fields = "opt_state", "params", "step", "replace"
    return is_nnx_optimizer(value) or all(hasattr(value, name) for name in fields)


def find_state(value: Any) -> Any:
    """Returns the one state of `to_optax` in a holder, or in a state of optax."""
    tree = value.opt_state if is_holder(value) else value
    leaves = jax.tree.leaves_with_path(tree, is_optax_state)
    found = [(format_path(path), x) for path, x in leaves if is_optax_state(x)]
    if len(found) > 1:
        places = " or ".join(f"opt_state{place}" for place, _ in found)
        raise TypeError(f"there are several states of to_optax: pass {places}, with its parameters")
    # In a tree with an `opt_state` somewhere inside, the weights would go unwritten and unnoticed.
    if not found or re.search(r"\bopt_state\b", found[0][0]):
        raise TypeError(
            "expected an nnx.Optimizer, a TrainState, or the opt_state of a transformation with "
            f"to_optax(opt) in it, got {describe(value)}. It is the second argument of get_state, "
            "and the first of set_state"
        )
    return found[0][1]


def parameters(holder: Any, model: Any) -> Params:
    """Returns what a holder gives its transformation as `params`."""
    if is_nnx_optimizer(holder):
        options = {"graph": holder.graph} if hasattr(holder, "graph") else {}
        return sys.modules["flax.nnx"].state(model, holder.wrt, **options) or model
    is_part = isinstance(holder.params, Mapping) and _OVERWRITTEN in holder.params
    return holder.params["params"] if is_part else holder.params


def _may_withhold_calls(state: Any) -> bool:
    """Returns whether this is the state of an optax wrapper with a memory, as `MultiSteps` has."""
    fields = getattr(state, "_fields", ())
    return len(fields) > 1 and "hyperparams" not in fields


def written(holder: Any, model: Any, opt_state: Any, params: Params, steps: Array) -> Any:
    """Returns the holder with this `opt_state` and these `params`, and `steps` further on."""
    parts = jax.tree.leaves(holder.opt_state, lambda x: is_optax_state(x) or _may_withhold_calls(x))
    step = holder.step[...] if is_variable(holder.step) else holder.step
    if any(map(is_optax_state, parts)):  # `full_like` keeps a weak type, so nothing compiles again.
        step = jax.lax.full_like(step, jnp.maximum(jnp.int32(step) + steps, 0))
    if is_nnx_optimizer(holder):
        nnx = sys.modules["flax.nnx"]
        nnx.update(model, unboxed(params, is_variable))
        nnx.update(holder, {"step": step, "opt_state": nnx.state(unboxed(opt_state, is_variable))})
        return holder
    if parameters(holder, model) is not holder.params:
        params = {**holder.params, "params": params}
    return holder.replace(step=step, params=params, opt_state=opt_state)
