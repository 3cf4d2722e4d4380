"""Records which maker, with which arguments, made a triple or a schedule.

What a user calls as `adam` is `Maker.public`. It checks the arguments, stores them in a `Recipe`,
and returns a triple that holds the recipe. Equality, `repr`, pickles, configs and the sharing of
compiled code all work from the recipe, since closures allow none of them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import is_traced
from .._numerics.checks import describe, signature_of
from .._state.host import PICKLE_VERSION, check_pickle_version, picklable
from .._state.roles import Roles

# minopt's own makers and skip tests, by their names in configs. `minopt/__init__.py` fills it in.
BUILT_IN: dict[str, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """What a maker declares about one of its arguments.

    This base class is the kind of a constant. `kinds.py` has the others, and says how to add one.
    """

    # It is called as `check(name=value)`, and may return a converted value to store.
    check: Callable[..., Any] = lambda **_: None
    optional: bool = False  # None is allowed. It always is if it is the argument's default.
    replicas: bool = False  # It names the axes of a mesh along which devices hold replicas.

    def accept(self, name: str, value: Any) -> Any:
        """Checks what the user passed, and returns the value that the recipe is to hold."""
        try:
            converted = self.check(**{name: value})
        except TypeError as error:
            if not isinstance(value, RecipeValue):
                raise
            advice = "This argument never changes during a run, so pass a plain value"
            raise TypeError(f"{error}. {advice}") from None
        return value if converted is None else converted


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wrapped(Kind):
    """The kind of an argument that is a triple or, with `by_label`, a dict of triples."""

    by_label: bool = False

    def accept(self, name: str, value: Any) -> Any:
        """Returns the triple's recipe, or a dict of recipes that is sorted by label."""
        if not self.by_label:
            return _require_recipe(name, value)
        if not isinstance(value, Mapping) or not value:
            raise TypeError(f"{name} must map labels to triples, got {describe(value)}")
        return {k: _require_recipe(f"{name}[{k!r}]", value[k]) for k in sorted(value, key=str)}


def _require_recipe(name: str, triple: Any) -> "Recipe":
    """Returns the recipe of the argument `name`, or raises if that is not a minopt triple."""
    if recipe := recipe_of(triple):
        return recipe
    if hasattr(triple, "_maker"):
        raise TypeError(f"{name} must be a triple: call the function, as in {triple.__name__}(...)")
    if getattr(triple, "_fields", ()) == ("init", "update"):
        raise TypeError(f"{name} is an optax transformation: pass minopt.interop.from_optax(tx)")
    raise TypeError(
        f"{name} must be a triple made by minopt, got {describe(triple)}. Use one of minopt's "
        "rules, or lift your own with @minopt.optimizer; a triple from JAX's module "
        "cannot be wrapped"
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Maker:
    """A function such as `adam` or `cosine_decay`, with all that its decorator declared."""

    function: Callable[..., Any]  # The function as its author wrote it.
    build: Callable[["Recipe"], Any]  # Returns the stage, a schedule's formula, or `Factors`.
    to_public_value: Callable[["Recipe"], Any]  # Returns what the user gets, such as a triple.
    kinds: Mapping[str, Kind] = dataclasses.field(default_factory=dict)  # By argument name.
    returns: str = "Optimizer"  # The return annotation that `help` shows.
    # A bare rule works as in JAX's module: nothing is compiled, checked or cast, and the maker gets
    # the user's arguments unchanged.
    bare: bool = False
    prepare: Callable[[dict[str, Any]], dict[str, Any]] = dict  # Rewrites arguments for a template.
    roles: Roles = Roles()
    pure: bool = False  # It reads nothing but its arguments, so equal templates can share code.
    is_rule: bool = False  # Its `i` is a count, so it must not call a schedule itself.
    has_node: bool = True  # False for a wrapper that adds no node to the state, such as `unfused`.

    @property
    def name(self) -> str:
        """The function's name, or its class's name if it is a callable object."""
        return getattr(self.function, "__name__", type(self.function).__name__)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The signature of the author's function."""
        return signature_of(self.function)

    @functools.cached_property
    def public(self) -> Any:
        """The function that users call. It binds their arguments and passes them to `make`."""

        @functools.wraps(self.function)
        def make(*args: Any, **kwargs: Any) -> Any:
            try:
                # A misspelled keyword should be reported as unknown, and not as a missing one.
                self.signature.bind_partial(*args, **kwargs)
                bound = self.signature.bind(*args, **kwargs)
            except TypeError as error:
                names_only = inspect.Signature([p.replace(default=p.empty) for p in unannotated])
                other_names = kwargs.keys() & {"learning_rate", "lr"} - names_only.parameters.keys()
                is_renamed = other_names and "step_size" in names_only.parameters
                hint = ". In minopt it is called step_size" if is_renamed else ""
                keywords = [p.name for p in unannotated if p.kind is p.KEYWORD_ONLY]
                if keywords and "positional" in str(error):
                    hint = f". Pass those after the * by name, as in {keywords[0]}=..."
                raise TypeError(f"{self.name}{names_only}: {error}{hint}") from None
            return self.make(bound.arguments)

        # The annotations tell what the author's function gets, which is not what users pass.
        unannotated = [p.replace(annotation=p.empty) for p in self.signature.parameters.values()]
        signature = inspect.Signature(unannotated, return_annotation=self.returns)
        vars(make).update(_maker=self, __signature__=signature)
        make.__annotations__ = {}
        return make

    def make(self, arguments: dict[str, Any]) -> Any:
        """Returns the triple or value for these arguments, after adding defaults and checking."""
        bound = inspect.BoundArguments(self.signature, arguments)
        bound.apply_defaults()
        accepted = {name: self.accept(name, x) for name, x in bound.arguments.items()}
        return self.to_public_value(Recipe(self, accepted))

    def kind(self, name: str) -> Kind:
        """Returns an argument's kind. One that declares none is a constant."""
        return self.kinds.get(name) or Kind()

    def accept(self, name: str, value: Any) -> Any:
        """Checks an argument, and returns the form that comparisons, pickles and configs see."""
        kind, default = self.kind(name), self.signature.parameters[name].default
        if self.bare or (value is None and (kind.optional or default is None)):
            return value
        if self.is_rule and name not in self.kinds and value is not default and _is_function(value):
            raise TypeError(
                f"{self.name} got a function for {name}, which has no annotation from the kit. "
                f"Write {name}: kit.Rate or kit.Number to get a schedule's value at this step, or "
                f"{name}: kit.Function to get the function"
            )
        value = value.item() if isinstance(value, np.generic) else value
        return kind.accept(name, value if isinstance(kind, Wrapped) else _copy_containers(value))


def _is_function(value: Any) -> bool:
    """Returns whether this can be called, and is no class such as a dtype."""
    return callable(value) and not isinstance(value, type)


def _copy_containers(value: Any) -> Any:
    """Copies an argument's containers and NumPy arrays, so the caller cannot change a recipe."""
    if type(value) is dict:  # `jax.tree.map` would sort the keys, and not all keys can be sorted.
        return {key: _copy_containers(entry) for key, entry in value.items()}
    if type(value) is functools.partial:
        args, keywords = _copy_containers(value.args), _copy_containers(value.keywords)
        return functools.partial(value.func, *args, **keywords)
    if jax.tree_util.all_leaves([value]):
        return value.copy() if isinstance(value, np.ndarray) else value
    # Map over the direct children only, so that a dict further down is copied as above.
    return jax.tree.map(_copy_containers, value, is_leaf=lambda entry: entry is not value)


@dataclasses.dataclass(eq=False, repr=False)
class Recipe:
    """A maker and its arguments. A triple among the arguments appears as its own recipe.

    A template is a `Recipe` too, with placeholders among its arguments: see `template.py`.
    """

    maker: Maker
    arguments: dict[str, Any]

    def call(self, **overrides: Any) -> Any:
        """Calls the author's function with the recipe's arguments, or `overrides` where given."""
        arguments: Any = self.arguments | overrides
        bound = inspect.BoundArguments(self.maker.signature, arguments)
        return self.maker.function(*bound.args, **bound.kwargs)

    @functools.cached_property
    def bare_functions(self) -> Any:
        """The functions of a bare rule, whose maker is called only once, as in JAX's module."""
        return self.call()

    @functools.cached_property
    def built(self) -> Any:
        """What `maker.build` makes of this recipe. For an optimizer's template, it is the stage."""
        return self.maker.build(self)

    @property
    def inner(self) -> dict[str, "Recipe"]:
        """The recipes that this one wraps, under the labels that `Node.children` uses.

        A single wrapped triple has the label "". A dict of triples keeps its labels, and triples in
        several arguments are labelled by those arguments' names.
        """
        kinds = {n: kind for n, kind in self.maker.kinds.items() if isinstance(kind, Wrapped)}
        wrapped = {name: self.arguments[name] for name in kinds if self.arguments[name] is not None}
        if len(wrapped) != 1:
            return wrapped
        [(name, value)] = wrapped.items()
        if kinds[name].by_label:
            return {str(label): recipe for label, recipe in value.items()}
        return {"": value}

    def walk(self) -> Iterator["Recipe"]:
        """Yields this recipe and all that it wraps, each before those inside it."""
        yield self
        for inner in self.inner.values():
            yield from inner.walk()

    @property
    def axes(self) -> Any:
        """The argument that has the letters of each leaf's axes, or None."""
        names = (name for name, kind in self.maker.kinds.items() if getattr(kind, "is_axes", False))
        return self.arguments.get(next(names, ""))

    @property
    def replica_axes(self) -> set[Any]:
        """The axes of a mesh along which this wrapper says that devices hold replicas."""
        values = [self.arguments[name] for name, kind in self.maker.kinds.items() if kind.replicas]
        return set(jax.tree.leaves(values))

    @property
    def stored_arguments(self) -> dict[str, Any]:
        """The arguments that a pickle or a config holds: all but those that are still `...`."""
        return {name: x for name, x in self.arguments.items() if not self._is_unset(name)}

    def _is_unset(self, name: str) -> bool:
        """Returns whether an argument is `...` by default, which stands for no value at all."""
        return self.arguments[name] is self.maker.signature.parameters[name].default is ...

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Recipe)
            and self.maker is other.maker
            and same_value(self.arguments, other.arguments)
        )

    def __hash__(self) -> int:
        return hash(self.maker)  # The arguments may be arrays or tracers, which have no hash.

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={x!r}" for name, x in self.stored_arguments.items())
        return f"{self.maker.name}({arguments})"

    def __reduce__(self) -> tuple[Any, ...]:
        stored = {
            name: x if isinstance(self.maker.kinds.get(name), Wrapped) else picklable(x)
            for name, x in self.stored_arguments.items()
        }
        return unpickle_recipe, (PICKLE_VERSION, self.maker.public, stored)


def unpickle_recipe(version: int, maker: Any, arguments: dict[str, Any]) -> Recipe:
    """Returns the recipe that a pickle stored, by calling its maker. Pickles name this function."""
    check_pickle_version(version)
    triple_or_value = maker._maker.make(arguments)
    return recipe_of(triple_or_value) or triple_or_value._recipe


def load_made(recipe: Recipe) -> Any:
    """Unpickles a triple, a schedule or a product from its recipe."""
    return recipe.maker.to_public_value(recipe)


def recipe_of(triple: Any) -> Recipe | None:
    """Returns the recipe of a minopt triple, a recipe itself, or None for anything else.

    The three functions are bound methods of the `Triple` that holds the recipe. So it is found even
    if the user has unpacked them and put them in a new tuple, provided that none was replaced.
    """
    if isinstance(triple, Recipe):
        return triple
    if not isinstance(triple, tuple | list) or len(triple) != 3:
        return None
    owner: Any = getattr(triple[0], "__self__", None)
    if not isinstance(getattr(owner, "recipe", None), Recipe):
        return None
    return owner.recipe if [*triple] == [owner.init, owner.update, owner.params] else None


def same_value(a: Any, b: Any) -> bool:
    """Returns whether two arguments are equal, looking inside pytrees, arrays and partials.

    A tracer has no value to compare, so it is equal only to itself.
    """
    if a is b or is_traced(a) or is_traced(b):
        return a is b
    if type(a) is type(b) is dict:
        return a.keys() == b.keys() and all(same_value(a[key], b[key]) for key in a)
    if isinstance(a, functools.partial) and isinstance(b, functools.partial):
        return same_value((a.func, a.args, a.keywords), (b.func, b.args, b.keywords))
    (a_leaves, a_structure), (b_leaves, b_structure) = jax.tree.flatten(a), jax.tree.flatten(b)
    if not jax.tree_util.all_leaves([a, b]):
        return a_structure == b_structure and all(map(same_value, a_leaves, b_leaves))
    if isinstance(a, np.ndarray | jax.Array) or isinstance(b, np.ndarray | jax.Array):
        return bool(np.array_equal(a, b))
    return bool(a == b)


class RecipeValue:
    """A value, such as a schedule, that compares, hashes, prints and pickles by its recipe."""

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


class TreeFunction(RecipeValue):
    """What `by_path` returns: a function from the parameters to a pytree like them."""

    def __call__(self, params: Any) -> Any:
        return self._built(params)
