"""GPT-2 in plain JAX, and the pretrained distilbert/distilgpt2 from Hugging Face."""

import jax
import jax.numpy as jnp
import numpy as np

NAME, HEAD_SIZE = "distilbert/distilgpt2", 64
LAYERS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def download():
    """`(params, encode, decode)`: the weights in bfloat16, and from text to tokens and back."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    try:
        weights, tokens = (
            hf_hub_download(NAME, f) for f in ("model.safetensors", "tokenizer.json")
        )
    except Exception as error:  # The hub's client raises many kinds.
        raise SystemExit(
            f"Could not download {NAME} (350 MB) from huggingface.co. Check the network, or point "
            f"HF_HOME at a cache that has it.\n{type(error).__name__}: {error}"
        ) from None
    tokenizer = Tokenizer.from_file(tokens)
    # From tokenizers 1.0 on, only a compiled one encodes.
    coder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return (
        from_arrays(load_file(weights)),
        lambda text: np.array(coder.encode(text).ids),
        lambda tokens: coder.decode(tokens.tolist()),
    )


def from_arrays(arrays):
    """The parameter tree, from arrays under Hugging Face's names."""

    def get(name):
        return jnp.asarray(arrays[f"transformer.{name}"], jnp.bfloat16)

    def layer(name):
        return {"weight": get(f"{name}.weight"), "bias": get(f"{name}.bias")}

    depth = sum(name.endswith("ln_1.weight") for name in arrays)
    return {
        "tokens": get("wte.weight"),
        "positions": get("wpe.weight"),
        "blocks": [{name: layer(f"h.{n}.{name}") for name in LAYERS} for n in range(depth)],
        "norm": layer("ln_f"),
    }


def random_arrays(depth, width, vocabulary, positions):
    """An untrained model of any size, under the same names."""
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    sizes = [
        (width,),
        (width, 3 * width),
        (width, width),
        (width,),
        (width, 4 * width),
        (4 * width, width),
    ]
    layers = {
        f"h.{n}.{name}": s for n in range(depth) for name, s in zip(LAYERS, sizes, strict=True)
    }
    for name, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {
        f"transformer.{name}": 0.05 * rng.standard_normal(shape, np.float32)
        + ("ln" in name and "weight" in name)
        for name, shape in shapes.items()
    }


def logits(params, tokens):
    """Scores for the token after each of these."""
    # A CPU multiplies float32 faster than bfloat16. On an accelerator, leave this line out.
    params = jax.tree.map(lambda x: x.astype(jnp.float32), params)

    def dense(x, layer):
        y = x @ layer["weight"] + layer["bias"]
        return y + x @ layer["down"] @ layer["up"] if "down" in layer else y  # An adapter.

    def norm(x, layer):
        return jax.nn.standardize(x, epsilon=1e-5) * layer["weight"] + layer["bias"]

    h = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
    for block in params["blocks"]:
        qkv = dense(norm(h, block["ln_1"]), block["attn.c_attn"])
        heads = jnp.split(qkv.reshape(*h.shape[:2], -1, HEAD_SIZE), 3, axis=2)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        h += dense(attended.reshape(h.shape), block["attn.c_proj"])
        hidden = jax.nn.gelu(dense(norm(h, block["ln_2"]), block["mlp.c_fc"]))
        h += dense(hidden, block["mlp.c_proj"])
    return norm(h, params["norm"]) @ params["tokens"].T


def loss(params, tokens):
    """Nats per token of predicting each window's next tokens."""
    log_probabilities = jax.nn.log_softmax(logits(params, tokens[:, :-1]))
    return -jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], axis=-1).mean()
