"""One leaf seen as a stack of matrices, for `per_matrix`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.template import HyperparamPlaceholder, SeedPlaceholder
from .._matrices.axes import from_matrices, matrices_shape, to_matrices
from .._numerics.arrays import compute_dtype, known_sharding, with_sharding
from .._numerics.types import Array, Slots
from .._stages.context import StageContext
from .._stages.maker_arguments import MakerArguments


class StackedLeaf:
    """Converts a leaf's arrays between the form in which they are stored and a stack of matrices.

    A slot that has a matrix's shape is stored in the leaf's own shape, so that it shards and
    checkpoints as the weights do. Any other slot is stored with the stack's axes first.
    """

    # The shapes and dtypes of the rule's state for one matrix. `MatrixRule` fills this in.
    matrix_state: Slots

    def __init__(
        self, context: StageContext, arguments: MakerArguments, key: str, letters: str
    ) -> None:
        leaf, stack_axes = context.layout.first_leaf(key), letters.count("b")
        shape = matrices_shape(leaf.shape, letters)
        self.letters, self.shape = letters, leaf.shape
        self.stack_shape, self.matrix_shape = shape[:stack_axes], shape[stack_axes:]
        self.abstract_stack = jax.ShapeDtypeStruct(shape, compute_dtype(leaf.dtype))
        # The arguments that differ between leaves. Those that are arrays begin with the stack.
        self.arguments = arguments.for_buffer(key)
        for name, value in self.arguments.items():
            placeholder = arguments.template.arguments[name]
            if isinstance(placeholder, SeedPlaceholder):
                # Each matrix gets a number of its own to fold into the key, as each leaf has.
                indices = np.arange(math.prod(self.stack_shape), dtype=np.uint32)
                offsets = indices.reshape(self.stack_shape) * np.uint32(len(context.layout.leaves))
                self.arguments[name] = value + offsets
            elif isinstance(placeholder, HyperparamPlaceholder):
                self.arguments[name] = x = jnp.asarray(value)
                if x.ndim:
                    self.arguments[name] = self.to_stack(jnp.broadcast_to(x, self.shape))

    def to_stack(self, x: Array) -> Array:
        """Returns an array of the leaf's shape as a stack of matrices."""
        return to_matrices(x, self.letters)

    def from_stack(self, x: Array) -> Array:
        """Returns a stack of matrices in the leaf's shape."""
        return from_matrices(x, self.letters, self.shape)

    def _map_state(
        self, state: Slots, on_matrices: Callable[..., Any], on_others: Any = lambda x: x
    ) -> Any:
        """Maps one function over the slots that have a matrix's shape, and one over the rest."""

        def apply(of_one_matrix: Any, x: Any) -> Any:
            return on_matrices(x) if of_one_matrix.shape == self.matrix_shape else on_others(x)

        return jax.tree.map(apply, self.matrix_state, state)

    def state_to_stack(self, state: Slots) -> Slots:
        """Returns the leaf's stored state with the stack's axes first in each array."""
        shapes = self._map_state(
            self.matrix_state, lambda x: self.shape, lambda x: self.stack_shape + x.shape
        )
        if jax.tree.map(jnp.shape, state) != shapes:
            raise TypeError("per_matrix was given a state made with other axes")
        return self._map_state(state, self.to_stack)

    def state_from_stack(self, state: Slots) -> Slots:
        """Returns the states of a stack of matrices in the form in which they are stored."""
        return self._map_state(state, self.from_stack)

    def state_specs(self, weights_spec: Any) -> Slots:
        """Returns a spec for each stored array: that of the weights for their shape, else `P()`."""
        return self._map_state(self.matrix_state, lambda x: weights_spec, lambda x: jax.P())

    def shard_state_like(self, weights: Array, state: Slots) -> Slots:
        """Returns the stored state, with each slot that has a matrix's shape sharded as `weights`.

        It is unchanged if their sharding is not known, as under `jit` on an automatic mesh.
        """
        return self._map_state(state, lambda x: with_sharding(x, known_sharding(weights)))

    def vmap_over_stack(self, function: Callable[[Any, Any], Any], stacked: Any) -> Any:
        """Returns `function(arguments, one)` for each matrix's part of the pytree `stacked`.

        This is for work that is too small to be worth spreading over a mesh.
        """

        def on_matrix(array_arguments: dict[str, Any], of_one_matrix: Any) -> Any:
            return function(self.arguments | array_arguments, of_one_matrix)

        arrays = {name: x for name, x in self.arguments.items() if getattr(x, "ndim", 0)}
        on_stack = functools.reduce(lambda f, _: jax.vmap(f), self.stack_shape, on_matrix)
        return on_stack(arrays, stacked)
