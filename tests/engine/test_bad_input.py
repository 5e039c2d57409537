"""Each mistake gets an error that names the path or the value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo

PARAMS = {"enc": {"layers": [{"kernel": np.ones((2, 3))}, {"kernel": np.ones((2, 3))}]}, "bias": np.ones(3)}


def in_first_layer(grad):
    return {"enc": {"layers": [{"kernel": grad}, None]}}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        (
            in_first_layer(np.ones((3, 2))),
            ValueError,
            r"'enc.layers.0.kernel' has shape \(3, 2\); expected \(2, 3\)",
        ),
        (in_first_layer(np.ones(3)), ValueError, r"'enc.layers.0.kernel' has shape \(3,\)"),
        (in_first_layer(fo.Maybe(1.0, True)), ValueError, r"'enc.layers.0.kernel' has shape \(\)"),
        ({"bais": np.ones(3)}, ValueError, "'bais', but no such parameter. Did you mean 'bias'"),
        ({"bais": None}, ValueError, "'bais', but no such parameter"),
        ({"enc": np.ones(3)}, ValueError, "'enc', but no such parameter"),
        ({"enc": {"layers": [{"kernel": np.ones((2, 3))}]}}, ValueError, "no entry 'enc.layers.1'"),
        ({"bias": np.ones(3, int)}, TypeError, r"'bias' is int64\[3\]"),
        ({"bias": np.ones(3, complex)}, TypeError, r"'bias' is complex128\[3\]; expected a real"),
        (
            {"bias": fo.Maybe(np.ones(3), np.ones(3, bool))},
            ValueError,
            r"flag of the gradient at 'bias' has shape",
        ),
        ({"bias": fo.Maybe(np.ones(3), 1.0)}, TypeError, "flag of the gradient at 'bias' is float64"),
    ],
)
def test_gradients(grads, error, message, wrap):
    opt = fo.adam()
    with pytest.raises(error, match=message):
        wrap(opt.step)(PARAMS, grads, opt.init(PARAMS))


@pytest.mark.parametrize(
    ("opt", "params", "error", "message"),
    [
        (fo.adam(), {"a": {"ids": np.ones(2, np.int32)}}, TypeError, r"'a.ids' is int32\[2\]"),
        (fo.adam(), {"act": jnp.tanh}, TypeError, "'act' is a value of type"),
        (fo.adam(), {}, ValueError, "at least one array"),
        (fo.adam(), {"a.b": 1.0, "a": {"b": 1.0}}, ValueError, "2 leaves have the path 'a.b'"),
        (
            fo.adam(groups=[fo.Group("*.scale")]),
            PARAMS,
            ValueError,
            r"'\*.scale' of groups= matches no parameter.*'bias'",
        ),
        (fo.muon(), PARAMS, ValueError, r"'bias': its shape is \(3,\); expected a 2-D"),
        (fo.muon(fused=True), {"w": np.ones((2, 2))}, RuntimeError, "Muon has no one-pass path"),
    ],
)
def test_parameters(opt, params, error, message):
    with pytest.raises(error, match=message):
        opt.init(params)


@pytest.mark.parametrize(
    ("opt", "state", "message"),
    [
        (
            fo.adam(),
            lambda: fo.adam().init({"a": 1.0, "c": 1.0}),
            "Only in the parameters: 'b'. Only in the state: 'c'",
        ),
        (fo.sgd(), lambda: fo.sgd().init({"a": 1.0, "c": 1.0}), "another parameter tree.*'a', 'b'"),
        (fo.adam(), lambda: fo.adam().init({"a": 1.0, "b": np.ones(1)}), r"exp_avg of 'b' has shape \(1,\)"),
        (
            fo.adam(),
            lambda: fo.adam().init({"a": np.float32(1), "b": 1.0}),
            "of 'a' .* float32; expected .* float64",
        ),
        (fo.adam(), lambda: fo.sgd(momentum=0.9).init({"a": 1.0, "b": 1.0}), "'a' holds 'momentum_buffer'"),
        (fo.nadam(), lambda: fo.adam().init({"a": 1.0, "b": 1.0}), "no 'mu_product'"),
    ],
)
def test_a_state_from_elsewhere(opt, state, message):
    with pytest.raises(ValueError, match=message):
        opt.step({"a": 1.0, "b": 1.0}, None, state())


class OwnMaster(fo.Rule):
    def init(self, param, options):
        return {"master": jnp.zeros_like(param)}


class ForgetsSlots(fo.Rule):
    def update(self, param, grad, slots, c):
        return param - grad


STACKED, NO_SLOTS = fo.sgd(stacked={"0": 0}), fo.Optimizer(ForgetsSlots(), {})


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: fo.adam(lr=-1), ValueError, "lr is -1.0; expected a number of at least 0"),
        (lambda: fo.adam(lr=np.nan), ValueError, "lr is nan"),
        (lambda: fo.adam(lr=jnp.array(-1.0)), ValueError, "lr is -1.0"),
        (lambda: fo.adam(lr="1e-3"), TypeError, "lr is '1e-3'"),
        (lambda: fo.adam(betas=(0.9, 1.0)), ValueError, r"betas\[1\] is 1.0"),
        (lambda: fo.adam(betas=0.9), ValueError, "betas is 0.9; expected 2 values"),
        (lambda: fo.adam(amsgrad="no"), TypeError, "amsgrad is 'no'"),
        (lambda: fo.adam(max_grad_norm=-1), ValueError, "max_grad_norm is -1.0"),
        (lambda: fo.adam(moment_dtype="float16"), ValueError, "moment_dtype is float16"),
        (lambda: fo.adam(scheduler=abs), TypeError, "scheduler is <built-in"),
        (lambda: fo.adam(groups=[{"lr": 1}]), TypeError, "expected a list of fo.Group"),
        (lambda: fo.sgd(nesterov=True), ValueError, "nesterov is True with momentum 0.0"),
        (lambda: fo.adamw(weigth_decay=0), TypeError, "'weigth_decay'. Did you mean 'weight_decay'"),
        (lambda: fo.adamw(learning_rate=1), TypeError, "Did you mean 'lr'"),
        (lambda: fo.adam(groups=[fo.Group("b*", lr=-1)]), ValueError, r"group 'b\*': lr is -1.0"),
        (
            lambda: fo.adam(groups=[fo.Group("b", momentum=1)]),
            TypeError,
            "group 'b': Adam has no option 'momentum'",
        ),
        (lambda: fo.adam(groups=[fo.Group("b", fo.sgd(max_grad_norm=1))]), ValueError, "outer optimizer"),
        (lambda: fo.Group(3), TypeError, "pattern is 3"),
        (lambda: fo.sgd(lambda _: jnp.ones(2)).init(1.0), ValueError, r"schedule's lr has shape \(2,\)"),
        (lambda: fo.sgd().learning_rate(fo.sgd().init(1.0), "head"), ValueError, "group is 'head'"),
        (lambda: fo.adamw().update(1.0, fo.adamw().init(1.0)), ValueError, "params is None"),
        (lambda: STACKED.update([None], STACKED.init([jnp.ones(2)])), ValueError, "shape of the stack '0'"),
        (lambda: fo.Optimizer(fo.Rule(), 0.1), TypeError, "options is 0.1; expected a dict"),
        (lambda: fo.Optimizer(OwnMaster(), {}).init(1.0), ValueError, "'master' has a name that the engine"),
        (lambda: NO_SLOTS.step(1.0, 1.0, NO_SLOTS.init(1.0)), ValueError, r"expected a pair \(param, slots"),
        (lambda: fo.sgd().step([1.0], fo.sgd().init([1.0]), [1.0]), TypeError, "expected the fo.State"),
    ],
)
def test_options_and_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("answer", [True, False, None, "row"])
def test_a_rule_says_in_words_what_it_does_with_rows(answer):
    class Vague(fo.Rule):
        def sparse(self, options):
            return answer

        def update(self, param, grad, slots, c):
            return param - grad, slots

    opt, params = fo.Optimizer(Vague(), {"answer": str(answer)}), {"table": jnp.ones((3, 2))}
    with pytest.raises(
        TypeError, match=f"sparse returned {answer!r} for the Rows at 'table'; expected 'rows'"
    ):
        opt.step(params, {"table": fo.Rows([0], jnp.ones((1, 2)))}, opt.init(params))


def test_muon_asks_which_way_a_matrix_of_flax_is_stored():
    for name, shape, options in [("kernel", (2, 4), {}), ("lora_a", (3, 4, 2), {"stacked": {"*": 0}})]:
        params = {"layer": {name: jnp.ones(shape)}}
        with pytest.raises(ValueError, match=f"'layer.{name}'.*expected transposed=True"):
            fo.muon(**options).init(params)
        for settled in ({"transposed": True}, {"transposed": False}, {"adjust_lr_fn": "match_rms_adamw"}):
            assert fo.muon(**options, **settled).init(params).count == 0
    assert fo.muon().init({"kernel": jnp.ones((2, 2)), "weight": jnp.ones((2, 4))}).count == 0


@pytest.mark.parametrize("copy", [lambda leaf: leaf, jnp.copy, np.array], ids=["same", "copied", "numpy"])
@pytest.mark.parametrize("names", [list, lambda layers: {f"layer_{i}": x for i, x in enumerate(layers)}])
def test_extend_refuses_a_parameter_that_has_moved(copy, names):
    first, second, fresh = ({"w": jnp.arange(2.0) + n, "b": jnp.zeros(2)} for n in (1, 2, 3))
    opt, old = fo.adam(), names([first, second])
    state = opt.step(old, old, opt.init(old))[1]
    for moved in ([first, fresh, second], [second, first, fresh], [first, first, second]):
        with pytest.raises(
            ValueError, match=r"\d\.[wb]' is not the one in old_params.* moved to '.*\d\.[wb]'"
        ):
            opt.extend(state, old, jax.tree.map(copy, names(moved)))
    for appended in ([first, second, fresh], [first, second, second]):
        extended = opt.extend(state, old, jax.tree.map(copy, names(appended)))
        assert extended.steps.tolist() == [1, 1, 1, 1, 0, 0]


def test_extend_needs_the_current_parameters_only_where_a_layer_may_have_been_inserted():
    opt, old = fo.adam(), {"layers": [jnp.ones(2)]}
    params, state = jax.jit(opt.step, donate_argnums=0)(old, {"layers": [jnp.ones(2)]}, opt.init(old))
    for stale in (old, jax.eval_shape(lambda: params), {"layers": [jnp.ones(2)]}):
        assert opt.extend(state, stale, {**params, "new": jnp.ones(2)}).steps.tolist() == [1, 0]
        with pytest.raises(ValueError, match="pass the current parameters as old_params"):
            opt.extend(state, stale, {"layers": [jnp.zeros(2), *params["layers"]]})
