"""Each gradient is divided once, by the scale that its loss was multiplied by, or the step is refused."""

import copy
import itertools

import jax
import jax.numpy as jnp
import pytest

import functional_optim as fo
from tests.support import require

nnx = require("flax.nnx")

from functional_optim.flax import Optimizer, TrainState  # noqa: E402

OPT = fo.sgd(lr=1.0)
SCALER = fo.GradScaler(init_scale=8, growth_interval=1)
PARAMS = {"a": {"w": jnp.zeros(2)}, "b": {"w": jnp.zeros(3)}, "twin": {"w": jnp.zeros(2)}}
with_and_without_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def iteration(calls, slope_of_a=1.0):
    """Runs calls such as "unscale a" or "step a", where only the last step may adjust the scale."""

    def run():
        scaler_state, new = SCALER.init(), {}
        states = {name: OPT.init(part) for name, part in PARAMS.items()}

        def loss(p):
            return SCALER.scale(
                slope_of_a * p["a"]["w"].sum() + p["b"]["w"].sum() + p["twin"]["w"].sum(), scaler_state
            )

        for call in ["backward", *calls]:
            verb, name, *said = [*call.split(), None]
            if verb == "backward":
                grads = fo.grad(loss)(PARAMS)
            elif call == "unscale all":
                grads, scaler_state = SCALER.unscale(grads, scaler_state)
            elif verb == "unscale":
                grads[name], scaler_state = SCALER.unscale(grads[name], scaler_state)
            else:
                options = {} if said[0] == "by-default" else {"update": call == calls[-1]}
                new[name], states[name], scaler_state = SCALER.step(
                    OPT,
                    PARAMS[name],
                    jax.tree.map(jnp.copy, grads[name]),
                    states[name],
                    scaler_state,
                    **options,
                )
        return {name: part["w"][0] for name, part in new.items()}, scaler_state.scale

    return run


def valid_orders():
    for unscaled in ([], ["a"], ["b"], ["a", "b"]):
        for calls in itertools.permutations(["step a", "step b", *(f"unscale {name}" for name in unscaled)]):
            if all(calls.index(f"unscale {name}") < calls.index(f"step {name}") for name in unscaled):
                yield calls


@pytest.mark.parametrize("calls", list(valid_orders()), ids=", ".join)
def test_every_order_that_torch_takes(calls):
    assert iteration(calls)() == ({"a": -1, "b": -1}, 16)
    assert iteration(calls, slope_of_a=jnp.inf)() == ({"a": 0, "b": -1}, 4)


@with_and_without_jit
@pytest.mark.parametrize(
    ("calls", "error", "message"),
    [
        (["step a by-default", "step b by-default"], ValueError, "expected update=False"),
        (["step a by-default", "step twin"], ValueError, "expected update=False"),
        (["unscale all", "step a", "step b"], ValueError, "'a.w'.* that no step has taken"),
        (["unscale a", "step twin", "step a"], ValueError, "for both or for neither"),
        (["unscale a", "unscale twin"], RuntimeError, "step each right after its unscale"),
    ],
)
def test_an_order_that_leaves_the_scale_in_doubt_is_refused(calls, error, message, wrap):
    with pytest.raises(error, match=message):
        wrap(iteration(calls))()


@with_and_without_jit
def test_each_optimizer_may_have_a_backward_pass_of_its_own(wrap):
    assert wrap(iteration(["step a by-default", "backward", "step b by-default"]))() == (
        {"a": -1, "b": -1},
        32,
    )
    twins = ["unscale a", "step a", "unscale twin", "step twin"]
    assert wrap(iteration(twins))() == ({"a": -1, "twin": -1}, 16)


def in_its_own_jit(step):
    return jax.jit(step)


def in_a_cond(step):
    return lambda *args: jax.lax.cond(True, step, step, *args)


def in_a_scan(step):
    def run(params, grads, state, scaler_state):
        def body(carry, _):
            return step(carry[0], grads, *carry[1:]), None

        return jax.lax.scan(body, (params, state, scaler_state), length=1)[0]

    return run


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (in_its_own_jit, in_its_own_jit),
        (in_its_own_jit, lambda step: step),
        (in_a_cond, lambda step: step),
        (lambda step: step, in_a_cond),
        (in_a_scan, in_a_scan),
    ],
)
def test_a_shared_scale_is_followed_into_and_out_of_traces(first, second):
    def run(shared, **options):
        scaler = copy.copy(SCALER)
        one = scaler.init()
        other = one if shared else scaler.init()
        grads = fo.grad(
            lambda p: scaler.scale(p["a"]["w"].sum(), one) + scaler.scale(p["b"]["w"].sum(), other)
        )(PARAMS)
        a, _, one = first(lambda *args: scaler.step(OPT, *args, **options))(
            PARAMS["a"], grads["a"], OPT.init(PARAMS["a"]), one
        )
        b, _, _ = second(lambda *args: scaler.step(OPT, *args))(
            PARAMS["b"], grads["b"], OPT.init(PARAMS["b"]), one if shared else other
        )
        return a["w"][0], b["w"][0]

    assert run(shared=False) == (-1, -1)
    if first is not in_a_scan:  # a carry cannot change its structure
        assert run(shared=True, update=False) == (-1, -1)
    with pytest.raises(ValueError, match="expected update=False"):
        run(shared=True)


@pytest.mark.parametrize("second", [PARAMS["b"], PARAMS["a"] | {"more": jnp.zeros(1)}])
def test_neither_a_spare_state_nor_common_names_hide_a_second_optimizer(second):
    scaler = copy.copy(SCALER)
    jax.eval_shape(scaler.init)
    scaler.init()
    step = jax.jit(lambda params, scale: scaler.step(OPT, params, params, OPT.init(params), scale)[2])
    adjusted = step(PARAMS["a"], scaler.init())
    with pytest.raises(ValueError, match="expected update=False"):
        step(second, adjusted)


class Held:
    """One interface to both of Flax's classes."""

    def __init__(self, kind, params, opt=OPT):
        self.model = nnx.Dict({name: nnx.Param(value) for name, value in params.items()})
        if kind == "nnx":
            self.held = Optimizer(self.model, opt, wrt=nnx.Param, scaler=copy.copy(SCALER))
        else:
            self.held = TrainState.create(apply_fn=None, params=params, tx=opt, scaler=SCALER)

    def step(self, grads, **options):
        if isinstance(self.held, TrainState):
            self.held = self.held.apply_gradients(grads=grads, **options)
            return self.held.params["w"][0]
        self.held.update(self.model, grads, **options)
        return self.model["w"][0]


both_classes = pytest.mark.parametrize("kind", ["nnx", "linen"])


@both_classes
@with_and_without_jit
def test_unscaled_gradients_need_the_state_that_came_with_them(kind, wrap):
    def run(passed):
        run = Held(kind, PARAMS["a"])
        scaled = fo.grad(lambda p: run.held.scale(p["w"].sum()))(PARAMS["a"])
        grads, scaler_state = run.held.unscale(scaled)
        if passed == "the scaled gradients":  # unscale served only to log them
            return run.step(scaled)
        return run.step(
            fo.clip_grad_value(grads, 5.0), scaler_state=scaler_state if passed == "both" else None
        )

    assert wrap(lambda: (run("both"), run("the scaled gradients")))() == (-1, -1)
    with pytest.raises(ValueError, match="expected that state as scaler_state="):
        wrap(lambda: run("the gradients alone"))()


@both_classes
def test_an_overflow_in_a_frozen_leaf_skips_no_step(kind):
    params = {"w": jnp.zeros(2), "base": jnp.zeros(2)}
    run = Held(kind, params, fo.sgd(lr=1.0, frozen="base"))
    grads, scaler_state = run.held.unscale({"w": jnp.full(2, 8.0), "base": jnp.full(2, jnp.inf)})
    assert run.step(grads, scaler_state=scaler_state) == -1
    grads, scaler_state = run.held.unscale({"w": jnp.full(2, 16.0), "base": jnp.full(2, jnp.inf)})
    assert run.step(fo.clip_grad_norm(grads, 100.0)[0], scaler_state=scaler_state) == -2


def test_the_scaler_alone_cannot_tell_which_gradients_are_frozen():
    opt, params = fo.sgd(frozen="a.*"), PARAMS
    grads, scaler_state = SCALER.unscale(params, SCALER.init())
    with pytest.raises(ValueError, match="'a.w', which the optimizer has frozen.*the same frozen="):
        SCALER.step(opt, params, grads, opt.init(params), scaler_state)


@both_classes
@with_and_without_jit
def test_two_of_flaxs_objects_do_not_share_a_scaled_loss(kind, wrap):
    def run(scaled_by, order):
        runs = {name: Held(kind, PARAMS[name]) for name in "ab"}
        runs["a"].step({"w": jnp.zeros(2)})  # now the two scales differ
        grads = {
            n: fo.grad(lambda p, by=by: runs[by].held.scale(p["w"].sum()))(PARAMS[n])
            for n, by in zip("ab", scaled_by, strict=True)
        }
        return [runs[name].step(grads[name]) for name in order]

    assert wrap(lambda: run("ab", "ab"))() == [-1, -1]
    for order in ("ab", "ba"):
        with pytest.raises(ValueError, match="only one of them has scaled"):
            wrap(lambda order=order: run("aa", order))()
