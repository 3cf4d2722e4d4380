"""Lifts the functions that an author writes to the three that a user calls.

`decorators.py` and `makers.py` turn an author's function into a maker. Calling that gives a triple,
and a gradient then goes this way, from `opt_update` to the arithmetic of a rule such as `adam`:

1. `Triple.update` in `triple.py` calls the schedules, and then the jitted update.
2. `update` in `boundary.py` has `gradients.py` check the gradient and join its leaves into buffers.
   It calls the outermost stage, through `rows.py` if the gradient names only some rows.
3. Each stage's `update` is wrapped by `with_name_and_roles` in `makers.py`, which first checks that
   the node is its own. For each wrapper, outermost first, `Wrapper.update` in `wrapper.py` then
   calls the author's `update`. That calls `Inner.update` in `inner.py`, which calls the next stage.
4. `ArrayRule.update` in `rule.py` calls the author's `adam` with this step's arguments, and runs
   the `update` that it returns on each buffer.

The other modules serve those. `trees.py` shows buffers to a wrapper as pytrees, `groups.py` and
`matrices.py` divide leaves among stages, `options.py` separates leaves whose options differ,
`explicit.py` handles explicit meshes, and `promises.py` checks that a rule is elementwise.
"""
