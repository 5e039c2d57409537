"""The kit passes right ports, and names each planted fault."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from functional_optim import interop, testing
from tests.support import require

torch = require("torch")
nn = torch.nn

RNG = np.random.default_rng(0)
BATCHES = [{"x": RNG.normal(size=(8, 4)), "y": RNG.normal(size=(8, 2)), "task": task} for task in "aabab"]
OPTIONS = {"lr": 1e-2, "weight_decay": 0.1}


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.ModuleDict({"trunk": nn.Linear(4, 4), "a": nn.Linear(4, 2), "b": nn.Linear(4, 2)}).to(dtype)


def torch_loss(model, batch):
    return (model[batch["task"]](model["trunk"](batch["x"]).relu()) - batch["y"]).square().mean()


def jax_loss(params, batch):
    def dense(name, x):
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    return jnp.mean((dense(batch["task"], jax.nn.relu(dense("trunk", batch["x"]))) - batch["y"]) ** 2)


def compare(opt=None, loss=jax_loss, batches=BATCHES[:2], kind=torch.optim.AdamW, model=None, **arguments):
    model = model or make_model()
    optimizer = kind(model.parameters(), **OPTIONS)
    return testing.compare(
        model, optimizer, torch_loss, loss, opt or fo.adamw(**OPTIONS), batches, **arguments
    )


def one_task(opt, **arguments):
    """Without the idle head, so that plain optax can be right."""
    model = make_model()
    del model["b"]
    return compare(opt, model=model, **arguments)


def verdict(report):
    assert not report.ok and not report
    return report.step, report.kind, report.path, report.cause


def adjusted(function):
    def value_and_grad(loss):
        def run(params, batch):
            value, grads = fo.value_and_grad(loss)(params, batch)
            return value, function(grads, params)

        return run

    return {"value_and_grad": value_and_grad}


@pytest.mark.parametrize(("dtype", "eps"), [(torch.float32, 1e-7), (torch.float64, 2e-16)])
def test_a_right_port_passes_and_nothing_is_changed(dtype, eps, tmp_path):
    model = make_model(dtype)
    optimizer = torch.optim.NAdam(model.parameters(), **OPTIONS)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    before = copy.deepcopy(model.state_dict())
    report = testing.assert_equivalent(
        model,
        optimizer,
        torch_loss,
        jax_loss,
        fo.nadam(**OPTIONS, scheduler=fo.schedulers.StepLR(2), max_grad_norm=0.1),
        iter(BATCHES),
        scheduler=scheduler,
        before_step=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    )
    assert report.ok and len(report.distances) == 6 and "The runs agree" in str(report)
    assert (
        report.distances[0] == 0
        and report.distances[-1] < 10 * eps
        and eps / 50 < report.rounding[-1] < 10 * eps
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and scheduler.last_epoch == 0 and torch.get_default_dtype() == torch.float32


def test_drift_is_no_fault_and_hides_none(x32):
    """With ReLU and a large rate, float32 and float64 runs of torch itself part ways."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"trunk": nn.Linear(4, 64), "a": nn.Linear(64, 2)})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.3, betas=(0.5, 0.5))

    def run(lr):
        opt = optax.adamw(lr, b1=0.5, b2=0.5, weight_decay=1e-2)
        return testing.compare(model, optimizer, torch_loss, jax_loss, opt, BATCHES[:2] * 40)

    report = run(0.3)
    assert report.ok and min(report.distances[-1], report.rounding[-1]) > 100 * report.rounding[1]
    assert verdict(run(lambda count: jnp.where(count < 70, 0.3, 0.3003)))[:2] == (71, "update")


def test_a_relu_that_float32_tips_over_is_rounding(x32):
    model = nn.ParameterDict({"w": torch.tensor([1e-9, 1.0])})
    run = (model, torch.optim.SGD(model.parameters(), lr=0.1), lambda m, _: m["w"].relu().sum())

    def loss(params, batch):  # in float32, adding and subtracting 1 turns 1e-9 into 0
        return jax.nn.relu(params["w"] + batch[0] - batch[1]).sum()

    report = testing.compare(*run, loss, fo.sgd(0.1), [np.ones(2)])
    assert report.ok and report.distances[-1] == pytest.approx(0.1)


def test_a_right_optax_port_passes(x32):
    assert one_task(optax.adamw(1e-2, weight_decay=0.1), batches=BATCHES[:2] * 5).ok


@pytest.mark.parametrize(
    "arguments", [{"opt": optax.adamw(1e-2, weight_decay=0.1)}, {"value_and_grad": jax.value_and_grad}]
)
def test_zeros_where_torch_has_none(arguments):
    report = compare(**arguments)
    assert verdict(report) == (1, "presence", "b.bias", "zeros-for-none")
    assert report.distances[-1] > 100 * report.rounding[-1]


def test_zeros_are_blamed_when_they_take_effect_later_and_excused_when_they_never_do():
    def plain(kind):
        return lambda params, **_: kind(params, lr=1e-2)

    report = compare(optax.adam(1e-2), batches=BATCHES[:3], kind=plain(torch.optim.Adam))
    assert verdict(report) == (1, "presence", "b.bias", "zeros-for-none")
    assert "Effect, at step 3" in report.message and report.cause == "zeros-for-none"
    report = compare(optax.sgd(1e-2), kind=plain(torch.optim.SGD))
    assert report.ok and "differed in presence, with no effect" in report.message


def test_none_where_torch_has_zeros():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)

    def touching(model, batch):
        return torch_loss(model, batch) + 0 * model["b"].bias.sum()

    with pytest.raises(
        AssertionError, match="at step 1, in a gradient's presence(.|\n)*None where torch has zeros"
    ):
        testing.assert_equivalent(model, optimizer, touching, jax_loss, fo.adamw(**OPTIONS), BATCHES[:1])


def test_a_parameter_that_is_frozen_in_torch_only():
    model = make_model()
    model["trunk"].requires_grad_(False)
    assert verdict(compare(model=model)) == (1, "presence", "trunk.bias", "frozen")
    assert compare(model=model, **adjusted(lambda grads, _: fo.freeze(grads, "trunk.*", jnp.array(True)))).ok


def test_a_conjugate():
    model = nn.ParameterDict({"z": torch.tensor([1 + 2j, 3 - 1j])})
    run = (model, torch.optim.Adam(model.parameters()), lambda m, _: m["z"].abs().sum())
    port = (lambda p, _: jnp.abs(p["z"]).sum(), fo.adam(), [None, None])

    def by_hand(loss):
        def conjugated(params, batch):
            value, grads = jax.value_and_grad(loss)(params, batch)
            return value, jax.tree.map(jnp.conj, grads)

        return conjugated

    wrong = (1, "gradient", "z", "conjugate")
    assert testing.compare(*run, *port).ok
    assert verdict(testing.compare(*run, *port, value_and_grad=jax.value_and_grad)) == wrong
    assert verdict(testing.compare(*run, *port, **adjusted(lambda g, _: jax.tree.map(jnp.conj, g)))) == wrong
    run = (model, torch.optim.SGD(model.parameters(), 0.1), run[2])
    plain = (port[0], optax.sgd(0.1), port[2])
    assert verdict(testing.compare(*run, *plain)) == wrong
    assert testing.compare(*run, *plain, value_and_grad=by_hand).ok


def test_a_transpose_in_the_start_in_the_model_and_in_the_gradient():
    def turned(tree, *_):
        return {**tree, "trunk.weight": tree["trunk.weight"].T}

    params = {name: param.detach().numpy() for name, param in make_model().named_parameters()}
    assert verdict(compare(params=turned(params))) == (0, "start", "trunk.weight", "transpose")
    report = compare(loss=lambda params, batch: jax_loss(turned(params), batch))
    assert verdict(report) == (1, "loss", None, "transpose") and "'trunk.weight'" in report.message
    assert verdict(compare(**adjusted(turned))) == (1, "gradient", "trunk.weight", "transpose")
    swapped = {**params, "a.bias": params["b.bias"], "b.bias": params["a.bias"]}
    assert verdict(compare(params=swapped)) == (0, "start", "a.bias", "swap")


def test_a_sum_for_a_mean_and_faults_with_no_usual_cause():
    report = compare(loss=lambda *args: 16 * jax_loss(*args))
    assert verdict(report) == (1, "loss", None, "scale") and "16 times" in report.message
    assert verdict(compare(loss=lambda *args: jax_loss(*args) + 1e-3)) == (1, "loss", None, "forward")
    broken = adjusted(lambda grads, _: {**grads, "a.bias": grads["a.bias"].at[0].set(jnp.nan)})
    assert verdict(compare(**broken)) == (1, "gradient", "a.bias", "backward")


@pytest.mark.parametrize(
    ("opt", "step", "kind", "text"),
    [
        (fo.adamw(**OPTIONS, betas=(0.9, 0.99)), 1, "state", "betas is (0.9, 0.99); torch has (0.9, 0.999)"),
        (fo.adamw(**OPTIONS, scheduler=fo.schedulers.StepLR(1)), 2, "update", "lr is 0.001; torch has 0.01"),
        (fo.adam(**OPTIONS), 1, "state", "one decouples the weight decay"),
        (optax.adamw(1e-2), 1, "update", "weight_decay acts as 0.0001; torch has 0.1"),
        (optax.adamw(3e-2, weight_decay=0.1), 1, "update", "as if lr were 0.03"),
        (optax.adamw(1e-2, b1=0.8, weight_decay=0.1), 1, "state", "betas[0] acts as 0.8;"),
        (optax.adamw(1e-2, b2=0.95, weight_decay=0.1), 1, "state", "betas[1] acts as 0.95;"),
        (optax.adamw(1e-2, eps=1e-2, weight_decay=0.1), 1, "update", "'eps': 1e-08"),
        (
            optax.chain(optax.add_decayed_weights(0.1), optax.adam(1e-2)),
            1,
            "state",
            "L2 penalty in the gradient is +0.1",
        ),
    ],
)
def test_other_hyperparameters(opt, step, kind, text):
    report = one_task(opt)
    assert (report.step, report.kind, report.cause) == (step, kind, "hyperparameters")
    assert text in report.message


def test_other_clipping():
    assert verdict(one_task(fo.adamw(**OPTIONS, max_grad_norm=0.1)))[1::2] == ("state", "clipping")


def test_rtol_accepts_what_float64_would_otherwise_show():
    opt = fo.adamw(lr=float(np.float32(1e-2)), weight_decay=0.1)
    assert verdict(compare(opt, model=make_model(torch.float64)))[1::2] == ("update", "hyperparameters")
    assert compare(opt, model=make_model(torch.float64), rtol=1e-6).ok


def test_a_run_under_way_in_flax_layout():
    model = make_model()
    optimizer = torch.optim.Adafactor(model.parameters())
    torch_loss(model, {"x": torch.ones(1, 4), "y": 0, "task": "b"}).backward()
    optimizer.step()
    like = {
        name: {"kernel": np.zeros(x.weight.T.shape), "bias": np.zeros(x.bias.shape)}
        for name, x in model.items()
    }
    params, opt, state = interop.from_torch(model, optimizer, layout=interop.Layout(like))

    def loss(params, batch):
        flat = {f"{name}.weight": layer["kernel"].T for name, layer in params.items()}
        return jax_loss(flat | {f"{name}.bias": layer["bias"] for name, layer in params.items()}, batch)

    arguments = (model, optimizer, torch_loss, loss, opt, BATCHES[:2])
    assert testing.compare(*arguments, params=params, state=state).ok
    assert "pass its state as state=" in testing.compare(*arguments, params=params).message


def test_the_plot_shows_both_curves_and_the_first_difference(tmp_path):
    require("matplotlib")
    report = testing.Report((0.0, 1e-3, 2e-3), (0.0, 1e-8, 3e-8), step=1, kind="update")
    ours, rounding, mark = report.plot(tmp_path / "plot.png").lines
    np.testing.assert_array_equal(
        [ours.get_ydata()[1:], rounding.get_ydata()[1:]], [[1e-3, 2e-3], [1e-8, 3e-8]]
    )
    assert mark.get_xdata()[0] == 1 and (tmp_path / "plot.png").stat().st_size > 0


def test_what_cannot_be_compared_is_refused():
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    losses = {
        "draws random numbers": lambda m, batch: nn.functional.dropout(torch_loss(m, batch)),
        "must use the model that it is passed": lambda _, batch: model["a"].bias.sum(),
    }
    for message, loss in losses.items():
        with pytest.raises(ValueError, match=message):
            testing.compare(model, optimizer, loss, jax_loss, fo.adam(), BATCHES)
    with pytest.raises(ValueError, match="batches is empty"):
        compare(batches=[])
    mixed = make_model()
    mixed["a"].double()
    with pytest.raises(TypeError, match="expected all parameters in float64, or none"):
        compare(model=mixed)
    with pytest.raises(TypeError, match=r"'a.bias' is float64\[2\]; expected float32"):
        compare(params={name: np.zeros(param.shape) for name, param in model.named_parameters()})


def test_a_rate_that_was_rounded_to_float32_is_named_in_float64():
    model = make_model(torch.float64)
    del model["b"]
    report = compare(optax.adamw(float(np.float32(1e-2)), weight_decay=0.1), model=model)
    assert report.step == 1 and "rounded to float32" in str(report)
