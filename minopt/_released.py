"""Keeps the pickles of earlier releases loadable, although the code that they name has moved.

A pickle stores a function or a class as a module and a name. Public functions now report a public
module, but earlier releases stored the private one that defined them.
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

# Modules that a release had, and that are now gone or no longer define some public function.
_OLD_MODULES = (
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
_PICKLED_PRIVATE_OBJECTS = (Triple, load_join_point, load_key, load_made, load_recipe, load_state)


def install_old_modules(public: Mapping[str, Any]) -> None:
    """Makes every old module path resolve the `public` names, and the private ones in pickles.

    Each of those modules gets a `__getattr__`. One that is gone is first put in `sys.modules` as an
    empty module.
    """
    known: dict[str, Any] = {value.__name__: value for value in _PICKLED_PRIVATE_OBJECTS}
    known |= {"Node": load_node, **public}

    def module_getattr(name: str) -> Any:
        if name not in known:
            raise AttributeError(f"minopt has no {name!r}")
        return known[name]

    for path in (f"{__package__}.{name}" for name in _OLD_MODULES):
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module)["__getattr__"] = module_getattr


def set_public_module(namespace: Mapping[str, Any]) -> None:
    """Sets the `__module__` of each function in a public module's `__all__` to that module.

    New pickles then name the public module, so the function's definition is free to move.
    """
    for name in namespace["__all__"]:
        if hasattr(value := namespace[name], "__wrapped__") or type(value) is types.FunctionType:
            value.__module__ = namespace["__name__"]
