"""Random losses, as syntax trees, and their meaning in JAX. `torch_twin.py` has their meaning in PyTorch.

An expression maps a running value `h` to a vector. It reads parameters by name, and takes each branch and
each row by an entry of the integer vector `route`, which a loop or a `vmap` shifts for each turn.
"""

import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NAMES, EXPERTS = "abcdefgh", "ijk"
ROUTE_SIZE, ROWS, LAYERS = 5, 5, 3
SPARSE = ["table", "stack"]
FLAT = {"round": jnp.round, "sign": jnp.sign, "floor": jnp.floor, "zero": lambda x: x * 0}


class Program(NamedTuple):
    tree: tuple
    params: dict
    routes: np.ndarray
    sparse: list | None
    order: str  # "first", or how a second derivative is taken


class Writer:
    """Writes expressions from a random part of the language, so that small programs dwell on few features."""

    def __init__(self, rng):
        self.rng = rng
        extras = ["scan", "fori", "layers", "jit", "remat", "vmap", "ref", "quantize", "relay", "ste", "pick"]
        self.kinds = [
            "add",
            "mul",
            "then",
            "switch",
            "switch",
            "cond",
            "flat",
            "cut",
            *rng.sample(extras, 3) * 2,
        ]
        self.leaves = ["param"] * 4 + ["h"] + rng.sample(["row", "rows", "layer", "complex", "empty"] * 2, 3)

    def leaf(self, within):
        kind = "slice" if "layers" in within and self.rng.random() < 0.5 else self.rng.choice(self.leaves)
        if kind == "empty":
            return (kind, self.rng.choice(["leaf", "part", "lookup"]))
        return (kind, self.rng.choice(NAMES) if kind == "param" else self.rng.randrange(ROUTE_SIZE))

    def experts(self):
        """A switch whose branches have parameters of their own, and see each other's with slope zero.

        Only such parameters share a buffer, and random expressions would rarely have any.
        """
        rng = self.rng

        def flat(x):
            return ("mul", ("flat", rng.choice(list(FLAT)), ("param", rng.choice(EXPERTS))), x)

        a, b, c = (("mul", ("h", 0), ("param", name)) for name in EXPERTS)
        a, b, c = (flat(x) if rng.random() < 0.4 else x for x in (a, b, c))
        entry = rng.randrange(ROUTE_SIZE)
        tree = ("switch", entry, a, b, c)
        if rng.random() < 0.4:
            inner = ("cond", rng.randrange(ROUTE_SIZE), a, b)
            tree = ("cond", entry, flat(inner) if rng.random() < 0.4 else inner, c)
        tree = rng.choice([tree, tree, tree, ("jit", tree), ("remat", tree), ("vmap", tree)])
        return flat(tree) if rng.random() < 0.2 else tree

    def expression(self, depth, within=frozenset()):
        rng = self.rng
        if depth == 0:
            return self.leaf(within)
        kind = rng.choice(self.kinds)
        if kind == "ref" and within & {
            "vmap",
            "remat",
            "scan",
            "fori",
            "layers",
        }:  # JAX has no derivative there
            kind = "add"
        x, y, z = (
            self.expression(rng.randrange(depth) if i else depth - 1, within | {kind}) for i in range(3)
        )
        x, y = (
            rng.sample([x, y], 2) if kind not in ("fori", "jit", "remat", "vmap", "flat", "cut") else (x, y)
        )
        entry = rng.randrange(ROUTE_SIZE)
        match kind:
            case "add" | "mul" | "then" | "quantize" | "relay" | "ste":
                return (kind, x, y)
            case "switch":
                return (kind, entry, x, y, z)
            case "cond" | "pick" | "ref":
                return (kind, entry, x, y)
            case "scan":
                return (kind, rng.randrange(4), rng.random() < 0.5, rng.random() < 0.5, x, y)
            case "layers":
                return (kind, rng.random() < 0.5, ("cond", entry, x, y))
            case "fori":
                return (kind, rng.randrange(4), x)
            case "flat":
                return (kind, rng.choice(list(FLAT)), x)
            case "cut":
                return (rng.choice(["detach", "compare"]), x)
        return (kind, x)


def uses(tree, *kinds):
    return tree[0] in kinds or any(uses(part, *kinds) for part in tree if isinstance(part, tuple))


def program(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    writer = Writer(rng)
    tree = ("then", writer.expression(1), ("add", writer.expression(rng.choice([2, 3])), writer.leaf(set())))
    if rng.random() < 0.35:
        tree = ("then", *rng.sample([tree, writer.experts()], 2))
    dtype = "float32" if rng.random() < 0.15 else "float64"
    shapes = dict.fromkeys(NAMES + EXPERTS, 2) | {"table": (ROWS, 2), "stack": (LAYERS, 2), "empty": 0}
    params = {name: numbers.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    params["z"] = (params["a"] * 1j + params["b"]).astype(np.result_type(dtype, np.complex64))
    orders = ["first"] * 8 + ["reverse", "first" if uses(tree, "quantize", "relay") else "forward"]
    order = "first" if uses(tree, "ref") else rng.choice(orders)
    sparse = SPARSE if rng.random() < 0.85 else None
    return Program(tree, params, numbers.integers(0, 30, (6, ROUTE_SIZE)), sparse, order)


@jax.custom_vjp
def quantize(x, offset):
    return jnp.round(x + offset)


quantize.defvjp(lambda x, offset: (quantize(x, offset), None), lambda _, g: (g, None))


@jax.custom_vjp
def relay(x, y):
    return jnp.cos(x) * y


relay.defvjp(lambda x, y: (relay(x, y), jnp.cos(x)), lambda factor, g: (None, g * factor))


@jax.custom_jvp
def straight_through(x, offset):
    return jnp.round(x + offset)


straight_through.defjvps(lambda tangent, *_: tangent, None)


@jax.custom_jvp
def pick(is_first, x, y):
    return lax.cond(is_first, lambda: x, lambda: y)


pick.defjvp(
    lambda primals, tangents: (pick(*primals), lax.cond(primals[0], lambda: tangents[1], lambda: tangents[2]))
)


def in_jax(tree, p, h, route, own):
    """`own` is the slice of the stack that the innermost scan over layers has reached."""

    def run(tree, h=h, shift=0, own=own):
        return in_jax(tree, p, h, route + shift, own)

    match tree:
        case ("h", _):
            return h
        case ("param", name):
            return p[name]
        case ("complex", _):
            return (p["z"] * p["z"] * (1 + 2j)).real
        case ("row", entry):
            return p["table"][route[entry] % ROWS]
        case ("rows", entry):
            return jnp.take(p["table"], jnp.stack([route[entry], route[0]]) % ROWS, axis=0).sum(0)
        case ("layer", entry):
            return p["stack"][route[entry] % LAYERS]
        case ("slice", _):
            return own
        case ("empty", "leaf"):
            return h + p["empty"].sum()
        case ("empty", "part"):
            return h + p["h"][:0].sum()
        case ("empty", "lookup"):
            return h + jnp.take(p["table"], route[:0], axis=0).sum(0)
        case ("add", x, y):
            return run(x) + run(y)
        case ("mul", x, y):
            return jnp.sin(run(x)) * run(y)
        case ("then", x, y):
            return run(y, run(x))
        case ("switch", entry, *branches):
            return lax.switch(route[entry] % len(branches), [lambda h, x=x: run(x, h) for x in branches], h)
        case ("cond", entry, x, y):
            return lax.cond(route[entry] % 2 == 0, lambda: run(x), lambda: run(y))
        case ("scan", length, reverse, use_outputs, x, y):

            def step(carry, i):
                return (run(x, carry[1], i), carry[0]), run(y, carry[0], i)

            carry, outputs = lax.scan(step, (h, p["a"]), jnp.arange(length), reverse=reverse)
            return carry[0] + outputs.sum(0) if use_outputs else carry[0]
        case ("layers", reverse, x):
            layers = p["stack"], jnp.arange(LAYERS)
            return lax.scan(lambda h, at: (run(x, h, at[1], at[0]), None), h, layers, reverse=reverse)[0]
        case ("fori", length, x):
            return lax.fori_loop(0, length, lambda i, h: run(x, h, i), h)
        case ("jit", x):
            return jax.jit(lambda h: run(x, h))(h)
        case ("remat", x):
            return jax.checkpoint(lambda h: run(x, h))(h)
        case ("vmap", x):
            return jax.vmap(lambda shift: run(x, h, shift))(jnp.array([0, 1])).sum(0)
        case ("ref", entry, x, y):
            total = jax.new_ref(jnp.zeros_like(h))
            total[...] += run(x)
            lax.cond(route[entry] % 2 == 0, lambda: jax.ref.addupdate(total, ..., run(y)), lambda: None)
            return total[...]
        case ("detach", x):
            return lax.stop_gradient(run(x))
        case ("compare", x):
            return (run(x) > 0) * h
        case ("flat", name, x):
            return FLAT[name](run(x))
        case ("quantize", x, y):
            return quantize(run(x), run(y))
        case ("relay", x, y):
            return relay(run(x), run(y))
        case ("ste", x, y):
            return straight_through(run(x), run(y))
        case ("pick", entry, x, y):
            return pick(route[entry] % 2 == 0, run(x), run(y))
    raise AssertionError(tree)


def jax_loss(tree):
    return lambda p, route: jnp.sin(in_jax(tree, p, jnp.ones(2, p["a"].dtype), route, None)).sum()
