"""Meta-optimization: differentiate a whole training run with respect to its optimizer.

A problem is `problem_fun(key) -> (initial_params, loss_fun)`, with `loss_fun(params, step)`.
A loss curve holds the loss before each update. Any triple will do, minopt's or not.
"""

from . import losses, tasks
from ._objective import build_metaobj, evaluate
from ._outer import clip, outer_loop
from ._unroll import unroll_for, unroll_scan

__all__ = [
    "build_metaobj",
    "clip",
    "evaluate",
    "losses",
    "outer_loop",
    "tasks",
    "unroll_for",
    "unroll_scan",
]
