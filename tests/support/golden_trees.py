"""The runs behind each `trees.zip` in `golden`, which other libraries stored for a release.

A run is a pytree that Orbax or `flax.serialization` saves, with a way to train it and to read its
weights. `python tests/support/golden_trees.py FOLDER` writes such an archive.
"""

import json
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import golden_v2_additions
import golden_v3
import jax
import numpy as np
import pytest
from clients import client
from golden_cases import END, SAVED_AT
from golden_v2_additions import Late

import minopt
from minopt.interop import from_optax, to_optax

ocp, optax, nnx = map(client, ("orbax.checkpoint", "optax", "flax.nnx"))
serialization, train_state = client("flax.serialization"), client("flax.training.train_state")


class Run(NamedTuple):
    fresh: Callable
    update: Callable
    weights: Callable
    flax_takes_it: bool = False


def own_state(case):
    return Run(lambda: case.opt.init_fn(case.params()), case.opt.update_fn, case.opt.params_fn)


def at_step(opt_state, step):
    step = jax.numpy.int32(step)
    return opt_state | {"step": step} if type(opt_state) is dict else opt_state._replace(step=step)


def in_train_state(case, like_params):
    tx = optax.chain(optax.identity(), to_optax(case.opt, like_params=like_params))

    def fresh():
        state = train_state.TrainState.create(apply_fn=None, params=case.params(), tx=tx)
        first, second = state.opt_state
        return state.replace(opt_state=(first, at_step(second, case.first)))

    def update(i, grads, state):
        return state.apply_gradients(grads=grads)

    return Run(fresh, jax.jit(update), lambda state: state.params, like_params)


def in_nnx(case):
    """The state of an `nnx.Optimizer` and of its model, whose arrays are in Variables."""
    if not hasattr(nnx, "Dict"):
        pytest.skip("this Flax has no nnx.Dict")

    def model_of(tree):
        return nnx.Dict(w=nnx.Param(tree["w"]), rest=nnx.List(map(nnx.Param, tree["rest"])))

    model = model_of(case.params())
    optimizer = nnx.Optimizer(model, to_optax(case.opt), wrt=nnx.Param)
    graph, fresh = nnx.split((model, optimizer))

    def update(i, grads, state):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.state(model_of(grads)))
        return nnx.state((model, optimizer))

    return Run(lambda: fresh, jax.jit(update), lambda state: state[0])


FORMS = {
    "state": own_state,
    "to_optax": lambda case: in_train_state(case, like_params=False),
    "like_params": lambda case: in_train_state(case, like_params=True),
}
CASES = {"v2-additions": golden_v2_additions.counting_cases(), "v3": golden_v3.counting_cases()}
NAMES = {
    folder: [f"{form}-{name}" for form in FORMS for name in cases]
    for folder, cases in CASES.items()
}
NAMES["v2-additions"] += ["nnx-mid_window", "from_optax-adam"]
NAMES["v3"] += ["nnx-both_skip", "from_optax-adam", "from_optax-guarded", "from_optax-factored"]


def optax_rule(name):
    if name == "factored":
        return from_optax(optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9))
    adamw = from_optax(optax.adamw(optax.exponential_decay(0.1, 5, 0.5)))
    return minopt.guarded(adamw) if name == "guarded" else adamw


def run_of(name, folder="v2-additions"):
    """The case that gives a run its gradients, and the run."""
    form, _, case_name = name.partition("-")
    if form == "from_optax":
        case = Late(optax_rule(case_name))
        return case, own_state(case)
    case = CASES[folder][case_name]
    return case, (FORMS | {"nnx": in_nnx})[form](case)


def final_weights(case, run, state):
    """The weights at the end of a run that goes on from the saved step."""
    weights = run.weights(case.train(state, SAVED_AT, END, run.update))
    return [np.asarray(x, float).tolist() for x in jax.tree.leaves(weights)]


def write(release):
    with tempfile.TemporaryDirectory() as root, ocp.StandardCheckpointer() as checkpointer:
        for name in NAMES[release.name]:
            (case, run), folder = run_of(name, release.name), Path(root, name)
            state = case.train(run.fresh(), 0, SAVED_AT, run.update)
            checkpointer.save(folder / "orbax", state)
            checkpointer.wait_until_finished()
            (folder / "orbax" / "commit_success.txt").write_text("")  # It names the folder.
            if run.flax_takes_it:
                (folder / "msgpack").write_bytes(serialization.to_bytes(state))
            if not name.startswith("nnx"):
                stored = jax.device_get(getattr(state, "opt_state", state))
                (folder / "pickle").write_bytes(pickle.dumps(stored))
            if isinstance(state, minopt.OptimizerState):
                (folder / "state_dict").write_bytes(pickle.dumps(minopt.state_dict(state)))
                minopt.save(folder / "checkpoint.npz", state, SAVED_AT)
            (folder / "end.json").write_text(json.dumps(final_weights(case, run, state)))
        shutil.make_archive(str(release / "trees"), "zip", root)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
