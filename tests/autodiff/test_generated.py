"""Generated programs: no gradient that `jax.grad` finds is dropped or changed."""

import jax
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.gradients.leaves import unzeroed
from tests.autodiff.kinds import assert_dense_equal
from tests.autodiff.programs import jax_loss, program


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("seed", range(100, 105))
def test_values_are_those_of_jax(seed):
    tree, params, routes = program(seed)
    loss = jax.jit(jax_loss(tree))
    both = jax.jit(lambda *args: (fo.value_and_grad(loss)(*args), jax.value_and_grad(loss)(*args)))
    for route in routes:
        (value, grads), (expected_value, expected) = both(params, route)
        np.testing.assert_allclose(value, expected_value, rtol=1e-12)
        assert_dense_equal(grads, expected)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("seed", range(200, 204))
def test_chains_of_custom_rules_and_shared_buffers_change_no_value(seed):
    tree, params, routes = program(seed, rules=True)
    loss = jax_loss(tree)
    both = jax.jit(lambda *args: (unzeroed(fo.grad(loss)(*args)), jax.grad(loss)(*args)))
    for route in routes:
        assert_dense_equal(*both(params, route))
