"""`from_optax`: an optax transformation as a rule on the whole tree."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from minopt import kit

from .._arguments.hyperparams import given
from .._numerics.paths import by_keys

Path = tuple[str, ...]
State = tuple[dict[str, Any], dict[str, Any]]  # The slots and the counters.
# optax's names for statistics of the gradients, which `compact` may round.
_MOMENTS = ("mu", "nu", "nu_max", "m", "v", "m1", "m2", "trace", "sum_of_squares")
_RESERVED = ("params", "state", "master", "evaluated", "update_count", "call_count")


class Place(NamedTuple):
    """Where an array of optax's state is kept: in a slot for one leaf, or else as a counter."""

    name: str
    leaf: Path | None = None
    position: Path = ()  # Its index, if the slot holds a list for each leaf.


def _splits(path: Path, x: Any, params: Mapping[Path, Any]) -> Iterator[tuple[Path, Path, Path]]:
    """Yields each way to read a path as `(field, leaf of the parameters, index in a list)`."""
    if () in params:  # Any field could be like a single array, so there its shape must fit too.
        shape = np.shape(params[()])
        if jnp.issubdtype(x.dtype, jnp.inexact) and x.shape[x.ndim - len(shape) :] == shape:
            yield path, (), ()
        return
    for start in (n for n in range(len(path)) if n == 0 or not path[n - 1].isdigit()):
        if path[start:] in params:
            yield path[:start], path[start:], ()
        elif path[start:-1] in params and path[-1].isdigit():
            yield path[:start], path[start:-1], path[-1:]


def places(arrays: Mapping[Path, Any], params: Mapping[Path, Any]) -> dict[Path, Place]:
    """Returns the place of each array of optax's state. Its name is that of its field.

    A name that is taken gets a number. Fields that serve different leaves may share one.
    """
    found: dict[Path, Place] = {}
    owners: dict[tuple[str, Path | None], Path] = {}
    is_slot: dict[str, bool] = {}
    splits = {path: next(_splits(path, x, params), (path, None, ())) for path, x in arrays.items()}
    with_slots = {field[:-1] for field, leaf, _ in splits.values() if leaf is not None}
    # Orbax and Flax do not keep the order of the fields. A count beside moments comes first, so
    # that it has the same name in any chain, and goes with them in `carry_over`.
    for path in sorted(arrays, key=lambda path: (splits[path][0][:-1] not in with_slots, path)):
        field, leaf, index = splits[path]
        word = next((key for key in reversed(field) if not key.isdigit()), "state")
        names = itertools.chain([word], (f"{word}_{n}" for n in itertools.count(2)))
        name = next(
            name
            for name in names
            if name not in _RESERVED
            and is_slot.setdefault(name, leaf is not None) == (leaf is not None)
            and owners.setdefault((name, leaf), field) == field
        )
        found[path] = Place(name, leaf, index)
    return found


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
    """The optax transformation `tx` as a rule, which every wrapper and tool takes.

    Each part of optax's state that is shaped like the parameters is a slot with its field's name,
    such as `mu`, and each other array is a counter. optax's schedules read its own counts, not `i`.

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
