"""Random losses, as syntax trees, and their meaning in JAX.

An expression maps a running value `h` to a vector. It reads parameters by name, and takes each branch by
an entry of the integer vector `route`, which a loop shifts by one for each iteration.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NAMES = "abcdef"
ROUTE_SIZE = 5


def expression(rng, depth):
    if depth == 0:
        return ("h",) if rng.random() < 0.35 else ("param", rng.choice(NAMES))
    kind = rng.choice(
        ["add", "mul", "then", "switch", "switch", "switch", "scan", "scan", "fori", "jit", "remat", "unary"]
    )
    children = [expression(rng, depth - 1 if i == 0 else rng.randrange(depth)) for i in range(3)]
    match kind:
        case "add" | "mul" | "then":
            return (kind, *children[:2])
        case "switch":
            return (kind, rng.randrange(ROUTE_SIZE), *children[: rng.choice([2, 3])])
        case "scan":
            return (kind, rng.randrange(4), rng.random() < 0.5, rng.random() < 0.5, *children[:2])
        case "fori":
            return (kind, rng.randrange(4), children[0])
        case "unary":
            return (rng.choice(["detach", "round", "zero", "compare", "quantize"]), children[0])
    return (kind, children[0])


def with_rules(rng, tree):
    """Puts custom rules, each of which returns `None` for one input, around random parts of an expression."""
    tree = tuple(with_rules(rng, part) if isinstance(part, tuple) else part for part in tree)
    while rng.random() < 0.3:
        other = ("param", rng.choice(NAMES))
        tree = ("relay", *rng.sample([tree, other], 2))
    return tree


def program(seed, rules=False):
    """Returns an expression, its parameters, and some routes."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    tree = ("then", expression(rng, 2), ("add", expression(rng, 3), expression(rng, 2)))
    tree = with_rules(rng, tree) if rules else tree
    return tree, {name: numbers.normal(size=2) for name in NAMES}, numbers.integers(0, 6, (8, ROUTE_SIZE))


@jax.custom_vjp
def quantize(x, offset):
    return jnp.round(x + offset)


quantize.defvjp(lambda x, offset: (quantize(x, offset), None), lambda _, g: (g, None))


@jax.custom_vjp
def relay(x, y):
    return jnp.cos(x) * y


relay.defvjp(lambda x, y: (relay(x, y), jnp.cos(x)), lambda factor, g: (None, g * factor))


def in_jax(tree, p, h, route):
    def run(tree, h=h, shift=0):
        return in_jax(tree, p, h, route + shift)

    match tree:
        case ("h",):
            return h
        case ("param", name):
            return p[name]
        case ("add", x, y):
            return run(x) + run(y)
        case ("mul", x, y):
            return jnp.sin(run(x)) * run(y)
        case ("then", x, y):
            return run(y, run(x))
        case ("switch", entry, *branches):
            return lax.switch(route[entry] % len(branches), [lambda h, x=x: run(x, h) for x in branches], h)
        case ("scan", length, reverse, use_outputs, x, y):

            def step(carry, i):
                return (run(x, carry[1], i), carry[0]), run(y, carry[0], i)

            carry, outputs = lax.scan(step, (h, p["a"]), jnp.arange(length), reverse=reverse)
            return carry[0] + outputs.sum(0) if use_outputs else carry[0]
        case ("fori", length, x):
            return lax.fori_loop(0, length, lambda i, h: run(x, h, i), h)
        case ("jit", x):
            return jax.jit(lambda h: run(x, h))(h)
        case ("remat", x):
            return jax.checkpoint(lambda h: run(x, h))(h)
        case ("detach", x):
            return lax.stop_gradient(run(x))
        case ("round", x):
            return jnp.round(run(x))
        case ("zero", x):
            return run(x) * 0
        case ("compare", x):
            return (run(x) > 0) * h
        case ("quantize", x):
            return quantize(h, run(x))
        case ("relay", x, y):
            return relay(run(x), run(y))


def jax_loss(tree):
    return lambda p, route: in_jax(tree, p, jnp.ones(2), route).sum()
