"""Slips that float32's weights and losses do not show, and slips that could be taken for others."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from functional_optim import testing
from tests.support import require

torch = require("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("x32")

X = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")


def arrays_of(model):
    return {name: jnp.array(weight.detach().numpy()) for name, weight in model.named_parameters()}


class OwnAdam(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for param in group["params"]:
            state = self.state[param]
            count = state["n"] = state.get("n", 0) + 1
            state["a"] = 0.9 * state.get("a", 0) + 0.1 * param.grad
            state["b"] = 0.999 * state.get("b", 0) + 0.001 * param.grad**2
            root = (state["b"] / (1 - 0.999**count)).sqrt()
            param.sub_(group["lr"] * state["a"] / (1 - 0.9**count) / (root + 1e-8))


def compare_steps(make_optimizer, opt, factor=1.0, yields_gradients=False):
    """Two steps, in which the port's gradient is `factor` times torch's."""

    def theirs():
        weight = nn.Parameter(torch.tensor(X))
        run = {"weight": weight, "optimizer": make_optimizer([weight])}
        yield run
        for _ in range(2):
            weight.grad = weight.detach().sin() + 2
            run["optimizer"].step()
            yield run | ({"grad": weight.grad} if yields_gradients else {})

    @jax.jit
    def step(params, state):
        grad = factor * (jnp.sin(params["weight"]) + 2)
        updates, state = opt.update({"weight": grad}, state, params)
        return optax.apply_updates(params, updates), state, grad

    def ours(start):
        params = {"weight": jnp.array(X)}
        state = opt.init(params)
        yield params | {"optimizer": (params, opt, state)}
        for _ in range(2):
            params, state, grad = step(params, state)
            yield params | {"optimizer": (params, opt, state)} | ({"grad": grad} if yields_gradients else {})

    return testing.compare_loops(theirs, ours)


def test_a_gradient_that_no_step_shows_is_unchecked_until_it_is_yielded():
    compare = functools.partial(compare_steps, lambda params: torch.optim.SGD(params, 1e-5), fo.sgd(1e-5))
    with pytest.raises(AssertionError, match="the gradients of 'weight'"):
        compare(factor=1.02).check()
    compare(yields_gradients=True).check()
    assert compare(factor=1.02, yields_gradients=True).path == "grad"


@pytest.mark.parametrize(
    ("make_optimizer", "opt", "factor"),
    [
        (functools.partial(OwnAdam, lr=1e-2), optax.adam(1e-2), 2),
        (functools.partial(torch.optim.SGD, lr=1e-6, momentum=0.9), optax.sgd(1e-6, 0.9), 1.02),
        (torch.optim.RMSprop, optax.rmsprop(1e-2, 0.99, eps_in_sqrt=False), 2),
    ],
)
def test_a_state_under_other_names_vouches_for_the_gradient(make_optimizer, opt, factor):
    compare_steps(make_optimizer, opt).check()
    with pytest.raises(AssertionError, match="2 times as large as in torch|the gradients of 'weight'"):
        compare_steps(make_optimizer, opt, factor).check()


def test_another_momentum_in_optax_is_named_as_an_option():
    report = compare_steps(lambda params: torch.optim.SGD(params, 0.1, 0.9), optax.sgd(0.1, 0.99))
    assert (report.step, report.cause) == (2, "hyperparameters"), report


def standardised(x, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + epsilon)


@pytest.mark.parametrize(("epsilon", "module"), [(1e-5, None), (1e-6, "2"), (0.0, None)])
def test_one_norms_epsilon_is_compared_although_its_effect_is_below_rounding(epsilon, module):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.RMSNorm(4, 1e-5, False), nn.Linear(4, 4, False), nn.GroupNorm(1, 4, affine=False)
    )
    model[1].weight.data *= 30

    def ours(params, x):
        x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
        return jnp.sin(standardised(x @ params["1.weight"].T, epsilon)).mean()

    run = model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).sin().mean()
    report = testing.compare(*run, ours, fo.sgd(), [X])
    assert (report.ok, report.module) == (module is None, module), report
    assert ("waive='epsilon'" in report.message) == (epsilon == 0)


def compare_losses(make_models, torch_loss, jax_loss):
    """One yield of a loss, with no training."""

    def theirs():
        torch.manual_seed(0)
        models = make_models()
        yield models
        loss = torch_loss(torch.tensor(X), **models)
        loss.backward()
        yield {"loss": loss}

    def ours(start):
        models = {name: arrays_of(model) for name, model in start.items()}
        yield models
        yield {"loss": jax.jit(jax_loss)(X, **models)}

    return testing.compare_loops(theirs, ours)


def test_an_epsilon_in_a_loop_is_compared_too():
    report = compare_losses(
        lambda: {"norm": nn.LayerNorm(4, bias=False)},
        lambda x, norm: norm(30 * x).sin().mean(),
        lambda x, norm: jnp.sin(standardised(30 * x, 1e-6) * norm["weight"]).mean(),
    )
    assert (report.step, report.cause, report.module) == (1, "forward", "norm"), report


@pytest.mark.parametrize("scale", [2, 1])
def test_a_mask_may_have_its_axes_of_equal_size_swapped(scale):
    def ours(x, model):
        mask = jax.random.bernoulli(jax.random.key(0, impl="rbg"), 0.5, (4, 4))
        return jnp.sin(scale * mask * (model["0.weight"] @ x.T)).mean()

    report = compare_losses(
        lambda: {"model": nn.Sequential(nn.Linear(4, 4, False), nn.Dropout(0.5))},
        lambda x, model: model(x).sin().mean(),
        ours,
    )
    assert (report.ok, report.module) == ((True, None) if scale == 2 else (False, "model.1")), report


def test_other_data_and_another_models_weights_are_not_blamed_on_a_layer():
    def models():
        online = nn.Sequential(nn.Linear(4, 3, False))
        target = copy.deepcopy(online)
        target[0].weight.data *= 0.7
        return {"online": online, "target": target}

    def compare(factor, name, turn=lambda x: x):
        def ours(x, **models):
            online = factor * x @ models["online"]["0.weight"].T
            return jnp.sin(online + turn(x) @ models[name]["0.weight"].T).mean()

        def theirs(x, online, target):
            return (online(x) + target(turn(x))).sin().mean()

        return compare_losses(models, theirs, ours)

    for report in compare(1, "online"), compare(1, "online", turn=lambda x: x.T):
        assert (report.cause, report.module) == ("swap", "target"), report
    report = compare(0.3, "target")
    assert (report.cause, report.module) == ("forward", None), report


@pytest.mark.parametrize(("slip", "module"), [("mode", "teacher.2"), ("order", "student")])
def test_a_teacher_that_is_still_a_copy_does_not_hide_the_slip(slip, module):
    def models():
        student = nn.Sequential(
            nn.Linear(4, 4, False), nn.Linear(4, 4, False), nn.BatchNorm1d(4, affine=False)
        )
        student[2].track_running_stats = False
        return {"student": student, "teacher": copy.deepcopy(student).eval()}

    def net(params, x, is_training):
        for layer in "10" if slip == "order" else "01":
            x = x @ params[f"{layer}.weight"].T
        return standardised(x.T, 1e-5).T if is_training else x / np.sqrt(1 + 1e-5)

    def ours(x, student, teacher):
        return jnp.sin(net(student, x, True) + net(teacher, x.T, slip == "mode")).mean()

    report = compare_losses(
        models, lambda x, student, teacher: (student(x) + teacher(x.T)).sin().mean(), ours
    )
    assert (report.cause, report.module) == ("forward", module), report


def test_a_flatten_in_another_order_is_named():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Tanh(), nn.Flatten(), nn.Linear(6, 2, False))
    run = model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).sin().mean()

    def ours(params, x):
        return jnp.sin(jnp.tanh(x.mT).reshape(2, 6) @ params["2.weight"].T).mean()

    assert testing.compare(*run, ours, fo.sgd(), [X[:3].reshape(2, 2, 3)]).module == "1"


def test_a_sum_for_a_mean_and_an_early_copy_are_named_in_a_loop():
    def theirs():
        weight = nn.Parameter(torch.tensor(X))
        run = {"weight": weight, "target": copy.deepcopy(weight), "optimizer": torch.optim.Adam([weight])}
        yield run
        loss = weight.sin().mean()
        loss.backward()
        run["optimizer"].step()
        yield run | {"loss": loss}

    def ours(start, reduce=jnp.mean, copies=False):
        opt, params = fo.adam(), {"weight": jnp.array(X)}
        state = opt.init(params)
        yield params | {"target": X, "optimizer": (params, opt, state)}
        loss, grads = jax.value_and_grad(lambda params: reduce(jnp.sin(params["weight"])))(params)
        params, state = opt.step(params, grads, state)
        target = params["weight"] if copies else X
        yield params | {"target": target, "optimizer": (params, opt, state), "loss": loss}

    assert testing.compare_loops(theirs, functools.partial(ours, reduce=jnp.sum)).cause == "scale"
    assert testing.compare_loops(theirs, functools.partial(ours, copies=True)).cause == "average"


@pytest.mark.parametrize(
    "seed", [0, pytest.param(1, marks=pytest.mark.sweep), pytest.param(2, marks=pytest.mark.sweep)]
)
def test_a_wide_bias_whose_gradient_is_all_rounding_passes_under_adam(seed):
    x = np.random.default_rng(seed).normal(size=(8, 4096))

    def theirs():
        bias = nn.Parameter(torch.zeros(4096, dtype=torch.float64))
        run = {"bias": bias, "optimizer": torch.optim.Adam([bias])}
        yield run
        shifted = torch.tensor(x) + bias
        (shifted - shifted.mean(0)).sin().sum().backward()
        run["optimizer"].step()
        yield run

    def loss(params):
        shifted = x + params["bias"]
        return jnp.sin(shifted - shifted.mean(0)).sum()

    def ours(start):
        opt, params = fo.adam(), {"bias": jnp.zeros(4096)}
        state = opt.init(params)
        yield params | {"optimizer": (params, opt, state)}
        params, state = opt.step(params, jax.jit(jax.grad(loss))(params), state)
        yield params | {"optimizer": (params, opt, state)}

    with jax.enable_x64(True):
        report = testing.compare_loops(theirs, ours)
    assert report.ok, report


def compare_in_half(activation, uses_autocast=True, lr=1e-3, **options):
    def theirs():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.GELU())
        run = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 1e-3)}
        yield run
        with torch.autocast("cpu", torch.bfloat16, enabled=uses_autocast):
            hidden = model[0](torch.tensor(X))
        model[1](hidden.bfloat16()).float().square().mean().backward()
        run["optimizer"].step()
        yield run

    def loss(params):
        hidden = (X @ params["0.weight"].T).astype(jnp.bfloat16)
        return jnp.mean(activation(hidden.astype(jnp.float32)) ** 2)

    def ours(start):
        params, opt = arrays_of(start["model"]), optax.adam(lr)
        state = opt.init(params)
        yield {"model": params, "optimizer": (params, opt, state)}
        updates, state = opt.update(jax.grad(loss)(params), state)
        params = optax.apply_updates(params, updates)
        yield {"model": params, "optimizer": (params, opt, state)}

    return testing.compare_loops(theirs, ours, **options)


@pytest.mark.parametrize("uses_autocast", [True, False], ids=["autocast", "a cast"])
def test_another_gelu_does_not_pass_in_half_precision(uses_autocast):
    with pytest.raises(AssertionError, match="such as another GELU, which hide in the rounding of bfloat16"):
        compare_in_half(jax.nn.gelu, uses_autocast).check()


def test_half_precision_can_be_waived_and_still_shows_another_rate():
    exact = functools.partial(jax.nn.gelu, approximate=False)
    compare_in_half(exact, waive="half-precision").check()
    assert compare_in_half(exact, lr=1.1e-3).cause == "hyperparameters"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["autocast", "half weights"])
def test_another_gelu_does_not_pass_in_a_frozen_half_precision_backbone(dtype):
    def backbone():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8, bias=False), nn.GELU()).to(dtype).requires_grad_(False)

    def theirs():
        frozen, head = backbone(), nn.Linear(8, 2, bias=False)
        run = {"head": head, "optimizer": torch.optim.Adam(head.parameters(), 1e-3)}
        yield run
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.float32):
            features = frozen(torch.tensor(X).to(dtype))
        head(features.float()).square().mean().backward()
        run["optimizer"].step()
        yield run

    def ours(start):
        features = jax.nn.gelu(X @ backbone()[0].weight.float().numpy().T)
        params, opt = arrays_of(start["head"]), optax.adam(1e-3)
        state = opt.init(params)
        yield {"head": params, "optimizer": (params, opt, state)}
        grads = jax.grad(lambda params: jnp.mean((features @ params["weight"].T) ** 2))(params)
        updates, state = opt.update(grads, state)
        params = optax.apply_updates(params, updates)
        yield {"head": params, "optimizer": (params, opt, state)}

    with pytest.raises(AssertionError, match="such as another GELU, which hide in the rounding of bfloat16"):
        testing.compare_loops(theirs, ours, waive="unread").check()
