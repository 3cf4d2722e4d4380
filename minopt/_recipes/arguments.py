"""Turns a template's placeholders into the numbers and arrays that a maker gets."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import compute_dtype, is_traced, real_dtype
from .._base.checks import as_triple, check_number, require_step
from .._base.paths import broadcast_prefix, is_function, python_values_per_leaf
from .._base.types import Array, Step
from .._state import flat
from .kinds import Hyperparam, LeafOption, as_numbers, check_entry
from .recipe import Recipe, Wrapped
from .stage import StageContext
from .template import HyperparamPlaceholder, InputPlaceholder, SeedPlaceholder


class MakerArguments:
    """One rule's or wrapper's arguments at this step."""

    def __init__(self, template: Recipe, context: StageContext) -> None:
        self.common: dict[str, Any] = {}  # What all leaves have alike.
        self._trees: dict[str, list[list[Any]]] = {}  # The rest: entries, for each factor.
        self._seeds: list[str] = []
        self.template, self._context = template, context
        for name, value in template.arguments.items():
            kind = self.kind(name)
            if isinstance(value, HyperparamPlaceholder):
                held = [context.adjustable[label] for label in value.adjustables]
                held += [context.given.get(label, math.nan) for label in value.givens]
                self.common[name] = math.prod(held, start=self._fill(value.common))
                if value.trees and context.layout.leaves:
                    self._trees[name] = [self._spread(name, tree) for tree in value.trees]
            elif isinstance(value, SeedPlaceholder):
                self.common[name] = self._key(value)
                self._seeds.append(name)
            elif isinstance(kind, LeafOption) and value is not None:
                self._trees[name] = [python_values_per_leaf(name, value, context.abstract_params())]
            elif not isinstance(kind, Wrapped):
                self.common[name] = value if template.maker.bare else self._fill(value)

    def kind(self, name: str) -> Any:
        """The declared kind, if there is one."""
        return self.template.maker.kinds.get(name)

    def _fill(self, tree: Any) -> Any:
        return jax.tree.map(
            lambda x: self._context.inputs[x.index] if type(x) is InputPlaceholder else x, tree
        )

    def _spread(self, name: str, tree: Any) -> list[Any]:
        params = self._context.abstract_params()
        entries = broadcast_prefix(
            name, tree(params) if is_function(tree) else self._fill(tree), params
        )
        return list(map(as_numbers, entries))

    def _key(self, seeded: SeedPlaceholder) -> Array:
        """The step goes on after a reset, and the age tells apart two updates at one step."""
        context, updating = self._context, self._context.gradients is not None
        if updating:
            require_step(context.step)
        times = [0 if time is None else time for time in (context.step, context.age)]
        # Unlike the default, which a user may change, this generator is the same under `vmap`.
        key = jax.random.key(self._fill(seeded.seed), impl="threefry2x32")
        for number in (2 * seeded.place + updating, *times):
            key = jax.random.fold_in(key, jnp.asarray(number).astype(jnp.uint32))
        return key

    def _shard_offset(self, name: str, keys: list[str]) -> Any:
        """Returns a number that differs between the shards of these buffers, to fold into a key.

        It is 0 outside `shard_map`. Only an axis along which all the buffers are sharded counts,
        since replicas must draw alike. The offsets lie evenly apart, to leave room for a leaf's
        own number.
        """
        sharded = [self._context.shard_axes.get(key, frozenset()) for key in keys]
        axes = frozenset.intersection(*sharded) if sharded else frozenset()
        axes -= set(self.template.arguments[name].replica_axes)
        if not axes:
            return 0
        names = tuple(sorted(axes, key=str))
        spacing = np.uint32((2**32 - 1) // jax.lax.axis_size(names))
        return jax.lax.axis_index(names).astype(jnp.uint32) * spacing

    def for_tree(self, keys: list[str]) -> dict[str, Any]:
        """Returns the shard's part of each seed, for a maker that gets all these buffers."""
        offsets = {name: self._shard_offset(name, keys) for name in self._seeds}
        return {name: offset for name, offset in offsets.items() if is_traced(offset)}

    def for_leaf(self, n: int) -> dict[str, Any]:
        """One leaf's part of each argument that differs between leaves."""
        layout, found = self._context.layout, {}
        for name, trees in self._trees.items():
            kind, shape = (
                self.kind(name) or Hyperparam(varies_by="element"),
                self._context.shape_of(n),
            )
            label = f"{name} of {layout.paths[n]}"
            if isinstance(kind, LeafOption):
                found[name] = kind.entry(label, trees[0][n], shape)
                continue
            for entries in trees:
                check_entry(check_number, label, entries[n])
                _check_shape(label, np.shape(entries[n]), shape, kind)
            found[name] = functools.reduce(operator.mul, (entries[n] for entries in trees))
            live = self.template.arguments[name]
            if type(live.common) is float and not (live.adjustables or live.givens):  # It is all.
                check_entry(kind.check, label, found[name])
            selection, own = self._context.rows.get(layout.paths[n]), np.shape(found[name])
            if selection and len(own) == len(shape) and own[0] > 1:
                found[name] = jnp.take(found[name], selection.ids, 0, mode="clip")
        return found

    def for_buffer(self, key: str) -> dict[str, Any]:
        """The same for a buffer: one value if its leaves agree, else one for each element."""
        layout = self._context.layout
        found = {
            name: np.uint32(layout.leaf_indices[key][0]) + self._shard_offset(name, [key])
            for name in self._seeds
        }
        if not self._trees:
            return found
        leaves = [self.for_leaf(n) for n in layout.leaf_indices[key]]
        for name in self._trees:
            entries, shapes = [leaf[name] for leaf in leaves], layout.shapes(key)
            plain = all(isinstance(entry, int | float | str) for entry in entries)
            # The leaves of a buffer have equal options, since `divided_layout` saw to that.
            is_option = isinstance(kind := self.kind(name), LeafOption) and not kind.is_mask
            is_option = is_option and not hasattr(entries[0], "dtype")
            if len(entries) == 1 or is_option or (plain and len(set(entries)) == 1):
                found[name] = entries[0]
            elif plain:
                found[name] = np.repeat(entries, list(map(math.prod, shapes)))
            else:
                dtype = real_dtype(compute_dtype(layout.leaf(key).dtype))
                arrays = [jnp.asarray(entry, dtype) for entry in entries]
                found[name] = flat.join(list(map(jnp.broadcast_to, arrays, shapes)), shapes)
        return found

    def for_probe(self, key: str | None = None) -> dict[str, Any]:
        """Returns per-leaf arguments that fit any shape, for a call that only inspects the rule.

        A mask is True. Another option is that of the buffer `key`, or None if there is no buffer.
        """
        kinds = {n: kind for n in self._trees if isinstance(kind := self.kind(n), LeafOption)}
        own = self.for_leaf(self._context.layout.leaf_indices[key][0]) if kinds and key else {}
        return {name: kind.is_mask or own.get(name) for name, kind in kinds.items()}

    def call_maker(self, values: dict[str, Any]) -> Any:
        """Calls the author's maker with `values`, which `merged` gave, and returns its functions.

        Every call of a rule's or a wrapper's maker goes through here. So a maker sees only
        arguments that were checked and prepared, and that are resolved for the leaves at hand.
        """
        maker = self.template.maker
        if maker.bare:
            return self.template.bare_functions
        functions = self.template.call(**values)
        if self.template.inner:
            return functions
        return as_triple(f"what {maker.name} returns", functions)

    def combined_with(
        self, own: dict[str, Any], like: Any = None, i: Step = None
    ) -> dict[str, Any]:
        """All the arguments, with `own` for one leaf or buffer, in the precision of `like`."""
        merged = self.common | own
        for name, value in self.template.arguments.items():
            if isinstance(value, HyperparamPlaceholder):
                factors = [self.common[name], *([own[name]] if name in own else [])]
                if like is not None:
                    factors = [jnp.asarray(x, real_dtype(like.dtype)) for x in factors]
                merged[name] = functools.reduce(operator.mul, factors)
                if value.schedule is not None:
                    merged[name] = functools.partial(_read, value.schedule, i, merged[name])
                elif getattr(self.kind(name), "apart", False):
                    merged[name] = (*factors, 1.0)[:2]
            elif isinstance(value, SeedPlaceholder) and name in own:
                merged[name] = jax.random.fold_in(self.common[name], own[name])
            elif getattr(self.kind(name), "apart", False) and value is not None:
                merged[name] = value, 1.0
        return merged


def _read(schedule: Any, i: Step, value: Any, j: Step) -> Any:
    """The schedule that a rule gets if it declares nothing. `value` is that of step `i`."""
    if j is i:
        return value
    if is_traced(j):
        raise TypeError(
            "a compiled rule must call its schedule with the very i that its update was "
            "given; shift the schedule itself, or use a bare @optimizer"
        )
    return schedule(j)


def _check_shape(label: str, shape: Any, leaf: Any, kind: Hyperparam) -> None:
    if shape and kind.varies_by != "element":
        raise ValueError(f"{label} must be one number for the leaf, got shape {shape}")
    pairs = zip(shape[::-1], leaf[::-1], strict=False)
    if len(shape) > len(leaf) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{label} has shape {shape}, which does not broadcast to {leaf}")
