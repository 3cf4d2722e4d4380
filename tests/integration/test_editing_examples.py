"""The examples that edit a run as it goes, at small sizes."""

import gaussians
import jax
import numpy as np
import pytest
from catalog import assert_same_bits, set_mesh
from clients import client, require
from common import digits
from jax.sharding import AxisType

import minopt

optax, nnx = client("optax"), client("flax.nnx")


def test_the_gaussians_moments_are_those_of_optax_with_the_surgery_done_by_hand():
    positions, colors = gaussians.photograph(shrink=40)
    params, opt = gaussians.init(20, positions), gaussians.make_optimizer(steps=8)
    state, step = opt.init_fn(params), minopt.make_step(opt, gaussians.loss)
    tx, schedule = optax.scale_by_adam(b2=0.99), optax.cosine_decay_schedule(1.0, 8)
    adam = tx.init(params)

    @jax.jit
    def optax_step(i, params, adam):
        updates, adam = tx.update(jax.grad(gaussians.loss)(params, positions, colors), adam)
        sizes = gaussians.STEP_SIZES
        return {k: x - schedule(i) * sizes[k] * updates[k] for k, x in params.items()}, adam

    @jax.jit
    def by_hand(params, adam):
        params, ids = gaussians.prune_and_clone(params, adam.nu["log_scale"].sum(1), 25)
        mu, nu = jax.tree.map(lambda x: x[ids], (adam.mu, adam.nu))
        return params, adam._replace(mu=mu, nu=nu), ids

    for i in range(8):
        if i == 4:
            state, (params, adam, ids) = gaussians.edit(opt, state, 25), by_hand(params, adam)
            assert len(ids) == 25 and len(np.unique(ids)) == 18  # Two pruned, and seven cloned.
        (_, state), (params, adam) = step(i, state, positions, colors), optax_step(i, params, adam)
        for name, want in {"params": params, "m": adam.mu, "v": adam.nu}.items():
            for key, got in minopt.get_slot(state, name).items():
                # The moments are tiny, so the tolerance is relative to each leaf's largest.
                tolerance = 1e-3 * np.abs(want[key]).max()
                np.testing.assert_allclose(got, want[key], rtol=0, atol=tolerance)


def test_the_gaussians_fit_the_photograph_and_are_drawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    positions, colors = gaussians.photograph(shrink=40)
    params, losses = gaussians.fit(positions, colors, counts=(20, 25), round_steps=40)
    assert len(params["color"]) == 25 and losses[-1] < losses[39] < losses[0] / 4
    gaussians.draw(colors, jax.jit(gaussians.render)(params, positions), losses, (20, 25))
    assert (tmp_path / "out" / "gaussians.png").exists()


@pytest.mark.sampled(0)
def test_flax_unfreezes_with_its_moments_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    for name in ("flax.nnx", "optax", "orbax.checkpoint"):
        require(name)
    import flax_fine_tune as example

    def checked_switch(old_opt, new_opt, model, optimizer, switch=example.switch):
        new = switch(old_opt, new_opt, model, optimizer)
        before, after = (nnx.to_pure_dict(nnx.state(x))["opt_state"] for x in (optimizer, new))
        assert after["step"] == 10 and np.any(before["slots"]["m"]["head"]["kernel"])
        for name in ("m", "v", "average"):
            assert_same_bits(after["slots"][name]["head"], before["slots"][name]["head"])
        fresh = after["slots"]["m"]["body"]["kernel"]
        assert not np.any(fresh) and fresh.addressable_data(0).shape == (4, 16)
        assert_same_bits(weights(model)["body"], start["body"])
        return new

    def weights(model):
        return nnx.to_pure_dict(nnx.state(model))

    monkeypatch.setattr(example, "switch", checked_switch)
    monkeypatch.chdir(tmp_path)
    (training, held_out), folder = digits(), tmp_path / "run"
    with set_mesh(jax.make_mesh((4,), ("devices",), axis_types=(AxisType.Auto,))):
        model = example.new_model(16)
        start = weights(model)
        optimizer, scores = example.fine_tune(model, training, held_out, 20, folder)
        resumed = example.everything(*example.resume(16, training, 20, folder))
        end = example.everything(model, optimizer)
        assert_same_bits(jax.tree.leaves(resumed), jax.tree.leaves(end))
        assert_same_bits(weights(model)["embed"], start["embed"])
        assert not np.array_equal(weights(model)["body"]["kernel"], start["body"]["kernel"])

    # While the loss falls, the average lags behind the live weights.
    assert scores[20]["live"][0] < scores[20]["averaged"][0] < scores[10]["averaged"][0]
    example.draw(scores, 20)
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("partition[late] > adamw", "body/kernel", "step 15", "Saved"))
