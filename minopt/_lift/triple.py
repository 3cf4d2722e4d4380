"""The three functions that users hold."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from .._base.arrays import cast, copy_aliased, is_traced
from .._base.checks import as_scalar, as_step
from .._base.types import InitFn, Params, ParamsFn, Step, UpdateFn, Updates
from .._recipes.recipe import Recipe, load_made, recipe_of
from .._recipes.template import SplitRecipe, cache_key
from .._state.state import OptimizerState, layout_and_root, make_state
from . import boundary
from .gradients import gradient_leaves


class Optimizer(NamedTuple):
    """`init_fn(params)`, `update_fn(i, grads, state)` and `params_fn(state)`, as a triple.

    Triples made from equal arguments are equal.

    >>> opt = minopt.sgd(0.5)
    >>> print(opt.params_fn(opt.update_fn(0, 2.0, opt.init_fn(3.0))), opt == minopt.sgd(0.5))
    2.0 True
    """

    init_fn: InitFn
    update_fn: UpdateFn
    params_fn: ParamsFn

    def __eq__(self, other: object) -> bool:
        recipe = recipe_of(self)
        return recipe == recipe_of(other) if recipe else tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(recipe_of(self) or tuple(self))

    def __repr__(self) -> str:
        return repr(recipe_of(self) or tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = recipe_of(self)
        return (load_made, (recipe,)) if recipe else (Optimizer, tuple(self))


def _has_bare_rule(recipe: Recipe) -> bool:
    """Then nothing is compiled: a bare rule may be any Python code."""
    return recipe.maker.bare or any(map(_has_bare_rule, recipe.inner.values()))


class _Program(NamedTuple):
    """A template's update and `get_params`. Their compiled code lives as long as they do."""

    update: Callable[..., OptimizerState]
    params: Callable[..., Params]


def _pooling(template: Recipe, get_params: Callable[..., Params]) -> Callable[..., Params]:
    """`get_params`, which outside any trace compiles no result for each of very many leaves."""

    @jax.jit
    def get_pools(inputs: list[Any], state: OptimizerState) -> tuple[list[Any], Any]:
        layout = layout_and_root(state)[0]
        rest, pooled = layout.pool(boundary.weights(template, inputs, state))
        return layout.split(rest), pooled

    def either(inputs: list[Any], state: OptimizerState) -> Params:
        layout, root = layout_and_root(state)
        if layout.pooled_keys and not any(map(is_traced, jax.tree.leaves(root))):
            values, pooled = get_pools(inputs, state)
            if not any(map(is_traced, pooled.values())):  # Else a trace closes over the state.
                return layout.tree_def.unflatten(layout.fill(values, pooled))
        return get_params(inputs, state)

    return either


def _new_program(template: Recipe) -> _Program:
    def opt_update(inputs: list[Any], i: Step, grads: Updates, *rest: Any) -> OptimizerState:
        return boundary.update(template, inputs, i, grads, *rest)

    def get_params(inputs: list[Any], state: OptimizerState) -> Params:
        return boundary.params(template, inputs, state)

    if not _has_bare_rule(template):
        return _Program(jax.jit(opt_update), _pooling(template, jax.jit(get_params)))
    # jit returns arrays of their own, which outlive a donation. Without it, they are copied.
    return _Program(
        lambda inputs, i, grads, *rest: copy_aliased(opt_update(inputs, i, grads, *rest), grads),
        lambda inputs, state: copy_aliased(get_params(inputs, state), state),
    )


@functools.lru_cache(maxsize=16)
def _recent(key: Hashable) -> list[_Program]:
    """A place for the program of this key, kept until others have taken its turn."""
    return []


class Triple:
    """Owns the three functions of one recipe."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.split_recipe = SplitRecipe(recipe)
        _ = self.split_recipe.template.built  # Bad arguments fail here.
        self._checked = boundary.is_checked(recipe)

    def __reduce__(self) -> tuple[Any, ...]:
        return Triple, (self.recipe,)

    @functools.cached_property
    def _program(self) -> _Program:
        """Shared with the recent triples that have an equal template of plain data."""
        try:
            key = cache_key(self.split_recipe.template)
        except LookupError:
            return _new_program(self.split_recipe.template)
        holder = _recent(key)
        if not holder:
            holder.append(_new_program(self.split_recipe.template))
        return holder[0]

    def init(self, x0_tree: Params) -> OptimizerState:
        """The state at the start, for any pytree of parameters."""
        split, checked = self.split_recipe, self._checked
        state = boundary.init(split.template, split.inputs_for_init, split.adjustables, x0_tree)
        return boundary.match_varying_axes(split, state) if checked else state

    def update(
        self, i: Step, grad_tree: Updates, opt_state: OptimizerState, **given: Any
    ) -> OptimizerState:
        """The state after step `i`, counted from 0. The old state stays usable.

        The keywords are the values of the optimizer's `given` hyperparameters.
        """
        if given or self.split_recipe.givens:
            given = _checked_given(self.split_recipe.givens, given)
        i = as_step(i) if self._checked else i
        layout, root = self.open(opt_state)
        inputs = self.split_recipe.inputs(i, root.inner)
        if self._checked and type(i) is int and i >= 2**31:
            i = float(i)
        try:
            return self._program.update(inputs, i, grad_tree, make_state(layout, root), given)
        except TypeError:
            if self._checked:  # jit refuses a leaf that is no array before we can name it.
                gradient_leaves(layout, grad_tree)
            raise

    def params(self, opt_state: OptimizerState) -> Params:
        """The live parameters, in the structure and dtypes that `opt_init` was given."""
        return self._program.params(
            self.split_recipe.constant_inputs, make_state(*self.open(opt_state))
        )

    def open(self, state: OptimizerState) -> tuple[Any, Any]:
        layout, root = layout_and_root(state)
        for name in self.split_recipe.adjustables:
            if name not in root.counters:
                raise TypeError(
                    f"this state was made by an optimizer with no adjustable value {name!r}: "
                    "use minopt.carry_over(state, opt_init(params))"
                )
        return layout, root


def _checked_given(names: list[str], given: dict[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in given if name not in names]:
        raise TypeError(f"opt_update got the keyword {unknown[0]!r}, but takes only {names}")
    if missing := [name for name in names if name not in given]:
        raise TypeError(f"opt_update needs the keyword {missing[0]!r}, for given({missing[0]!r})")
    scalars = {name: as_scalar(f"the keyword {name}", x) for name, x in given.items()}
    return {
        name: cast(x, jax.dtypes.canonicalize_dtype(float)) if hasattr(x, "dtype") else float(x)
        for name, x in scalars.items()
    }


def accepted_keywords(update: UpdateFn, /, **offered: Any) -> dict[str, Any]:
    """Those of these keywords that the update of any triple, minopt's or not, is to be given."""
    owner = getattr(update, "__self__", None)
    names = owner.split_recipe.givens if isinstance(owner, Triple) else ()
    return {name: value for name, value in offered.items() if name in names}


def make_triple(recipe: Recipe) -> Optimizer:
    triple = Triple(recipe)
    return Optimizer(triple.init, triple.update, triple.params)
