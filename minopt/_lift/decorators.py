"""`@optimizer` and `@wrapper`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from .._base.checks import as_flag, as_names, check_callable, signature_of
from .._recipes.kinds import Hyperparam, guess_kind
from .._recipes.recipe import Recipe, Wrapped
from .._recipes.stage import Stage
from .._state.roles import AGE, SLOT_ROLES, Roles
from .makers import declared_kinds, make_triple_with_trial_call, public_maker
from .rule import ArrayRule
from .triple import Optimizer
from .wrapper import TreeRule, Wrapper

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
Lasting = Sequence[str] | Callable[[str], bool]


class WrapperMaker(Protocol[P]):
    """To a type checker, a wrapper takes a triple where its author's function gets an `Inner`."""

    def __call__(self, inner: Sequence[Any], *args: P.args, **kwargs: P.kwargs) -> Optimizer: ...


def _listing_keywords(decorator: F) -> F:
    """Python's own error for an unknown keyword does not list the choices."""
    names = list(inspect.signature(decorator).parameters)

    @functools.wraps(decorator)
    def checked(*args: Any, **keywords: Any) -> Any:
        if unknown := [name for name in keywords if name not in names]:
            raise TypeError(
                f"@{decorator.__name__} has no keyword {unknown[0]!r}, only {names[1:]}"
            )
        return decorator(*args, **keywords)

    return cast(F, checked)


def _bare_stage(template: Recipe) -> Stage:
    _ = template.bare_functions  # The maker's own checks fail now, as in JAX's module.
    return ArrayRule(template).stage()


def _listed(hyperparams: Any, leaf_hyperparams: Any) -> dict[str, Hyperparam]:
    by_leaf = dict.fromkeys(
        as_names("leaf_hyperparams", leaf_hyperparams), Hyperparam(varies_by="element")
    )
    return dict.fromkeys(as_names("hyperparams", hyperparams or ()), Hyperparam()) | by_leaf


def _roles(
    slots: Sequence[str], roles: Any, lasting: Lasting, evaluate: str | None, sparse: bool = False
) -> Roles:
    roles = {} if roles is None else roles
    if not isinstance(roles, Mapping):
        raise TypeError(f"roles must map names of slots to any of {SLOT_ROLES}, got {roles!r}")
    for name, role in roles.items():
        if name not in slots and role != AGE:
            raise ValueError(f"roles has {name!r}, which is none of the slots {tuple(slots)}")
        if name in slots and role not in (valid := ("exact",) if name == "params" else SLOT_ROLES):
            raise ValueError(f"the role of {name!r} must be one of {valid}, got {role!r}")
    others = tuple(name for name in slots if name != "params")
    if evaluate is not None and evaluate not in others:
        raise ValueError(f"evaluate must be one of the slots {others}, got {evaluate!r}")
    # Only a rule has the weights to add an offset to.
    points = ("point", "offset") if "params" in slots else ("point",)
    if roles.get(evaluate, "point") not in points:
        raise ValueError(f"the role of {evaluate!r}, which is evaluated, must be one of {points}")
    return Roles(
        dict(roles), lasting if callable(lasting) else as_names("lasting", lasting), sparse
    )


def _evaluated(name: str | None, roles: Roles) -> tuple[str, ...]:
    """The slots whose sum is the weights to evaluate with."""
    return (
        () if name is None else ("params", name) if roles.by_name.get(name) == "offset" else (name,)
    )


def _traits(prepare: Any, pure: bool) -> dict[str, Any]:
    check_callable(prepare=prepare or dict)
    return {"prepare": prepare or dict, "pure": as_flag(pure=pure)}


@overload
def optimizer(opt_maker: Callable[P, Any], /) -> Callable[P, Optimizer]: ...
@overload
def optimizer(
    *,
    elementwise: bool | Callable[..., bool] | None = None,
    slots: Sequence[str] | None = None,
    hyperparams: Sequence[str] | None = None,
    whole_tree: bool = False,
    counters: Sequence[str] = (),
    leaf_hyperparams: Sequence[str] = (),
    roles: Mapping[str, str] | None = None,
    evaluate: str | None = None,
    lasting: Lasting = (),
    together: Callable[..., Any] | None = None,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    pure: bool = False,
) -> Callable[[Callable[P, Any]], Callable[P, Optimizer]]: ...
@_listing_keywords
def optimizer(
    opt_maker: Any = None,
    *,
    elementwise: bool | Callable[..., bool] | None = None,
    slots: Sequence[str] | None = None,
    hyperparams: Sequence[str] | None = None,
    whole_tree: bool = False,
    counters: Sequence[str] = (),
    leaf_hyperparams: Sequence[str] = (),
    roles: Mapping[str, str] | None = None,
    evaluate: str | None = None,
    lasting: Lasting = (),
    together: Callable[..., Any] | None = None,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    pure: bool = False,
) -> Any:
    """Lifts a maker of `(init, update, get_params)` on one array to pytrees.

    Bare, it calls those functions once per leaf, with no jit, cast or shape check. With any
    keyword, or any annotation from `minopt.kit`, the rule is compiled and checked.

    Args:
        opt_maker: the decorated function.
        elementwise: promises that each element is updated on its own, so that the rule may be
            given small leaves in one buffer, or some rows of a leaf. A whole-tree rule may also
            take sums over the whole tree. For a rule on one array it may be a function of a leaf
            and of a dict with that leaf's masks.
        slots: a name for each entry of the state. The weights' slot is `"params"`.
        hyperparams: arguments to treat as if they were annotated `Number`.
        whole_tree: the functions get trees in place of arrays.
        counters: for a whole-tree rule, names for the entries that follow the slots and are
            not trees like the parameters.
        leaf_hyperparams: for a whole-tree rule, arguments to treat as `PerLeaf[Number]`.
        roles: what slots hold: `"moment"`, `"point"`, `"offset"`, `"travel"` or `"exact"`.
        evaluate: the point or offset that `eval_params` gives.
        lasting: the entries that outlive a reset, or a function that says so of a name.
        together: for work on all leaves at once. `update` may `yield` one value. Then
            `together(i, values)` gets a dict of all those, and returns what each `yield` gives.
        prepare: rewrites the dict of arguments, as when one argument stands for two.
        pure: promises that the maker reads nothing but its arguments, so that equal triples
            may share their compiled code.

    >>> @minopt.optimizer(elementwise=True, slots=("params",))
    ... def sign_sgd(step_size: minopt.kit.Rate):
    ...     return lambda x: x, lambda i, g, x: x - step_size * jnp.sign(g), lambda x: x
    >>> opt_init, opt_update, get_params = sign_sgd(0.5)
    >>> print(get_params(opt_update(0, jnp.array([3.0, -9.0]), opt_init(jnp.zeros(2)))))
    [-0.5  0.5]
    """
    names = None if slots is None else as_names("slots", slots)
    whole_tree = as_flag(whole_tree=whole_tree)
    if (whole_tree or names is not None) and "params" not in (names or ()):
        raise ValueError(f'slots must be distinct names that include "params", got {slots!r}')
    if not whole_tree and (counters or leaf_hyperparams):
        raise ValueError("counters and leaf_hyperparams are for a rule with whole_tree=True")
    if whole_tree and together:
        raise ValueError("together is for a rule on one array: whole_tree=True needs none")
    if together is not None:
        check_callable(together=together)
    shares: Any = elementwise
    if whole_tree or not callable(elementwise):
        shares = as_flag(elementwise=elementwise or False)
    declared = _roles(names or (), roles, lasting, evaluate, sparse=bool(shares) and not whole_tree)
    evaluated, traits = _evaluated(evaluate, declared), _traits(prepare, pure) | {"roles": declared}
    listed = _listed(hyperparams, leaf_hyperparams)
    unset = elementwise is None and slots is None and hyperparams is None
    unset = unset and not (lasting or together or prepare or pure)

    def on_trees(template: Recipe) -> Stage:
        assert names
        entries = as_names("slots and counters", (*names, *as_names("counters", counters)))
        return TreeRule(template, names, shares, evaluated, entries[len(names) :]).stage()

    def on_arrays(template: Recipe) -> Stage:
        return ArrayRule(template, names, shares, evaluated, together).stage()

    def lift(function: Callable[..., Any]) -> Any:
        kinds = declared_kinds(function, "step" if whole_tree else "element", listed)
        if whole_tree:
            return public_maker(function, on_trees, kinds=kinds, **traits)
        if unset and not kinds:
            return public_maker(function, _bare_stage, bare=True)
        guessed: dict[str, Any] = {"guess_kind": guess_kind} if hyperparams is None else {}
        return public_maker(
            function, on_arrays, make_triple_with_trial_call, kinds=kinds, **traits, **guessed
        )

    return lift if opt_maker is None else lift(opt_maker)


@overload
def wrapper(maker: Callable[Concatenate[Any, P], Any], /) -> WrapperMaker[P]: ...
@overload
def wrapper(
    *,
    elementwise: bool = False,
    slots: Sequence[str] = (),
    hyperparams: Sequence[str] = (),
    leaf_hyperparams: Sequence[str] = (),
    evaluate: str | None = None,
    lasting: Lasting = (),
    clock: str | None = None,
    sparse: bool = False,
    roles: Mapping[str, str] | None = None,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    pure: bool = False,
) -> Callable[[Callable[Concatenate[Any, P], Any]], WrapperMaker[P]]: ...
@_listing_keywords
def wrapper(
    maker: Any = None,
    *,
    elementwise: bool = False,
    slots: Sequence[str] = (),
    hyperparams: Sequence[str] = (),
    leaf_hyperparams: Sequence[str] = (),
    evaluate: str | None = None,
    lasting: Lasting = (),
    clock: str | None = None,
    sparse: bool = False,
    roles: Mapping[str, str] | None = None,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    pure: bool = False,
) -> Any:
    """Makes a wrapper from `maker(inner, ...) -> (init, update)`.

    `init(params)` and `update(i, grads, state, own)` both return `(state, own)`: the state
    of `inner`, which is a `minopt.kit.Inner`, and a dict of the wrapper's own entries. A
    hyperparameter arrives as one number or, if it is `PerLeaf`, as a tree like `grads`.

    Args:
        maker: the decorated function.
        elementwise: promises only elementwise arithmetic and sums over the whole tree, so
            that trees may be dicts of shared buffers, which is faster.
        slots: the entries of `own` that are trees like the parameters. The rest are counters.
        hyperparams: arguments to treat as if they were annotated `Number`.
        leaf_hyperparams: those to treat as `PerLeaf[Number]`.
        evaluate: the slot that holds the weights for `eval_params`.
        clock: the counter that schedules inside read in place of the step. It outlives a reset.
        sparse: promises to be right if it is shown only the `rows` that a gradient names, and no
            frozen leaf whose gradient is None. Without it, rows are refused, and None is zeros.
        roles, lasting, prepare, pure: as in `optimizer`. A counter that the wrapper passes to
            `inner.update` for `i` may have the role `"age"`, for `carry_over`'s warning.

    >>> @minopt.wrapper(elementwise=True)
    ... def scaled(inner, factor: minopt.kit.Number):
    ...     def update(i, grads, state, own):
    ...         return inner.update(i, jax.tree.map(lambda g: factor * g, grads), state), own
    ...
    ...     return lambda params: (inner.init(params), {}), update
    >>> opt_init, opt_update, get_params = scaled(minopt.sgd(1.0), 0.5)
    >>> print(get_params(opt_update(0, 4.0, opt_init(0.0))))
    -2.0
    """
    names, listed = as_names("slots", slots), _listed(hyperparams, leaf_hyperparams)
    if "params" in names:
        raise ValueError('the slot "params" belongs to the rule: give the wrapper\'s another name')
    shares = as_flag(elementwise=elementwise or False)
    declared = _roles(names, roles, lasting, evaluate, as_flag(sparse=sparse))
    traits = _traits(prepare, pure) | {"roles": dataclasses.replace(declared, clock=clock)}

    def around(template: Recipe) -> Stage:
        return Wrapper(template, names, shares, _evaluated(evaluate, declared)).stage()

    def lift(function: Callable[..., Any]) -> Any:
        first = next(iter(signature_of(function).parameters), "inner")
        kinds = declared_kinds(function, "step", listed) | {first: Wrapped()}
        return public_maker(function, around, kinds=kinds, **traits)

    return lift if maker is None else lift(maker)
