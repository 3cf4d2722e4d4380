"""The three functions that users hold: `opt_init`, `opt_update` and `get_params`.

They are the methods of a `Triple`, and `Optimizer` is the tuple of them. `opt_update` is
`Triple.update`. In plain Python, it checks the step and calls the schedules. Then it passes their
values, with the gradient and the state, to `boundary.update`, which `_new_program` has jitted.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import jax

from .._arguments.recipe import Recipe, load_made, recipe_of
from .._arguments.template import SplitRecipe, cache_key
from .._numerics.arrays import cast, copy_aliased
from .._numerics.checks import as_scalar, as_step, describe
from .._numerics.types import InitFn, Params, ParamsFn, Step, UpdateFn, Updates
from .._stages.stage import require_known_counts
from .._state.layout import MAX_RESULTS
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

    @property
    def init(self) -> NoReturn:
        """Is never there. It is what Flax and optax first ask of a transformation."""
        raise AttributeError(
            "a minopt triple has no attribute 'init', since it is no optax transformation: for "
            "Flax or optax, use minopt.interop.to_optax(opt)"
        )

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


class _Program(NamedTuple):
    """A template's jitted update and `get_params`. JAX keeps their code as long as they live."""

    update: Callable[..., OptimizerState]
    params: Callable[..., Params]


def _new_program(template: Recipe) -> _Program:
    """Returns `boundary.update` and `boundary.params` for a template, jitted if they can be."""

    opt_update = functools.partial(boundary.update, template)
    get_params = functools.partial(boundary.params, template)
    get_buffers = functools.partial(boundary.weight_buffers, template)
    # Profiles and JAX's errors show these names.
    vars(opt_update)["__name__"], vars(get_params)["__name__"] = "opt_update", "get_params"
    if not any(part.maker.bare for part in template.walk()):  # A bare rule may be any Python.
        jitted_params, jitted_buffers = jax.jit(get_params), jax.jit(get_buffers)

        def params(inputs: list[Any], state: OptimizerState) -> Params:
            layout, _ = layout_and_root(state)
            if len(layout.leaves) <= MAX_RESULTS:
                return jitted_params(inputs, state)
            return layout.tree(jitted_buffers(inputs, state))

        return _Program(jax.jit(opt_update), params)
    # `jit` returns new arrays, which stay valid if its arguments are donated later. Without `jit`,
    # a result may be one of the arguments, so it is copied.
    return _Program(
        lambda inputs, i, grads, *rest: copy_aliased(opt_update(inputs, i, grads, *rest), grads),
        lambda inputs, state: copy_aliased(get_params(inputs, state), state),
    )


@functools.lru_cache(maxsize=16)
def _program_cache_entry(key: Hashable) -> list[_Program]:
    """Returns the entry for a template's `cache_key` in an LRU cache of compiled programs.

    The entry is a list, which is empty until the caller puts the program into it.
    """
    return []


class Triple:
    """Holds a recipe and its compiled code. Its `init`, `update` and `params` are the triple."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.split_recipe = SplitRecipe(recipe)
        _ = self.split_recipe.template.built  # Bad arguments fail here, not at the first step.
        self._checked = boundary.is_checked(recipe)

    def __reduce__(self) -> tuple[Any, ...]:
        return Triple, (self.recipe,)

    @functools.cached_property
    def _program(self) -> _Program:
        """The jitted functions. Recent triples share them if their templates have equal keys."""
        try:
            entry = _program_cache_entry(cache_key(self.split_recipe.template))
        except LookupError:
            entry = []
        if not entry:
            entry.append(_new_program(self.split_recipe.template))
        return entry[0]

    def init(self, x0_tree: Params) -> OptimizerState:
        """Returns the initial state for any pytree of parameters."""
        split, checked = self.split_recipe, self._checked
        state = boundary.init(split.template, split.inputs_for_init(), split.adjustables, x0_tree)
        return boundary.match_varying_axes(split, state) if checked else state

    def update(
        self, i: Step, grad_tree: Updates, opt_state: OptimizerState, **given: Any
    ) -> OptimizerState:
        """Returns the state after one update. The old state stays usable.

        `i` is the step that schedules read. The keywords are the values of the optimizer's `given`
        hyperparameters.
        """
        if given or self.split_recipe.givens:
            given = _check_and_cast_given(self.split_recipe.givens, given)
        i = as_step(i) if self._checked else i
        layout, root = self.checked_layout_and_root(opt_state)
        if i is None:
            require_known_counts(root)
        inputs = self.split_recipe.inputs(i, root.inner)
        if self._checked and type(i) is int and i >= 2**31:  # `jit` would refuse it as an int32.
            i = float(i)
        state = opt_state if type(opt_state) is OptimizerState else make_state(layout, root)
        try:
            return self._program.update(inputs, i, grad_tree, state, given)
        except TypeError:
            # `jit` refuses a leaf that is not an array before our checks can run. So run them now,
            # for an error that names the leaf.
            if self._checked:
                gradient_leaves(layout, grad_tree)
            raise

    def params(self, opt_state: OptimizerState) -> Params:
        """Returns the current parameters, in the structure and dtypes that `opt_init` was given."""
        layout, root = self.checked_layout_and_root(opt_state)
        return self._program.params(self.split_recipe.constant_inputs, make_state(layout, root))

    def checked_layout_and_root(self, state: OptimizerState) -> tuple[Any, Any]:
        """Returns a state's layout and root node, after checking that it has every adjustable."""
        layout, root = layout_and_root(state)
        for name in self.split_recipe.adjustables:
            if name not in root.counters:
                raise TypeError(
                    f"this state was made by an optimizer with no adjustable value {name!r}: "
                    "use minopt.carry_over(state, opt_init(params))"
                )
        return layout, root


def _check_and_cast_given(names: list[str], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords of `opt_update` as scalars, and raises unless they are `names`.

    An array gets JAX's default floating-point dtype, and a Python number becomes a `float`.
    """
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
    """Returns those of the `offered` keywords that `update` takes as `given` values.

    A training loop can so offer its loss to any triple. One that minopt did not make takes none.
    """
    owner = getattr(update, "__self__", None)
    names = owner.split_recipe.givens if isinstance(owner, Triple) else ()
    return {name: value for name, value in offered.items() if name in names}


def triple_of(opt: Any) -> Triple:
    """Returns the `Triple` behind the argument `opt`, or raises if minopt did not make that."""
    if recipe_of(opt) is None:
        raise TypeError(
            f"expected a triple made by minopt, the opt of tx = to_optax(opt), got {describe(opt)}"
        )
    return opt[0].__self__


def make_triple(recipe: Recipe) -> Optimizer:
    """Returns the `(opt_init, opt_update, get_params)` of a recipe."""
    triple = Triple(recipe)
    return Optimizer(triple.init, triple.update, triple.params)
