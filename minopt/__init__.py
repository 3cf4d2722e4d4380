"""Optimizers for people who write their own JAX training loop."""

import types as _types

from . import kit
from ._base.leaves import rows
from ._base.norms import clip_grads, l2_norm
from ._base.types import InitFn, Params, ParamsFn, Schedule, State, Step, UpdateFn, Updates
from ._hyperparams import adjustable, given, per_leaf, product
from ._lift.decorators import optimizer, wrapper
from ._lift.matrices import per_matrix
from ._lift.triple import Optimizer
from ._recipes.recipe import BUILT_IN as _BUILT_IN
from ._rules.adafactor import adafactor
from ._rules.adagrad import adagrad, sm3
from ._rules.adam import adam, adamax, adamw
from ._rules.adam_variants import ademamix, lamb, radam
from ._rules.lbfgs import lbfgs
from ._rules.lion import lion
from ._rules.muon import muon
from ._rules.prodigy import prodigy
from ._rules.rmsprop import rmsprop, rmsprop_momentum
from ._rules.schedule_free import schedule_free_adamw
from ._rules.sgd import momentum, nesterov, sgd
from ._rules.soap import soap
from ._schedules import (
    constant,
    cosine_decay,
    exponential_decay,
    inverse_time_decay,
    join_schedules,
    make_schedule,
    piecewise_constant,
    polynomial_decay,
    warmup,
)
from ._selection import by_path
from ._serialization.checkpoint import load, save
from ._serialization.config import from_config, get_config
from ._serialization.migrations import install_old_modules as _install_old_modules
from ._serialization.params import load_params
from ._serialization.state_dict import load_state_dict, state_dict
from ._serialization.trees import migrate
from ._state.state import JoinPoint, OptimizerState, pack_optimizer_state, unpack_optimizer_state
from ._tools.carry_over import carry_over
from ._tools.clocks import set_step
from ._tools.counters import counters, has_updated
from ._tools.hyperparams import adjust, hyperparams
from ._tools.minimize import minimize
from ._tools.sharding import state_shardings
from ._tools.slots import eval_params, get_slot, set_params, set_slot, slot_names
from ._tools.summary import summary
from ._tools.training import make_step
from ._wrappers.accumulate import accumulate
from ._wrappers.compact import compact
from ._wrappers.gradients import all_reduce, clipped
from ._wrappers.guarded import guarded
from ._wrappers.lookahead import lookahead
from ._wrappers.monitored import monitored
from ._wrappers.partition import frozen, partition
from ._wrappers.skip import skip_large_updates, skip_not_finite
from ._wrappers.smoothing import average_params, ema, trace
from ._wrappers.unfused import unfused
from ._wrappers.weights import decayed, projected

# isort: split
# These two are built on the names above.
from . import interop, meta

__version__ = "0.1.0"

__all__ = [
    "InitFn",
    "JoinPoint",
    "Optimizer",
    "OptimizerState",
    "Params",
    "ParamsFn",
    "Schedule",
    "State",
    "Step",
    "UpdateFn",
    "Updates",
    "accumulate",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "ademamix",
    "adjust",
    "adjustable",
    "all_reduce",
    "average_params",
    "by_path",
    "carry_over",
    "clip_grads",
    "clipped",
    "compact",
    "constant",
    "cosine_decay",
    "counters",
    "decayed",
    "ema",
    "eval_params",
    "exponential_decay",
    "from_config",
    "frozen",
    "get_config",
    "get_slot",
    "given",
    "guarded",
    "has_updated",
    "hyperparams",
    "interop",
    "inverse_time_decay",
    "join_schedules",
    "kit",
    "l2_norm",
    "lamb",
    "lbfgs",
    "lion",
    "load",
    "load_params",
    "load_state_dict",
    "lookahead",
    "make_schedule",
    "make_step",
    "meta",
    "migrate",
    "minimize",
    "momentum",
    "monitored",
    "muon",
    "nesterov",
    "optimizer",
    "pack_optimizer_state",
    "partition",
    "per_leaf",
    "per_matrix",
    "piecewise_constant",
    "polynomial_decay",
    "prodigy",
    "product",
    "projected",
    "radam",
    "rmsprop",
    "rmsprop_momentum",
    "rows",
    "save",
    "schedule_free_adamw",
    "set_params",
    "set_slot",
    "set_step",
    "sgd",
    "skip_large_updates",
    "skip_not_finite",
    "slot_names",
    "sm3",
    "soap",
    "state_dict",
    "state_shardings",
    "summary",
    "trace",
    "unfused",
    "unpack_optimizer_state",
    "warmup",
    "wrapper",
]

_public = {name: globals()[name] for name in __all__}
_BUILT_IN.update({name: value for name, value in _public.items() if hasattr(value, "_maker")})
_BUILT_IN.update(skip_not_finite=skip_not_finite, skip_large_updates=skip_large_updates)
_install_old_modules(_public)

# New pickles name a function's public module, so that its definition is free to move.
for _namespace in (vars(kit.ops), vars(kit), vars(meta), vars(interop), globals()):
    for _value in map(_namespace.get, _namespace["__all__"]):
        if hasattr(_value, "__wrapped__") or type(_value) is _types.FunctionType:
            _value.__module__ = _namespace["__name__"]
