"""What differentiation assumes of JAX's equations: their names and parameters, and how to rerun them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from functional_optim.jax_compat import jaxprs, mesh_axes, primitives, transposes
from functional_optim.jax_compat.control_flow import can_be_linearized, control_of, rerun

X = np.array([1.0, 2.0])


def last(f, *args):
    return jax.make_jaxpr(f)(*(args or (X,))).eqns[-1]


def sharded(f, out_specs=jax.P("data"), **options):  # noqa: B008
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P("data"), out_specs=out_specs, **options)


def scanned(x):
    return lax.scan(lambda h, y: (h * x + y, h), x, jnp.ones((3, 2)), reverse=True)


CONTROLS = {
    "jit": (jax.jit(lambda x: x * 2), "call"),
    "remat": (jax.checkpoint(lambda x: x * 2), "call"),
    "shard_map": (sharded(lambda x: x * 2), "call"),
    "scan": (scanned, "scan"),
}


@pytest.mark.parametrize(("f", "kind"), CONTROLS.values(), ids=CONTROLS)
def test_a_call_or_a_scan_can_be_run_again_with_notes(f, kind):
    notes = []

    def run(eqn, operands):
        if (found := control_of(eqn)) is None:
            return jaxprs.bind(eqn, operands)
        control, (body,) = found
        results, note = rerun(control, lambda *xs: (jaxprs.evaluate(body, xs), jnp.array(True)), operands)
        notes.append((control.kind, note.size))
        return results

    results = jax.jit(lambda x: jaxprs.evaluate(jax.make_jaxpr(f)(x), [x], run))(X)
    jax.tree.map(np.testing.assert_array_equal, results, jax.tree.leaves(f(X)))
    assert notes == [(kind, 3 if kind == "scan" else 2 if f is CONTROLS["shard_map"][0] else 1)]


def test_the_operands_of_loops_and_branches():
    assert control_of(last(scanned))[0][3:] == (0, 1, 1, 3, True)
    loop = last(lambda x, y: lax.while_loop(lambda h: h[0] < y[0], lambda h: h + x, x), X, X)
    assert control_of(loop)[0][3:6] == (1, 1, 1)
    control, branches = control_of(last(lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)))
    assert (control.kind, control.first, control.by_platform, len(branches)) == ("branch", 1, False, 2)
    assert control_of(last(lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos)))[0].by_platform


def test_the_layout_of_a_shard_map():
    control, _ = control_of(last(sharded(lambda x: (x, lax.psum(x, "data")), (jax.P("data"), jax.P()))))
    assert control.manual_axes == {"data"}
    assert control.devices == (("data", 2),)
    assert [control.splits("out_specs", i) for i in range(2)] == [(("data",),), ((),)]


def test_our_own_step_is_read_as_its_portable_function():
    opt = fo.sgd(0.1)
    jaxpr = jax.make_jaxpr(lambda x: opt.step(x, x, opt.init(x)))(X)

    def is_followed(eqn):
        found = eqn.primitive.name == "functional_optim_dispatch" and control_of(eqn)
        return found and found[0].kind == "call" and len(found[1][0].out_avals) == len(eqn.outvars)

    assert jaxprs.holds(jaxpr, is_followed)


def custom_vjp(x):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return f(x)


ROLES = [
    (lax.stop_gradient, "stop"),
    (lambda x: lax.optimization_barrier((x, x)), "pairs"),
    (lambda x: jax.device_put((x, x)), "pairs"),
    (lambda x: lax.sort((x, x)), "pairs"),
    (custom_vjp, "vjp"),
    (jax.nn.relu, "jvp"),
    (lambda x: x.reshape(2, 1), "view"),
    (lambda x: x.at[0].add(1), "all"),
    (lambda x: lax.reduce(x, 0.0, lambda a, b: a + 2 * b, [0]), "all"),
    (lambda x: lax.custom_linear_solve(lambda y: y, x, lambda _, y: y), "vjp"),
    (jax.custom_batching.sequential_vmap(lambda x: x), "wrapper"),
]


@pytest.mark.parametrize(("f", "role"), ROLES)
def test_roles(f, role):
    assert primitives.role_of(last(f)) == role


def test_a_transformed_mask_is_no_mask():
    assert not primitives.is_mask(last(jax.vmap(primitives.zeros_unless_taken), X > 1, X))
    masked = functools.partial(primitives.zeros_unless_taken, True)
    assert not primitives.is_mask(last(lambda x: jax.jvp(masked, (x,), (x,))))


def test_types_that_carry_gradients():
    values = [X, 1j, X > 0, np.arange(2), jax.random.key(0), "name", None]
    assert list(map(jaxprs.is_differentiable, values)) == [True, True] + [False] * 5
    refs = [last(lambda x: jax.new_ref(x)[...], value).invars[0].aval for value in (X, np.arange(2))]
    assert list(map(primitives.is_ref, refs)) == [True, False]


def test_effects_that_a_custom_rule_may_have():
    assert can_be_linearized(jax.make_jaxpr(lambda x: jax.debug.print("{}", x, ordered=True))(X))
    assert not can_be_linearized(jax.make_jaxpr(lambda x: jax.experimental.io_callback(print, None, x))(X))


@pytest.mark.parametrize("check_vma", [True, False])
def test_axes_inside_a_shard_map(check_vma):
    def inspect(x):
        collective = last(lambda x: lax.psum(x, "data"), x)
        assert primitives.collective_axes(collective) == {"data"}
        assert transposes.meaning_of(collective) == "all_reduce"
        assert transposes.reduced_axes(collective) == mesh_axes.manual_axes() == ("data",)
        assert not primitives.collective_axes_within(jax.make_jaxpr(lambda x: x * 2)(x))
        assert not mesh_axes.is_uniform(x, ["data"])
        assert mesh_axes.is_uniform(lax.psum(x, "data"), ["data"]) == check_vma
        return lax.psum(x, "data") * x

    assert not primitives.collective_axes(last(sharded(inspect, check_vma=check_vma)))


BACKWARD = {
    "gather": (lambda t: t[np.array([2, 0])], "place"),
    "dynamic_slice": (lambda t: lax.dynamic_slice_in_dim(t, jnp.array(1), 1), "place"),
    "slice": (lambda t: t[1:], "place"),
    "twice": (lambda t: t * t, "sum"),
    "transpose": (lambda t: t.mT * 2, "view"),
}


@pytest.mark.parametrize(("f", "meaning"), BACKWARD.values(), ids=BACKWARD)
def test_the_last_equation_of_a_gradient(f, meaning):
    jaxpr = jax.make_jaxpr(jax.grad(lambda t: f(t).sum()))(np.ones((3, 2, 2)))
    assert transposes.meaning_of(jaxpr.eqns[-1]) == meaning
    assert transposes.placed_outputs(jaxpr) == [meaning == "place"]
    if meaning == "place":  # the background is the literal zero, or its broadcast
        atom = jaxpr.eqns[-1].invars[transposes.placement_of(jaxpr.eqns[-1])[0]]
        sources = [eqn.invars[0] for eqn in jaxpr.eqns if eqn.outvars[0] is atom]
        assert transposes.is_zero((sources or [atom])[0])


def test_views_of_inputs_are_repeated_and_not_saved():
    jaxpr = jax.make_jaxpr(lambda x, w, unread: (jnp.sin(x), w.T.astype("float32"), jnp.cos(x)))(
        X, np.eye(2), X
    )
    excerpt, sources = jaxprs.split_off_views(jaxpr, 1)
    assert sources == [(True, 1), (False, 2)]
    assert jaxprs.evaluate(excerpt, [np.tri(2), X])[0].tolist() == [[1, 1], [0, 1]]
    assert jaxprs.without_unread_inputs(jaxpr)[1] == [0, 1]


def test_dead_code_does_not_run():
    def fail(_):
        raise AssertionError

    assert jaxprs.without_dead_code(lambda: (jax.pure_callback(fail, X, X), jnp.sum(X))[1]) == 3
