"""A loss that closes over anything traced from the batch is refused, and other closures work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functional_optim.privacy import Batch
from tests.privacy.setups import linear, private, start

DP = private(sample_rate=1.0)
PARAMS, STATE = start(DP, w=2)
X = np.arange(12.0).reshape(6, 2)
MASK = np.arange(6) < 5


def forward(batch, closed_over, params=PARAMS):
    return DP.forward(lambda p, x: p["w"] @ x * jnp.sum(closed_over), params, batch, STATE)[0]


@pytest.mark.parametrize(("wrap", "array"), [(lambda f: f, np), (lambda f: f, jnp), (jax.jit, np)])
def test_a_loss_that_reads_the_whole_batch_is_refused(wrap, array):
    run = wrap(lambda batch: DP.forward(lambda p, _: linear(p, batch), PARAMS, batch, STATE)[0])
    with pytest.raises(ValueError, match="uses the whole batch at 'w'"):
        run({"w": array.ones((3, 1))})


def scanned(body, xs):
    return jax.lax.scan(lambda _, x: (None, body(x)), None, xs)[1].sum()


def under_scan_with_a_mean_from_outside(x, mask, other):
    mean = x.mean()
    return scanned(lambda batch: forward(batch, mean), x[None])


def under_jit_with_a_mean_from_outside(x, mask, other):
    mean = x.mean()
    return jax.jit(lambda batch: forward(batch, mean))(x)


def through_a_ref(x, mask, other):
    largest = jax.new_ref(jnp.zeros(()))
    largest[...] = x.max()
    return forward(x, largest[...])


LEAKS = {
    "through a ref": through_a_ref,
    "mean": lambda x, mask, other: forward(x, x.mean(0)),
    "one row": lambda x, mask, other: forward(x, x[0]),
    "stopped": lambda x, mask, other: forward(x, jax.lax.stop_gradient(x.max())),
    "count": lambda x, mask, other: forward(Batch(x, mask), mask.sum()),
    "through a jit": lambda x, mask, other: forward(x, jax.jit(jnp.std)(x) + other),
    "through a cond": lambda x, mask, other: forward(x, jax.lax.cond(mask[0], x.sum, other.sum)),
    "before a cast": lambda x, mask, other: forward(x.astype(jnp.float32) / 255, x.mean()),
    "the data set": lambda x, mask, other: forward(x[:3], x.mean()),
    "a constant batch": lambda x, mask, other: forward(X, jnp.mean(X)),
    "in a scan": lambda x, mask, other: scanned(lambda batch: forward(batch, batch.mean()), x[None]),
    "around a scan": under_scan_with_a_mean_from_outside,
    "around a jit": under_jit_with_a_mean_from_outside,
    "passed to a jit": lambda x, mask, other: jax.jit(lambda *a: forward(*a))(x, x.mean(0)),
    "passed to a checkpoint": lambda x, mask, other: jax.checkpoint(lambda *a: forward(*a))(x, x.std()),
    "passed to a cond": lambda x, mask, other: jax.lax.cond(
        mask[0], *[lambda *a: forward(*a)] * 2, x, x.max()
    ),
    "passed to a scan": lambda x, mask, other: scanned(lambda own: forward(*own), (x[None], x[None].mean(1))),
    "passed on twice": lambda x, mask, other: jax.jit(jax.jit(lambda *a: forward(*a)))(x, x.mean(0)),
    "passed with a part": lambda x, mask, other: jax.jit(lambda *a: forward(*a))(x[:3], x.mean(0)),
    "passed with a mask": lambda x, mask, other: jax.jit(lambda *a: forward(*a))(Batch(x, mask), mask.sum()),
    "under vmap": lambda x, mask, other: jax.vmap(lambda x: forward(x, x.mean()))(x[None]),
    "under grad": lambda x, mask, other: jax.grad(lambda s: forward(x, s * x.mean()))(1.0),
}


@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
def test_what_is_traced_from_the_batch_is_refused(leak):
    with pytest.raises(ValueError, match="closes over an array that is traced from .*batch"):
        jax.eval_shape(leak, X, MASK, np.ones(2))


@pytest.mark.parametrize("in_a_scan", [False, True])
def test_a_column_that_the_loss_is_not_given_is_still_the_batch(in_a_scan):
    def step(batch):
        return forward(batch._replace(data=batch.data["x"]), batch.data["labels"].max())

    def loop(batch):
        return scanned(step, jax.tree.map(lambda leaf: leaf[None], batch))

    with pytest.raises(ValueError, match="came in one argument with the batch"):
        jax.eval_shape(loop if in_a_scan else step, Batch({"x": X, "labels": np.arange(6)}, MASK))


def test_a_ref_is_refused_inside_the_loss_too():
    largest = jax.new_ref(jnp.zeros(()))

    def step(x):
        largest[...] = x.max()
        return DP.forward(lambda p, x: p["w"] @ x / largest[...], PARAMS, x, STATE)[0]

    with pytest.raises(ValueError, match="a ref, to which the batch may have been written"):
        jax.jit(step)(X)


def with_one_key_for_both(x, other, key):
    first, second = jax.random.split(key)
    return forward(x + 0 * jax.random.normal(first, x.shape), other + 0 * jax.random.normal(second))


def with_a_parameter_in_both(x, other, key):
    params = {"w": other[:2]}
    return forward(x * params["w"], params["w"] * 3, params)


HARMLESS = {
    "an argument": lambda x, other, key: forward(x, other),
    "a function of one": lambda x, other, key: forward(x, jnp.abs(other)),
    "around a scan": lambda x, other, key: scanned(lambda batch: forward(batch, other), x[None]),
    "passed to a jit": lambda x, other, key: jax.jit(lambda *a: forward(*a))(x / 255, jnp.abs(other[:3])),
    "passed to a scan": lambda x, other, key: scanned(lambda own: forward(*own), (x[None], other[None, :3])),
    "under vmap": lambda x, other, key: jax.vmap(lambda scale: forward(x, scale))(other[None])[0],
    "a key": with_one_key_for_both,
    "a parameter": with_a_parameter_in_both,
}


@pytest.mark.parametrize("program", HARMLESS.values(), ids=HARMLESS)
@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_other_traced_arrays_may_be_closed_over(program, key):
    assert jax.eval_shape(program, X, np.ones(6), key(0)).shape == ()


def test_the_steps_number_is_public():
    batch = next(DP.batches(X, STATE, physical_batch_size=6))
    assert jax.eval_shape(lambda batch: forward(batch, batch.position.step), batch).shape == ()


def test_a_closed_over_argument_counts_in_the_loss():
    params = {"w": jnp.ones(2)}
    assert jax.jit(lambda x, scale: forward(x, scale, params))(X, 2.0) == 2 * X.sum() / 6
