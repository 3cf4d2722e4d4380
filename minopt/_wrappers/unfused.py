"""Opting out of shared buffers."""

import jax

from .._core.stage import Stage
from .._core.triple import Optimizer, stage_of, wrapper


@wrapper(has_node=False)
def unfused(opt: Optimizer) -> Stage:
    """The same optimizer, whose `opt_init` gives each leaf buffers of its own."""
    return stage_of(opt)._replace(tags=lambda params: [None] * len(jax.tree.leaves(params)))
