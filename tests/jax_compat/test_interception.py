"""What differentiation assumes of JAX's traces, and of primitives that are defined outside it."""

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.gradients.autodiff.presence.findings import find
from functional_optim.gradients.autodiff.presence.tape import Tape
from functional_optim.jax_compat import linear_maps
from functional_optim.jax_compat.control_flow import rerun
from functional_optim.jax_compat.interception import (
    differentiation,
    has_tangent,
    intercepted,
    without_tangent,
)
from functional_optim.jax_compat.primitives import name_of

X = np.array([1.0, 2.0])


class Names(list):
    def operation(self, operation, operands, run):
        self.append(name_of(operation))
        return run(operands)

    def alias(self, values, copies):
        pass

    def shard_map(self, control, body, operands):
        self.append(control.name)
        return rerun(control, lambda *blocks: (body(*blocks), {}), operands)[0]


def test_every_operation_is_seen_even_when_jit_has_a_fast_path_for_it():
    x, doubled = jnp.asarray(X), jax.jit(lambda x: x * 2)
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(jax.lax.neg, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    doubled(x)
    with intercepted(names := Names()):
        results = doubled(x), doubled(x), jax.nn.relu(x), jax.vmap(jax.lax.sin)(x), sharded(x)
    assert names == ["jit", "jit", "custom_jvp_call", "sin", "shard_map", "neg"]
    assert np.asarray(results[-1]).tolist() == [-1, -2]


def test_only_what_moves_has_a_tangent():
    def outer(y):
        def inner(x):
            values = x * y, y, jnp.round(x), jax.lax.stop_gradient(x)
            assert [has_tangent(value, differentiation()) for value in values] == [True, False, False, False]
            return values[0]

        return jax.grad(inner)(1.0)

    assert jax.grad(outer)(2.0) == 1


def test_a_value_that_was_computed_unseen_may_come_from_any_input():
    def f(x, y):
        tape = Tape([x, y])
        for loss, reached in [(x, [0]), (x * 2, [0, 1])]:
            assert list(find(*tape.result(loss), frozenset(), frozenset(), ()).inputs) == reached
        return x

    jax.vjp(f, 1.0, 2.0)


def test_a_linear_map_runs_forward_and_is_transposed_by_its_rule():
    seen = []

    class Rule:
        def needs(self, results):
            return results

        def forward(self, known, tangents):
            return {0: known[0] * tangents[0], 1: tangents.get(1)}

        def transposed(self, known, cotangents):
            seen.append(list(cotangents))
            return {0: cotangents[0] * 10}

    def f(x):
        looped = jax.lax.while_loop(lambda _: False, lambda h: h + h, x)  # JAX could not transpose it
        return linear_maps.apply(Rule(), [X], {0: x, 1: looped}, dict.fromkeys([0, 1], jax.typeof(X)))[0]

    assert f(X).tolist() == jax.jit(f)(X).tolist() == jax.jvp(f, (X,), (X,))[1].tolist() == [1, 4]
    assert jax.vmap(f)(X[None]).tolist() == [[1, 4]]
    assert jax.linear_transpose(f, X)(X)[0].tolist() == [10, 20]
    assert seen == [[0]]  # nothing reads the second result


def test_removing_a_tangent_keeps_the_outer_one():
    def inner(x):
        return x * without_tangent(x)

    assert jax.value_and_grad(jax.grad(inner))(3.0) == (3, 1)
