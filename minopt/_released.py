"""The modules that released pickles name, wherever their contents are now.

A pickle stores a function or a class as a module and a name. Public functions now give a
public module, but earlier releases stored the private one that defined them.
"""

import sys
import types
from collections.abc import Mapping
from typing import Any

from ._lift.triple import Triple
from ._recipes.recipe import load_made, load_recipe
from ._state.host import load_key
from ._state.node import load_node
from ._state.state import load_join_point, load_state

# Those that are gone, and those that have lost a public function.
_MODULES = (
    "_core",
    "_core.decorators",
    "_core.host",
    "_core.lift",
    "_core.node",
    "_core.recipe",
    "_core.state",
    "_core.triple",
    "_norms",
    "_sharding",
    "_slots",
    "_tools.slots",
    "_training",
    "_wrappers.accumulate",
    "_wrappers.guarded",
)
_PRIVATE = (Triple, load_join_point, load_key, load_made, load_recipe, load_state)


def keep_paths(public: Mapping[str, Any]) -> None:
    """Lets each released module give any public name, and the private ones that pickles use."""
    known = {value.__name__: value for value in _PRIVATE} | {"Node": load_node, **public}

    def find(name: str) -> Any:
        if name not in known:
            raise AttributeError(f"minopt has no {name!r}")
        return known[name]

    for path in (f"{__package__}.{name}" for name in _MODULES):
        vars(sys.modules.setdefault(path, types.ModuleType(path)))["__getattr__"] = find


def publish(namespace: Mapping[str, Any]) -> None:
    """Gives each function in a module's `__all__` that module for its own, so that it may move."""
    for name in namespace["__all__"]:
        if hasattr(value := namespace[name], "__wrapped__") or type(value) is types.FunctionType:
            value.__module__ = namespace["__name__"]
