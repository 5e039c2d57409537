"""What the evaluation of a user's schedule assumes of JAX and XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functional_optim.jax_compat.float64 import call_in_float64
from functional_optim.jax_compat.numpy_constants import closes_over_numpy
from functional_optim.jax_compat.python_rounding import draws_random_numbers, replay


@pytest.mark.usual_compiler
@pytest.mark.filterwarnings("error")
def test_float64_survives_lowering_batching_and_differentiation(x32):
    def lost_in_float32(x):
        wide = x.astype(jnp.float64)
        return (jnp.cumsum(jnp.stack([wide**2, 1e9, -1e9]))[-1]).astype(jnp.float32)

    compiled = jax.jit(lambda x: call_in_float64(lost_in_float32, x))
    values, slopes = jax.vmap(jax.value_and_grad(compiled))(jnp.array([1.0, 3.0]))
    assert (values.tolist(), slopes.tolist(), values.dtype) == ([1, 9], [2, 6], jnp.float32)


@pytest.mark.usual_compiler
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, lambda f: lambda x: jax.lax.cond(x > 0, f, lambda x: (x, x), x)]
)
def test_a_replay_rounds_as_python_does(wrap):
    traced = jax.make_jaxpr(wrap(lambda x: (jnp.floor(x / 49), 1 - (x + 951) * 0.001)))(49.0)
    np.testing.assert_array_equal(jax.jit(lambda x: replay(traced, traced.consts, x))(49.0), [1, 0])


def test_random_numbers_are_found():
    assert draws_random_numbers(jax.make_jaxpr(jax.random.normal)(jax.random.key(0)))
    assert not draws_random_numbers(jax.make_jaxpr(jnp.sort)(jnp.ones(2)))


def test_only_a_numpy_array_from_outside_the_function_is_found():
    table = np.arange(3.0)

    def found(function):
        return closes_over_numpy(lambda: jax.make_jaxpr(lambda x: function(x))(1.0))

    assert found(lambda x: table * x)
    assert found(jax.jit(lambda x: table * x))
    assert not found(lambda x: np.arange(3.0) * jnp.array([1, 2, 3]) * x)
