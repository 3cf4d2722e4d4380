"""`OptimizerState`, and its unpacked form."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey, PyTreeDef

from .._numerics.arrays import is_key
from .._numerics.checks import describe
from .._numerics.paths import flatten_like_params, leaf_names
from . import counts, unpacked
from .host import PICKLE_VERSION, check_pickle_version, picklable, to_numpy
from .layout import Layout
from .node import Node, map_nodes, optimizer_name


class _SubtreeDefs(tuple[PyTreeDef, ...]):
    """The `subtree_defs` of an unpacked state, which also carry each parameter's packing hint."""

    hints: Sequence[unpacked.PackingHint]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class OptimizerState:
    """The pytree that every rule and wrapper keeps.

    It unpacks as, and is built from, `(packed_state, tree_def, subtree_defs)`: for each
    parameter a tuple of its state's arrays, the parameters' structure, and the
    structure of each parameter's state. States are equal by value, and pickle.

    Those fields do not hold the count of a rule that has no wrapper. So a state that is built from
    them takes that count from the `i` of its next update, as in JAX's module.

    >>> state = minopt.adam(0.1).init_fn({"w": jnp.ones(2)})
    >>> minopt.OptimizerState(*state) == state
    True
    """

    __slots__ = ("__weakref__", "_layout", "_root")
    _layout: Layout
    # Its child is the optimizer's node. Its own slots hold the weights that no rule moves, and its
    # counters are the adjustable values.
    _root: Node

    def __init__(
        self,
        packed_state: Sequence[Sequence[Any]],
        tree_def: PyTreeDef,
        subtree_defs: Sequence[PyTreeDef],
    ) -> None:
        if not len(packed_state) == len(subtree_defs) == tree_def.num_leaves:
            raise ValueError(
                f"tree_def has {tree_def.num_leaves} leaves, but there are "
                f"{len(packed_state)} states and {len(subtree_defs)} subtree_defs"
            )
        subtrees = list(map(jax.tree.unflatten, subtree_defs, packed_state))
        hints = getattr(subtree_defs, "hints", [unpacked.PackingHint()] * len(subtrees))
        self._layout, self._root = unpacked.from_subtrees(tree_def, subtrees, hints)

    def __iter__(self) -> Iterator[Any]:
        """Unpacks the state as `(packed_state, tree_def, subtree_defs)`, with copied arrays."""
        pairs = unpacked.to_subtrees(self._layout, self._root)
        subtree_defs = _SubtreeDefs(jax.tree.structure(subtree) for subtree, _ in pairs)
        packed = tuple(tuple(jax.tree.leaves(subtree)) for subtree, _ in pairs)
        # A program may use these structures at every later step, when the counts are out of date.
        subtree_defs.hints = [hint._replace(counts=None) for _, hint in pairs]
        return iter((packed, self.tree_def, subtree_defs))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    @property
    def packed_state(self) -> tuple[tuple[Any, ...], ...]:
        return self[0]

    @property
    def tree_def(self) -> PyTreeDef:
        return self._layout.tree_def

    @property
    def subtree_defs(self) -> tuple[PyTreeDef, ...]:
        return self[2]

    def _replace(self, **fields: Any) -> "OptimizerState":
        """Returns a state with some of its three fields replaced, as JAX's named tuple does."""
        names = ("packed_state", "tree_def", "subtree_defs")
        new = OptimizerState(**dict(zip(names, self, strict=True)) | fields)
        kept = self._root.inner.counts
        if "packed_state" in fields:
            kept = counts.unknown_if_fresh(kept)
        return make_state(new._layout, new._root.replace(inner=new._root.inner.with_counters(kept)))

    def __eq__(self, other: object) -> bool:
        """Compares states by value, whatever buffers they share.

        NaNs count as equal, and a count of updates that is unknown equals any.
        """
        if not isinstance(other, OptimizerState):
            return NotImplemented
        (packed, *structures), (other_packed, *other_structures) = (
            make_state(x._layout, map_nodes(Node.without_counts, x._root)) for x in (self, other)
        )
        maker_names = {self._root.inner.maker_name, other._root.inner.maker_name} - {None}
        return (
            len(maker_names) <= 1
            and structures == other_structures
            and all(map(_arrays_equal, jax.tree.leaves(packed), jax.tree.leaves(other_packed)))
            and not any(map(_counts_differ, self._root.walk(), other._root.walk()))
        )

    def __repr__(self) -> str:
        rule = optimizer_name(self._root.inner)
        return f"<OptimizerState of {rule} for {self.tree_def.num_leaves} parameters>"

    def __copy__(self) -> "OptimizerState":
        return make_state(self._layout, self._root)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OptimizerState":
        return make_state(self._layout, copy.deepcopy(self._root, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the unpacked form, with NumPy arrays."""
        on_host = make_state(self._layout, picklable(self._root))
        # With no parameters, no JoinPoint can carry the nodes.
        root = None if self._layout.leaves else on_host._root
        return unpickle_state, (PICKLE_VERSION, unpack_optimizer_state(on_host), root)


def _counts_differ(a: Node, b: Node) -> bool:
    """Returns whether two nodes have a count that both know, and on which they disagree."""
    pairs = [(to_numpy(x), to_numpy(b.counts[k])) for k, x in a.counts.items() if k in b.counts]
    return any(np.any((x != y) & (x >= 0) & (y >= 0)) for x, y in pairs)


def make_state(layout: Layout, root: Node) -> OptimizerState:
    """Returns an `OptimizerState` of this layout and root node, with no packing and no checks."""
    state = object.__new__(OptimizerState)
    state._layout, state._root = layout, root
    return state


jax.tree_util.register_pytree_with_keys(
    OptimizerState,
    lambda state: (((GetAttrKey("_root"), state._root),), state._layout),
    lambda layout, children: make_state(layout, *children),
    lambda state: ((state._root,), state._layout),
)


def is_optax_state(value: Any) -> bool:
    """Returns whether this has the keys or the fields of either form of `to_optax`'s state."""
    if isinstance(value, Mapping):
        return set(value) == {"step", "counters", "slots"}
    return getattr(value, "_fields", None) == ("step", "state")


def layout_and_root(state: Any) -> tuple[Layout, Node]:
    """Returns a state's layout and root node, or raises a `TypeError` if it is no state.

    A state of JAX's own module is converted first.
    """
    if isinstance(state, OptimizerState):
        return state._layout, state._root
    if hasattr(state, "packed_state"):  # JAX's own class.
        return layout_and_root(OptimizerState(*state))
    if isinstance(state, Node):
        raise TypeError("inside a wrapper, a state is read with the methods of inner, such as slot")
    parts = jax.tree.leaves(getattr(state, "opt_state", state), is_optax_state)
    if any(map(is_optax_state, parts)):
        raise TypeError(
            "this is a run of to_optax, so read its state first: state, i = "
            "minopt.interop.get_state(opt, optimizer, model) with NNX, get_state(opt, train_state) "
            "with linen, or get_state(opt, opt_state, params). set_state writes a changed one back"
        )
    is_pair = type(state) is tuple and len(state) == 2
    if is_pair and isinstance(state[0], OptimizerState):
        raise TypeError("got a pair, such as get_state and load return: write state, i = ...")
    advice = ". If from_optax stored it, convert it with minopt.migrate(opt_init(params), state)"
    raise TypeError(
        f"expected the OptimizerState that opt_init or opt_update returned, got {describe(state)}"
        + (advice if is_pair else "")
    )


def _arrays_equal(a: Any, b: Any) -> bool:
    """Returns whether two arrays or PRNG keys are equal in shape and value. NaN equals NaN."""
    if is_key(a) != is_key(b):
        return False
    a, b = to_numpy(a), to_numpy(b)
    return a.shape == b.shape and bool(np.all((a == b) | ((a != a) & (b != b))))


class JoinPoint:
    """Marks a parameter's place in an unpacked state; `subtree` is that parameter's state.

    >>> minopt.unpack_optimizer_state(minopt.sgd(0.1).init_fn([1.0]))
    [JoinPoint(Array(1., dtype=float32))]
    """

    _hint = unpacked.PackingHint()

    def __init__(self, subtree: Any) -> None:
        self.subtree = subtree

    def __setattr__(self, name: str, value: Any) -> None:
        """Notes that a new `subtree` may hold moments, even if the old one was fresh."""
        if name == "subtree" and self._hint.counts:
            self._hint = self._hint._replace(counts=counts.unknown_if_fresh(self._hint.counts))
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Any]:
        yield self.subtree

    def __repr__(self) -> str:
        return f"JoinPoint({self.subtree!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        hint = self._hint._replace(counts=picklable(self._hint.counts))
        return load_join_point, (PICKLE_VERSION, picklable(self.subtree), *hint)


def load_join_point(version: int, subtree: Any, *hint: Any) -> JoinPoint:
    """Returns a `JoinPoint` with the fields of this packing hint. Pickles name this function."""
    check_pickle_version(version)
    point = JoinPoint(subtree)
    point._hint = unpacked.PackingHint(*hint)
    return point


def unpickle_state(version: int, marked: Any, root: Node | None) -> OptimizerState:
    """Returns the state that was pickled as the tree of `JoinPoint`s `marked`.

    `root` is given only for a state with no parameters. Pickles name this function.
    """
    check_pickle_version(version)
    state = pack_optimizer_state(marked)
    return state if root is None else make_state(state._layout, root)


def unpack_optimizer_state(opt_state: OptimizerState) -> Any:
    """The parameter tree of `opt_state`, with a `JoinPoint` at each leaf. It holds copies.

    >>> state = minopt.momentum(0.1, 0.9).init_fn({"w": jnp.ones(2)})
    >>> x, velocity = minopt.unpack_optimizer_state(state)["w"].subtree
    >>> print(x, velocity)
    [1. 1.] [0. 0.]
    """
    layout, root = layout_and_root(opt_state)
    pairs = unpacked.to_subtrees(layout, root)
    points = [load_join_point(PICKLE_VERSION, subtree, *hint) for subtree, hint in pairs]
    return layout.tree_def.unflatten(points)


def pack_optimizer_state(marked_pytree: Any, like: OptimizerState | None = None) -> OptimizerState:
    """The inverse of `unpack_optimizer_state`. It takes JAX's own `JoinPoint`s too.

    Args:
        marked_pytree: the parameter tree with a `JoinPoint` at each leaf.
        like: a state of the same optimizer and parameters, which gives the result its slot
            names and shared buffers.

    >>> state = minopt.adam(0.1).init_fn({"w": jnp.ones(2)})
    >>> minopt.pack_optimizer_state(minopt.unpack_optimizer_state(state)) == state
    True
    """
    points, tree_def = jax.tree.flatten(marked_pytree)
    for n, point in enumerate(points):
        if not hasattr(point, "subtree"):
            path = leaf_names(tree_def)[n]
            raise TypeError(f"expected a JoinPoint at {path}, got {describe(point)}")
    subtrees = [point.subtree for point in points]
    hints = [getattr(point, "_hint", JoinPoint._hint) for point in points]
    if like is None:
        return make_state(*unpacked.from_subtrees(tree_def, subtrees, hints))
    layout, root = layout_and_root(like)
    flatten_like_params(layout.tree_def, marked_pytree, "marked_pytree")
    return make_state(*unpacked.from_subtrees_like(layout, root, subtrees, hints))
