"""The generic record in which every rule and wrapper keeps its state."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax

from .._numerics.types import Buffers
from . import counts
from .array_states import Form, SlotNames, to_array_state, to_entries
from .host import PICKLE_VERSION, check_pickle_version
from .roles import Roles

# A parameter's shape and dtype. Either is None if unknown, and so is a dtype that is not inexact.
LeafType: TypeAlias = tuple[tuple[int, ...] | None, str | None]


def _static(default: Any) -> Any:
    """Returns a dataclass field that belongs to the pytree's structure, and is not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)  # Never changed, but a frozen one would slow every step.
class Node:
    """One rule's or wrapper's state. A wrapper's node holds the nodes of what it wraps.

    A slot holds a value for each buffer, by the buffer's key. In the view of one parameter (see
    `unpacked.py`), it holds that parameter's value instead. Counters are stored once for the whole
    tree. Slots and counters together are the node's entries.
    """

    inner: Any = None  # A node, nodes by label, or None.
    slots: dict[str, Any] = dataclasses.field(default_factory=dict)
    counters: dict[str, Any] = dataclasses.field(default_factory=dict)
    maker_name: str | None = _static(None)  # None if it was packed from plain array states.
    form: Form = _static(None)  # How a rule arranges its slots in the state of one array.
    evaluate: tuple[str, ...] = _static(())  # The slots whose sum `eval_params` gives.
    roles: Roles = _static(Roles())
    leaf_type: LeafType | None = _static(None)  # Only the outermost node of a view has one.

    def replace(self, **fields: Any) -> "Node":
        """Returns a copy with new values for these fields."""
        return dataclasses.replace(self, **fields)

    def with_slots(self, new: Mapping[str, Any]) -> "Node":
        """Returns a copy with new values for some slots. Names that it lacks are ignored."""
        return self.replace(slots={name: new.get(name, old) for name, old in self.slots.items()})

    def with_counters(self, new: Mapping[str, Any]) -> "Node":
        """Returns a copy with new values for some counters. Names that it lacks are ignored."""
        counters = {name: new.get(name, old) for name, old in self.counters.items()}
        return self.replace(counters=counters)

    def with_entries(self, new: Mapping[str, Any]) -> "Node":
        """Returns a copy with new values for some slots and counters.

        This is for a rule's or a wrapper's node. In the root, an adjustable value may have the
        name of a slot.
        """
        return self.with_slots(new).with_counters(new)

    def with_children(self, children: dict[str, "Node"]) -> "Node":
        """Returns a copy with these nodes inside it. This is the inverse of `children`."""
        return self.replace(inner=children.get("", children or None))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles six fields and the roles. A `leaf_type` is stored in the place of `form`."""
        form = self.leaf_type or self.form
        fields = [self.inner, self.slots, self.counters, self.maker_name, form, self.evaluate]
        return unpickle_node, (PICKLE_VERSION, fields, self.roles.for_pickle(self.entries))

    def __iter__(self) -> Iterator[Any]:
        """Iterates over the rule's array state in a parameter's view: `x, m, v = point.subtree`."""
        for rule in self.inner.walk():
            if rule.slots.get("params") is not None:
                array_state = to_array_state(rule.form, rule.entries)
                return iter(array_state if isinstance(array_state, tuple | list) else [array_state])
        raise TypeError("no rule keeps slots for this leaf: read it with get_params(state)")

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    @property
    def entries(self) -> dict[str, Any]:
        """Returns the slots and the counters in one dict."""
        return self.slots | self.counters

    @property
    def counts(self) -> dict[str, Any]:
        """Returns those counters that the lift keeps, and not the node's author."""
        return {name: x for name, x in self.counters.items() if name in counts.NAMES}

    def without_counts(self) -> "Node":
        """Returns a copy with only the author's own entries."""
        own = {name: x for name, x in self.counters.items() if name not in counts.NAMES}
        return self.replace(counters=own)

    def with_counts(self, new: Mapping[str, Any]) -> "Node":
        """Returns a copy with these counts, whether or not it had them."""
        return self.replace(counters={**self.counters, **new})

    def role(self, name: str) -> str:
        """Returns the role of an entry, or "" if it has none.

        A slot that `eval_params` reads needs no declared role. It is an "offset" if it is added to
        the weights, and otherwise a "point".
        """
        if name in self.evaluate and name != "params":
            return self.roles.by_name.get(name, "offset" if "params" in self.evaluate else "point")
        is_other_slot = name in self.slots and name != "params"
        return self.roles.by_name.get(name, self.roles.default if is_other_slot else "")

    def counters_with(self, role: str) -> dict[str, Any]:
        """Returns the counters that have this role."""
        return {name: x for name, x in self.counters.items() if self.role(name) == role}

    @property
    def clock(self) -> str | None:
        """Returns the name of the counter that schedules inside this node read, if it has one."""
        return self.roles.clock if self.roles.clock in self.counters else None

    @property
    def slot_order(self) -> SlotNames | None:
        """Returns a rule's slots and counters in its own order, or None if it named none."""
        return self.form if isinstance(self.form, tuple) else None

    @property
    def is_opaque(self) -> bool:
        """Returns whether this is a rule whose weights only its own `get_params` can find."""
        return self.form is None and "state" in self.slots and not self.children

    @property
    def buffer_keys(self) -> list[str]:
        """Returns the keys of the buffers for which any slot of this node has a value."""
        return list(dict.fromkeys(key for buffers in self.slots.values() for key in buffers))

    def array_states(self) -> Buffers:
        """Returns a rule's state as its functions see it: an array state for each buffer."""

        def array_state(key: str) -> Any:
            slots = {name: buffers.get(key) for name, buffers in self.slots.items()}
            return to_array_state(self.form, slots | self.counters)

        return {key: array_state(key) for key in self.buffer_keys}

    def with_array_states(self, array_states: Buffers) -> "Node":
        """Returns a copy that holds these array states. This is the inverse of `array_states`.

        Every array state has the same counters, so they are taken from the first.
        """
        by_key = {key: to_entries(self.form, state) for key, state in array_states.items()}
        slots = {}
        for name in self.slots:
            slots[name] = {key: x[name] for key, x in by_key.items() if x[name] is not None}
        first_entries = next(iter(by_key.values()), self.counters)
        return self.with_slots(slots).with_counters(first_entries)

    @property
    def children(self) -> dict[str, "Node"]:
        """Returns the nodes directly inside this one, by label. A wrapper's one child has ""."""
        if isinstance(self.inner, Node):
            return {"": self.inner}
        return self.inner or {}

    def walk(self) -> Iterator["Node"]:
        """Yields this node and all nodes inside it, each before its children."""
        yield self
        for child in self.children.values():
            yield from child.walk()


def unpickle_node(version: int, fields: list[Any], roles: dict[str, Any]) -> Node:
    """Returns the node that a pickle stored. `fields` are the first six of `Node`."""
    check_pickle_version(version)
    node = Node(*fields).replace(roles=Roles(**roles, is_unpickled=True))
    # A rule has no node inside it. So what another node has stored as its form is a leaf's type.
    return node if node.inner is None else node.replace(form=None, leaf_type=node.form)


def map_nodes(function: Callable[..., Node], node: Node, *others: Node) -> Node:
    """Returns a tree of nodes in which `function` has replaced each node, like `jax.tree.map`.

    `function` gets a node with its old children, and the corresponding node of each of `others`.
    The children of its result are replaced by the mapped ones.
    """
    inner = {
        label: map_nodes(function, child, *(other.children[label] for other in others))
        for label, child in node.children.items()
    }
    return function(node, *others).with_children(inner)


def map_slots(function: Callable[..., Any], root: Node, *others: Node) -> Node:
    """Returns `root` with `function(slot, *the same slot of others)` in place of each slot."""

    def visit(*nodes: Node) -> Node:
        slots = {name: function(*(node.slots[name] for node in nodes)) for name in nodes[0].slots}
        return nodes[0].replace(slots=slots)

    return map_nodes(visit, root, *others)


def map_buffers(function: Callable[..., Any], root: Node, *others: Node) -> Node:
    """Returns `root` with `function(node, name, key, value)` in place of each value in a slot.

    The `value` is what the slot `name` of that `node` holds for the buffer `key`. The value at the
    same place in each of `others` is a further argument.
    """

    def visit(node: Node, *other_nodes: Node) -> Node:
        slots: dict[str, Buffers] = {name: {} for name in node.slots}
        for name, buffers in node.slots.items():
            for key, value in buffers.items():
                other_values = (other.slots[name][key] for other in other_nodes)
                slots[name][key] = function(node, name, key, value, *other_values)
        return node.replace(slots=slots)

    return map_nodes(visit, root, *others)


def optimizer_name(node: Node) -> str:
    """Returns the name of the optimizer that made a node, such as `lookahead(adam)`."""
    inner_names = [
        f"{label}={optimizer_name(child)}" if label else optimizer_name(child)
        for label, child in sorted(node.children.items())
    ]
    if inner_names:
        return f"{node.maker_name}({', '.join(inner_names)})"
    return node.maker_name or "an unnamed rule"


def named_entries(
    node: Node, field: str, prefix: str = "", taken: tuple[str, ...] = ()
) -> Iterator[tuple[str, Node, str]]:
    """Yields `(public name, node, name in that node)` for every slot or counter, innermost first.

    `field` is "slots" or "counters". A name that an outer wrapper has taken gets a number: `slow`,
    then `slow_2`. Parameter groups have different leaves, so they share their slots' names, but a
    counter's name starts with its group's label. `prefix` and `taken` are for the recursion.
    """
    entries = getattr(node, field)
    order = (*node.slot_order, *counts.NAMES) if node.slot_order else sorted(entries)
    names = [name for name in order if name in entries]
    taken += tuple(prefix + name for name in names)
    for label, child in sorted(node.children.items()):
        label = f"{label}/" if label and field == "counters" else ""
        yield from named_entries(child, field, prefix + label, taken)
    for name in names:
        number = taken.count(prefix + name)
        yield prefix + (name if number == 1 else f"{name}_{number}"), node, name


def named_counters(root: Node) -> dict[str, Any]:
    """Returns the counters of `root` and of all nodes in it, by their public names."""
    return {public: node.counters[name] for public, node, name in named_entries(root, "counters")}


def read_params(root: Node) -> Buffers:
    """Returns the live weights: the buffers in the slot "params" of `root` and all nodes in it."""
    return {key: x for node in root.walk() for key, x in node.slots.get("params", {}).items()}


def write_params(root: Node, params: Buffers) -> Node:
    """Returns `root` with new live weights for the buffers in `params`, and no other change."""

    def write(node: Node, name: str, key: str, old: Any) -> Any:
        return params.get(key, old) if name == "params" else old

    return map_buffers(write, root)


def require_findable_weights(root: Node, other_remedy: str = "") -> None:
    """Raises if any rule in `root` has weights that only its own `get_params` can find."""
    for node in root.walk():
        if node.is_opaque:
            remedy = (
                "its get_params must return one of the state's arrays as it is"
                if node.maker_name
                else "pass like=opt_init(params) to pack_optimizer_state"
            )
            raise TypeError(
                f"cannot find the weights of {optimizer_name(node)}: {remedy}{other_remedy}"
            )
