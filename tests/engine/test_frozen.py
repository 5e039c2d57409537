"""`frozen=`: no state, no work, outside the norm, any dtype."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from tests.engine.optimizers import ALL, matrices
from tests.support import assert_same_bits, require

BASE = {
    "codes": jnp.arange(6, dtype=jnp.int8),
    "packed": jnp.ones(3, jnp.uint32),
    "scale": jnp.array([-0.0, jnp.nan]),
    "tiny": jnp.ones(2, jnp.float8_e4m3fn),
    "mask": jnp.array([True, False]),
}


@pytest.mark.parametrize("name", ALL)
def test_no_constructor_keeps_state_for_them(name):
    state = jax.eval_shape(ALL[name](frozen="base.*").init, {"base": BASE, "lora": matrices()})
    assert not any(jax.tree.leaves(tree["base"]) for tree in state.slots.values())


def test_their_gradients_affect_nothing():
    options = {"max_grad_norm": 0.5, "skip_nonfinite": True, "master_weights": True}
    opt, alone = fo.adamw(0.1, frozen="base.*", **options), fo.adamw(0.1, **options)
    params = {"base": BASE, "lora": matrices()}
    grads = jax.grad(lambda p: p["base"]["scale"].prod() + p["lora"]["a"].sum(), allow_int=True)(params)
    new, state = opt.step(params, grads, opt.init(params))
    assert_same_bits(new["base"], BASE)
    assert_same_bits(new["lora"], alone.step(params["lora"], grads["lora"], alone.init(params["lora"]))[0])
    assert state.steps.tolist() == [0] * len(BASE) + [1, 1]
    updated = optax.apply_updates(params, opt.update(grads, opt.init(params), params)[0])
    assert_same_bits(updated["base"], BASE)
    chex.assert_trees_all_close(updated["lora"], new["lora"])


def test_it_matches_parameters_that_torch_is_not_given():
    torch = require("torch")
    params, opt = matrices(), fo.adamw(0.1, frozen="a", max_grad_norm=0.5)
    b = torch.tensor(np.asarray(params["b"]), requires_grad=True)
    theirs, state = torch.optim.AdamW([b], 0.1), opt.init(params)
    for seed in (1, 2):
        b.grad = torch.tensor(np.asarray(matrices(seed)["b"]) * seed)
        torch.nn.utils.clip_grad_norm_([b], 0.5)
        theirs.step()
        params, state = opt.step(params, jax.tree.map(lambda g, s=seed: g * s, matrices(seed)), state)
    np.testing.assert_allclose(params["b"], b.detach(), rtol=1e-12)


@pytest.mark.usual_compiler
def test_a_compiled_step_does_not_compute_their_gradients():
    params = {"base": jnp.ones((512, 512)), "lora": jnp.ones(512)}

    def products(opt):
        def step(p, state):
            return opt.step(p, fo.grad(lambda p: jnp.tanh(p["base"] @ p["base"] + p["lora"]).sum())(p), state)

        program = jax.jit(step).lower(params, opt.init(params)).compile().as_text()
        return program.count(" dot(") + program.count('custom_call_target="__cublas')

    assert (products(fo.sgd(frozen="base")), products(fo.sgd())) == (1, 3)


def test_extend_starts_training_what_was_frozen():
    params, before, after = matrices(), fo.adam(frozen="a"), fo.adam()
    state = before.step(params, params, before.init(params))[1]
    state = after.step(params, params, after.extend(state, params, params))[1]
    assert after.step_counts(params, state) == {"a": 1, "b": 2}


def test_bad_input():
    params = matrices()
    with pytest.raises(ValueError, match="'bse.\\*' of frozen= matches no parameter.*'a', 'b'"):
        fo.adam(frozen="bse.*").init(params)
    with pytest.raises(TypeError, match=r"'codes' is int8\[6\].*frozen="):
        fo.adam(frozen="mask").init(BASE)
    with pytest.raises(ValueError, match="'a' holds 'exp_avg'.* frozen.*fo.freeze"):
        fo.adam(frozen="a").step(params, params, fo.adam().init(params))
