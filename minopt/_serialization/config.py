"""Triples and schedules as plain JSON. docs/guide/checkpoints.md describes the format."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import is_traced
from .._base.checks import describe, signature_of
from .._recipes.recipe import BUILT_IN, Recipe, RecipeValue, recipe_of

VERSION = 1
DEPTH_LIMIT = 32


def _check_depth(depth: int) -> None:
    if depth > DEPTH_LIMIT:
        raise ValueError(f"a config may nest at most {DEPTH_LIMIT} levels deep")


def get_config(opt: Any) -> dict[str, Any]:
    """The triple or schedule `opt` as a dict that `json.dumps` takes.

    Your own functions and rules are stored by name, for `from_config`'s `custom_objects`.

    >>> minopt.get_config(minopt.momentum(0.1, 0.9))
    {'version': 1, 'name': 'momentum', 'args': {'step_size': 0.1, 'mass': 0.9}}
    """
    if not recipe_of(opt) and not isinstance(opt, RecipeValue):
        raise TypeError(f"expected a triple or a schedule made by minopt, got {describe(opt)}")
    return {"version": VERSION} | _encode(opt, "the optimizer", 1, {})


def _name(function: Any, where: str, named: dict[str, Any]) -> dict[str, Any]:
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise ValueError(
            f"{where} is a lambda or another callable without a name. Define it with "
            "`def my_name(...)`, and pass custom_objects={'my_name': my_name} to from_config"
        )
    if BUILT_IN.get(name) is function:
        return {"name": name}
    if named.setdefault(name, function) != function:
        raise ValueError(f"two different functions are both called {name!r}: rename one of them")
    return {"name": name, "custom": True}


def _is_scalar_type(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic)


def _encode(value: Any, where: str, depth: int, named: dict[str, Any]) -> Any:
    _check_depth(depth)

    def each(items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _encode(x, name, depth + 1, named) for name, x in items.items()}

    def inner(x: Any) -> Any:
        return _encode(x, where, depth + 1, named)

    recipe: Recipe | None = value._recipe if isinstance(value, RecipeValue) else recipe_of(value)
    if recipe:
        return _name(recipe.maker.public, where, named) | {"args": each(recipe.stored)}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) is list:
        return [inner(x) for x in value]
    if type(value) is tuple:
        return {"tuple": [inner(x) for x in value]}
    if type(value) is dict:
        if all(type(key) is str for key in value):
            return {"dict": {key: inner(x) for key, x in value.items()}}
        return {"dict": [[inner(key), inner(x)] for key, x in value.items()]}
    if isinstance(value, np.ndarray | jax.Array) and not is_traced(value):
        return {"array": inner(np.asarray(value).tolist()), "dtype": value.dtype.name}
    if isinstance(value, np.dtype | type(jnp.float32)) or _is_scalar_type(value):
        return {"dtype": np.dtype(value).name}
    if isinstance(value, functools.partial) and not value.args:
        return {"function": _name(value.func, where, named), "keywords": each(value.keywords)}
    if callable(value):
        return {"function": _name(value, where, named)}
    raise TypeError(
        f"a config cannot hold {where}, {describe(value)}: use numbers, strings, lists, "
        "tuples and dicts of them, or a named function that returns it"
    )


def from_config(config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Any:
    """The triple or schedule that `get_config` described. It imports nothing.

    Args:
        config: a dict, such as `json.loads` gives.
        custom_objects: your own functions, rules and wrappers, by name.

    >>> minopt.from_config({"name": "sgd", "args": {"step_size": 0.1}}) == minopt.sgd(0.1)
    True
    """
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, such as json.loads gives, got {describe(config)}")
    config = dict(config)
    custom = dict(custom_objects or {})
    if "version" not in config:  # Written by hand, so nothing need mark the user's names.
        _refuse_ambiguous(config, {n for n, f in custom.items() if BUILT_IN.get(n, f) is not f})
    if (version := config.pop("version", VERSION)) != VERSION:
        raise ValueError(f"the config has version {version!r}; this minopt reads version {VERSION}")
    try:
        return _make(config, custom, 1)
    except OverflowError as error:
        raise ValueError(f"the config holds a number that is too large: {error}") from None


def _refuse_ambiguous(config: Any, both: set[str]) -> None:
    waiting = [config] if both else []
    while waiting:
        if isinstance(entry := waiting.pop(), list):
            waiting += entry
        elif isinstance(entry, Mapping):
            name = entry.get("name")
            if isinstance(name, str) and name in both and "custom" not in entry:
                raise ValueError(
                    f"{name!r} is ambiguous: it is built in, and in custom_objects. Say which "
                    'is meant with "custom": true or "custom": false'
                )
            waiting += entry.values()


def _check_keys(what: str, given: Any, valid: Any) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"expected a dict of {what}s in the config, got {describe(given)}")
    for key in given:
        if not isinstance(key, str) or (valid is not None and key not in valid):
            raise ValueError(f"unknown {what} {key!r}; the valid ones are {', '.join(valid or ())}")


def _find(entry: Any, custom: Mapping[str, Any]) -> Any:
    _check_keys("key", entry, ("name", "args", "custom"))
    name = entry.get("name")
    known = dict(custom) if entry.get("custom") else dict(custom) | BUILT_IN
    if not isinstance(name, str) or name not in known:
        choices = f"; the valid ones are {', '.join(sorted(known))}" if known else ""
        raise ValueError(
            f"unknown name {name!r}{choices}. Pass your own functions and rules in custom_objects"
        )
    return known[name]


def _make(entry: Mapping[str, Any], custom: Mapping[str, Any], depth: int) -> Any:
    function, arguments = _find(entry, custom), entry.get("args", {})
    if not hasattr(function, "_maker"):
        raise TypeError(f"{entry['name']} is no rule, wrapper or schedule made by minopt")
    signature = function._maker.signature
    _check_keys(f"{entry['name']} argument", arguments, list(signature.parameters))
    decoded: Any = {name: _decode(x, custom, depth + 1) for name, x in arguments.items()}
    bound = inspect.BoundArguments(signature, decoded)
    return function(*bound.args, **bound.kwargs)


def _decode(value: Any, custom: Mapping[str, Any], depth: int) -> Any:
    _check_depth(depth)

    def inner(x: Any) -> Any:
        return _decode(x, custom, depth + 1)

    match value:
        case None | int() | float() | str():
            return value
        case list():
            return [inner(x) for x in value]
        case {"name": _}:
            return _make(value, custom, depth)
        case {"float": "inf" | "-inf" | "nan" as text} if len(value) == 1:
            return float(text)
        case {"tuple": list(items)} if len(value) == 1:
            return tuple(map(inner, items))
        case {"dict": dict(items)} if len(value) == 1:
            return {key: inner(x) for key, x in items.items()}
        case {"dict": list(pairs)} if len(value) == 1:
            return {inner(key): inner(x) for key, x in pairs}
        case {"array": items, "dtype": str(name)} if len(value) == 2:
            if (
                not name.isidentifier()
                or not jnp.issubdtype(np.dtype(name), jnp.number)
                and name != "bool"
            ):
                raise ValueError(f"an array in a config must have a numeric dtype, got {name!r}")
            return np.array(inner(items), name)
        case {"dtype": str(name)} if len(value) == 1:
            if not isinstance(found := getattr(jnp, name, None), type(jnp.float32)):
                raise ValueError(f"unknown dtype {name!r} in the config")
            return found
        case {"function": entry} if len(value) == 1:
            return _find(entry, custom)
        case {"function": entry, "keywords": keywords} if len(value) == 2:
            function = _find(entry, custom)
            decoded = inner({"dict": keywords})
            signature = signature_of(function)
            try:
                signature.bind_partial(**decoded)
            except TypeError as error:
                raise ValueError(f"{entry['name']}{signature}: {error}") from None
            return functools.partial(function, **decoded)
    raise ValueError(
        f"cannot read {str(value)[:80]} in the config: a dict there must have the key name, "
        "function, dict, tuple, array, dtype or float"
    )
