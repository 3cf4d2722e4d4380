"""Prints a summary as a table, with a section for each rule."""

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import is_key
from .._numerics.checks import as_python_scalar

FROZEN = "frozen"  # The rule of a leaf that nothing trains.
WIDTH = 120  # Lines of running text are wrapped to this.

Rows = list[dict[str, Any]]  # A dict for each leaf, as `summary` describes it.
Cells = dict[str, str]  # The text of one row, by the columns' titles.
_NUMBER = re.compile(r"(\d+)")


def _format_value(value: Any) -> str:
    """Returns a short text for an argument or a counter. An array is shown by its shape."""
    value = value if is_key(value) else as_python_scalar(value)
    if isinstance(value, float):
        # Enough digits to tell it from its neighbours, without those that are rounding noise.
        with np.errstate(over="ignore"):
            single = np.float32(value)
        return f"{float(str(single)) if float(single) == value else value:.12g}"
    if isinstance(value, np.ndarray | jax.Array | jax.ShapeDtypeStruct):
        return f"{value.dtype}{list(value.shape)}"
    return _printable(str(value))


def _printable(text: str) -> str:
    """Returns the text with escapes for the characters that would move a terminal's cursor."""
    return text if text.isprintable() else repr(text)[1:-1]


def _format_bytes(count: float) -> str:
    """Returns a size with three digits and a decimal unit, such as `1.79 kB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def _properties(row: dict[str, Any]) -> Cells:
    """Returns the text of each property that several leaves may share."""
    shared = {"dtype": row["dtype"], "slots": "+".join(row["bytes"])}
    if row["sharding"] is not None:
        shared["sharding"] = f"P({', '.join(map(repr, row['sharding']))})"
    return {name: _format_value(x) for name, x in (shared | row["arguments"]).items()}


def _in_common(rows: list[Cells]) -> Cells:
    """Returns the properties that have the same text in all these rows."""
    return {k: x for k, x in rows[0].items() if all(row.get(k) == x for row in rows)}


def _fold_numbers(texts: set[str]) -> str:
    """Returns several numbers as one text, such as `{0..3,7}`. Leading zeros stay."""
    runs: list[list[str]] = []
    for text in sorted(texts, key=lambda text: (len(text), text)):
        if runs and text == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][-1])):
            runs[-1].append(text)
        else:
            runs.append([text])
    return "{" + ",".join(run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs) + "}"


def _folded(rows: Rows) -> Iterator[tuple[str, Rows]]:
    """Yields paths such as `layers/{0..11}`, each with exactly the rows that it spells out.

    The paths of `rows` differ only in their numbers.
    """
    paths = [_NUMBER.split(row["path"]) for row in rows]
    columns = [set(texts) for texts in zip(*paths, strict=True)]
    if math.prod(map(len, columns)) <= len(rows):
        parts = (_fold_numbers(texts) if len(texts) > 1 else min(texts) for texts in columns)
        yield _printable("".join(parts)) or "params", rows
        return
    first = next(n for n, texts in enumerate(columns) if len(texts) > 1)
    groups: dict[str, Rows] = {}
    for row, path in zip(rows, paths, strict=True):
        groups.setdefault(path[first], []).append(row)
    for group in groups.values():
        yield from _folded(group)


def _table(rows: Rows, varying: list[Cells]) -> list[str]:
    """Returns the lines of one section's table, with a column for each property that varies."""
    folded: dict[Any, tuple[Cells, list[Any]]] = {}
    for n, (row, cells) in enumerate(zip(rows, varying, strict=True)):
        alike = (*_NUMBER.split(row["path"])[::2], row["shape"], *cells.items())
        # A leaf that is not finite keeps a line of its own.
        folded.setdefault(n if row["not_finite"] else alike, (cells, []))[1].append(row)
    lines = [
        {
            "path": path,
            "leaves": str(len(group)),
            "shape": str(group[0]["shape"]),
            "bytes": _format_bytes(sum(sum(row["bytes"].values()) for row in group)),
            **cells,
            **({"NOT FINITE": ", ".join(bad)} if (bad := group[0]["not_finite"]) else {}),
        }
        for cells, alike_rows in folded.values()
        for path, group in _folded(alike_rows)
    ]
    titles = list(dict.fromkeys(title for line in lines for title in line))
    grid = [titles, *([line.get(title, "") for title in titles] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in grid]


def _wrapped(title: str, cells: Cells) -> list[str]:
    """Returns the lines of a title that is followed by `name=value` for each cell."""
    text = f"{title}: {', '.join(map('='.join, cells.items()))}" if cells else title
    return textwrap.wrap(
        text, WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


class Summary(Rows):
    """What `summary` returns: a list with a dict for each leaf, which prints as a table."""

    def __init__(self, rows: Any = (), counters: dict[str, Any] | None = None) -> None:
        super().__init__(rows)
        self._counters = counters or {}

    def _totals(self) -> str:
        """Returns the line with the numbers of trained and frozen weights, and of bytes."""
        frozen = sum(math.prod(row["shape"]) for row in self if row["rule"] == FROZEN)
        trained = sum(math.prod(row["shape"]) for row in self) - frozen
        size = _format_bytes(sum(sum(row["bytes"].values()) for row in self))
        return f"Total: {trained:,} trained weights, {frozen:,} frozen weights, {size}"

    def __repr__(self) -> str:
        sections: dict[str, Rows] = {}
        for row in self:
            sections.setdefault(row["rule"], []).append(row)
        properties = {rule: list(map(_properties, rows)) for rule, rows in sections.items()}
        # What all the trained leaves share is said once at the top, and the rest once a section.
        trained = [cells for rule in sections if rule != FROZEN for cells in properties[rule]]
        everywhere = _in_common(trained) if len(sections.keys() - {FROZEN}) > 1 else {}
        lines = [*_wrapped("All trained leaves", everywhere), ""] if everywhere else []
        for rule, rows in sections.items():
            common = _in_common(properties[rule])
            said = {} if rule == FROZEN else everywhere
            lines += _wrapped(_printable(rule), {k: x for k, x in common.items() if k not in said})
            varying = [{k: x for k, x in p.items() if k not in common} for p in properties[rule]]
            lines += [*_table(rows, varying), ""]
        if self._counters:
            lines += _wrapped("Counters", {k: _format_value(x) for k, x in self._counters.items()})
        return "\n".join([*lines, self._totals()])
