"""Absence that follows the branch taken."""

import functools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import assert_dense_equal, checked_kinds, kinds, letters


def routed(p, task):
    heads = [lambda h: h * p["b"], lambda h: h + p["c"], lambda h: h * lax.stop_gradient(p["b"])]
    return lax.switch(task, heads, jnp.sin(p["a"])).sum()


def patterns(loss, params, inputs):
    """The kinds of gradient for each input, from one compiled program, checked against `jax.grad`."""
    both = jax.jit(lambda p, x: (fo.grad(loss)(p, x), jax.grad(loss)(p, x)))
    found = []
    for value in inputs:
        grads, expected = both(params, jnp.asarray(value))
        assert_dense_equal(grads, expected)
        found.append(kinds(grads))
    return found


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    "scan": lambda f: lambda p, i: lax.scan(lambda c, _: (c + f(p, i), None), 0.0, length=2)[0],
    "map": lambda f: lambda p, i: lax.map(lambda j: f(p, j), jnp.stack([i, i])).sum(),
    "fori_loop": lambda f: lambda p, i: lax.fori_loop(0, 2, lambda _, c: c + f(p, i), 0.0),
    "cond": lambda f: lambda p, i: lax.cond(i < 50, f, lambda p, i: p["a"].sum(), p, i),
    "vmap": lambda f: lambda p, i: jax.vmap(lambda scale: f(p, i) * scale)(jnp.ones(2)).sum(),
    "all": lambda f: functools.reduce(lambda f, k: WRAPPERS[k](f), ["remat", "cond", "scan", "jit"], f),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_flags_follow_the_branch(wrap):
    found = patterns(wrap(routed), letters("abcd"), [0, 1, 2, -1, 7])
    assert found == ["a b+ c-", "a b- c+", "a b- c-", "a b+ c-", "a b- c-"]


def test_what_comes_before_a_branch_is_reached_only_through_it():
    def loss(p, flag):
        return lax.cond(flag, lambda x, y: x, lambda x, y: y, p["a"] * p["b"], p["b"] + p["c"]).sum()

    assert patterns(loss, letters(), [True, False]) == ["a+ b+ c-", "a- b+ c+"]


def test_a_later_branch_can_discard_an_earlier_one():
    def loss(p, flags):
        h = lax.cond(flags[0], lambda: p["a"], lambda: p["b"])
        return lax.cond(flags[1], lambda: h, lambda: lax.stop_gradient(h) * p["c"]).sum()

    found = patterns(loss, letters(), [[True, True], [False, True], [True, False]])
    assert found == ["a+ b- c-", "a- b+ c-", "a- b- c+"]


def test_a_predicate_may_depend_on_the_parameters_and_gets_no_gradient():
    def loss(p, bar):
        return lax.cond(p["a"].sum() > bar, lambda: p["b"], lambda: p["c"]).sum()

    assert patterns(loss, letters(), [-9.0, 9.0]) == ["b+ c-", "b- c+"]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_branch_that_detaches_the_carry_cuts_off_earlier_iterations(reverse):
    def loss(p, tasks):
        steps = [lambda h: h * p["b"], lambda h: h * p["c"], lax.stop_gradient]
        return lax.scan(lambda h, i: (lax.switch(i, steps, h), None), p["a"], tasks, reverse=reverse)[0].sum()

    orders = np.array([[0, 0, 1], [0, 2, 1], [1, 2, 0], [0, 1, 2]])
    found = patterns(loss, letters(), orders[:, ::-1] if reverse else orders)
    assert found == ["a+ b+ c+", "a- b- c+", "a- b+ c-", "a- b- c-"]


def test_a_scan_of_length_zero_takes_no_branch():
    def loss(p):
        return lax.scan(lambda c, i: (c + routed(p, i), None), p["d"].sum(), jnp.zeros(0, int))[0]

    assert checked_kinds(loss, letters("abcd")) == "d"


def test_a_branch_in_a_while_loop_beside_the_loss():
    def loss(p, task):
        count = lax.while_loop(lambda n: n < task, lambda n: lax.cond(n > 0, lambda: n * 2, lambda: 1), 0)
        return routed(p, count)

    assert patterns(loss, letters(), [0, 1, 2]) == ["a b+ c-", "a b- c+", "a b- c-"]


def test_only_the_platform_in_use_counts_and_is_compiled():
    tpu_only = jax.extend.core.Primitive("tpu_only")
    tpu_only.def_abstract_eval(lambda x: x)

    def loss(p, task):
        on_tpu = lambda: p["d"].sum() * routed(p, tpu_only.bind(task))  # noqa: E731
        return lax.platform_dependent(tpu=on_tpu, default=lambda: routed(p, task))

    assert checked_kinds(loss, letters("abcd"), 1) == "a b- c+ d-"


def test_vmap_around_grad_gives_each_example_its_own_flags():
    grads = jax.jit(jax.vmap(fo.grad(WRAPPERS["all"](routed)), (None, 0)))(letters(), jnp.arange(3))
    assert grads["b"].present.tolist() == [True, False, False]
    assert grads["c"].present.tolist() == [False, True, False]


def test_a_mapped_switch_reaches_what_any_example_selects():
    def loss(p, tasks):
        return jax.vmap(routed, (None, 0))(p, tasks).sum()

    assert patterns(loss, letters("abcd"), [[0, 0], [0, 1], [2, 2]]) == ["a b+ c-", "a b+ c+", "a b- c-"]


@pytest.mark.parametrize("wrap", ["plain", "scan", "cond"])
def test_the_forward_pass_runs_once(wrap):
    traces, runs = [], []

    def noisy(p, task):
        traces.append(1)
        jax.debug.callback(runs.append, task)
        return routed(p, task)

    def count(transform):
        traces.clear(), runs.clear()
        jax.block_until_ready(jax.jit(transform(WRAPPERS[wrap](lambda *a: noisy(*a))))(letters(), 1))
        jax.effects_barrier()
        return len(traces), len(runs)

    assert count(fo.grad) == count(jax.grad)


def test_remat_still_saves_nothing_when_it_holds_a_branch():
    def saved_bytes(wrap):
        params = {name: jnp.ones(1000) for name in "abc"}
        loss = wrap(lambda p, i: routed(jax.tree.map(lambda x: jnp.sin(jnp.sin(x)), p), i))
        _, backward = jax.eval_shape(lambda p: fo.forward(loss, p, 0), params)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(backward))

    assert saved_bytes(jax.checkpoint) < 3.1 * 8000 < 6 * 8000 < saved_bytes(lambda f: f)


def test_random_keys_and_debug_prints(capsys):
    def loss(p, key):
        def step(total, key):
            task = jax.random.randint(key, (), 0, 1)
            jax.debug.print("task {}", task, ordered=True)
            dropped = lambda key: routed(p, task) * jax.random.uniform(key)  # noqa: E731
            return total + lax.cond(task < 5, dropped, lambda _: 0.0, key), None

        return lax.scan(step, 0.0, jax.random.split(key, 2))[0]

    assert checked_kinds(loss, letters(), jax.random.key(0)) == "a+ b+ c-"
    jax.effects_barrier()
    assert capsys.readouterr().out == "task 0\n" * 4  # two iterations, under fo.grad and under jax.grad


def test_a_counter_in_a_ref_is_advanced_once_and_hides_no_branch():
    calls = jax.new_ref(jnp.zeros((), int))

    def loss(p, task):
        def step(total, _):
            calls[...] += 1
            return total + routed(p, task), None

        return lax.scan(step, 0.0, length=3)[0]

    assert kinds(jax.jit(fo.grad(loss))(letters(), 1)) == "a b- c+"
    assert calls[...] == 3


def test_a_branch_that_writes_to_a_ref_is_followed():
    def loss(p, flag):
        total = jax.new_ref(p["a"])
        lax.cond(flag, lambda: jax.ref.addupdate(total, ..., p["b"]), lambda: None)
        return total[...].sum()

    assert patterns(loss, letters(), [True, False]) == ["a b+", "a b-"]


def test_derivatives_of_gradients():
    def penalty(transform):
        def squared_norm(p, task):
            grads = transform(WRAPPERS["remat"](routed))(p, task)
            return (grads["a"] ** 2).sum()

        return squared_norm

    @jax.jit
    def second_derivatives(p):
        orders = [(jax.grad, jax.grad), (jax.grad, fo.grad), (jax.jacfwd, fo.grad), (fo.grad, fo.grad)]
        return [outer(penalty(inner))(p, 0) for outer, inner in orders]

    expected, *others = second_derivatives(letters("abcd"))
    assert expected["b"].all()
    for grads in others:
        assert_dense_equal(grads, expected)
    assert others[-1]["d"] is None


def add_in_a_scan(total, p, task):
    def step(h, _):
        add(total, h)
        return p["b"], None

    lax.scan(step, jnp.zeros(2), length=2)


def add(total, value):
    total[...] += value


WRITERS = {
    "jit": (jax.jit(lambda total, p, task: add(total, p["b"])), ["a b", "a b"]),
    "scan": (add_in_a_scan, ["a b", "a b"]),
    "switch": (
        lambda total, p, task: lax.switch(task, [lambda n=n: add(total, p[n]) for n in "bc"]),
        ["a b+ c-", "a b- c+"],
    ),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(("write", "expected"), WRITERS.values(), ids=WRITERS)
def test_only_what_is_written_to_a_ref_before_it_is_read_is_reached(write, expected, wrap):
    def loss(p, task):
        total = jax.new_ref(jnp.zeros(2))
        add(total, p["a"])
        write(total, p, task)
        result = total[...].sum()
        add(total, p["d"])
        return result

    assert patterns(wrap(loss), letters("abcde"), [0, 1]) == expected


def test_a_scan_that_is_exported_for_any_length():
    def loss(p, tasks):
        steps = [lambda h: h * p["b"], lambda h: h * p["c"], lax.stop_gradient]
        return lax.scan(lambda h, i: (lax.switch(i, steps, h), None), p["a"], tasks)[0].sum()

    tasks = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), int)
    exported = jax.export.export(jax.jit(fo.grad(loss)))(letters(), tasks)
    found = [kinds(exported.call(letters(), np.array(order))) for order in ([0], [0, 2, 1])]
    assert found == ["a+ b+ c-", "a- b- c+"]
