"""What the entries of a node hold, as its maker declared."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import counts

# What a slot may hold.
SLOT_ROLES = (
    "moment",  # A statistic of the gradients, which may be rounded.
    "point",  # Another value of the weights, such as a slow copy.
    "offset",  # Such a point minus the weights.
    "travel",  # The weights minus such a point: how far they have moved from it.
    "exact",  # Anything that must not be rounded.
)
# What a counter may hold.
COUNTER_ROLES = (
    SUM := "sum",  # Terms from all leaves, added up.
    UPDATES := "count",  # How many updates the node's moments have had.
    WINDOW := "window",  # How many gradients a wrapper has gathered since its clock last ticked.
    GATHERED := "gathered",  # A dict of the other values that it has gathered, by name.
    VERDICT := "verdict",  # Whether a wrapper dropped the last gradient.
)
OPTIONAL_ROLES = GATHERED, VERDICT  # A wrapper may have these only with some arguments.
ROUNDINGS = "roundings"  # The role of a counter that tells apart the roundings of inner slots.


@dataclasses.dataclass(frozen=True, eq=False)
class Roles:
    """What a maker declared about its state. Every node holds its maker's roles as static data.

    They are part of a state's tree structure, so `jit` traces anew for a rule with other roles.
    A pickle may lack some or all of them, and each update puts them back. What a pickle lacks is
    therefore left out of the comparison, or an unpickled state could not be a `scan`'s carry.
    """

    by_name: Mapping[str, str] = dataclasses.field(default_factory=dict)
    default: str = ""  # The role of any other slot, if the rule names its entries only in `init`.
    lasting: tuple[str, ...] | Callable[[str], bool] = ()  # The entries that a reset keeps.
    sparse: bool = False  # Whether it may be given only some rows, or no frozen leaves.
    clock: str | None = None  # The counter that inner stages see as the step. A reset keeps it.
    period: str | int | None = None  # The calls for each tick, or the argument that has them.
    reads_count: bool = False  # Whether it is a rule that keeps a count, to get as its `i`.
    # What `init` was told of each leaf's axes, by path. None in a pickle of an earlier release.
    axes: Mapping[str, str] | None = dataclasses.field(default_factory=dict)
    is_unpickled: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Roles) or self.default != other.default:
            return False
        if self.axes is not None and other.axes is not None and self.axes != other.axes:
            return False
        if unpickled := [roles for roles in (self, other) if roles.is_unpickled]:
            return self.by_name == other.by_name or not all(roles.by_name for roles in unpickled)
        # Functions cannot be compared, and a notebook makes a new one at each run of a cell.
        by_function = callable(self.lasting) and callable(other.lasting)
        same_lasting = by_function or self.lasting == other.lasting
        return self.by_name == other.by_name and self.clock == other.clock and same_lasting

    def __hash__(self) -> int:
        return hash(self.default)  # The only field that no pickle lacks.

    def with_axes(self, axes: Mapping[str, str] | None) -> "Roles":
        """Returns these roles with a record of axes. If it can, it spares `jit` a call of `==`."""
        return self if axes == self.axes else dataclasses.replace(self, axes=axes)

    def for_pickle(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns the fields that a pickle keeps, for a node with these entries."""
        kept = ("by_name", "default", "sparse", "clock", "period", "axes")
        fields = {field: getattr(self, field) for field in kept}
        return fields | {"lasting": self.lasting_among(names)}

    def lasting_among(self, names: Iterable[str]) -> tuple[str, ...]:
        """Returns those of `names` that a reset keeps: the lasting ones, the clock and `CALLS`."""
        is_lasting = self.lasting if callable(self.lasting) else self.lasting.__contains__
        always = (self.clock, counts.CALLS)
        return tuple(x for x in names if x in always or (x != counts.COUNT and is_lasting(x)))
