"""Refuses a model whose matrices cannot be told from its shapes, and lists its leaves for `axes`.

Names and shapes cannot tell a stack from a convolution, or experts from heads, and wrong letters
would run without an error. So the list has letters only where they are certain, and the user fills
in the rest. Names decide what is refused and what is filled in. They never choose a step.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from minopt import kit

_NO_MATRIX = re.compile(
    r"embed|bias|scale|norm|(?<![a-z])(emb|wte|wpe|cls|gain|gamma|offset)(?![a-z])"
)
_FIRST_OR_LAST_LAYER = re.compile(
    r"embed|(?<![a-z])(?<!multi_)(emb|wte|wpe|head|logits|classifier|readout)(?![a-z])"
)
_PLAIN_NAMES = ("kernel", "weight", "w", "table")  # The layer's name says what such a leaf is.
_NUMBER = re.compile("([0-9]+)")

_LEGEND = """\
Give each axis a letter: i if the layer sums over it, o if the layer's output has it, and b if it
holds separate matrices.

    dense                       (in, out)                 "io"
    query, key or value         (in, heads, size)         "ioo"
    attention's output          (heads, size, out)        "iio"
    convolution                 (height, width, in, out)  "iiio", or "iio" in one dimension
    experts, both up and down   (experts, in, out)        "bio"
    layers stacked for scan     (layers, ...)             one more b in front, as in "bioo"

Some libraries store the outputs first, as torch and Equinox do: "oi", "oiii". A transposed
convolution may be (height, width, out, in): "iioi". None gives a leaf AdamW. Use it for tables of
tokens or positions, for biases and scales even if they are stacked, and for the last layer, which
may be filled in as "io". Leaves of one axis get AdamW too. To resume a checkpoint that was trained
without axes, pass axes="*", which takes every leaf of two axes for a matrix."""


class Leaf(NamedTuple):
    """What is known of one parameter."""

    path: str
    shape: tuple[int, ...]
    equinox_layer: Any  # The layer of `equinox.nn` that holds it, or None.

    @property
    def name(self) -> str:
        """Returns the last part of the path that says something, in lower case."""
        *parents, last = re.sub(r"/\d+(?=/|$)", "", self.path.lower()).split("/")
        return parents[-1] if parents and last in _PLAIN_NAMES else last

    @property
    def is_no_matrix(self) -> bool:
        """Returns whether it is named as an embedding, a bias or a scale. A kernel is none."""
        name = f"{self.name} {type(self.equinox_layer).__name__.lower()}"
        return not self.path.endswith("kernel") and bool(_NO_MATRIX.search(name))


def _is_equinox_layer(node: Any) -> bool:
    """Returns whether this is a layer of `equinox.nn` with weights of its own."""
    is_equinox = any(cls.__module__.startswith("equinox.nn") for cls in type(node).__mro__)
    return is_equinox and (hasattr(node, "weight") or hasattr(node, "weight_ih"))


def _leaves(params: kit.Params, paths: list[str]) -> list[Leaf]:
    """Returns a `Leaf` for each of the arrays in `params`, which have these paths."""
    pairs = [
        (x.shape, node if _is_equinox_layer(node) else None)
        for node in jax.tree.leaves(params, is_leaf=_is_equinox_layer)
        for x in jax.tree.leaves(node)
    ]
    return [Leaf(path, *pair) for path, pair in zip(paths, pairs, strict=True)]


def _certain_letters(leaf: Leaf) -> Any:
    """Returns a leaf's letters, or None for AdamW, or `...` if only the user can know."""
    if leaf.is_no_matrix or _FIRST_OR_LAST_LAYER.search(leaf.name):
        return None
    field = leaf.path.rpartition("/")[2]
    if leaf.equinox_layer is not None and field in ("weight", "weight_ih", "weight_hh"):
        window = "i" * getattr(leaf.equinox_layer, "num_spatial_dims", 0)
        return f"oi{window}".rjust(len(leaf.shape), "b")  # `vmap` puts its axes in front.
    return "io" if field == "kernel" and len(leaf.shape) == 2 else ...


def _pattern_for(paths: list[str], all_paths: list[str]) -> str:
    """Returns a regular expression for these paths and no others. They differ only in numbers."""
    pieces = zip(*(_NUMBER.split(re.escape(path)) for path in paths), strict=True)
    choices = [list(dict.fromkeys(texts)) for texts in pieces]
    any_number = "".join("[0-9]+" if len(x) > 1 else x[0] for x in choices)
    these_numbers = "".join(f"({'|'.join(x)})" if len(x) > 1 else x[0] for x in choices)
    for pattern in (f"^{any_number}$", f"^{these_numbers}$"):
        if list(filter(re.compile(pattern).search, all_paths)) == paths:
            return pattern
    return "|".join(f"^{re.escape(path)}$" for path in paths)


def refuse_doubt(
    rule: str,
    params: kit.Params,
    paths: list[str],
    doubt: Callable[[Leaf], str | None],
    can_be_matrix: Callable[[tuple[int, ...], str], bool] = lambda shape, letters: True,
) -> None:
    """Raises an error with a `by_path` to fill in, if `doubt` gives a reason for any leaf.

    That has a line for each kind of leaf with two axes or more. Leaves are of one kind if they have
    the same shape and letters, and their paths differ only in numbers.
    """
    leaves = _leaves(params, paths)
    if not (doubtful := next(filter(doubt, leaves), None)):
        return
    kinds: dict[tuple[Any, ...], list[str]] = {}
    for leaf in (leaf for leaf in leaves if len(leaf.shape) > 1):
        letters = _certain_letters(leaf)
        if isinstance(letters, str) and not can_be_matrix(leaf.shape, letters):
            letters = None
        entry = "..." if letters is ... else repr(letters)
        kinds.setdefault((_NUMBER.sub("0", leaf.path), leaf.shape, entry), []).append(leaf.path)
    lines = "".join(
        f"        {_pattern_for(own_paths, paths)!r}: {entry},  # {shape}\n"
        for (_, shape, entry), own_paths in kinds.items()
    )
    raise ValueError(
        f"{rule} must be told which leaves are matrices, since {doubtful.path or 'the parameter'}, "
        f"of shape {doubtful.shape}, {doubt(doubtful)}. Fill in each ... here, give the "
        "model's last layer None, and pass it:\n\n"
        f"    axes=minopt.by_path({{\n{lines}    }}, default=None)\n\n{_LEGEND}"
    )
