"""The generic record in which every rule and wrapper keeps its state."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, cast

import jax

from .._base.types import Buffers
from .array_states import Form, SlotNames, to_array_state, to_entries
from .roles import Roles

# A parameter's shape and dtype, each of which is None if it is not known or not a float's.
LeafType: TypeAlias = tuple[tuple[int, ...] | None, str | None]


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One rule's or wrapper's state.

    A slot holds a value for each buffer, or, in the view of one parameter, that
    parameter's value. Counters are stored once for the whole tree.
    """

    inner: Any = None  # A node, nodes by label, or None.
    slots: dict[str, Any] = dataclasses.field(default_factory=dict)
    counters: dict[str, Any] = dataclasses.field(default_factory=dict)
    maker_name: str | None = _static(None)  # The maker's name; None if packed from plain cells.
    form: Form | LeafType = _static(None)
    evaluate: tuple[str, ...] = _static(())  # Their sum is the weights to evaluate with.
    roles: Roles = _static(Roles())

    def replace(self, **fields: Any) -> "Node":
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
        *fields, roles = (getattr(self, f.name) for f in dataclasses.fields(self))
        return load_node, (*fields, self.lasting, roles.for_pickle())

    def __iter__(self) -> Iterator[Any]:
        """In one parameter's view, the rule's own entries: `x, m, v = point.subtree`."""
        for rule in self.inner.walk():
            if rule.slots.get("params") is not None:
                array_state = to_array_state(rule.rule_form, rule.entries)
                return iter(array_state if isinstance(array_state, tuple | list) else [array_state])
        raise TypeError("no rule keeps slots for this leaf: read it with get_params(state)")

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    @property
    def entries(self) -> dict[str, Any]:
        return self.slots | self.counters

    @property
    def lasting(self) -> tuple[str, ...]:
        """The slots and counters that outlive a reset."""
        return self.roles.lasting_among(self.entries)

    def role(self, name: str) -> str:
        """What an entry holds, or "" if that is not known. What is evaluated is a point."""
        if name in self.evaluate and name != "params":
            return self.roles.by_name.get(name, "offset" if "params" in self.evaluate else "point")
        return self.roles.by_name.get(name, "")

    @property
    def rule_form(self) -> Form:
        """How a rule arranges its slots in the state of one array."""
        return cast(Form, self.form)

    @property
    def slot_order(self) -> SlotNames | None:
        """A rule's slots and counters in its own order, if it names them."""
        return self.rule_form if isinstance(self.rule_form, tuple) else None

    @property
    def is_opaque(self) -> bool:
        """Whether this is a rule whose weights only its own `get_params` can find."""
        return self.form is None and "state" in self.slots and not self.children

    @property
    def leaf_type(self) -> LeafType:
        """For the outermost node of one parameter's view, that parameter's shape and dtype."""
        return cast(LeafType, self.form)

    @property
    def buffer_keys(self) -> list[str]:
        return list(dict.fromkeys(key for buffers in self.slots.values() for key in buffers))

    def array_states(self) -> Buffers:
        """A rule's node as its functions see it: one cell for each buffer."""
        return {
            key: to_array_state(
                self.rule_form, {n: b.get(key) for n, b in self.slots.items()} | self.counters
            )
            for key in self.buffer_keys
        }

    def with_array_states(self, array_states: Buffers) -> "Node":
        """The inverse of `cells`. Every cell has the same counters, which are kept once."""
        rows = {
            key: to_entries(self.rule_form, array_state)
            for key, array_state in array_states.items()
        }
        slots = {
            name: {key: row[name] for key, row in rows.items() if row[name] is not None}
            for name in self.slots
        }
        first = next(iter(rows.values()), self.counters)
        return self.with_slots(slots).with_counters(first)

    @property
    def children(self) -> dict[str, "Node"]:
        if isinstance(self.inner, Node):
            return {"": self.inner}
        return self.inner or {}

    def walk(self) -> Iterator["Node"]:
        """This node and all inside it, outermost first."""
        yield self
        for child in self.children.values():
            yield from child.walk()


def load_node(*fields: Any) -> Node:
    """Released pickles end with what lasts, and have no roles."""
    lasting, *roles = fields[6:]
    return Node(*fields[:6]).replace(roles=Roles.from_pickle(dict(*roles), lasting))


def map_nodes(function: Callable[..., Node], node: Node, *others: Node) -> Node:
    """Rebuilds a nest of nodes from `function` of the matching nodes of several."""
    inner = {
        label: map_nodes(function, child, *(other.children[label] for other in others))
        for label, child in node.children.items()
    }
    return function(node, *others).with_children(inner)


def optimizer_name(node: Node) -> str:
    """Names the optimizer that made a node, such as `lookahead(adam)`."""
    parts = [
        f"{label}={optimizer_name(child)}" if label else optimizer_name(child)
        for label, child in sorted(node.children.items())
    ]
    return (
        f"{node.maker_name}({', '.join(parts)})" if parts else node.maker_name or "an unnamed rule"
    )


def named_entries(
    node: Node, field: str, prefix: str = "", taken: tuple[str, ...] = ()
) -> Iterator[tuple[str, Node, str]]:
    """`(public name, node, own name)` of every entry of "slots" or "counters", inside out.

    A name that an outer wrapper has taken gets a number: `slow`, then `slow_2`. Parameter
    groups have different leaves, so they share slots' names, but a counter's starts with
    its group's label.
    """
    entries = getattr(node, field)
    own = [name for name in node.slot_order or sorted(entries) if name in entries]
    taken += tuple(prefix + name for name in own)
    for label, child in sorted(node.children.items()):
        label = f"{label}/" if label and field == "counters" else ""
        yield from named_entries(child, field, prefix + label, taken)
    for name in own:
        number = taken.count(prefix + name)
        yield prefix + (name if number == 1 else f"{name}_{number}"), node, name


def read_params(node: Node) -> Buffers:
    """The live weights that a nest of nodes holds."""
    return {k: x for part in node.walk() for k, x in part.slots.get("params", {}).items()}


def write_params(node: Node, params: Buffers) -> Node:
    """Replaces the live weights of the buffers in `params`."""

    def write(part: Node) -> Node:
        old = part.slots.get("params", {})
        return part.with_slots({"params": {key: params.get(key, old[key]) for key in old}})

    return map_nodes(write, node)


def require_params(node: Node) -> None:
    """Refuses a state whose weights only its own `get_params` can find."""
    for part in node.walk():
        if part.is_opaque:
            remedy = (
                "its get_params must return one of the state's arrays as it is"
                if part.maker_name
                else "pass like=opt_init(params) to pack_optimizer_state"
            )
            raise TypeError(f"cannot find the weights of {optimizer_name(part)}: {remedy}")
