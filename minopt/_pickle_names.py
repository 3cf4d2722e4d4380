"""The one private module that new pickles name, so that all others are free to move.

Never rename or remove anything here.
"""

from ._arguments.recipe import load_made, unpickle_recipe
from ._inspect.summary_table import Summary
from ._lbfgs.minimize import Minimum
from ._numerics.coding import Coded
from ._numerics.leaves import Rows
from ._state.host import load_key
from ._state.node import unpickle_node
from ._state.state import load_join_point, unpickle_state
from ._triple.triple import Triple
from .interop._numpyro import _NumPyroTriple
from .interop._to_optax import _OptaxState

_CLASSES = Coded, Minimum, Rows, Summary, Triple, _NumPyroTriple, _OptaxState
_LOADERS = load_join_point, load_key, load_made, unpickle_node, unpickle_recipe, unpickle_state
BY_NAME = {value.__name__: value for value in (*_CLASSES, *_LOADERS)}
for _value in BY_NAME.values():
    _value.__module__ = __name__
