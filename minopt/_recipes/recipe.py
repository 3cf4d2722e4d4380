"""What made a triple or a schedule. Equality, pickles, configs and jit all read this."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .._base.arrays import is_traced
from .._base.checks import describe, signature_of
from .._state.host import PICKLE_VERSION, check_pickle_version, picklable
from .._state.roles import Roles

# minopt's own makers and skip tests, by the names that configs store. `__init__` fills it in.
BUILT_IN: dict[str, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """What a maker declares about an argument. This plain kind never changes in a run."""

    # Called as `check(name=value)`. It may return the form in which the value is kept.
    check: Callable[..., Any] = lambda **_: None
    optional: bool = False  # None is allowed, as it is wherever it is the default.
    added: bool = False  # Newer than its maker, so not stored while it is None.

    def accept(self, name: str, value: Any) -> Any:
        kept = self.check(**{name: value})
        return value if kept is None else kept


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wrapped(Kind):
    """A triple, or triples by label, which the recipe keeps as recipes."""

    by_label: bool = False

    def accept(self, name: str, value: Any) -> Any:
        if not self.by_label:
            return _required_recipe(name, value)
        if not isinstance(value, Mapping) or not value:
            raise TypeError(f"{name} must map labels to triples, got {describe(value)}")
        return {k: _required_recipe(f"{name}[{k!r}]", value[k]) for k in sorted(value, key=str)}


def _required_recipe(name: str, triple: Any) -> "Recipe":
    if recipe := recipe_of(triple):
        return recipe
    if hasattr(triple, "_maker"):
        raise TypeError(f"{name} must be a triple: call the function, as in {triple.__name__}(...)")
    raise TypeError(
        f"{name} must be a triple made by minopt, got {describe(triple)}. Use one of minopt's "
        "rules, or lift your own with @minopt.optimizer; a triple from JAX's module "
        "or from optax cannot be wrapped"
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Maker:
    """A function such as `adam` or `cosine_decay`, and how to treat what it makes."""

    function: Callable[..., Any]  # As its author wrote it.
    build: Callable[["Recipe"], Any]  # Gives the stage, or a schedule's formula.
    present: Callable[["Recipe"], Any]  # Gives what the user gets.
    kinds: Mapping[str, Kind] = dataclasses.field(default_factory=dict)
    guess_kind: Callable[[str, Any], Kind] = lambda name, value: Kind()  # For all the others.
    returns: str = "Optimizer"  # For `help`.
    bare: bool = False  # Neither compiled nor given other arguments than the user's.
    prepare: Callable[[dict[str, Any]], dict[str, Any]] = dict  # Folds arguments together.
    roles: Roles = Roles()
    pure: bool = False  # It reads nothing but its arguments, so equal recipes compile alike.
    has_node: bool = True

    def __post_init__(self) -> None:
        if unknown := [name for name in self.kinds if name not in self.signature.parameters]:
            raise ValueError(f"{self.name} declares {unknown[0]!r}, but has no such argument")

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return signature_of(self.function)

    @functools.cached_property
    def public(self) -> Any:
        """The function that users call."""

        @functools.wraps(self.function)
        def make(*args: Any, **kwargs: Any) -> Any:
            try:
                self.signature.bind_partial(*args, **kwargs)  # Names an unknown keyword first.
                bound = self.signature.bind(*args, **kwargs)
            except TypeError as error:
                valid = inspect.Signature([p.replace(default=p.empty) for p in shown])
                raise TypeError(f"{self.name}{valid}: {error}") from None
            return self.make(bound.arguments)

        # The annotations tell what the author's function gets, which is not what users pass.
        shown = [p.replace(annotation=p.empty) for p in self.signature.parameters.values()]
        signature = inspect.Signature(shown, return_annotation=self.returns)
        vars(make).update(_maker=self, __signature__=signature)
        make.__annotations__ = {}
        return make

    def make(self, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, arguments)
        bound.apply_defaults()
        accepted = {name: self.accept(name, x) for name, x in bound.arguments.items()}
        return self.present(Recipe(self, accepted))

    def kind(self, name: str, value: Any) -> Kind:
        return self.kinds.get(name) or self.guess_kind(name, value)

    def accept(self, name: str, value: Any) -> Any:
        """The argument, checked, in the one form that comparisons, pickles and configs see."""
        kind, default = self.kind(name, value), self.signature.parameters[name].default
        if self.bare or (value is None and (kind.optional or default is None)):
            return value
        value = value.item() if isinstance(value, np.generic) else value
        return kind.accept(name, value if isinstance(kind, Wrapped) else _copied(value))


def _copied(value: Any) -> Any:
    """A copy of the containers, so that editing the caller's changes nothing here."""
    if type(value) is dict:  # JAX would sort the keys, which not all allow.
        return {key: _copied(entry) for key, entry in value.items()}
    if type(value) is functools.partial:
        return functools.partial(value.func, *_copied(value.args), **_copied(value.keywords))
    if jax.tree_util.all_leaves([value]):
        return value.copy() if isinstance(value, np.ndarray) else value
    return jax.tree.map(_copied, value, is_leaf=lambda entry: entry is not value)


@dataclasses.dataclass(eq=False, repr=False)
class Recipe:
    """A maker and its arguments. A triple among them appears as its own recipe."""

    maker: Maker
    arguments: dict[str, Any]

    def call(self, **changes: Any) -> Any:
        """Calls the maker's own function."""
        arguments: Any = self.arguments | changes
        bound = inspect.BoundArguments(self.maker.signature, arguments)
        return self.maker.function(*bound.args, **bound.kwargs)

    @functools.cached_property
    def bare_functions(self) -> Any:
        """The functions of a bare rule, whose maker is called only once, as in JAX's module."""
        return self.call()

    @functools.cached_property
    def built(self) -> Any:
        return self.maker.build(self)

    @property
    def inner(self) -> dict[str, "Recipe"]:
        """The recipes that this one wraps, labelled as its node's children are."""
        kinds = {n: kind for n, kind in self.maker.kinds.items() if isinstance(kind, Wrapped)}
        groups = {name: self.arguments[name] for name in kinds if self.arguments[name] is not None}
        if len(groups) != 1:  # Several are labelled by their arguments' names.
            return groups
        [(name, only)] = groups.items()
        return {str(label): x for label, x in only.items()} if kinds[name].by_label else {"": only}

    @property
    def stored(self) -> dict[str, Any]:
        """The arguments that a pickle or a config holds."""
        pairs = self.arguments.items()
        return {n: x for n, x in pairs if x is not None or not self.maker.kind(n, x).added}

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Recipe)
            and self.maker is other.maker
            and same_value(self.arguments, other.arguments)
        )

    def __hash__(self) -> int:
        return hash(self.maker)  # Arguments may be arrays or tracers.

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={x!r}" for name, x in self.stored.items())
        return f"{self.maker.name}({arguments})"

    def __reduce__(self) -> tuple[Any, ...]:
        stored = {
            name: x if isinstance(self.maker.kinds.get(name), Wrapped) else picklable(x)
            for name, x in self.stored.items()
        }
        return load_recipe, (PICKLE_VERSION, self.maker.public, stored)


def load_recipe(version: int, maker: Any, arguments: dict[str, Any]) -> Recipe:
    check_pickle_version(version)
    function: Any = BUILT_IN[maker] if isinstance(maker, str) else maker  # Once stored by name.
    made = function._maker.make(arguments)
    return recipe_of(made) or made._recipe


def load_made(recipe: Recipe) -> Any:
    return recipe.maker.present(recipe)


def recipe_of(triple: Any) -> Recipe | None:
    """The recipe of a minopt triple, even one that was unpacked and put in a new tuple."""
    if isinstance(triple, Recipe):
        return triple
    if not isinstance(triple, tuple | list) or len(triple) != 3:
        return None
    owner: Any = getattr(triple[0], "__self__", None)
    if not isinstance(getattr(owner, "recipe", None), Recipe):
        return None
    return owner.recipe if [*triple] == [owner.init, owner.update, owner.params] else None


def same_value(a: Any, b: Any) -> bool:
    if a is b or is_traced(a) or is_traced(b):
        return a is b
    if type(a) is type(b) is dict:
        return a.keys() == b.keys() and all(same_value(a[key], b[key]) for key in a)
    if isinstance(a, functools.partial) and isinstance(b, functools.partial):
        return same_value((a.func, a.args, a.keywords), (b.func, b.args, b.keywords))
    (mine, my_structure), (theirs, structure) = jax.tree.flatten(a), jax.tree.flatten(b)
    if not jax.tree_util.all_leaves([a, b]):
        return my_structure == structure and all(map(same_value, mine, theirs))
    if isinstance(a, np.ndarray | jax.Array) or isinstance(b, np.ndarray | jax.Array):
        return bool(np.array_equal(a, b))
    return bool(a == b)


class RecipeValue:
    """A schedule or another value for a hyperparameter. It is what its recipe is."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._built = recipe.built  # Bad arguments fail here, not at the first step.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecipeValue) and self._recipe == other._recipe

    def __hash__(self) -> int:
        return hash(self._recipe)

    def __repr__(self) -> str:
        return repr(self._recipe)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_made, (self._recipe,)
