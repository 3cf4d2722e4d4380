"""Without `axes`, Muon and SOAP refuse a model in doubt, and fill in only what is certain."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from catalog import assert_close, path
from clients import client

import minopt
from minopt.interop import to_optax

linen, nnx, eqx = client("flax.linen"), client("flax.nnx"), client("equinox")
KEY = jax.random.key(0)
WIDTH, HEADS, VOCABULARY, LAYERS = 16, 2, 50, 3


def linen_transformer(scanned):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _=None):
            x += linen.MultiHeadDotProductAttention(HEADS)(linen.LayerNorm()(x))
            return x + linen.Dense(WIDTH)(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x))), None

    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            x = linen.Embed(VOCABULARY, WIDTH)(tokens)
            x += self.param("pos_embedding", linen.initializers.zeros, (1, 4, WIDTH))
            stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            for _ in range(1 if scanned else LAYERS):
                x, _ = (linen.scan(Block, **stacked, length=LAYERS) if scanned else Block)()(
                    x, None
                )
            return linen.Dense(VOCABULARY)(linen.LayerNorm()(x))

    return jax.eval_shape(Model().init, KEY, jnp.zeros((1, 4), int))


def nnx_transformer(scanned):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, use_bias=False, rngs=rngs)
            self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
            self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
            if scanned:
                self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(
                    jax.random.split(KEY, LAYERS)
                )
            else:
                self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
            self.lm_head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    return jax.eval_shape(lambda: nnx.state(Model(nnx.Rngs(0)), nnx.Param))


def resnet():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Conv(8, (7, 7), use_bias=False, name="conv_init")(x)
            for width in (8, 16):
                y = linen.BatchNorm(True)(linen.Conv(width, (3, 3), use_bias=False)(x))
                x = linen.Conv(width, (1, 1))(x) + linen.Conv(width, (3, 3))(y)
            return linen.Dense(10)(x.mean((1, 2)))

    return jax.eval_shape(Model().init, KEY, jnp.zeros((1, 8, 8, 3)))["params"]


def equinox_model(whole):
    layers = eqx.nn.MLP(3, 2, 8, 2, key=KEY)
    if whole:
        convolution, table = eqx.nn.Conv2d(8, 8, 3, key=KEY), eqx.nn.Embedding(9, 4, key=KEY)
        layers = {"mlp": layers, "filter": convolution, "words": table}
    return eqx.filter(layers, eqx.is_array)


def vit():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Conv(WIDTH, (4, 4), 4, name="patches")(x).reshape(1, -1, WIDTH)
            x += self.param("pos", linen.initializers.zeros, (4, WIDTH))
            x += linen.MultiHeadDotProductAttention(HEADS)(x)
            return linen.Dense(10, name="head")(x)

    return jax.eval_shape(Model().init, KEY, jnp.zeros((1, 8, 8, 3)))["params"]


def stacked_equinox():
    layers = jax.vmap(lambda key: eqx.nn.Linear(3, 4, key=key))(jax.random.split(KEY, LAYERS))
    return {"layers": layers, "head": eqx.nn.Linear(4, 2, key=KEY)}


def arrays(**shapes):
    return lambda: {name: jnp.ones(shape) for name, shape in shapes.items()}


def numbered(shapes):
    return lambda: [[{"kernel": jnp.ones(shape)} for shape in row] for row in shapes]


A, B = (2, 3), (2, 3, 3)
# The entries that are not None.
MODELS = {
    "linen": (lambda: linen_transformer(False), {"Attention.*kernel": ..., "kernel": "io"}),
    "linen_scanned": (lambda: linen_transformer(True), {"Block.*kernel": ..., "kernel": "io"}),
    "nnx": (lambda: nnx_transformer(False), {"attention.*kernel": ..., "blocks.*kernel": "io"}),
    "nnx_scanned": (lambda: nnx_transformer(True), {"blocks.*kernel": ...}),
    "resnet": (resnet, {"(?i)conv.*kernel": ..., "kernel": "io"}),
    "vit": (vit, {"patches/kernel|pos|Attention.*kernel": ...}),
    "equinox_mlp": (lambda: equinox_model(False), {"weight": "oi"}),
    "equinox": (lambda: equinox_model(True), {"mlp.*weight": "oi", "filter/weight": "oiii"}),
    "equinox_stack": (stacked_equinox, {"layers/weight": "boi"}),
    "by_hand": (arrays(wte=(9, 4), wo=(3, 4, 4), linear=(4, 4), bias=(3, 4)), {"wo|linear": ...}),
    "odd_names": (arrays(**{"a|b": B, "a.(": A, "it's\\": A}), {"": ...}),
    "numbered": (numbered([[A, B], [B, A], [B, A]]), {"0/0|[12]/1": "io", "": ...}),
    "one_array": (lambda: jnp.ones((3, 4, 5)), {"": ...}),
}
flatten = functools.partial(jax.tree.leaves, is_leaf=lambda x: x is None)


def proposed_source(opt, params):
    with pytest.raises(ValueError, match="must be told which leaves are matrices") as caught:
        jax.eval_shape(opt.init_fn, params)
    return re.search(r"minopt.by_path.*default=None\)", str(caught.value), re.DOTALL)[0]


def proposal(opt, params):
    return eval(proposed_source(opt, params))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(4)
def test_the_error_lists_every_leaf_with_its_shape_and_fills_in_only_what_is_certain(name):
    make, expected = MODELS[name]
    params = make()
    source = proposed_source(minopt.muon(0.02), params)
    assert flatten(eval(source)(params)) == flatten(minopt.by_path(expected, default=None)(params))
    with_shapes = eval(re.sub(r": \S+,  # (.*)", r": '\1',", source))
    shapes = [str(x.shape) if x.ndim > 1 else None for x in jax.tree.leaves(params)]
    assert jax.tree.structure(params).flatten_up_to(with_shapes(params)) == shapes


def test_layers_that_repeat_have_one_line():
    source = proposed_source(minopt.muon(0.02), linen_transformer(False))
    assert source.count("query/kernel") == 1 and "Block_[0-9]+/Dense_1/kernel$': 'io'" in source


@pytest.mark.parametrize("rule", [minopt.muon, minopt.soap])
def test_the_errors_list_of_axes_runs_once_it_is_filled_in(rule):
    params = nnx_transformer(True)
    source = proposed_source(rule(0.02), params)
    for layer, letters in {"query|key|value": "bioo", "out": "biio", "up|down": "bio"}.items():
        source = re.sub(rf"(/(?:{layer})/kernel\$'): \.\.\.", rf"\1: {letters!r}", source)
    tx = to_optax(rule(0.02, axes=eval(source)))
    updates, _ = jax.eval_shape(lambda x: tx.update(x, tx.init(x), x), params)
    assert jax.tree.structure(updates) == jax.tree.structure(params)


@pytest.mark.parametrize(
    "make",
    [
        lambda axes: minopt.muon(0.02, axes=axes),
        lambda axes: minopt.guarded(minopt.soap(0.02, axes=axes)),
        lambda axes: minopt.per_matrix(minopt.lamb(0.02), axes),
        lambda axes: minopt.per_matrix(minopt.sgd(0.02), axes),
    ],
)
def test_an_entry_that_was_not_filled_in_is_refused_by_name(make):
    params = {"experts": jnp.ones((2, 3, 3)), "bias": jnp.ones(3)}
    with pytest.raises(TypeError, match=r"axes.*experts.* is still \.\.\..*\(2, 3, 3\)"):
        make(proposal(minopt.muon(0.02), params)).init_fn(params)


def test_soap_refuses_a_stack_and_a_leaf_without_a_basis():
    params = {"stack": jnp.ones((2, 3, 3)), "large": jnp.ones((5, 6)), "tall": jnp.ones((9, 3))}
    small = functools.partial(minopt.soap, 0.1, max_precond_dim=4)
    for name in ("stack", "large"):
        proposal(small(), {name: params[name]})
    kernels = {name: {"kernel": x} for name, x in params.items()}
    assert flatten(proposal(small(), kernels)(kernels)) == [None, ..., "io"]  # In sorted order.
    with pytest.raises(ValueError, match="plain AdamW.*None in axes"):
        small(axes="io").init_fn(params["large"])
    assert minopt.get_slot(small().init_fn({"embedding": params["tall"]}), "basis")
    bases = minopt.get_slot(small(axes="*").init_fn(params), "basis")
    assert [len(jax.tree.leaves(bases[name])) for name in params] == [3, 0, 1]


def test_a_plain_network_needs_no_axes_and_a_name_chooses_no_step():
    x = jnp.arange(6.0).reshape(2, 3)
    plain = {"embed": {"kernel": x, "bias": x[0]}, "lora_a": x, "b": x, "scale": x[1]}
    got = path(minopt.muon(0.02), plain, [plain])
    assert_close(got, path(minopt.muon(0.02, axes="*"), plain, [plain]))
    named = {"embedding": x}
    assert_close(path(minopt.muon(0.02, axes="*"), named, [named])[0]["embedding"], got[0]["b"])


def test_only_the_rules_own_leaves_are_in_question():
    params = {"embedding": jnp.ones((9, 4)), "w": jnp.ones((4, 4))}
    muon, adamw = minopt.muon(0.02), minopt.adamw(0.01)
    for opt in (
        minopt.partition({"a": adamw, "m": muon}, {"embedding": "a", "w": "m"}),
        minopt.per_matrix(muon, {"embedding": None, "w": "io"}, adamw),
    ):
        assert minopt.get_slot(opt.init_fn(params), "v")["w"] is None
    with pytest.raises(TypeError, match=r'per_matrix needs axes: "\*"'):
        minopt.per_matrix(muon, None)


def test_the_mask_covers_the_leaves_that_get_adamw_and_summary_names_those():
    params = {"w": jnp.ones((2, 2)), "bias": jnp.ones(2), "gain": jnp.ones(2)}
    mask = {"w": True, "bias": False, "gain": True}
    opt = minopt.muon(1.0, adam_weight_decay=0.1, weight_decay_mask=mask)
    [new] = path(opt, params, [jax.tree.map(jnp.zeros_like, params)])
    assert_close([new["bias"][0], new["gain"][0]], [1, 0.9])
    rules = {row["path"]: row["rule"] for row in minopt.summary(opt, 0, opt.init_fn(params))}
    assert rules == {"w": "muon", "bias": "muon (AdamW)", "gain": "muon (AdamW)"}
