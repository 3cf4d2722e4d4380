"""The manifest, which lists a checkpoint's contents. The manual describes it."""

import json
from typing import Any, NamedTuple

from .._numerics.checks import as_step
from .._numerics.types import Step

NAME = "manifest"  # Of the archive's member that holds it.
FORMAT = "minopt checkpoint"
VERSION = 3
LIMIT = 32 * 2**20  # The most bytes that a manifest may have.

# An entry's dtype and shape.
Type = tuple[str, tuple[int, ...]]


class Manifest(NamedTuple):
    """What a checkpoint holds besides its arrays: the step, the optimizer and entries' types."""

    step: Step
    optimizer: str
    types: dict[str, Type]  # Of every entry, stored or not.
    checksums: dict[str, int]  # Of the entries that are left out.
    evaluate: list[list[str]] | None  # See `evaluated_slots`. Earlier releases did not say.
    version: int = VERSION

    def encode(self) -> bytes:
        """Returns the manifest as JSON."""
        stored = {name: kind for name, kind in self.types.items() if name not in self.checksums}
        fields = {
            "format": FORMAT,
            "version": self.version,
            "step": self.step,
            "optimizer": self.optimizer,
            "arrays": stored,
            "evaluate": self.evaluate,
        }
        if self.checksums:
            fields["frozen"] = {
                name: [*self.types[name], crc] for name, crc in self.checksums.items()
            }
        return json.dumps(fields, allow_nan=False).encode()


def decode(text: bytes) -> Manifest:
    """Returns the manifest in this JSON, or raises for another format or a newer version."""
    fields: Any = json.loads(text)
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError("it is no minopt checkpoint")
    if fields["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"it has format version {fields['version']!r}, and this minopt reads up to version "
            f"{VERSION}: a newer minopt may open it"
        )
    frozen = fields.get("frozen", {})
    return Manifest(
        as_step(fields["step"]),
        fields["optimizer"],
        {name: (row[0], tuple(row[1])) for name, row in (fields["arrays"] | frozen).items()},
        {name: checksum for name, (_, _, checksum) in frozen.items()},
        fields.get("evaluate"),
        fields["version"],
    )
