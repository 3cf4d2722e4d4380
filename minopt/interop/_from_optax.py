"""`from_optax`: an optax transformation as a rule on the whole tree."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from minopt import kit

from .._arguments.hyperparams import given
from .._numerics.paths import by_keys
from .._stages.optax_states import Path, Place, places

State = tuple[dict[str, Any], dict[str, Any]]  # The slots and the counters.
# The fields that `compact` rounds. It refuses them in a class where that is not known to be safe.
_MOMENTS = ("mu", "nu", "nu_max", "m", "v", "m1", "m2", "trace", "sum_of_squares")


def _to_entries(params: kit.Params, optax_state: Any) -> State:
    """Returns the weights and optax's state as slots and counters."""
    arrays, weights = by_keys(jax.tree.map(jnp.asarray, optax_state)), by_keys(params)
    found, counters = places(arrays, weights), {}
    slots: dict[str, dict[Path, Any]] = {}
    for path, x in arrays.items():
        name, leaf, index = found[path]
        if leaf is None:
            counters[name] = x
        else:
            by_leaf = slots.setdefault(name, {})
            by_leaf[leaf] = [*by_leaf.get(leaf, ()), x] if index else x
    structure = jax.tree.structure(params)
    trees = {name: structure.unflatten(map(x.get, weights)) for name, x in slots.items()}
    return {"params": params} | trees, counters


def _to_optax_state(state: State, like: Any) -> Any:
    """Returns the entries as optax's state, with the structure and dtypes of `like`."""
    slots, counters = state
    stored = {Place(name): x for name, x in counters.items()}
    weights = by_keys(slots["params"])
    for name in slots.keys() - {"params"}:
        for path, x in by_keys(slots[name]).items():
            place = Place(name, path) if path in weights else Place(name, path[:-1], path[-1:])
            stored[place] = x
    wanted = by_keys(like)
    found = places(wanted, weights)
    if set(found.values()) != stored.keys():
        raise TypeError("from_optax was given the state of another transformation: use carry_over")
    arrays = (jnp.asarray(stored[found[path]], x.dtype) for path, x in wanted.items())
    return jax.tree.structure(like).unflatten(arrays)


def _check_transformation(name: str, tx: Any) -> None:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"{name} must be an optax transformation, got a {type(tx).__name__}")


def _with_loss_if_needed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments with the loss as `value`, if the update runs only with that keyword.

    A chain's signature does not show what its links take, so this traces it on a small matrix.
    """
    tx = arguments["tx"]

    def runs_with(**keywords: Any) -> bool:
        try:
            jax.eval_shape(lambda x: tx.update(x, tx.init(x), x, **keywords), np.ones((2, 2), "f"))
        except Exception:  # It may also need a certain tree. Any real fault is raised later.
            return False
        return True

    if arguments["value"] is None and not runs_with() and runs_with(value=1.0):
        return arguments | {"value": given("loss")}
    return arguments


@kit.optimizer(
    whole_tree=True,
    roles=dict.fromkeys(_MOMENTS, "moment") | {"count": "count"},
    reads_count=False,
    prepare=_with_loss_if_needed,
)
def from_optax(
    tx: Annotated[Any, kit.Argument(check=_check_transformation)], value: kit.Number | None = None
) -> kit.ArrayTriple:
    """The optax transformation `tx` as a rule, for minopt's wrappers and tools.

    Each part of optax's state that is shaped like the parameters is a slot with its field's name,
    such as `mu`, and each other array is a counter. optax's schedules read its own counts, not `i`.
    A tool refuses what it could do right only if it knew more of `tx`.

    Args:
        value: what the update of `tx` gets as its keyword `value`. If it needs one, that is
            `given("loss")` by default.

    >>> import optax
    >>> opt = minopt.lookahead(minopt.interop.from_optax(optax.yogi(0.5)))
    >>> minopt.slot_names(opt.init_fn({"w": jnp.ones(3)}))
    ('params', 'mu', 'nu', 'slow')
    """
    import optax

    def init(params: kit.Params) -> State:
        return _to_entries(params, tx.init(params))

    def update(i: kit.Step, grads: kit.Params, state: State) -> State:
        params, keywords = state[0]["params"], {} if value is None else {"value": value}
        optax_state = _to_optax_state(state, jax.eval_shape(tx.init, params))
        try:
            updates, optax_state = tx.update(grads, optax_state, params, **keywords)
        except TypeError as error:
            if "required keyword" not in str(error):
                raise
            raise TypeError(
                f"from_optax cannot run this transformation: {error}. It passes only value, as in "
                'from_optax(tx, value=minopt.given("loss")). For a line search, use minopt.lbfgs'
            ) from error
        return _to_entries(optax.apply_updates(params, updates), optax_state)

    return init, update, lambda state: state[0]["params"]
