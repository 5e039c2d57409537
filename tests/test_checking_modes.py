"""Every part runs under each of JAX's checking modes, and gives the same result under all of them.

A part is a function that returns a step and its arguments. The gradients include zeros and absent leaves,
since those are what lead to a division by zero in a value that is then thrown away.
"""

import contextlib
import functools
import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import functional_optim as fo
from functional_optim import privacy
from functional_optim import schedulers as s
from functional_optim.backends.choice import pretend
from functional_optim.jax_compat.lowering import Target

MATRIX = np.arange(1, 7, dtype=np.float32).reshape(2, 3) / 8
RULES = [
    fo.adam(amsgrad=True, weight_decay=0.1),
    fo.adamw(maximize=True),
    fo.fused_adam(step_count="per_group"),
    fo.sgd(momentum=0.9, nesterov=True, weight_decay=0.1),
    fo.adagrad(lr_decay=0.1),
    fo.rmsprop(momentum=0.5, centered=True),
    *(rule() for rule in (fo.adamax, fo.nadam, fo.radam, fo.adadelta, fo.asgd, fo.rprop)),
    fo.adafactor(),
    fo.muon(),
]


def stepping(opt, params, grads):
    return opt.step_with_metrics, params, grads, opt.init(params)


def rules(dtype=np.float32, rules=RULES, **options):
    opt = fo.sgd(groups=[fo.Group(f"{i}.*", rule) for i, rule in enumerate(rules)], **options)
    leaf = jnp.asarray(MATRIX.astype(dtype))
    grads = [[leaf, fo.Maybe(leaf * 0, np.True_), fo.Maybe(leaf, np.False_)]] * len(rules)
    return stepping(opt, [[leaf] * 3] * len(rules), grads)


def compact_storage():
    opt = fo.adam(master_weights="compact", moment_dtype=jnp.int8)
    leaf = jnp.asarray(np.resize(MATRIX, 5000), jnp.bfloat16)
    return stepping(opt, [leaf, leaf], [leaf.at[:3000].set(0), fo.Maybe(leaf, np.False_)])


def stacks_and_rows():
    groups = [fo.Group("table", fo.sparse_adam()), fo.Group("counts", fo.adagrad())]
    groups += [fo.Group("factored", fo.adafactor())]
    stacked = {"layers": 0, "experts": 0, "factored": 0}
    rates = jnp.array([0.1, 0.2])
    opt = fo.adamw(lambda n: rates / (1 + n), groups=groups, stacked=stacked, frozen="codes", max_grad_norm=1)
    leaf = jnp.asarray(MATRIX)
    params = {"codes": jnp.ones(2, jnp.int8), **dict.fromkeys([*stacked, "table", "counts"], leaf)}
    rows = fo.Rows(jnp.array([1, -1, 1]), jnp.ones((3, 3), np.float32))
    flagged = fo.Maybe(leaf, jnp.array([True, False]))
    grads = {"layers": flagged, "factored": flagged, **dict.fromkeys(["experts", "table", "counts"], rows)}

    def step(params, grads, state):
        carry = fo.absent_like(params, stacked=stacked, rows={"table": 2})["table"]
        table = fo.mask(fo.accumulate(carry, grads["table"]), jnp.array([True, True]))
        return opt.step_with_metrics(params, {**grads, "table": table}, state), fo.densify(table, leaf)

    return step, params, grads, opt.init(params)


def life_cycle():
    opt = fo.adam(lambda n: 0.999**n, max_grad_norm=lambda n: 1 + n)
    params = {"a": jnp.asarray(MATRIX), "b": jnp.asarray(MATRIX, jnp.bfloat16), "c": jnp.asarray(MATRIX * 1j)}

    def loss(params, pick):
        branches = [lambda x=x: jnp.abs(x**2).sum().astype(np.float32) for x in params.values()]
        return jax.lax.switch(pick, branches)

    def step(params, state, pick):
        grads = fo.accumulate(fo.absent_like(params), fo.grad(loss)(params, pick))
        grads, norm = fo.clip_grad_norm(fo.freeze(grads, "a", when=pick == 1), 1.0)
        dense, present = fo.densify(grads, params)
        return opt.update(dense, state, params, present=present), fo.zero_grad(grads, False), norm

    return step, params, opt.init(params), jnp.int32(0)


def scaler():
    opt, scaler = fo.adam(master_weights=True, max_grad_norm=1.0), fo.GradScaler(init_scale=8.0)
    params = [jnp.asarray(MATRIX, jnp.float16), jnp.asarray(MATRIX)]

    def step(params, state, scaling):
        grads = fo.grad(lambda params: scaler.scale(jnp.sum(params[0] ** 2), scaling))(params)
        return scaler.step_with_metrics(opt, params, grads, state, scaling)

    return step, params, opt.init(params), scaler.init()


def schedulers():
    curves = [
        s.LambdaLR(lambda n: 0.9**n),
        s.StepLR(2),
        s.MultiStepLR([1, 4]),
        s.ConstantLR(0.0, 1),
        s.LinearLR(total_iters=2.5),
        s.ExponentialLR(0.95),
        s.PolynomialLR(1, 0.5),
        s.CosineAnnealingLR(1),
        s.CosineAnnealingLR(1.5),
        s.CosineAnnealingWarmRestarts(2),
        s.CosineAnnealingWarmRestarts(2, 2),
        s.CyclicLR(0.1, 0.2, 2, mode="triangular2"),
        s.CyclicLR(0.1, 0.2, 2.5, 0, scale_fn=lambda n: 1 / n),
        s.OneCycleLR(0.1, 4, pct_start=0.25),
        s.SWALR(0.1, 1),
    ]
    chain = s.ChainedScheduler([s.MultiplicativeLR(lambda n: 0.99), *curves[1:9]])
    fed = [s.ReduceLROnPlateau(), s.ReduceLROnPlateau("max", patience=0), s.PerEpoch(s.StepLR(1))]
    opts = [fo.sgd(scheduler=x) for x in (*fed, *curves, chain, s.SequentialLR(curves[4:6], [1]))]

    def step(states, metric):
        for i, args in enumerate([[metric], [metric], []]):
            states[i] = opts[i].step_scheduler(states[i], *args)
        pairs = zip(opts, states, strict=True)
        return [opt.hyperparams(state._replace(count=state.count + 2))["lr"] for opt, state in pairs], states

    return (lambda *args: step(*jax.tree.map(lambda x: x, args))), [opt.init(MATRIX) for opt in opts], 1.0


def private(**options):
    options = {"noise_multiplier": 1.0, "sample_rate": 0.5, "expected_batch_size": 2, **options}
    dp = privacy.make_private(fo.adam(), max_grad_norm={"w": 1.0, "b": 2.0}, **options)
    params = {"w": jnp.asarray(MATRIX), "b": [jnp.ones(3, jnp.bfloat16), jnp.ones(3)]}
    state = dp.init(params, jax.random.key(0))
    full = state.ledger._replace(steps=state.ledger.steps + 1)
    batch = next(dp.batches(np.eye(4, 2, dtype=np.float32), state, physical_batch_size=5))

    def loss(params, x):
        return jnp.sum(
            x @ params["w"] * params["b"][0].astype(np.float32) * params["b"][1].astype(np.float32)
        )

    def step(params, state, batch):
        value, backward = dp.forward(loss, params, batch, state)
        return value, dp.step(params, backward(), state)

    return step, params, state._replace(ledger=full), batch


def averages_and_lbfgs():
    averagers = [fo.swa(interval=2), fo.ema(lambda n: n / (n + 1)), fo.ema(0.9)]
    opt = fo.lbfgs(max_iter=3, max_eval=9, lr=4.0, history_size=2, line_search_fn="strong_wolfe")
    params = [jnp.asarray(MATRIX), jnp.asarray(MATRIX, jnp.bfloat16)]

    def step(params, state, averages):
        params, state, _ = opt.step(params, fo.value_and_grad(lambda p: jnp.cosh(p[0] - 1).sum()), state)
        return state, [each.update(old, params) for each, old in zip(averagers, averages, strict=True)]

    return step, params, opt.init(params), [each.init(params) for each in averagers]


HALF = {"dtype": jnp.bfloat16, "rules": [RULES[i] for i in (0, 3, 12)], "skip_nonfinite": True}
PARTS = {
    "rules": functools.partial(rules, max_grad_norm=1.0),
    "plain path": functools.partial(rules, rules=RULES[:5], fused=False, skip_nonfinite=True),
    "accelerator path": functools.partial(rules, rules=RULES[:4], max_grad_norm=1.0),
    "complex": functools.partial(rules, np.complex64, [RULES[i] for i in (0, 3, 5)]),
    "half precision": functools.partial(rules, **HALF, master_weights=True, moment_dtype=jnp.bfloat16),
    "compact storage": compact_storage,
    "stacks and rows": stacks_and_rows,
    "life cycle": life_cycle,
    "scaler": scaler,
    "schedulers": schedulers,
    "privacy": private,
    "averages and lbfgs": averages_and_lbfgs,
}
WHILE_TRACING = [
    functools.partial(jax.numpy_dtype_promotion, "strict"),
    functools.partial(jax.numpy_rank_promotion, "raise"),
    jax.enable_checks,
    jax.check_tracer_leaks,
    jax.debug_key_reuse,
]
WHILE_RUNNING = [jax.debug_nans, jax.debug_infs]


@pytest.fixture(autouse=True)
def earlier_objects_frozen():
    """The check for leaked tracers collects garbage after every trace. This spares it older objects."""
    gc.freeze()


@contextlib.contextmanager
def under(part, modes):
    with contextlib.ExitStack() as stack:
        stack.enter_context(pretend(Target("cuda") if part == "accelerator path" else None))
        for mode in modes:
            stack.enter_context(mode() if isinstance(mode, functools.partial) else mode(True))
        yield


def compiled(step):
    """The new function makes JAX trace the step again, under the modes that are on now."""
    return jax.jit(lambda *args: step(*args))


@functools.cache
def checked_result(part):
    """The result of the compiled step, under every mode that a compiled step can have at once."""
    with under(part, WHILE_TRACING + WHILE_RUNNING):
        step, *args = PARTS[part]()
        args = jax.device_put(args)
        with jax.transfer_guard("disallow"):
            return compiled(step)(*args)


def assert_same_result(part, found):
    found, expected = jax.tree.map(lambda x: np.asarray(x).astype(complex), (found, checked_result(part)))
    chex.assert_trees_all_close(found, expected, rtol=1e-2 if "half" in part else 1e-4, atol=1e-5)


@pytest.mark.sample(every=6)
@pytest.mark.parametrize("part", PARTS)
def test_strict_promotion_the_debug_flags_and_the_transfer_guard(part, x32):
    chex.assert_tree_all_finite(checked_result(part))


@pytest.mark.parametrize("part", PARTS)
def test_strict_promotion_with_float64(part):
    with under(part, WHILE_TRACING[:2]):
        step, *args = PARTS[part]()
        assert jax.eval_shape(step, *args)


@pytest.mark.sample(every=6)
@pytest.mark.parametrize("part", PARTS)
def test_no_operation_makes_a_nan_or_an_infinity_without_jit(part, x32):
    with under(part, [*WHILE_TRACING[:2], *WHILE_RUNNING, jax.disable_jit]):
        step, *args = PARTS[part]()
        found = step(*jax.device_put(args))
    assert_same_result(part, found)


@pytest.mark.sample(every=6)
@pytest.mark.parametrize("part", PARTS)
def test_checkify(part, x32):
    with under(part, []):
        step, *args = PARTS[part]()
        error, found = compiled(checkify.checkify(step, checkify.all_checks))(*args)
    error.throw()
    assert_same_result(part, found)


def test_calls_outside_jit_make_no_implicit_transfer(x32):
    opt = fo.adam(lambda n: 0.1 / (1 + n), scheduler=s.ReduceLROnPlateau(), max_grad_norm=1.0)
    scaler = fo.GradScaler()
    dp = privacy.make_private(
        opt, noise_multiplier=0.0, max_grad_norm=1, sample_rate=0.5, expected_batch_size=1
    )
    params = jnp.asarray(MATRIX)
    state, scaling, private_state = opt.init(params), scaler.init(), dp.init(params, jax.random.key(0))
    with jax.transfer_guard("disallow"):
        _, state = opt.step(params, params, opt.update(params, state, params)[1])
        _, state, _ = scaler.step(opt, params, params, state, scaling)
        batch = next(dp.batches(params, private_state, physical_batch_size=3))
    assert (state.count, batch.data.shape) == (3, (3, 3))
