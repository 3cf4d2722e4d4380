"""What the entries of a node hold, as its maker declared."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

# What a slot may hold.
SLOT_ROLES = (
    "moment",  # A statistic of the gradients, which may be rounded.
    "point",  # A place among the weights, such as a slow copy.
    "offset",  # Such a point, less the weights.
    "travel",  # The weights, less such a point: the way from it.
    "exact",  # Anything that must not be rounded.
)
AGE = "age"  # A counter that bias correction inside reads, and that all leaves share.


@dataclasses.dataclass(frozen=True, eq=False)
class Roles:
    """All of these are equal to JAX, so that declaring a role changes no state's tree structure.

    A state may therefore lack its roles, as a released pickle does. Each update puts them in.
    """

    of: Mapping[str, str] = dataclasses.field(default_factory=dict)
    lasting: tuple[str, ...] | Callable[[str], bool] = ()  # What outlives a reset.
    sparse: bool = False  # The maker is right on some rows alone, or without frozen leaves.
    clock: str | None = None  # The counter that is the step of all inside. It lasts too.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Roles)

    def __hash__(self) -> int:
        return 0

    def lasting_among(self, names: Iterable[str]) -> tuple[str, ...]:
        lasts = self.lasting if callable(self.lasting) else self.lasting.__contains__
        return tuple(name for name in names if name == self.clock or lasts(name))
