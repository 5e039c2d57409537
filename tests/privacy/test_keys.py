"""A state that gets no key draws fresh secrets, however `init` is called."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.privacy.setups import private

DP = private(noise_multiplier=1.0)
PARAMS = {"w": jnp.zeros(4)}


def keys(params=PARAMS):
    state = DP.init(params)
    return jnp.stack([state.noise_key, state.sampling_key])


CALLS = {
    "eager": keys,
    "jit": jax.jit(keys),
    "twice in one jit": jax.jit(lambda: jnp.stack([keys(), keys()])),
    "vmap over parameters": lambda: jax.vmap(keys)({"w": jnp.zeros((3, 4))}),
    "vmap over something else": jax.jit(lambda: jax.vmap(lambda _: jax.jit(keys)())(jnp.zeros(3))),
    "scan": jax.jit(lambda: jax.lax.map(lambda _: keys(), jnp.zeros(3))),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_key_comes_twice(call):
    drawn = np.stack([call(), call()]).reshape(-1, 2)
    assert len(np.unique(drawn, axis=0)) == len(drawn)


@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_all_devices_get_the_same_key(axes, wrap):
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axes,), devices=jax.devices("cpu"))):
        state = wrap(DP.init)(jax.device_put(PARAMS, jax.P("data")))
    shards = [tuple(shard.data.tolist()) for shard in state.noise_key.addressable_shards]
    assert len(shards) == 4 and len(set(shards)) == 1


def test_the_state_has_the_same_form_with_a_key_and_without():
    assert jax.eval_shape(DP.init, PARAMS) == jax.eval_shape(DP.init, PARAMS, jax.random.key(0))


def test_a_key_is_never_folded_into_a_program():
    with pytest.raises(ValueError, match="ensure_compile_time_eval"):
        jax.jit(jax.ensure_compile_time_eval()(keys))()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_runs_of_a_differentiated_loop_do_not_share_a_key(wrap):
    def runs(x):
        drawn = jax.lax.map(lambda _: x * keys(), jnp.zeros(3))
        return drawn.sum(), drawn

    try:
        _, drawn = wrap(jax.grad(runs, has_aux=True))(1.0)
    except ValueError as error:  # on a JAX that would move the draw out of the loop
        assert "being differentiated" in str(error)
    else:
        assert len(np.unique(drawn)) == drawn.size
