"""Each pair of the recipes in the docs, against a plain loop that knows only arrays and `None`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import functional_optim as fo

RNG = np.random.default_rng(0)
PARAMS = {
    "trunk": RNG.normal(size=4),
    "heads": list(RNG.normal(size=(3, 4))),
    "stack": RNG.normal(size=(4, 4)),
}
# Three steps of four examples. The third head and the last slice are idle, and others are at times.
BATCHES = list(
    zip(
        RNG.normal(size=(3, 4, 4)),
        np.array([[0, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1]]),
        np.array([[0, 1, 0, 0], [2, 2, 2, 2], [0, 2, 1, 0]]),
        strict=True,
    )
)
OPTIONS = {"lr": 0.1, "eps": 1e-3}
RECIPES = ["scan", "cond", "shard_map", "unfreeze", "scaler", "chain", "init_sharded"]
# An optax chain has no scaler's step, and `init_sharded` takes only our own optimizers.
PAIRS = [
    p for p in itertools.combinations(RECIPES, 2) if p not in [("scaler", "chain"), ("chain", "init_sharded")]
]


def loss_fn(params, x, task, row):
    h = jnp.tanh(x * params["trunk"] + params["stack"][row])
    heads = [lambda head=head: jnp.sin(h @ head) for head in params["heads"]]
    return heads[task]() if isinstance(task, int) else jax.lax.switch(task, heads)


@functools.cache
def plain_loop(unfreeze):
    opt, params = fo.adamw(**OPTIONS, max_grad_norm=0.5), {**PARAMS, "stack": list(PARAMS["stack"])}
    state = opt.init(params)
    for count, (xs, tasks, rows) in enumerate(BATCHES):
        examples = list(zip(xs, tasks.tolist(), rows.tolist(), strict=True))
        grads = jax.jit(jax.grad(lambda p, examples=examples: sum(loss_fn(p, *e) for e in examples) / 4))(
            params
        )
        for name, used in (("heads", tasks), ("stack", rows)):
            grads[name] = [grad if i in used else None for i, grad in enumerate(grads[name])]
        if unfreeze and count < 1:
            grads["trunk"] = None
        params, state = opt.step(params, grads, state)
    return {**params, "stack": np.stack(params["stack"])}


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("recipes", PAIRS, ids="+".join)
def test_two_recipes_compose(recipes):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    scaler, stacked = fo.GradScaler(enabled="scaler" in recipes), {"stack": 0}
    opt = fo.adamw(**OPTIONS, stacked=stacked, max_grad_norm=None if "chain" in recipes else 0.5)
    clip = optax.stateless(lambda grads, _: fo.clip_grad_norm(grads, 0.5)[0])
    tx = optax.chain(clip, opt) if "chain" in recipes else opt

    def summed(params, scaler_state, batch):
        def add(grads, example):
            new = fo.grad(lambda p: scaler.scale(loss_fn(p, *example), scaler_state), sparse="stack")(params)
            return fo.accumulate(grads, new, weight=1 / 4), None

        if "scan" in recipes:
            return jax.lax.scan(add, fo.absent_like(params, stacked=stacked), batch)[0]
        return functools.reduce(lambda grads, example: add(grads, example)[0], zip(*batch, strict=True), None)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    def over_replicas(params, scaler_state, batch):
        grads = summed(jax.lax.pcast(params, "data", to="varying"), scaler_state, batch)
        return fo.distributed.all_reduce(grads, "data", mean=False)

    def step(params, state, scaler_state, grads):
        if "unfreeze" in recipes:
            grads = fo.freeze(grads, "trunk", when=(state[1] if "chain" in recipes else state).count < 1)
        if "chain" not in recipes:
            return scaler.step(opt, params, grads, state, scaler_state)
        dense, present = fo.densify(grads, params)
        updates, state = tx.update(dense, state, params, present=present)
        return optax.apply_updates(params, updates), state, scaler_state

    @jax.jit
    def train_step(carry, held, batch, is_last):
        grads = (over_replicas if "shard_map" in recipes else summed)(carry[0], carry[2], batch)
        if "cond" not in recipes:
            return step(*carry, grads), held
        held = fo.accumulate(held, grads)
        empty = fo.absent_like(carry[0], stacked=stacked)
        return jax.lax.cond(is_last, lambda: (step(*carry, held), empty), lambda: (carry, held))

    on_mesh = {"shard_map", "init_sharded"} & {*recipes}
    put = functools.partial(jax.device_put, device=jax.NamedSharding(mesh, P()) if on_mesh else None)
    params = put(PARAMS)
    state = (
        fo.distributed.init_sharded(opt, params, "data")
        if "init_sharded" in recipes
        else put(tx.init(params))
    )
    carry, held = (params, state, put(scaler.init())), put(fo.absent_like(params, stacked=stacked))
    for batch in BATCHES:
        for part in [slice(2), slice(2, 4)] if "cond" in recipes else [slice(4)]:
            carry, held = train_step(carry, held, [column[part] for column in batch], part.stop == 4)
    for found, expected in zip(
        *map(jax.tree.leaves, (carry[0], plain_loop("unfreeze" in recipes))), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)
