"""The models and optimizers that `make accelerators` compiles. Models are only shapes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from models import layers_loss
from peers import clipped_recipes, optax_triple

import minopt
from minopt.interop import to_optax

RATE = 1e-3


class Model(NamedTuple):
    """With a loss, a whole training step is compiled. Without, only the update.

    An update's gradient is like the parameters, unless `batch` is another.
    """

    params: Any
    loss: Callable[[Any, Any], jax.Array] | None = None
    batch: Any = None


class Case(NamedTuple):
    """`ours` and `theirs` are triples. `theirs` is None where optax has no such optimizer.

    An update must read its gradient twice if a sum over all of it decides what the update does.
    """

    name: str
    ours: Any
    theirs: Any
    model: Model
    devices: int = 1
    gradient_reads: int = 1


def small_leaves(count: int = 200) -> Model:
    return leaves(jnp.float32, *[(32, 32), (32,), (32,), (32,)] * (count // 4))


def gpt(dtype: Any = jnp.float32, blocks: int = 1, width: int = 768) -> Model:
    """GPT-2's blocks and 8,192 tokens. More blocks repeat kernels, and compile for longer."""

    def array(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    def block() -> dict[str, Any]:
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        dense = {k: (array(m * width, n * width), array(n * width)) for k, (m, n) in sizes.items()}
        return dense | {name: (array(width), array(width)) for name in ("norm1", "norm2")}

    return Model({"embedding": array(8192, width), "blocks": [block() for _ in range(blocks)]})


def dense_layers(count: int = 1, width: int = 4096) -> Model:
    """Matrices with two vectors each. One layer compiles much sooner than a GPT."""
    return leaves(jnp.float32, *[(width, width), (width,), (width,)] * count)


def leaves(dtype: Any, *shapes: tuple[int, ...]) -> Model:
    return Model([jax.ShapeDtypeStruct(shape, dtype) for shape in shapes])


def table(length: int = 1_000_000, width: int = 32, named: int = 1024) -> Model:
    grads = jax.eval_shape(lambda: [minopt.rows(jnp.arange(named), jnp.ones((named, width)))])
    return leaves(jnp.float32, (length, width))._replace(batch=grads)


def gpt_loss(params: Any, tokens: jax.Array) -> jax.Array:
    def dense(x: jax.Array, layer: Any) -> jax.Array:
        return x @ layer[0] + layer[1]

    def norm(x: jax.Array, layer: Any) -> jax.Array:
        return jax.nn.standardize(x) * layer[0] + layer[1]

    h = params["embedding"][tokens[:, :-1]]
    for block in params["blocks"]:
        qkv = dense(norm(h, block["norm1"]), block["qkv"]).reshape(*h.shape[:2], -1, 64)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        h += dense(attended.reshape(h.shape), block["out"])
        h += dense(jax.nn.gelu(dense(norm(h, block["norm2"]), block["up"])), block["down"])
    logits = (h @ params["embedding"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def training(model: Model) -> Model:
    return model._replace(loss=gpt_loss, batch=jax.ShapeDtypeStruct((4, 129), jnp.int32))


def with_master_weights(tx: Any) -> tuple[Any, Any, Any]:
    """optax for bfloat16 parameters with float32 weights and moments, as minopt keeps them."""
    init, update, get_params = optax_triple(tx)
    cast = optax.tree_utils.tree_cast
    return (
        lambda params: init(cast(params, jnp.float32)),
        lambda i, grads, state: update(i, cast(grads, jnp.float32), state),
        lambda state: cast(get_params(state), jnp.bfloat16),
    )


def with_average(tx: Any, decay: float) -> tuple[Any, Any, Any]:
    """optax with a moving average of the weights."""
    init, update, get_params = optax_triple(tx)

    def update_both(i: Any, grads: Any, state: Any) -> Any:
        inner = update(i, grads, state[0])
        return inner, optax.incremental_update(get_params(inner), state[1], 1 - decay)

    return lambda params: (init(params), params), update_both, lambda state: get_params(state[0])


def with_norms(tx: Any) -> tuple[Any, Any, Any]:
    """optax, keeping the norms of the gradient, the update and the weights."""

    def update(i: Any, grads: Any, state: Any) -> Any:
        updates, inner = tx.update(grads, state[1], state[0])
        params = optax.apply_updates(state[0], updates)
        return params, inner, jnp.stack([optax.tree.norm(x) for x in (grads, updates, params)])

    return lambda params: (params, tx.init(params), jnp.zeros(3)), update, lambda state: state[0]


def quartic(params: Any) -> jax.Array:
    return sum(jnp.sum(x**4) for x in jax.tree.leaves(params))


def by_rank(params: Any) -> Any:
    return jax.tree.map(lambda x: "matrix" if x.ndim == 2 else "other", params)


def case(name: str, ours: Any, theirs: Any, model: Model | None = None, **options: int) -> Case:
    """`theirs` is an optax transformation, a triple or None. The model is by default a GPT."""
    if hasattr(theirs, "update"):
        theirs = optax_triple(theirs)
    return Case(name, ours, theirs, model or gpt(), **options)


def rules() -> dict[str, tuple[Any, Any]]:
    smoothed_adagrad = optax.chain(optax.adagrad(RATE), optax.ema(0.9, debias=False))
    return {
        "sgd": (minopt.sgd(RATE), optax.sgd(RATE)),
        "momentum": (minopt.momentum(RATE, 0.9), optax.sgd(RATE, 0.9)),
        "nesterov": (minopt.nesterov(RATE, 0.9), optax.sgd(RATE, 0.9, nesterov=True)),
        "adam": (minopt.adam(RATE), optax.adam(RATE)),
        "adamax": (minopt.adamax(RATE), optax.adamax(RATE)),
        "adagrad": (minopt.adagrad(RATE), smoothed_adagrad),
        "rmsprop": (minopt.rmsprop(RATE), optax.rmsprop(RATE)),
        "rmsprop_momentum": (minopt.rmsprop_momentum(RATE), optax.rmsprop(RATE, momentum=0.9)),
        "lion": (minopt.lion(RATE), optax.lion(RATE)),
        "radam": (minopt.radam(RATE), optax.radam(RATE)),
        "lamb": (minopt.lamb(RATE), optax.lamb(RATE)),
        "ademamix": (minopt.ademamix(RATE), optax.contrib.ademamix(RATE)),
        "prodigy": (minopt.prodigy(), optax.contrib.prodigy()),
        "schedule_free_adamw": (
            minopt.schedule_free_adamw(RATE),
            optax.contrib.schedule_free_adamw(RATE),
        ),
    }


def recipes() -> list[Case]:
    """Wrappers through `to_optax`, applied as Flax's `TrainState` does, and as triples."""
    batch = jax.ShapeDtypeStruct((8, 512), jnp.float32)
    layers = leaves(jnp.float32, *[(512, 512)] * 8)._replace(loss=layers_loss, batch=batch)
    cases = []
    for name, (ours, theirs) in clipped_recipes().items():
        bridged, reads = optax_triple(to_optax(ours)), 1 if "accumulate" in name else 2
        cases += [
            case(f"{name}, `to_optax`", bridged, theirs, gradient_reads=reads),
            case(f"{name}, `to_optax`, a whole step", bridged, theirs, layers),
            case(f"{name}, the triple, a whole step", ours, None, layers),
        ]
    return cases


def groups() -> dict[str, list[Case]]:
    adamw, tx = minopt.adamw(RATE), optax.adamw(RATE)
    clipped = minopt.clipped(adamw, global_norm=1.0)
    clipped_tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    accumulate = minopt.accumulate(adamw, 8), optax.MultiSteps(tx, 8)
    too_large = functools.partial(minopt.skip_large_updates, max_squared_norm=1.0)
    too_large_tx = functools.partial(optax.skip_large_updates, max_squared_norm=1.0)
    muon = minopt.muon(RATE, axes="*"), optax.contrib.muon(RATE)
    stacked_muon = (
        minopt.muon(RATE, axes="bio"),
        optax.contrib.muon(
            RATE, muon_weight_dimension_numbers=[optax.contrib.MuonDimensionNumbers(1, 2)]
        ),
    )
    decay, rate = minopt.cosine_decay(0.9, 1000), minopt.adjustable("rate", RATE)
    injected = optax.inject_hyperparams(optax.adamw)(RATE, optax.cosine_decay_schedule(0.9, 1000))
    widths = {
        f"`moments={m}, weights={w}`": minopt.compact(adamw, moments=m, weights=w)
        for m, w in ((16, 32), (16, 16), (8, 16))
    }
    like_params = optax_triple(to_optax(adamw))
    _, six_bytes, eight_bits = widths.values()
    if_finite, monitored = optax.apply_if_finite(clipped_tx, 10), minopt.monitored(clipped)
    odd, square = leaves(jnp.bfloat16, (768, 50257)), leaves(jnp.bfloat16, (4096, 4096))
    return {
        "trees": [
            case("200 small leaves", adamw, tx, small_leaves()),
            case("80 small leaves, `optax.flatten`", adamw, optax.flatten(tx), small_leaves(80)),
            case("GPT", adamw, tx),
            case("GPT, bfloat16", adamw, with_master_weights(tx), gpt(jnp.bfloat16)),
            case("GPT, changing hyperparameters", minopt.adamw(rate, b1=decay), injected),
            case("GPT, `to_optax`", like_params, tx),
            case("GPT, `to_optax`, bfloat16", like_params, None, gpt(jnp.bfloat16)),
        ],
        "rules": [case(f"`{name}`", *pair, dense_layers()) for name, pair in rules().items()],
        "wrappers": [
            case("`clipped`, global norm", clipped, clipped_tx, gradient_reads=2),
            case(
                "`clipped`, each leaf",
                minopt.clipped(adamw, leaf_norm=1.0),
                optax.chain(optax.clip_by_block_rms(1.0), tx),
                gradient_reads=2,
            ),
            case(
                "`clipped`, value", minopt.clipped(adamw, value=1.0), optax.chain(optax.clip(1), tx)
            ),
            case("`trace`", minopt.trace(adamw, 0.9), optax.chain(optax.trace(0.9), tx)),
            case("`ema`", minopt.ema(adamw, 0.9), optax.chain(optax.ema(0.9), tx)),
            case("`monitored`", minopt.monitored(adamw), with_norms(tx)),
            case("`monitored`, 4096×4096", minopt.monitored(adamw), with_norms(tx), dense_layers()),
            case("`average_params`", minopt.average_params(adamw, 0.999), with_average(tx, 0.999)),
            case(
                "`partition`",
                minopt.partition({"matrix": adamw, "other": minopt.sgd(RATE)}, by_rank),
                optax.partition({"matrix": tx, "other": optax.sgd(RATE)}, by_rank),
            ),
        ],
        "guards": [
            case(name, minopt.guarded(ours), theirs, model, gradient_reads=2)
            for name, ours, theirs, model in [
                ("`guarded`", adamw, optax.apply_if_finite(tx, 10), None),
                ("`guarded(clipped(...))`", clipped, if_finite, None),
                ("`guarded(monitored(clipped(...)))`", monitored, with_norms(if_finite), None),
                ("`guarded(clipped(...))`, bfloat16", clipped, None, gpt(jnp.bfloat16)),
                ("`guarded(clipped(...))`, float16", clipped, None, gpt(jnp.float16)),
                ("`guarded(compact(...))`, 6 bytes", six_bytes, None, gpt(jnp.bfloat16)),
                ("`guarded(compact(...))`, 8 bits", eight_bits, None, gpt(jnp.bfloat16)),
                ("`guarded(lamb(...))`", minopt.lamb(RATE), None, None),
                ("`guarded(adafactor(...))`", minopt.adafactor(RATE), None, None),
            ]
        ],
        "branches": [
            case("`accumulate` 8", *accumulate),
            case(
                "`accumulate` 8, skip if large",
                minopt.accumulate(adamw, 8, skip=too_large),
                optax.MultiSteps(tx, 8, should_skip_update_fn=too_large_tx),
                gradient_reads=2,
            ),
            case(
                "`lookahead`",
                minopt.lookahead(adamw, 6, 0.5),
                optax_triple(optax.lookahead(tx, 6, 0.5), slow=True),
            ),
        ],
        "recipes": recipes(),
        "matrices": [
            case("`muon`", *muon),
            case("`muon`, a stack of four", *stacked_muon, leaves(jnp.float32, (4, 768, 768))),
            # For a GPT's matrices, the TPU compiler spends minutes on eigh.
            case("`soap`, four layers of 128", minopt.soap(RATE), None, dense_layers(4, 128)),
            case("`lbfgs`", minopt.lbfgs(quartic), None, dense_layers(1, 1024)),
        ],
        "compact": [
            *(case(f"GPT, {name}", opt, tx, gpt(jnp.bfloat16)) for name, opt in widths.items()),
            *(case(f"768×50,257, {name}", opt, None, odd) for name, opt in widths.items()),
        ],
        "rows": [
            case("1,024 rows", adamw, None, table()),
            case("1,024 rows, `guarded(clipped(...))`", minopt.guarded(clipped), None, table()),
        ],
        "steps": [
            case("GPT, clipped", clipped, clipped_tx, training(gpt(width=256))),
            case(
                "GPT, bfloat16",
                adamw,
                with_master_weights(tx),
                training(gpt(jnp.bfloat16, width=256)),
            ),
        ],
        "sharded": [
            case("AdamW", adamw, tx, dense_layers(), devices=4),
            case(
                "`clipped`, global norm",
                clipped,
                clipped_tx,
                dense_layers(),
                devices=4,
                gradient_reads=2,
            ),
            case("`accumulate` 8", *accumulate, dense_layers(), devices=4),
            case("`muon`, four layers of 1,024", *muon, dense_layers(4, 1024), devices=4),
            case(
                "1,024 rows, `guarded(clipped(...))`",
                minopt.guarded(clipped),
                None,
                table(),
                devices=4,
            ),
            case("`moments=8, weights=16`", eight_bits, None, square, devices=4),
        ],
    }
