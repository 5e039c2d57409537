"""Gradients that share a buffer, as the experts of a switch do, on their way to the step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.gradients.leaves import shared_value, zeroed_while_absent

SCALER = fo.GradScaler(init_scale=4)
KEEP_SHARING = {
    "mask": lambda g: fo.mask(g, [jnp.array(True), jnp.array(False), True]),
    "mask of slices": lambda g: fo.mask(g, jnp.array([True, False])),
    "freeze": lambda g: fo.freeze(g, "0", jnp.array(True)),
    "accumulate": lambda g: fo.accumulate(None, g, weight=0.5),
    "zero_grad": lambda g: fo.zero_grad(g, set_to_none=False),
    "clip_grad_norm": lambda g: fo.clip_grad_norm(g, 1.0)[0],
    "clip_grad_norm 1": lambda g: fo.clip_grad_norm(g, 1.0, 1)[0],
    "clip_grad_value": lambda g: fo.clip_grad_value(g, 3.5),
    "unscale": lambda g: SCALER.unscale(g, SCALER.init())[0],
}
OTHERS = {
    "sum": lambda g: fo.accumulate(g, g[::-1]),
    "carry": lambda g: fo.accumulate(fo.absent_like([jnp.ones(2)] * 3), g),
    "jit": jax.jit(lambda g: g),
}


@pytest.mark.parametrize("name", KEEP_SHARING | OTHERS)
def test_sharing_changes_no_result(name):
    @jax.jit
    def both(value, flags):
        call = (KEEP_SHARING | OTHERS)[name]
        shared = call([zeroed_while_absent(value, flag) for flag in flags])
        apart = call([fo.Maybe(jnp.where(flag, value, 0), flag) for flag in flags])
        if name in KEEP_SHARING:
            assert len({id(shared_value(grad)) for grad in shared}) == 1
        return [(fo.densify(grads, [value] * 3), fo.grad_norm(grads)) for grads in (shared, apart)]

    for flags in np.array([[1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 0, 0]], bool):
        value = jnp.array([3.0, 4.0] if flags.any() else [np.nan] * 2)
        found, expected = (np.hstack(jax.tree.leaves(side)) for side in both(value, flags))
        np.testing.assert_allclose(found, expected, rtol=1e-15, equal_nan=False)


@pytest.mark.usual_compiler
def test_the_norm_reads_a_shared_buffer_once():
    def norm(value, index):
        return fo.grad_norm([zeroed_while_absent(value, index == i) for i in range(16)])

    def bytes_read(function):
        return jax.jit(function).lower(jnp.ones(10**5), 3).compile().cost_analysis()["bytes accessed"]

    assert bytes_read(norm) < 1.1 * bytes_read(lambda value, index: fo.grad_norm(fo.Maybe(value, index == 0)))


@pytest.mark.usual_compiler
def test_a_switchs_experts_still_share_their_gradient_at_the_step(x32):
    experts, opt = [jnp.ones((128, 128))] * 16, fo.adamw()

    def temporary_bytes(grad):
        def step(experts, state, x, index):
            # No matrix product, since cuBLAS's workspace would count among the temporaries.
            grads = grad(lambda p: jax.lax.switch(index, [lambda w=w: jnp.sum((x * w) ** 2) for w in p]))(
                experts
            )
            unscaled, _ = SCALER.unscale(fo.accumulate(None, grads, weight=0.5), SCALER.init())
            clipped, _ = fo.clip_grad_norm(fo.clip_grad_value(fo.freeze(unscaled, "3", index < 9), 1.0), 1.0)
            return opt.step(experts, clipped, state)

        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(experts, opt.init(experts), jnp.ones(128), 0)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(fo.grad) < 4 * experts[0].nbytes < temporary_bytes(jax.grad)
