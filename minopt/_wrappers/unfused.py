"""Opting out of shared buffers."""

from .._lift.makers import OneTriple, stage_maker
from .._recipes.stage import Stage, same_tag_for_all


@stage_maker(has_node=False)
def unfused(opt: OneTriple) -> Stage:
    """The optimizer `opt`, with an `opt_init` that gives each leaf buffers of its own.

    >>> state = minopt.unfused(minopt.sgd(0.1)).init_fn([1.0, 2.0])
    >>> len(jax.tree.leaves(state))
    2
    """
    return opt.built._replace(sharing_tags=same_tag_for_all(None))
