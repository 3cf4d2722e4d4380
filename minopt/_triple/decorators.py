"""Defines `@optimizer` and `@wrapper`, which turn an author's function into a maker.

Each checks its keywords, reads the kinds of the maker's arguments, and chooses the subclass of
`Stage` that lifts the author's functions. `@stage_maker` is for a maker that has its own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Concatenate, ParamSpec, Protocol, TypeAlias, overload

from .._arguments.annotations import annotated_kinds
from .._arguments.recipe import Maker, Recipe, Wrapped
from .._numerics.checks import as_flag, as_names, check_callable, signature_of
from .._stages.array_rule import ArrayRule
from .._stages.stage import Stage
from .._stages.tree_rules import SelfNamingRule, TreeRule
from .._stages.wrapper import Wrapper
from .._state.roles import COUNTER_ROLES, SLOT_ROLES, Roles
from .triple import Optimizer, make_triple

P = ParamSpec("P")

# Kinds for a `stage_maker`. The user passes a triple or a dict of them, and it gets templates.
OneTriple: TypeAlias = Annotated[Any, Wrapped()]
Triples: TypeAlias = Annotated[Any, Wrapped(by_label=True)]


def stage_maker(
    lift: Callable[[Recipe], Stage], **maker_fields: Any
) -> Callable[[Callable[P, Any]], Callable[P, Optimizer]]:
    """Returns a decorator for a maker with a subclass of `Stage` of its own, such as `partition`.

    It is for what the kit cannot express, such as which buffers there are and which rule gets each.
    The decorated function gives the maker its name, its arguments and its help.
    """

    def decorate(function: Callable[P, Any]) -> Any:
        kinds = annotated_kinds(function, "step")
        return Maker(function, lift, make_triple, kinds, pure=True, **maker_fields).public

    return decorate


Lasting = Sequence[str] | Callable[[str], bool]


class WrapperMaker(Protocol[P]):
    """To a type checker, a wrapper takes a triple where its author's function gets an `Inner`."""

    def __call__(self, inner: Sequence[Any], *args: P.args, **kwargs: P.kwargs) -> Optimizer: ...


def _bare_stage(template: Recipe) -> Stage:
    """Returns the stage of a bare rule, after calling its maker with the user's arguments."""
    _ = template.bare_functions  # The maker's own checks fail now, as in JAX's module.
    return ArrayRule(template)


def _checked_roles(
    slots: Sequence[str], roles: Any, lasting: Lasting, evaluate: str | None, **fields: Any
) -> Roles:
    """Returns the `Roles` that a decorator's keywords declare, after checking them.

    The names in `roles` and `evaluate` must be slots, with a role that fits. Some roles are for
    a counter, whose name is checked later, when `init` has made the counters. The other `fields`
    are taken as they are.
    """
    roles = {} if roles is None else roles
    if not isinstance(roles, Mapping):
        raise TypeError(f"roles must map names of slots to any of {SLOT_ROLES}, got {roles!r}")
    for name, role in roles.items():
        if name not in slots and role not in COUNTER_ROLES:
            raise ValueError(f"roles has {name!r}, which is none of the slots {tuple(slots)}")
        if name in slots and role not in (valid := ("exact",) if name == "params" else SLOT_ROLES):
            raise ValueError(f"the role of {name!r} must be one of {valid}, got {role!r}")
    other_slots = tuple(name for name in slots if name != "params")
    if evaluate is not None and evaluate not in other_slots:
        raise ValueError(f"evaluate must be one of the slots {other_slots}, got {evaluate!r}")
    # Only a rule has the weights to add an offset to.
    allowed = ("point", "offset") if "params" in slots else ("point",)
    if roles.get(evaluate, "point") not in allowed:
        raise ValueError(f"the role of {evaluate!r}, which is evaluated, must be one of {allowed}")
    checked_lasting = lasting if callable(lasting) else as_names("lasting", lasting)
    return Roles(dict(roles), lasting=checked_lasting, **fields)


def _slots_to_evaluate(name: str | None, roles: Roles) -> tuple[str, ...]:
    """Returns the slots whose sum is the weights to evaluate with, for `evaluate=name`."""
    if name is None:
        return ()
    return ("params", name) if roles.by_name.get(name) == "offset" else (name,)


def _maker_fields(roles: Roles, prepare: Any, pure: bool) -> dict[str, Any]:
    """Checks the keywords `prepare` and `pure`, and returns them and `roles` for a `Maker`."""
    check_callable(prepare=prepare or dict)
    return {"roles": roles, "prepare": prepare or dict, "pure": as_flag(pure=pure)}


@overload
def optimizer(opt_maker: Callable[P, Any], /) -> Callable[P, Optimizer]: ...
@overload
def optimizer(
    *,
    elementwise: bool | Callable[..., Any] | None = None,
    slots: Sequence[str] | None = None,
    whole_tree: bool = False,
    counters: Sequence[str] = (),
    roles: Mapping[str, str] | None = None,
    evaluate: str | None = None,
    lasting: Lasting = (),
    reads_count: bool = True,
    together: Callable[..., Any] | None = None,
    check_params: Callable[..., None] | None = None,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    pure: bool = False,
) -> Callable[[Callable[P, Any]], Callable[P, Optimizer]]: ...
def optimizer(
    opt_maker: Any = None,
    *,
    elementwise: bool | Callable[..., Any] | None = None,
    slots: Sequence[str] | None = None,
    whole_tree: bool = False,
    counters: Sequence[str] = (),
    roles: Mapping[str, str] | None = None,
    evaluate: str | None = None,
    lasting: Lasting = (),
    reads_count: bool = True,
    together: Callable[..., Any] | None = None,
    check_params: Callable[..., None] | None = None,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    pure: bool = False,
) -> Any:
    """Lifts a maker of `(init, update, get_params)` on one array to pytrees.

    With no keywords, and no annotations from `minopt.kit`, the rule is *bare*: its functions are
    called once for each leaf, with no `jit`, cast or shape check. With any of those, the rule is
    compiled and checked.

    Args:
        opt_maker: the decorated function.
        elementwise: promises that each element is updated on its own, so that the rule may be
            given small leaves in one buffer, or some rows of a leaf. A whole-tree rule may also
            take sums over the whole tree. A rule on one array may decide for each leaf, with a
            function that gets the leaf and a dict of its masks and other options. If that returns
            a name in place of True, `summary` shows the name.
        slots: a name for each entry of the state. The weights' slot is `"params"`.
        whole_tree: if True, the functions get whole trees in place of single arrays. Without
            `slots`, the state is then two dicts, of slots and of counters, which `init` names.
        counters: for a whole-tree rule, names for the entries that follow the slots and are
            not trees like the parameters.
        roles: a dict that says what each slot holds: `"moment"`, `"point"`, `"offset"`, `"travel"`
            or `"exact"`. A counter may be a `"sum"` over the leaves, or a `"count"` of updates.
        evaluate: the slot that `eval_params` reads. It holds the weights to evaluate with or, if
            its role is `"offset"`, their difference from the current weights.
        lasting: the names of the entries that a reset keeps, or a predicate on a name.
        reads_count: whether `update` reads its `i`, which is the number of the rule's updates so
            far. If False, the state keeps no such count, and `i` is None.
        together: a function that works on all leaves at once. Each leaf's `update` may `yield` one
            value. `together(i, values)` gets a dict of those values, and returns a dict with the
            same keys, whose entries become the results of the `yield` expressions.
        check_params: a function that `init` calls to refuse a model. It gets the rule's leaves as a
            tree of shapes and dtypes, the list of their paths, and the dict of the arguments.
        prepare: a function that gets the dict of the user's arguments and returns the dict to use
            in its place, for example to multiply the step size by a warmup.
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
    names_itself = whole_tree and names is None and not (counters or elementwise or evaluate)
    if (whole_tree or names is not None) and "params" not in (names or ()) and not names_itself:
        raise ValueError(f'slots must be distinct names that include "params", got {slots!r}')
    if not whole_tree and counters:
        raise ValueError("counters are for a rule with whole_tree=True")
    for name, function in {"together": together, "check_params": check_params}.items():
        if function is not None and whole_tree:
            raise ValueError(f"{name} is for a rule on one array: whole_tree=True needs none")
        check_callable(**{name: function or dict})
    checked_elementwise: Any = elementwise
    if whole_tree or not callable(elementwise):
        checked_elementwise = as_flag(elementwise=elementwise or False)
    sparse = bool(checked_elementwise) and not whole_tree
    slot_names = names or ()
    if names_itself and isinstance(roles, Mapping):
        slot_names = tuple(name for name, role in roles.items() if role in SLOT_ROLES)
    others = dict(reads_count=as_flag(reads_count=reads_count), default="exact" * names_itself)
    declared_roles = _checked_roles(slot_names, roles, lasting, evaluate, sparse=sparse, **others)
    evaluated = _slots_to_evaluate(evaluate, declared_roles)
    fields = _maker_fields(declared_roles, prepare, pure)
    has_keywords = whole_tree or elementwise is not None or slots is not None or not reads_count
    has_keywords = has_keywords or bool(lasting or together or check_params or prepare or pure)

    def tree_stage(template: Recipe) -> Stage:
        if names is None:
            return SelfNamingRule(template, slots=(), elementwise=False)
        entries = as_names("slots and counters", (*names, *as_names("counters", counters)))
        return TreeRule(template, names, checked_elementwise, evaluated, entries)

    def array_stage(template: Recipe) -> Stage:
        return ArrayRule(template, names, checked_elementwise, evaluated, together, check_params)

    def decorate(function: Callable[..., Any]) -> Any:
        kinds = annotated_kinds(function, "step" if whole_tree else "element", has_keywords)
        if not has_keywords and not kinds:
            return Maker(function, _bare_stage, make_triple, bare=True).public
        lift = tree_stage if whole_tree else array_stage
        return Maker(function, lift, make_triple, kinds, is_rule=True, **fields).public

    return decorate if opt_maker is None else decorate(opt_maker)


@overload
def wrapper(maker: Callable[Concatenate[Any, P], Any], /) -> WrapperMaker[P]: ...
@overload
def wrapper(
    *,
    elementwise: bool = False,
    slots: Sequence[str] = (),
    evaluate: str | None = None,
    lasting: Lasting = (),
    clock: str | None = None,
    period: str | int | None = None,
    sparse: bool = False,
    roles: Mapping[str, str] | None = None,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    pure: bool = False,
) -> Callable[[Callable[Concatenate[Any, P], Any]], WrapperMaker[P]]: ...
def wrapper(
    maker: Any = None,
    *,
    elementwise: bool = False,
    slots: Sequence[str] = (),
    evaluate: str | None = None,
    lasting: Lasting = (),
    clock: str | None = None,
    period: str | int | None = None,
    sparse: bool = False,
    roles: Mapping[str, str] | None = None,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    pure: bool = False,
) -> Any:
    """Makes a wrapper from `maker(inner, ...) -> (init, update)`.

    `inner` is the wrapped optimizer, as a `minopt.kit.Inner`. `init(params)` and
    `update(i, grads, state, own)` both return `(state, own)`, where `state` is the state of `inner`
    and `own` is a dict of the wrapper's own entries. A hyperparameter arrives as one number or, if
    it is `PerLeaf`, as a tree like `grads`.

    Args:
        maker: the decorated function.
        elementwise: promises only elementwise arithmetic and sums over the whole tree, so
            that trees may be dicts of shared buffers, which is faster.
        slots: the entries of `own` that are trees like the parameters. The rest are counters.
        evaluate: the slot that holds the weights for `eval_params`.
        clock: the name of a counter. The schedules of the wrapper and of all inside it read that
            counter in place of the step, and `update` gets it as `i`. A reset keeps it.
        period: how many calls make one tick of the clock, or the name of the argument that says
            so. With it, a fresh clock starts at `i // period`, and not where `init` put it.
        sparse: promises that the wrapper is still right if it sees only part of the tree: only the
            rows that a `rows` gradient names, and no frozen leaf whose gradient is None. Without
            this promise, `rows` gradients are refused, and a gradient of None arrives as zeros.
        roles: as in `optimizer`. A counter may also be the length of a `"window"`, a dict of values
            that were `"gathered"` in it, or the `"verdict"` that the last gradient was dropped.
        lasting, prepare, pure: as in `optimizer`.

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
    names = as_names("slots", slots)
    if "params" in names:
        raise ValueError('the slot "params" belongs to the rule: give the wrapper\'s another name')
    is_elementwise = as_flag(elementwise=elementwise or False)
    others = dict(sparse=as_flag(sparse=sparse), clock=clock, period=period)
    declared_roles = _checked_roles(names, roles, lasting, evaluate, **others)
    fields = _maker_fields(declared_roles, prepare, pure)

    def wrapper_stage(template: Recipe) -> Stage:
        evaluated = _slots_to_evaluate(evaluate, declared_roles)
        return Wrapper(template, names, is_elementwise, evaluated)

    def decorate(function: Callable[..., Any]) -> Any:
        arguments = list(signature_of(function).parameters)
        is_valid_period = period in arguments or type(period) is int
        if period is not None and (clock is None or not is_valid_period):
            raise ValueError(
                f"period needs a clock, and must be a number or among {arguments}, got {period!r}"
            )
        first_argument = next(iter(arguments), "inner")
        kinds = annotated_kinds(function, "step") | {first_argument: Wrapped()}
        return Maker(function, wrapper_stage, make_triple, kinds, **fields).public

    return decorate if maker is None else decorate(maker)
