"""Triples and schedules as plain JSON. docs/guide/checkpoints.md describes the format."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.recipe import BUILT_IN, Recipe, RecipeValue, recipe_of
from .._numerics.arrays import is_traced
from .._numerics.checks import as_python_scalar, describe, signature_of
from . import migrations

VERSION = 2
DEPTH_LIMIT = 32


def _check_depth(depth: int) -> None:
    """Raises if a config nests too deeply, as one that contains itself would."""
    if depth > DEPTH_LIMIT:
        raise ValueError(f"a config may nest at most {DEPTH_LIMIT} levels deep")


def get_config(opt: Any) -> dict[str, Any]:
    """The triple or schedule `opt` as a dict that `json.dumps` takes.

    Your own functions and rules are stored by name, for `from_config`'s `custom_objects`.

    >>> minopt.get_config(minopt.momentum(0.1, 0.9))
    {'version': 2, 'name': 'momentum', 'args': {'step_size': 0.1, 'mass': 0.9}}
    """
    if not recipe_of(opt) and not isinstance(opt, RecipeValue):
        raise TypeError(f"expected a triple or a schedule made by minopt, got {describe(opt)}")
    return {"version": VERSION} | _encode(opt, "the optimizer", 1, {})


def _encode_function(function: Any, where: str, custom_seen: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON that refers to a function by name, marked "custom" unless it is built in.

    `custom_seen` collects the user's functions, so that two of one name are refused. `where` names
    the argument in errors.
    """
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise ValueError(
            f"{where} is a lambda or another callable without a name. Define it with "
            "`def my_name(...)`, and pass custom_objects={'my_name': my_name} to from_config"
        )
    if BUILT_IN.get(name) is function:
        return {"name": name}
    if custom_seen.setdefault(name, function) != function:
        raise ValueError(f"two different functions are both called {name!r}: rename one of them")
    return {"name": name, "custom": True}


def _encode(value: Any, where: str, depth: int, custom_seen: dict[str, Any]) -> Any:
    """Returns `value`, which is a triple, a schedule or an argument of one, as JSON data.

    What JSON lacks, such as a tuple or an array, becomes a dict whose key says what it is. `where`
    and `custom_seen` are as in `_encode_function`.
    """
    _check_depth(depth)

    def encode_arguments(items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _encode(x, name, depth + 1, custom_seen) for name, x in items.items()}

    def encode_item(x: Any) -> Any:
        return _encode(x, where, depth + 1, custom_seen)

    recipe: Recipe | None = value._recipe if isinstance(value, RecipeValue) else recipe_of(value)
    if recipe:
        maker = _encode_function(recipe.maker.public, where, custom_seen)
        return maker | {"args": encode_arguments(recipe.stored_arguments)}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) is list:
        return [encode_item(x) for x in value]
    if type(value) is tuple:
        return {"tuple": [encode_item(x) for x in value]}
    if type(value) is dict:
        if all(type(key) is str for key in value):
            return {"dict": {key: encode_item(x) for key, x in value.items()}}
        return {"dict": [[encode_item(key), encode_item(x)] for key, x in value.items()]}
    if isinstance(value, np.ndarray | jax.Array) and not is_traced(value):
        return {"array": encode_item(np.asarray(value).tolist()), "dtype": value.dtype.name}
    is_numpy_class = isinstance(value, type) and issubclass(value, np.generic)
    if is_numpy_class or isinstance(value, np.dtype | type(jnp.float32)):
        return {"dtype": np.dtype(value).name}
    if isinstance(value, functools.partial) and not value.args:
        function = _encode_function(value.func, where, custom_seen)
        return {"function": function, "keywords": encode_arguments(value.keywords)}
    if callable(value):
        return {"function": _encode_function(value, where, custom_seen)}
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
    try:
        return _call_maker(config, custom_objects or {}, 1, None)
    except OverflowError as error:
        raise ValueError(f"the config holds a number that is too large: {error}") from None


def _check_keys(what: str, given: Any, valid: Any) -> None:
    """Raises unless `given` is a dict whose keys are all in `valid`. Errors call a key a `what`."""
    if not isinstance(given, Mapping):
        raise TypeError(f"expected a dict of {what}s in the config, got {describe(given)}")
    for key in given:
        if not isinstance(key, str) or key not in valid:
            raise ValueError(f"unknown {what} {key!r}; the valid ones are {', '.join(valid)}")


def _look_up_function(entry: Any, custom: Mapping[str, Any], version: int | None) -> Any:
    """Returns the function that a config's entry names, from the built-in ones or from `custom`.

    A built-in function comes first, unless the entry is marked "custom". A config without a
    version was written by hand, so there a missing mark says nothing.
    """
    _check_keys("key", entry, ("name", "args", "custom", "version"))
    name = entry.get("name")
    known = dict(custom) if entry.get("custom") else dict(custom) | BUILT_IN
    if not isinstance(name, str) or name not in known:
        choices = f"; the valid ones are {', '.join(sorted(known))}" if known else ""
        raise ValueError(
            f"unknown name {name!r}{choices}. Pass your own functions and rules in custom_objects"
        )
    if version is None and "custom" not in entry and custom.get(name, known[name]) != known[name]:
        raise ValueError(
            f"{name!r} is ambiguous: it is built in, and in custom_objects. Say which is meant "
            'with "custom": true or "custom": false'
        )
    return known[name]


def _call_maker(entry: Any, custom: Mapping[str, Any], depth: int, version: int | None) -> Any:
    """Returns the triple or schedule from calling an entry's maker with its decoded arguments.

    An entry without a version has that of the one around it.
    """
    if (version := entry.get("version", version)) not in (None, *range(1, VERSION + 1)):
        raise ValueError(f"the config has version {version!r}, not a number from 1 to {VERSION}")
    entry = migrations.without_restarted(entry, custom)
    function, arguments = _look_up_function(entry, custom, version), entry.get("args", {})
    if not hasattr(function, "_maker"):
        raise TypeError(f"{entry['name']} is no rule, wrapper or schedule made by minopt")
    signature = function._maker.signature
    _check_keys(f"{entry['name']} argument", arguments, list(signature.parameters))
    decoded: Any = {name: _decode(x, custom, depth + 1, version) for name, x in arguments.items()}
    if version == 1:
        decoded = migrations.arguments_of_today(function, decoded)
    bound = inspect.BoundArguments(signature, decoded)
    return function(*bound.args, **bound.kwargs)


def _decode(value: Any, custom: Mapping[str, Any], depth: int, version: int | None) -> Any:
    """Returns the value that this JSON data describes. This is the inverse of `_encode`."""
    _check_depth(depth)

    def decode_item(x: Any) -> Any:
        return _decode(x, custom, depth + 1, version)

    match value := as_python_scalar(value):
        case None | int() | float() | str() | np.ndarray() | jax.Array():
            return value
        case tuple():
            return tuple(map(decode_item, value))
        case [*items]:
            return [decode_item(x) for x in items]
        case {"name": _}:
            return _call_maker(value, custom, depth, version)
        case {"float": "inf" | "-inf" | "nan" as text} if len(value) == 1:
            return float(text)
        case {"tuple": [*items]} if len(value) == 1:
            return tuple(map(decode_item, items))
        case {"dict": Mapping() as by_key} if len(value) == 1:
            return {key: decode_item(x) for key, x in by_key.items()}
        case {"dict": [*pairs]} if len(value) == 1:
            return {decode_item(key): decode_item(x) for key, x in pairs}
        case {"array": items, "dtype": str(name)} if len(value) == 2:
            if not (name == "bool" or (name.isidentifier() and jnp.issubdtype(name, jnp.number))):
                raise ValueError(f"an array in a config must have a numeric dtype, got {name!r}")
            return np.array(decode_item(items), name)
        case {"dtype": str(name)} if len(value) == 1:
            if not isinstance(scalar_type := getattr(jnp, name, None), type(jnp.float32)):
                raise ValueError(f"unknown dtype {name!r} in the config")
            return scalar_type
        case {"function": entry} if len(value) == 1:
            return _look_up_function(entry, custom, version)
        case {"function": entry, "keywords": keywords} if len(value) == 2:
            function = _look_up_function(entry, custom, version)
            decoded = decode_item({"dict": keywords})
            signature = signature_of(function)
            try:
                signature.bind_partial(**decoded)
            except TypeError as error:
                raise ValueError(f"{entry['name']}{signature}: {error}") from None
            return functools.partial(function, **decoded)
        case Mapping():
            raise ValueError(
                f"cannot read {str(value)[:80]} in the config: a dict there must have the key "
                'name, function, tuple, array, dtype or float. Write any other as {"dict": {...}}'
            )
    raise TypeError(f"a config cannot hold {describe(value)}: write it as get_config does")
