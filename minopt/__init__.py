"""Optimizers for people who write their own JAX training loop."""

import types as _types
import typing as _typing

from . import kit
from ._arguments.by_path import by_path
from ._arguments.hyperparams import adjustable, given, per_leaf, product
from ._arguments.recipe import BUILT_IN as _BUILT_IN
from ._arguments.schedules import (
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
from ._carry_over.carry_over import carry_over
from ._inspect.counters import counters, has_updated, set_step
from ._inspect.hyperparams import adjust, hyperparams
from ._inspect.sharding import state_shardings
from ._inspect.slots_and_params import eval_params, get_slot, set_params, set_slot, slot_names
from ._inspect.summary import summary
from ._lbfgs.lbfgs import lbfgs
from ._lbfgs.minimize import minimize
from ._numerics.leaves import rows
from ._numerics.norms import clip_grads, l2_norm
from ._numerics.types import InitFn, Params, ParamsFn, Schedule, State, Step, UpdateFn, Updates
from ._rules.adafactor import adafactor
from ._rules.adagrad import adagrad, rmsprop, rmsprop_momentum, sm3
from ._rules.adam import adam, adamax, adamw, ademamix, lamb, radam
from ._rules.lion import lion
from ._rules.muon import muon
from ._rules.prodigy import prodigy
from ._rules.schedule_free import schedule_free_adamw
from ._rules.sgd import momentum, nesterov, sgd
from ._rules.soap import soap
from ._stage_wrappers.compact import compact
from ._stage_wrappers.partition import frozen, partition
from ._stage_wrappers.per_matrix import per_matrix
from ._stage_wrappers.unfused import unfused
from ._state.state import JoinPoint, OptimizerState, pack_optimizer_state, unpack_optimizer_state
from ._storage.checkpoint import load, load_state_dict, save, state_dict
from ._storage.config import from_config, get_config
from ._storage.load_params import load_params
from ._storage.migrations import install_old_modules as _install_old_modules
from ._storage.migrations import restarted as _restarted
from ._storage.orbax_trees import migrate
from ._triple.decorators import optimizer, wrapper
from ._triple.make_step import make_step
from ._triple.triple import Optimizer
from ._wrappers.accumulate import accumulate
from ._wrappers.gradients import all_reduce, clipped
from ._wrappers.guarded import guarded, skip_large_updates, skip_not_finite
from ._wrappers.lookahead import lookahead
from ._wrappers.monitored import monitored
from ._wrappers.smoothing import average_params, ema, trace
from ._wrappers.weights import decayed, projected

# isort: split
# These two are built on the names above.
from . import interop, meta

__version__ = "0.3.0"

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
_install_old_modules(_public | {name: getattr(kit, name) for name in kit.__all__})

# New pickles name a function or a class by its public module, so that its definition may move.
for _namespace in (vars(kit.ops), vars(kit), vars(meta), vars(interop), globals()):
    for _value in map(_namespace.get, _namespace["__all__"]):
        if hasattr(_value, "__wrapped__") or type(_value) in (_types.FunctionType, type):
            _value.__module__ = _namespace["__name__"]

if not _typing.TYPE_CHECKING:  # A type checker would take it that any name exists.

    def __getattr__(name: str) -> _typing.Any:
        if name == _restarted.__name__:  # Pickles name it.
            return _restarted
        raise AttributeError(
            f"minopt has no {name!r}. If that is a name of optax or torch, docs/guide/optax.md has "
            "its counterpart, and minopt.interop.from_optax takes any optimizer of optax"
        )
