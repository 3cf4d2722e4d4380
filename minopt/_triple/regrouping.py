"""Takes a shared buffer apart where its leaves have different per-leaf options.

A maker must get an option, such as a rank or a string, as one Python value. So leaves whose options
differ cannot be updated together. They still share a buffer in the state, because checkpoints that
Orbax wrote depend on that. Instead, each call regroups the state into a divided layout, works on
that, and regroups the result back.
"""

from typing import Any

import jax

from .._arguments.kinds import StaticValues
from .._arguments.recipe import Recipe
from .._stages.context import StageContext, leaf_options
from .._state.layout import Layout
from .._state.node import map_slots
from .._state.state import OptimizerState, layout_and_root, make_state


def _option_of_leaf(name: str, kind: Any, entry: Any, shape: tuple[int, ...]) -> Any:
    """Returns what the maker would get for one leaf, to be compared with other leaves' options.

    All arrays give the same result, since different arrays can be joined for a shared buffer.
    """
    try:
        option = kind.entry(name, entry, shape)
    except Exception:  # The leaf may be another group's. If not, its rule raises this again.
        return None
    return jax.Array if hasattr(option, "dtype") else option


def divided_layout(template: Recipe, context: StageContext) -> Layout:
    """Returns the context's layout, divided so that each buffer's leaves have equal options."""
    layout = context.layout
    options = [x for x in leaf_options(template) if x[1].entry and not x[1].is_mask]
    if not options or all(leaf.group is None for leaf in layout.leaves):
        return layout
    leaves = list(layout.leaves)
    for name, kind, value in options:
        for n, entry in enumerate(context.per_leaf(value)):
            if (leaf := leaves[n]).group is not None:
                option = StaticValues({name: _option_of_leaf(name, kind, entry, leaf.shape)})
                leaves[n] = leaf._replace(group=(leaf.group, option))
    return Layout(layout.tree_def, leaves)


def regrouped(state: OptimizerState, new_layout: Layout) -> OptimizerState:
    """Returns the same state with its leaves in the buffers of another layout."""
    layout, root = layout_and_root(state)
    if new_layout == layout:
        return state
    return make_state(new_layout, map_slots(lambda slot: new_layout.join(layout.split(slot)), root))
