"""Turns a template's placeholders into the values that a maker gets, and calls the maker.

This runs while an update is traced, so the values may be tracers. A caller goes through four steps:

    arguments = MakerArguments(template, context)  # Resolves what is the same for all leaves.
    leaf_values = arguments.for_buffer(key)  # Resolves what differs between leaves.
    values = arguments.combined_with(leaf_values)  # Combines the two.
    init, update, get_params = arguments.call_maker(values)

A new type of placeholder from `template.py` needs a branch in `MakerArguments.__init__`. If its
value differs between leaves, and it is no `LeafOption`, it also needs one in `for_leaf` or
`for_buffer`, in `combined_with`, and in `TreeView.call_maker`.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.kinds import LeafOption, bools_as_floats, check_entry
from .._arguments.recipe import Recipe, Wrapped
from .._arguments.template import HyperparamPlaceholder, InputPlaceholder, SeedPlaceholder
from .._numerics.arrays import compute_dtype, is_traced, real_dtype
from .._numerics.checks import as_triple, check_number, step_as_int32
from .._numerics.paths import broadcast_prefix, is_function, is_variable, unboxed
from .._numerics.types import Array
from .._state import flat
from .context import StageContext


class MakerArguments:
    """The arguments of one rule or wrapper at this step, other than the triples that it wraps."""

    def __init__(self, template: Recipe, context: StageContext) -> None:
        self.template, self._context, self.kind = template, context, template.maker.kind
        # What is the same for all leaves. For a hyperparameter, that is the product of all its
        # factors other than the `per_leaf` ones.
        self.common: dict[str, Any] = {}
        # For each argument that differs between leaves, lists with an entry for each leaf. A
        # hyperparameter has a list for each `per_leaf` factor, and an option has just one.
        self._per_leaf: dict[str, list[list[Any]]] = {}
        self._seed_names: list[str] = []
        for name, value in template.arguments.items():
            kind = self.kind(name)
            if isinstance(value, HyperparamPlaceholder):
                factors = [context.adjustables[label] for label in value.adjustables]
                factors += [context.given.get(label, math.nan) for label in value.givens]
                self.common[name] = math.prod(factors, start=self._fill_inputs(value.common))
                if value.trees and context.layout.leaves:
                    self._per_leaf[name] = [self._entry_per_leaf(name, x) for x in value.trees]
            elif isinstance(value, SeedPlaceholder):
                self.common[name] = self._prng_key(value)
                self._seed_names.append(name)
            elif isinstance(kind, LeafOption) and value is not None:
                self._per_leaf[name] = [context.per_leaf(value)]
            elif not isinstance(kind, Wrapped):
                self.common[name] = value if template.maker.bare else self._fill_inputs(value)

    def _fill_inputs(self, tree: Any) -> Any:
        """Returns a pytree with each `InputPlaceholder` replaced by its input at this step."""
        return jax.tree.map(
            lambda x: self._context.inputs[x.index] if type(x) is InputPlaceholder else x, tree
        )

    def _entry_per_leaf(self, name: str, tree: Any) -> list[Any]:
        """Returns a number or an array for each leaf, from what the user passed to `per_leaf`."""
        params = unboxed(self._context.abstract_params(), is_variable)
        prefix = tree(params) if is_function(tree) else self._fill_inputs(tree)
        return list(map(bools_as_floats, broadcast_prefix(name, prefix, params)))

    def _prng_key(self, placeholder: SeedPlaceholder) -> Array:
        """Returns this step's PRNG key for a seed argument, before a leaf's number is folded in.

        The key differs between the seeds of one optimizer, and between `init` and `update`. It
        depends on the step, which tells apart the updates of two states, and on a count, which
        tells apart those of one state.
        """
        context, is_update = self._context, self._context.gradients is not None
        calls = 0 if context.call_count is None else context.call_count
        step = calls if context.step is None else step_as_int32(context.step)
        count = step if context.update_count is None else context.update_count
        # A reset repeats the rule's count, so that serves only as long as the step is a count too.
        # Otherwise a negative number takes its place, which no such count can equal.
        times = step, jnp.where(step == calls, count, ~calls)
        # Unlike the default, which a user may change, this generator is the same under `vmap`.
        key = jax.random.key(self._fill_inputs(placeholder.seed), impl="threefry2x32")
        for number in (2 * placeholder.ordinal + is_update, *times):
            key = jax.random.fold_in(key, jnp.asarray(number).astype(jnp.uint32))
        return key

    def _shard_offset(self, keys: list[str]) -> Any:
        """Returns a number that differs between the shards of these buffers, to fold into a key.

        It is 0 outside `shard_map`. Only an axis along which all the buffers are sharded counts,
        since replicas must draw the same random numbers. The offsets are spaced evenly over the
        range of a uint32, so that a leaf's index can be added to them.
        """
        axes_by_buffer = [self._context.shard_axes.get(key, frozenset()) for key in keys]
        axes = frozenset.intersection(*axes_by_buffer) if axes_by_buffer else frozenset()
        if not axes:
            return 0
        axis_names = tuple(sorted(axes, key=str))
        spacing = np.uint32((2**32 - 1) // jax.lax.axis_size(axis_names))
        return jax.lax.axis_index(axis_names).astype(jnp.uint32) * spacing

    def for_tree(self, keys: list[str]) -> dict[str, Any]:
        """Returns each seed's offset for this shard, for a maker that gets all these buffers.

        The result is empty unless the buffers are sharded inside a `shard_map`.
        """
        offsets = {name: self._shard_offset(keys) for name in self._seed_names}
        return {name: offset for name, offset in offsets.items() if is_traced(offset)}

    def for_leaf(self, n: int) -> dict[str, Any]:
        """Returns the `n`th leaf's checked value of each argument that differs between leaves.

        For a hyperparameter, that is only the product of its `per_leaf` factors.
        """
        leaf_values = {}
        for name, entry_lists in self._per_leaf.items():
            kind = self.kind(name)
            shape, path = self._context.shape_of(n), self._context.layout.paths[n]
            label = f"{name} of {self._context.layout.names[n]}"
            if isinstance(kind, LeafOption):
                entry = entry_lists[0][n]
                leaf_values[name] = kind.entry(label, entry, shape) if kind.entry else entry
                continue
            factors = [entries[n] for entries in entry_lists]
            for factor in factors:
                check_entry(check_number, label, factor)
                _check_broadcasts_to_leaf(label, np.shape(factor), shape, kind)
            value = functools.reduce(operator.mul, factors)
            placeholder = self.template.arguments[name]
            has_names = placeholder.adjustables or placeholder.givens
            has_other_factors = has_names or type(placeholder.common) is not float
            if not has_other_factors:  # The kind's range holds only for the whole product.
                check_entry(kind.check, label, value)
            # If the rule sees only some rows of the leaf, it needs the same rows of this array.
            selection, value_shape = self._context.rows.get(path), np.shape(value)
            if selection and len(value_shape) == len(shape) and value_shape[0] > 1:
                value = jnp.take(value, selection.ids, 0, mode="clip")
            leaf_values[name] = value
        return leaf_values

    def for_buffer(self, key: str) -> dict[str, Any]:
        """Returns one buffer's value of each argument that differs between leaves.

        Where the leaves of a shared buffer differ, the value is an array with an entry for each
        element of the buffer. For a seed, it is the number to fold into the common key.
        """
        layout = self._context.layout
        buffer_values = {
            name: np.uint32(layout.leaf_indices[key][0]) + self._shard_offset([key])
            for name in self._seed_names
        }
        if not self._per_leaf:
            return buffer_values
        values_by_leaf = [self.for_leaf(n) for n in layout.leaf_indices[key]]
        for name in self._per_leaf:
            entries, shapes = [values[name] for values in values_by_leaf], layout.shapes(key)
            are_python_scalars = all(isinstance(entry, int | float | str) for entry in entries)
            # The leaves of a buffer have equal options, since `divided_layout` saw to that.
            is_option = isinstance(kind := self.kind(name), LeafOption) and not kind.is_mask
            is_python_option = is_option and not hasattr(entries[0], "dtype")
            are_equal = is_python_option or (are_python_scalars and len(set(entries)) == 1)
            if len(entries) == 1 or are_equal:
                buffer_values[name] = entries[0]
            elif are_python_scalars:
                buffer_values[name] = np.repeat(entries, list(map(math.prod, shapes)))
            else:
                dtype = real_dtype(compute_dtype(layout.first_leaf(key).dtype))
                arrays = [jnp.asarray(entry, dtype) for entry in entries]
                buffer_values[name] = flat.join(list(map(jnp.broadcast_to, arrays, shapes)), shapes)
        return buffer_values

    def for_probe(self, key: str | None = None) -> dict[str, Any]:
        """Returns per-leaf arguments that fit any shape, for a call that only inspects the rule.

        A mask is True. Another option is that of the buffer `key`, or None if there is no buffer.
        """
        option_kinds = {
            name: kind for name in self._per_leaf if isinstance(kind := self.kind(name), LeafOption)
        }
        leaf_values = {}
        if option_kinds and key:
            leaf_values = self.for_leaf(self._context.layout.leaf_indices[key][0])
        return {name: kind.is_mask or leaf_values.get(name) for name, kind in option_kinds.items()}

    def combined_with(self, leaf_values: dict[str, Any], gradient: Any = None) -> dict[str, Any]:
        """Returns all the maker's arguments, by combining `common` with `leaf_values`.

        The factors of a hyperparameter are multiplied, and a seed's number is folded into its key.

        Args:
            leaf_values: what one of the `for_...` methods returned.
            gradient: if given, hyperparameters that are not static are cast to its precision.
        """
        values = self.common | leaf_values
        for name, value in self.template.arguments.items():
            if isinstance(value, HyperparamPlaceholder):
                factors = [self.common[name]]
                if name in leaf_values:
                    factors.append(leaf_values[name])
                if gradient is not None:
                    factors = [jnp.asarray(x, real_dtype(gradient.dtype)) for x in factors]
                values[name] = functools.reduce(operator.mul, factors)
                if getattr(self.kind(name), "apart", False):
                    values[name] = factors[0], factors[1] if name in leaf_values else 1.0
            elif isinstance(value, SeedPlaceholder) and name in leaf_values:
                values[name] = jax.random.fold_in(self.common[name], leaf_values[name])
            elif getattr(self.kind(name), "apart", False) and value is not None:
                values[name] = value, 1.0
        return values

    def call_maker(self, values: dict[str, Any]) -> Any:
        """Calls the author's maker with what `combined_with` gave, and returns its functions.

        Every call of a rule's or a wrapper's maker goes through here. So a maker sees only
        arguments that were checked and prepared, and that are resolved for the leaves at hand.
        """
        maker = self.template.maker
        if maker.bare:
            return self.template.bare_functions
        functions = self.template.call(**values)
        if self.template.inner:  # A wrapper's maker returns two functions, not three.
            return functions
        return as_triple(f"what {maker.name} returns", functions)


def _check_broadcasts_to_leaf(label: str, shape: Any, leaf_shape: Any, kind: Any) -> None:
    """Refuses a `per_leaf` array that does not fit its leaf, or whose kind allows only numbers."""
    if shape and kind.varies_by != "element":
        raise ValueError(f"{label} must be one number for the leaf, got shape {shape}")
    trailing_sizes = zip(shape[::-1], leaf_shape[::-1], strict=False)
    if len(shape) > len(leaf_shape) or any(size not in (1, full) for size, full in trailing_sizes):
        raise ValueError(f"{label} has shape {shape}, which does not broadcast to {leaf_shape}")
