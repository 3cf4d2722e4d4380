"""Refuses a model whose matrices cannot be told from its shapes, and proposes its `axes`.

Names decide only what is refused and what is proposed. They never choose a step.
"""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from minopt import kit

_NO_MATRIX = re.compile(
    r"embed|bias|scale|norm|(?<![a-z])(emb|wte|wpe|cls|gain|gamma|offset)(?![a-z])"
)
_OUTPUT_LAYER = re.compile(r"(.*_)?(head|logits|classifier|readout|unembed)(_.*)?")
_INTO_HEADS = re.compile(r"(.*_)?(query|key|value|qkv|kv|w?[qkv])(_proj)?")
_OUT_OF_HEADS = re.compile(r"(.*_)?(out|output|w?o)(_proj)?")
_PLAIN_NAMES = ("kernel", "weight", "w", "table")  # The layer's name says what such a leaf is.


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


def _stacked_paths(leaves: list[Leaf]) -> set[str]:
    """Returns the paths in each branch that looks like layers stacked for `scan`.

    All its arrays have one first axis, and it has a stack of matrices and some other shape.
    """
    branches = collections.defaultdict(list)
    for leaf in leaves:
        for end in (0, *(mark.end() for mark in re.finditer("/", leaf.path))):
            branches[leaf.path[:end]].append(leaf)
    stacked: set[str] = set()
    for branch in branches.values():
        shapes = {leaf.shape for leaf in branch}
        ranks = {len(shape) for shape in shapes}
        if (
            len({shape[:1] for shape in shapes}) == 1 < len(shapes)
            and min(ranks) > 1 < max(ranks) - 1
        ):
            stacked.update(leaf.path for leaf in branch)
    return stacked


def _letters(leaf: Leaf, is_stacked: bool) -> str | None:
    """Returns the letters that a leaf's name and shape suggest."""
    if leaf.is_no_matrix or sum(size > 1 for size in leaf.shape) < 2:
        return None
    if leaf.equinox_layer is not None:  # Its weights have the outputs first.
        return ("oi" + "i" * getattr(leaf.equinox_layer, "num_spatial_dims", 0)).rjust(
            len(leaf.shape), "b"
        )
    shape = leaf.shape[is_stacked:]
    if len(shape) < 2:
        return None
    if len(shape) > 2 and ("conv" in leaf.name or (len(shape) > 3 and shape[0] == shape[1] < 12)):
        letters = "o".rjust(len(shape), "i")
    elif len(shape) > 2 and _INTO_HEADS.fullmatch(leaf.name):
        letters = "i".ljust(len(shape), "o")
    elif len(shape) > 2 and _OUT_OF_HEADS.fullmatch(leaf.name):
        letters = "iio"
    else:
        letters = "io"
    return letters.rjust(len(leaf.shape), "b")


def _proposed_letters(leaves: list[Leaf]) -> dict[str, str | None]:
    """Returns each leaf's letters by its path. The output layer gets None, if it can be told."""
    stacked = _stacked_paths(leaves)
    proposed = {leaf.path: _letters(leaf, leaf.path in stacked) for leaf in leaves}
    dense = [leaf for leaf in leaves if proposed[leaf.path] in ("io", "oi")]
    tables = {leaf.shape for leaf in leaves if leaf.is_no_matrix and len(leaf.shape) == 2}
    has_convolutions = any("iii" in (letters or "") for letters in proposed.values())
    for leaf in dense:
        outputs_first = leaf.shape[:: 1 if proposed[leaf.path] == "oi" else -1]
        is_alone = sum(other.shape == leaf.shape for other in dense) == 1
        if (
            _OUTPUT_LAYER.fullmatch(leaf.name)
            or (is_alone and outputs_first in tables)
            or (has_convolutions and len(dense) == 1)
        ):
            proposed[leaf.path] = None
    return proposed


def _patterns_for(path: str) -> Iterator[str]:
    """Yields regular expressions that match a path, from the broadest to the exact one."""
    parts = [re.escape(part) for part in path.split("/")]
    endings = ["/".join(parts[n:]) + "$" for n in reversed(range(1, len(parts)))]
    exact = [*endings, f"^{'/'.join(parts)}$"]
    yield from (re.sub(r"\d+", r"\\d+", pattern) for pattern in exact)
    yield from exact


def _as_by_path(proposed: dict[str, str | None]) -> str:
    """Returns the source of a `by_path` with these values. The exceptions come first."""
    last_names = {path.rpartition("/")[2] for path, letters in proposed.items() if letters}
    frequency = collections.Counter(proposed.values())
    frequency[None] = 0
    undecided, lines = dict(proposed), []
    for path in sorted(proposed, key=lambda path: frequency[proposed[path]]):
        letters = proposed[path]
        if path not in undecided or not (letters or path.rpartition("/")[2] in last_names):
            continue
        for pattern in _patterns_for(path):
            matched = list(filter(re.compile(pattern).search, undecided))
            if all(undecided[other] == letters for other in matched):
                break
        undecided = {k: x for k, x in undecided.items() if k not in set(matched)}
        lines.append(f"        {pattern!r}: {letters!r},\n")
    return f"    axes=minopt.by_path({{\n{''.join(lines)}    }}, default=None)"


def refuse_doubt(
    rule: str,
    params: kit.Params,
    paths: list[str],
    doubt: Callable[[Leaf], str | None],
    can_be_matrix: Callable[[tuple[int, ...], str], bool] = lambda shape, letters: True,
) -> None:
    """Raises an error with a proposal for `axes`, if `doubt` gives a reason for any leaf."""
    leaves = _leaves(params, paths)
    if not (doubtful := next(filter(doubt, leaves), None)):
        return
    proposed = _proposed_letters(leaves)
    for leaf in leaves:
        if (letters := proposed[leaf.path]) and not can_be_matrix(leaf.shape, letters):
            proposed[leaf.path] = None
    raise ValueError(
        f"{rule} must be told which leaves are matrices, since {doubtful.path or 'the parameter'}, "
        f"of shape {doubtful.shape}, {doubt(doubtful)}. Check this proposal, and pass it:\n\n"
        f"{_as_by_path(proposed)}\n\n"
        "Each letter is an axis: i for inputs, o for outputs, b for separate matrices. None gives "
        "a leaf AdamW, which is usual for embeddings, biases, scales and the output layer. To go "
        'on with a run that had no axes, pass axes="*"'
    )
