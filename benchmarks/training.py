"""Whole training steps: the forward pass, the backward pass and AdamW."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import functional_optim as fo
from benchmarks.contenders import DECAY, LR, arrays, optax_adamw, optax_step
from benchmarks.models import mlp
from benchmarks.timing import Contender, jitted

Model = tuple[Callable[[Any, Any], jax.Array], Callable[[], Any], Any]
"""A loss, a function that makes its parameters, and a batch."""


def transformer(layers: int = 4, width: int = 256, vocabulary: int = 8192, heads: int = 4) -> Model:
    """A causal language model with tied embeddings, on 4 sequences of 64 tokens."""
    block = {
        "gain1": (width,),
        "qkv": (width, 3 * width),
        "out": (width, width),
        "gain2": (width,),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }

    def init() -> Any:
        blocks = [dict(zip(block, arrays(list(block.values())), strict=True)) for _ in range(layers)]
        return {"embedding": arrays([(vocabulary, width)])[0], "blocks": blocks}

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        x = params["embedding"][tokens[:, :-1]]
        for p in params["blocks"]:
            qkv = (jax.nn.standardize(x) * (1 + p["gain1"])) @ p["qkv"]
            q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * heads, -1), 3, axis=2)
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
            x += jax.nn.gelu((jax.nn.standardize(x) * (1 + p["gain2"])) @ p["up"]) @ p["down"]
        scores = jax.nn.log_softmax(jax.nn.standardize(x) @ params["embedding"].T)
        return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()

    return loss, init, jnp.array(np.random.default_rng(0).integers(vocabulary, size=(4, 65)))


def deep_mlp(layers: int = 24, width: int = 1024, batch: int = 256) -> Model:
    """A model whose memory is mostly parameters, gradients and moments."""
    return (
        mlp,
        lambda: [arrays([(width, width), (width,)]) for _ in range(layers)],
        arrays([(batch, width)])[0],
    )


def contenders(model: Model) -> dict[str, Contender]:
    """The model's training step, with our AdamW on each path and with optax's."""
    loss, init, batch = model

    def with_ours(**options: Any) -> Contender:
        opt, params = fo.adamw(LR, weight_decay=DECAY, **options), init()

        def step(carry: Any, batch: Any) -> Any:
            return opt.step(carry[0], fo.grad(loss)(carry[0], batch), carry[1])

        return jitted(step, (params, opt.init(params)), batch)

    opt, params = optax_adamw(), init()

    def step(carry: Any, batch: Any) -> Any:
        return optax_step(opt)(carry, jax.grad(loss)(carry[0], batch))

    return {
        "fo.adamw": with_ours(),
        "fo.adamw, fused=False": with_ours(fused=False),
        "optax": jitted(step, (params, opt.init(params)), batch),
    }
