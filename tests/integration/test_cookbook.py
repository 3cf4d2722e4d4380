"""Each recipe of docs/guide/cookbook.md, taken from the page, agrees with another version."""

import ast
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from catalog import ROOT, assert_close, assert_same_bits
from clients import client

import minopt

optax = client("optax")

PAGE = (ROOT / "docs" / "guide" / "cookbook.md").read_text()


def is_demonstration(statement):
    """Whether a statement only shows a recipe at work. test_docs.py runs those."""
    is_run = re.match(r"(_, )?state =|result =", ast.unparse(statement))
    return isinstance(statement, ast.Assert | ast.For) or bool(is_run)


def run_blocks(text, names, whole=False):
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        code = ast.parse(block)
        code.body = [line for line in code.body if whole or not is_demonstration(line)]
        exec(compile(code, "cookbook.md", "exec"), names)
    return names


@functools.cache
def opening():
    return run_blocks(PAGE.split("\n## ")[0], {"__name__": __name__})


def recipe(heading, whole=False):
    """All that a section defines. It runs after the page's opening alone, as a copy would."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return types.SimpleNamespace(**run_blocks(section, dict(opening()), whole))


def in_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def random_gradients(params, steps):
    rng = np.random.default_rng(0)
    return [{k: rng.normal(size=x.shape).astype("f") for k, x in params.items()} for _ in steps]


def after_minopt(opt, params, gradients):
    state = opt.init_fn(params)
    for i, grads in enumerate(gradients):
        state = opt.update_fn(i, grads, state)
    return opt.params_fn(state)


def after_optax(tx, params, gradients):
    state, update = tx.init(params), jax.jit(tx.update)
    for grads in gradients:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params


def test_qk_clip_caps_the_large_head_and_leaves_the_other():
    page = recipe("QK-Clip")
    sizes = jnp.array([[3.0], [0.1]])
    start = {"query": page.query * sizes, "key": page.key * sizes}

    def largest_logits(weights):
        x, w = in_float64((page.inputs, weights))
        return np.array([(x @ w["query"][:, h] @ (x @ w["key"][:, h]).T).max() / 2 for h in (0, 1)])

    largest = largest_logits(start)
    assert largest[0] > 100 > largest[1]
    capped = page.qk_clip(start, jnp.asarray(largest), 100.0)
    np.testing.assert_allclose(largest_logits(capped), [100, largest[1]], 1e-5)

    grads, _ = jax.jit(jax.grad(page.attention_loss, has_aux=True))(start, page.inputs)
    plain = page.muon.update_fn(0, grads, page.muon.init_fn(start))
    factors = np.sqrt(np.minimum(1, 100 / largest))[:, None]
    want = {name: x * factors for name, x in in_float64(page.muon.params_fn(plain)).items()}
    state = page.qk_clip_step(0, page.muon.init_fn(start), page.inputs)
    assert_close(page.muon.params_fn(state), want, 1e-4)
    assert_close(minopt.get_slot(state, "m"), minopt.get_slot(plain, "m"))


def test_sam_takes_the_steps_of_optax():
    page = recipe("Sharpness-aware minimization")
    uphill = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    tx = optax.contrib.sam(optax.sgd(0.05, 0.9), uphill, opaque_mode=True)

    def gradient(params, _=None):
        return jax.grad(page.loss)(params, page.batch)

    @jax.jit
    def step(i, state, params, tx_state):
        updates, tx_state = tx.update(gradient(params), tx_state, params, grad_fn=gradient)
        grads = page.sam_gradient(page.loss, page.opt.params_fn(state), page.batch)
        return page.opt.update_fn(i, grads, state), optax.apply_updates(params, updates), tx_state

    state, params, tx_state = page.opt.init_fn(page.params), page.params, tx.init(page.params)
    for i in range(10):
        state, params, tx_state = step(i, state, params, tx_state)
    assert_close(page.opt.params_fn(state), params)
    assert page.sam_gradient(lambda x, _: x**2, 0.0, None) == 0


def test_mup_is_adamw_with_a_group_for_the_hidden_matrix():
    page = recipe("Step sizes for μP")
    narrow = page.network(2) | {"bias": jnp.zeros(2), "uneven": jnp.zeros((2, 2))}
    wide = page.network(8) | {"bias": jnp.zeros(8), "uneven": jnp.zeros((4, 16))}
    wide, *gradients = random_gradients(wide, range(6))
    growths = {"input": 1, "hidden": 4, "output": 1, "bias": 1, "uneven": 2}
    groups = {n: optax.adamw(0.01 / n, weight_decay=0.5 * n) for n in (1, 2, 4)}
    opt = page.mup_adamw(0.01, jax.eval_shape(lambda: narrow), wide, weight_decay=0.5)
    want = after_optax(optax.partition(groups, growths), wide, gradients)
    assert_close(after_minopt(opt, wide, gradients), want)
    with pytest.raises(ValueError, match="three"):
        page.mup_adamw(0.01, jnp.zeros((2, 2, 2)), jnp.zeros((8, 4, 4)))


def test_sophia_follows_its_equations():
    page = recipe("Sophia")
    inputs, targets = in_float64(page.batch)
    design = np.column_stack([np.ones(16), inputs])  # In the order of the leaves: b, then w.
    hessian = 2 * design.T @ design / 16
    x, m, h = np.append(page.params["b"], page.params["w"]).astype(float), 0, 0
    state, unclipped = page.sophia(0.05).init_fn(page.params), 0
    for i in range(120):
        if i % 10 == 0:
            signs = np.asarray(jax.random.rademacher(jax.random.key(i), (4,), jnp.float32))
            h = 0.99 * h + 0.01 * signs * (hessian @ signs)
        m = 0.965 * m + 0.035 * 2 * design.T @ (design @ x - targets) / 16
        ratio = m / np.maximum(0.01 * h, 1e-12)
        x = x - 0.05 * 0.1 * x - 0.05 * np.clip(ratio, -1, 1)
        unclipped += np.sum(abs(ratio) < 1)
        state = page.sophia_step(i, state, page.batch)
        # Steps that are mostly signs make a run chaotic, so each is compared on its own.
        weights, momenta = (in_float64(minopt.get_slot(state, name)) for name in ("params", "m"))
        assert_close(weights, {"b": x[0], "w": x[1:]}, 1e-3)
        x, m = (np.append(tree["b"], tree["w"]) for tree in (weights, momenta))
    assert unclipped > 0  # Else the Hessian would not have mattered.
    assert_close(minopt.get_slot(state, "h"), {"b": h[0], "w": h[1:]})


def test_noise_has_the_variance_of_optax_and_is_independent():
    opt, tx = recipe("Gradient noise").opt, optax.add_noise(0.01, 0.55, jax.random.key(0))
    zeros = {"a": jnp.zeros(20_000), "b": jnp.zeros(20_000)}
    tx_state, update, draws = tx.init(zeros), jax.jit(tx.update), []
    for i in range(3):
        theirs, tx_state = update(zeros, tx_state)
        moved = in_float64(opt.params_fn(opt.update_fn(i, zeros, opt.init_fn(zeros))))
        for name, change in moved.items():
            assert np.std(change / 0.1) == pytest.approx(np.std(np.asarray(theirs[name])), rel=0.03)
            draws.append(change)
    assert abs(np.corrcoef(draws) - np.eye(6)).max() < 0.03


def test_accumulation_by_tokens_gives_the_gradient_of_one_large_batch():
    page = recipe("Accumulation weighted by tokens")
    rule = page.per_token(minopt.sgd(0.1), minopt.given("tokens"))
    opt = minopt.accumulate(rule, 2, mean=False)
    step, state = minopt.make_step(opt, page.summed_loss), opt.init_fn(page.params)
    (inputs, targets), want = in_float64(page.batch), in_float64(page.params)
    for lengths in [(3, 16), (0, 5), (0, 0), (9, 2)]:
        for length in lengths:
            _, state = step(0, state, page.batch, np.arange(16) < length, tokens=length)
        if len(rows := np.concatenate([np.arange(n) for n in lengths])):
            errors = inputs[rows] @ want["w"] + want["b"] - targets[rows]
            want["w"] = want["w"] - 0.1 * 2 * errors @ inputs[rows] / len(rows)
            want["b"] = want["b"] - 0.1 * 2 * errors.mean()
        assert_close(opt.params_fn(state), want)


def test_skipping_spikes_is_optax_on_the_other_batches():
    page = recipe("Skipping a spike of the loss")
    # After the lasting jump to 3, the limit grows by a tenth a step: 2.42, 2.66, 2.93, 3.22.
    losses = [np.nan, 1, 1, 50, np.inf, 3, 3, 3, 3, 3]
    kept = [1, 2, 8, 9]
    gradients = random_gradients(page.params, losses)
    schedule = optax.linear_schedule(0.1, 0.01, 10)
    opt = page.skip_spikes(minopt.adam(schedule), minopt.given("loss"))
    state = opt.init_fn(page.params)
    for i, (value, grads) in enumerate(zip(losses, gradients, strict=True)):
        state = opt.update_fn(i, grads, state, loss=float(value))
    want = after_optax(optax.adam(schedule), page.params, [gradients[i] for i in kept])
    assert_close(opt.params_fn(state), want)


def test_clipping_the_update_takes_the_steps_of_optax():
    page = recipe("Clipping the update")
    gradients = random_gradients(page.params, range(10))
    schedule = optax.linear_schedule(0.3, 0.01, 8)  # Only the early steps are clipped.
    tx = optax.chain(optax.adamw(schedule, weight_decay=0.1), optax.clip_by_global_norm(0.1))
    opt = page.clip_update(minopt.adamw(schedule, weight_decay=0.1), 0.1)
    assert_close(after_minopt(opt, page.params, gradients), after_optax(tx, page.params, gradients))


@pytest.mark.sampled(0)
def test_bounds_reach_the_minimum_of_l_bfgs_b_and_clipping_does_not(request):
    page = recipe("Bounds for `minimize`")
    request.getfixturevalue("x64")  # Only now, since other tests share the page's opening.
    rng, start = np.random.default_rng(0), np.full(10, 0.5)
    matrices = rng.normal(size=(40, 20, 10))
    targets = np.einsum("pij,pj->pi", matrices, rng.normal(0.5, 1, (40, 10)))

    def by_scipy(a, b, high):
        return scipy.optimize.minimize(
            lambda x: (np.sum((a @ x - b) ** 2) / 2, a.T @ (a @ x - b)),
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=[(0, high)] * 10,
            options={"gtol": 1e-6, "ftol": 0},
        )

    def compare(name, high, method):
        def solve(a, b):
            return method(lambda x: jnp.sum((a @ x - b) ** 2) / 2, tolerance=1e-6)

        ours = jax.jit(lambda: jax.lax.map(lambda ab: solve(*ab), (matrices, targets)))()
        theirs = [by_scipy(a, b, high) for a, b in zip(matrices, targets, strict=True)]
        solved = abs(np.asarray(ours.loss) - [result.fun for result in theirs]) < 1e-6
        counts = np.mean(np.asarray(ours.evaluations)), np.mean([result.nfev for result in theirs])
        print(f"\n{name}: {solved.sum()} solved, {counts[0]:.1f} against {counts[1]:.1f}")
        return ours, solved, counts[0] / counts[1]

    def clipping(loss, **options):
        return minopt.minimize(lambda x: loss(jnp.clip(x, 0, 1)), start, **options)

    sine = functools.partial(page.minimize_between, start=start, low=0.0, high=1.0)
    square = functools.partial(page.minimize_above, start=start, low=0.0)
    for name, high, method in [("sine", 1.0, sine), ("square", np.inf, square)]:
        ours, solved, cost = compare(name, high, method)
        assert solved.all() and cost < 3
        assert ours.params.min() >= 0 and ours.params.max() <= high
    ours, solved, _ = compare("clipping", 1.0, clipping)
    assert np.sum(np.asarray(ours.converged) & ~solved) > 3


def test_the_second_orbax_item_holds_the_weights_and_the_first_resumes(tmp_path, monkeypatch):
    ocp = client("orbax.checkpoint")
    monkeypatch.chdir(tmp_path)
    page = recipe("Weights as a second Orbax item", whole=True)
    grads = jax.grad(page.loss)(page.params, page.batch)
    live = after_optax(optax.adam(0.1), page.params, [grads])
    assert_close(page.served, optax.incremental_update(live, page.params, 0.1))
    like = page.opt.init_fn(page.params)
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(page.directory / "1" / "state", like)
    assert state == page.state


def test_a_short_last_window_takes_the_mean_of_what_it_got():
    window = recipe("A short last window", whole=True).window
    opt = minopt.accumulate(minopt.sgd(1.0), every=minopt.given("every"))
    state = opt.init_fn(0.0)
    for n, g in enumerate([1.0, 2.0, 3.0, 6.0, 10.0, 20.0]):
        state = opt.update_fn(n, g, state, every=window(n, 6, 4))
    assert opt.params_fn(state) == -(3 + 15)


def test_muon_on_a_fused_matrix_takes_the_steps_of_three_matrices():
    page, fused = recipe("Muon on a fused matrix"), {"qkv": np.ones((4, 12), "f")}
    grads = random_gradients(fused, range(2))

    def apart(tree):
        return jnp.split(tree["qkv"], 3, axis=1)

    got = after_minopt(page.opt, page.unfuse(fused), map(page.unfuse, grads))
    assert_close(
        apart(page.fuse(got)),
        after_minopt(minopt.muon(0.02), apart(fused), map(apart, grads)),
        1e-4,
    )


def test_muon_gives_each_head_and_expert_the_steps_of_a_matrix_of_its_own():
    page = recipe("Muon for each head or expert")
    grads = random_gradients(page.block, range(2))

    def apart(tree):
        return {k: list(jnp.moveaxis(x, int(k == "query"), 0)) for k, x in tree.items()}

    want = after_minopt(minopt.muon(0.02, axes="io"), apart(page.block), map(apart, grads))
    assert_close(apart(after_minopt(page.opt, page.block, grads)), want, 1e-4)


def test_a_rare_head_takes_the_steps_of_an_adamw_that_passes_over_it():
    rule = minopt.adamw(minopt.given("step_size"), weight_decay=0.1)
    opt = recipe("A head that only some steps use").with_rare_head(rule)
    want = {"body": np.ones(2), "head": np.ones(3)}
    state, moments = opt.init_fn(want), dict.fromkeys(want, (0, 0, 0))
    for i, grads in enumerate(random_gradients(want, range(6))):
        step_size, used = 0.1 / (1 + i), ["body", "head"] if i % 3 == 1 else ["body"]
        grads = {k: g * (k in used) for k, g in grads.items()}
        state = opt.update_fn(i, grads, state, step_size=step_size)
        for k in used:
            t, m, v = moments[k]
            t, m, v = moments[k] = (
                t + 1,
                0.9 * m + 0.1 * grads[k],
                0.999 * v + 0.001 * grads[k] ** 2,
            )
            direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            want[k] = want[k] - step_size * (direction + 0.1 * want[k])
        assert_close(opt.params_fn(state), want)


@pytest.mark.parametrize("ways", [("save_run", "load_run"), ("pickle_run", "unpickle_run")])
def test_a_whole_run_resumes_bit_for_bit(ways, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = recipe("One checkpoint of a whole run")
    save, load = (getattr(page, name) for name in ways)

    @jax.jit
    def step(run):
        key, noise = jax.random.split(run["key"])
        mean = run["batch_stats"]["mean"] + jax.random.normal(noise, (3,))
        new = {"key": key, "batch_stats": {"mean": mean}, "step": run["step"] + 1}
        for name in ("generator", "critic"):
            new[name] = getattr(page, name).update_fn(run["step"], {"w": mean, "b": 1.0}, run[name])
        return new

    run = step(step(page.new_run()))
    save("checkpoint", run)
    assert_same_bits(step(step(load("checkpoint"))), step(step(run)))


def test_a_whole_run_of_flax_comes_back_from_a_pickle(tmp_path, monkeypatch):
    nnx, serialization = client("flax.nnx"), client("flax.serialization")
    monkeypatch.chdir(tmp_path)
    page, tx = recipe("One checkpoint of a whole run"), minopt.interop.to_optax(minopt.adam(0.1))

    def new_objects(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    (model, optimizer), resumed = new_objects(0), new_objects(1)
    optimizer.update(model, nnx.grad(lambda model: model(page.inputs).sum())(model))
    linen = client("flax.training.train_state").TrainState.create(
        apply_fn=None, params=page.params, tx=tx
    )
    stepped = linen.apply_gradients(grads=page.params)
    page.pickle_run("run", [nnx.state((model, optimizer)), serialization.to_state_dict(stepped)])
    first, second = page.unpickle_run("run")
    nnx.update(resumed, first)
    assert_same_bits(nnx.state(resumed), nnx.state((model, optimizer)))
    assert_same_bits(serialization.from_state_dict(linen, second), stepped)


def test_frozen_slices_stay_and_the_others_follow_adamw():
    stack = {"w": np.ones((3, 2, 2), "f"), "b": np.ones((3, 2), "f")}
    grads = random_gradients(stack, range(2))
    opt = recipe("Freezing slices of a stacked leaf").adamw_from_layer(0.1, stack, 1)
    got, want = (after_minopt(x, stack, grads) for x in (opt, minopt.adamw(0.1)))
    assert all((x[0] == 1).all() for x in got.values())
    assert_close(*({k: x[1:] for k, x in tree.items()} for tree in (got, want)))
