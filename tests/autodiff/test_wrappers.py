"""Primitives that wrap a computation: JAX's rarer ones, its coming ones, our own, and unknown ones."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import compute_on, hijax, scheduling_groups, xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import functional_optim as fo
from tests.autodiff.kinds import assert_dense_equal, checked_kinds, kinds, letters
from tests.autodiff.test_branches import routed
from tests.autodiff.test_custom_rules import chained


def on_host(f):
    wrap = getattr(compute_on, "compute_on2", None) or compute_on.compute_on
    return wrap(f, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def with_metadata(f):
    if hasattr(xla_metadata, "xla_metadata_call2"):
        return xla_metadata.xla_metadata_call2(f, {"tag": "routed"})
    return scheduling_groups.xla_metadata_call(f, tag="routed")


@pytest.mark.parametrize(("wrap", "name"), [(on_host, "compute_on"), (with_metadata, "xla_metadata_call")])
def test_branches_are_followed_through_a_call_that_stays_in_the_program(wrap, name):
    assert checked_kinds(wrap(routed), letters("abcd"), 1) == "a b- c+"
    assert name in str(jax.make_jaxpr(fo.grad(wrap(routed)))(letters("abcd"), 1))


@contextlib.contextmanager
def flipped(flag):
    was = jax.config.values[flag]
    jax.config.update(flag, not was)
    try:
        yield
    finally:
        jax.config.update(flag, was)


# jax_scan3 is left out: JAX has no reverse mode for it yet.
UPGRADES = ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_softmax_custom_jvp"]
UPGRADES += ["jax_use_direct_linearize", "jax_remat_barrier_no_cotangents"]


@pytest.mark.parametrize("flag", [flag for flag in UPGRADES if flag in jax.config.values])
def test_absence_survives_an_upgrade_flag(flag):
    def loss(p, task):
        def layer(total, _):
            return total + routed(p, task) + chained(dict(zip("abc", map(p.get, "ade"), strict=True))), None

        total = jax.lax.scan(jax.checkpoint(layer), 0.0, length=2)[0]
        inside = jax.lax.cond(task > 0, lambda: layer(0.0, None)[0], lambda: jax.checkpoint(routed)(p, task))
        return jax.nn.softmax(jax.nn.relu(p["a"]))[0] + total + inside

    with flipped(flag):
        assert checked_kinds(loss, letters("abcdef"), 1) == "a b- c+ e"


def test_an_unknown_primitive_is_read_through_its_body():
    opaque = Primitive("opaque_call")
    opaque.def_abstract_eval(lambda x, y, jaxpr: x)
    mlir.register_lowering(opaque, lambda context, x, y, jaxpr: [x])
    ad.defjvp(opaque, lambda tangent, x, y, jaxpr: tangent, None)

    def loss(p):
        return opaque.bind(p["a"], p["b"], jaxpr=jax.make_jaxpr(lambda x, y: x)(p["a"], p["b"])).sum()

    assert checked_kinds(loss, letters()) == checked_kinds(jax.jit(loss), letters()) == "a"


class Square(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval, aval), aval, {}
        super().__init__()

    def expand(self, x, unused):
        return x * x

    def vjp_fwd(self, nonzero, x, unused):
        return self(x, unused), x

    def vjp_bwd(self, x, g, accumulator, unused):
        accumulator.accum(2 * x * g)


def test_a_primitive_of_the_users_that_has_only_a_backward_rule():
    def loss(p, task):
        square = Square(jax.typeof(p["c"]))
        return jax.lax.switch(task, [lambda name=name: square(p[name], p["c"]).sum() for name in "ab"])

    assert checked_kinds(loss, letters(), 0) == "a+ b-"


def head(p, task):
    return jax.lax.switch(task, [lambda name=name: (p[name] ** 3).sum() for name in "abc"])


def adapted(opt, update, p, inner_task, outer_task):
    grads, state = fo.grad(head)(p, inner_task), opt.init(p)
    if update:
        return head(jax.tree.map(jnp.add, p, opt.update(grads, state, p)[0]), outer_task)
    return head(opt.step(p, grads, state)[0], outer_task)


@pytest.mark.parametrize(
    ("opt", "update"), [(fo.sgd(0.1), False), (fo.adamw(0.1), False), (fo.sgd(0.1, momentum=0.9), True)]
)
def test_through_our_own_step_an_idle_leaf_stays_absent(opt, update):
    loss = functools.partial(adapted, opt, update)
    both = jax.jit(lambda *args: (fo.grad(loss)(*args), jax.grad(loss)(*args)))
    for tasks, expected in [((0, 0), "a+ b- c-"), ((0, 1), "a- b+ c-")]:
        grads, dense = both(letters("abcd"), *tasks)
        assert kinds(grads) == expected
        assert_dense_equal(grads, dense)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(("served", "expected"), [("a", "a"), ("ab", "a b")])
def test_a_linear_call_reaches_what_its_transposition_serves(served, expected, wrap):
    def transposed(_, g):
        return {name: jnp.full(2, g) if name in served else jnp.zeros(2) for name in "abc"}

    def loss(p):
        return jax.custom_derivatives.linear_call(lambda _, p: p["a"].sum(), transposed, (), p)

    assert checked_kinds(wrap(loss), letters()) == expected


def test_an_operation_without_a_body_reaches_all_its_inputs():
    kernel = Primitive("kernel")
    kernel.def_abstract_eval(lambda x, y: x)
    mlir.register_lowering(kernel, lambda context, x, y: [x])
    ad.defjvp(kernel, lambda tangent, x, y: tangent, None)
    assert checked_kinds(lambda p: kernel.bind(p["a"], p["b"]).sum(), letters()) == "a b"
