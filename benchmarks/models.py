"""The models that the benchmarks use: their parameters' shapes, or their losses."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

Shapes = list[tuple[int, ...]]


def gpt2_small() -> Shapes:
    """148 leaves, 124,439,808 parameters."""
    width = 768
    norm: Shapes = [(width,), (width,)]

    def dense(inputs: int, outputs: int) -> Shapes:
        return [(inputs * width, outputs * width), (outputs * width,)]

    block = norm + dense(1, 3) + dense(1, 1) + norm + dense(1, 4) + dense(4, 1)
    return [(50257, width), (1024, width), *block * 12, *norm]


def resnet50() -> Shapes:
    """161 leaves, 25,557,032 parameters."""

    def convolution(inputs: int, outputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, channels = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += (
                convolution(channels, width, 1)
                + convolution(width, width, 3)
                + convolution(width, 4 * width, 1)
            )
            if block == 0:
                shapes += convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def small_leaves(count: int = 1000) -> Shapes:
    """Leaves of 256 parameters each, on which the cost of a leaf outweighs that of its elements."""
    return [(16, 16)] * count


def mlp(params: Any, x: jax.Array) -> jax.Array:
    """The loss of layers that each have a weight and a bias."""
    for weight, bias in params:
        x = jnp.tanh(x @ weight + bias)
    return jnp.mean(x * x)


def routed_by_switch(layers: Sequence[Sequence[jax.Array]], x: jax.Array, route: jax.Array) -> jax.Array:
    """The loss of layers that each use one of a list of matrices."""
    for experts, index in zip(layers, route, strict=True):
        x = jnp.tanh(jax.lax.switch(index, [lambda x, weight=weight: x @ weight for weight in experts], x))
    return jnp.mean(x * x)


def routed_by_index(layers: Sequence[jax.Array], x: jax.Array, route: jax.Array) -> jax.Array:
    """The same, with each layer's matrices stacked in one array."""
    for experts, index in zip(layers, route, strict=True):
        x = jnp.tanh(x @ experts[index])
    return jnp.mean(x * x)


def transformer_shapes(layers: int, width: int, vocabulary: int) -> dict[str, Any]:
    """The parameters of `language_model`."""
    block = {
        "gain1": (width,),
        "qkv": (width, 3 * width),
        "out": (width, width),
        "gain2": (width,),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    return {"embedding": (vocabulary, width), "blocks": [block] * layers}


def language_model(params: Any, tokens: jax.Array, heads: int = 4) -> jax.Array:
    """The loss of a causal transformer with tied embeddings."""
    x = params["embedding"][tokens[:, :-1]]
    for p in params["blocks"]:
        qkv = (jax.nn.standardize(x) * (1 + p["gain1"])) @ p["qkv"]
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * heads, -1), 3, axis=2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
        x += jax.nn.gelu((jax.nn.standardize(x) * (1 + p["gain2"])) @ p["up"]) @ p["down"]
    scores = jax.nn.log_softmax(jax.nn.standardize(x) @ params["embedding"].T)
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()
