"""Averages and SWALR cross to and from the live torch and Lightning, whose unbroken runs are the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import require

torch = require("torch")
lightning = require("lightning")
callbacks = require("lightning.pytorch.callbacks")
swa_utils = torch.optim.swa_utils

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
X = torch.ones(4, 3, dtype=torch.float64).cumsum(0).sin()
STEPS_PER_EPOCH = 2


def layer(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, 2)).double()


@pytest.mark.parametrize("as_dict", [False, True])
def test_an_averaged_model_goes_on_in_jax_and_comes_back(as_dict):
    unbroken, halted, fresh = (swa_utils.AveragedModel(layer(9)) for _ in range(3))
    for seed in range(5):
        for each in (unbroken, halted)[: 1 + (seed < 2)]:
            each.update_parameters(layer(seed))
    layout = interop.Layout([{"kernel": np.zeros((3, 2)), "bias": np.zeros(2)}])
    source = {"epoch": 3, "swa": halted.state_dict()} if as_dict else halted
    average = interop.average_from_torch(fo.swa(), source, layout=layout)
    for seed in range(2, 5):
        average = fo.swa().update(average, layout.read(layer(seed)))
    target = fresh.state_dict() if as_dict else fresh
    interop.average_to_torch(average, target, layout=layout)
    found = target if as_dict else fresh.state_dict()
    torch.testing.assert_close(found, unbroken.state_dict(), rtol=0, atol=1e-15)


@pytest.mark.parametrize("with_layout", [False, True])
def test_a_frozen_leaf_stays_as_it_is_in_torch(with_layout):
    average = interop.average_from_torch(fo.swa(frozen="*.bias"), swa_utils.AveragedModel(layer(0)))
    layout = interop.Layout(interop.average_from_torch(fo.swa(), swa_utils.AveragedModel(layer(0))).params)
    target = swa_utils.AveragedModel(layer(1))
    interop.average_to_torch(average, target, layout=layout if with_layout else None)
    assert target.module[0].weight.equal(layer(0)[0].weight)
    assert target.module[0].bias.equal(layer(1)[0].bias)


def test_bad_input():
    averaged = swa_utils.AveragedModel(layer(0))
    two = {"a": averaged.state_dict(), "b": averaged.state_dict()}
    with pytest.raises(ValueError, match="plain copy of the model, which does not count.*Pass count="):
        interop.average_from_torch(fo.swa(), layer(0))
    with pytest.raises(ValueError, match="has no average"):
        interop.average_from_torch(fo.swa(), {"model": layer(0).state_dict()})
    with pytest.raises(ValueError, match="each of 'a', 'b'. Choose with key="):
        interop.average_from_torch(fo.swa(), two)
    with pytest.raises(ValueError, match="Pass count="):
        interop.average_from_torch(fo.swa(interval=2), two, key="b")
    with pytest.raises(ValueError, match="'0.weight'"):
        interop.average_to_torch(fo.swa().init({"0.weight": np.ones((5, 5))}), averaged)


def test_a_checkpoint_with_two_averages():
    model = layer(0)
    saved = {name: swa_utils.AveragedModel(model).state_dict() for name in "ab"}
    saved |= {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters()).state_dict()}
    params, opt, state = interop.from_checkpoint(saved)
    average = fo.swa().update(fo.swa().init(params), params)
    new = interop.to_checkpoint(params, opt, state, saved, average=average, key="b")
    assert (new["a"]["n_averaged"], new["b"]["n_averaged"]) == (0, 1)
    assert interop.average_from_torch(fo.swa(interval=2), new, key="b", count=np.int64(2)).count == 2


def after_a_step(like, **arguments):
    params, opt, state = interop.from_checkpoint(like, **arguments)
    params, state = opt.step(params, params, state)
    return params, opt, state


def updated(model):
    averaged = swa_utils.AveragedModel(model)
    averaged.update_parameters(model)
    return averaged.state_dict()


EXTRAS = {
    "AveragedModel": lambda model: {"smooth": updated(model)},
    "timm": lambda model: {"state_dict_ema": model.state_dict()},
    "diffusers": lambda model: {
        "more": {"decay": 0.9, "shadow_params": [x.detach() for x in model.parameters()]}
    },
    "one layer": lambda model: {"ema": {"bias": model[0].bias.detach()}},
    "any name": lambda model: {"slow": model.state_dict()},
    "any name for a part": lambda model: {"target": {"bias": model[0].bias.detach()}},
    "best": lambda model: {"best_model": model.state_dict()},
    "no update yet": lambda model: {"swa": swa_utils.AveragedModel(model).state_dict()},
    "submodule": lambda model: {"model": model.state_dict() | layer(1).state_dict(prefix="net_ema.")},
}


@pytest.mark.parametrize("name", EXTRAS)
def test_an_average_is_left_behind_only_on_request(name):
    model = layer(0)
    like = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.named_parameters()).state_dict()}
    like |= EXTRAS[name](model)
    interop.to_checkpoint(*interop.from_checkpoint(like, weights="model"), like, weights="model")  # no step
    run = after_a_step(like, weights="model")
    with pytest.raises(ValueError, match="averaged weights under .*average=None"):
        interop.to_checkpoint(*run, like, weights="model")
    new = interop.to_checkpoint(*run, like, weights="model", average=None)
    np.testing.assert_array_equal(new["model"]["0.bias"], run[0]["0.bias"])


def test_an_average_that_is_one_vector_is_kept_only_on_request():
    model = layer(0)
    like = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.named_parameters()).state_dict()}
    like |= {"ema": torch.nn.utils.parameters_to_vector(model.parameters()), "avg_losses": torch.ones(999)}
    with pytest.raises(ValueError, match="averaged weights under 'ema', .*a save cannot write"):
        interop.to_checkpoint(*after_a_step(like), like)
    assert interop.to_checkpoint(*after_a_step(like), like, average=None)["ema"].equal(like["ema"])


def test_what_is_no_stale_average():
    model = layer(0)
    like = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.named_parameters()).state_dict()}
    like |= {"critic": torch.nn.Linear(1, 2).state_dict(), "avg_loss": [torch.tensor(0.5)]}
    interop.to_checkpoint(*after_a_step(like), like)


def test_a_copy_of_the_best_weights_is_kept_by_its_key_beside_an_average_that_is_written():
    model = layer(0)
    like = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.named_parameters()).state_dict()}
    like |= {"best": model.state_dict(), "ema": updated(model)}
    with pytest.raises(ValueError, match="a model under each of 'model', 'best'. Choose with weights="):
        interop.from_checkpoint(like)
    run = after_a_step(like, weights="model")
    arguments = {"weights": "model", "average": fo.swa().update(fo.swa().init(run[0]), run[0])}
    with pytest.raises(ValueError, match=r"ignore=\['best'\]"):
        interop.to_checkpoint(*run, like, **arguments)
    new = interop.to_checkpoint(*run, like, ignore="best", **arguments)
    torch.testing.assert_close(new["best"], model.state_dict(), rtol=0, atol=0)
    np.testing.assert_array_equal(new["ema"]["module.0.bias"], run[0]["0.bias"])


def test_an_average_of_tied_copies_is_written_to_both_and_no_other_is_forgotten():
    model = torch.nn.ParameterDict({"a": torch.arange(2.0)})
    model["b"] = model["a"]
    like = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters()).state_dict()}
    like["ema"] = {key: x.clone() for key, x in updated(model).items()}
    run = after_a_step(like)
    average = fo.swa().update(fo.swa().init(run[0]), run[0])
    restored = swa_utils.AveragedModel(model)
    restored.load_state_dict(interop.to_checkpoint(*run, like, average=average)["ema"])
    np.testing.assert_array_equal(restored.module["a"].detach(), average.params["a"])
    with pytest.raises(ValueError, match="whether they are tied"):
        interop.average_to_torch(average, like["ema"])
    with pytest.raises(ValueError, match="averaged weights under 'swa'"):
        interop.to_checkpoint(*run, like | {"swa": updated(model)}, average=average, key="ema")


@pytest.mark.parametrize("position", [0, 2, 9])
def test_swalr_after_another_scheduler(position):
    def run(steps):
        model = layer(0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        earlier = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.step()
        earlier.step()
        scheduler = swa_utils.SWALR(optimizer, 0.02, 6)
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
        return model, optimizer, scheduler

    params, opt, state = interop.from_torch(*run(position), interval="step")
    model, optimizer, scheduler = run(0)
    interop.to_torch(params, opt, opt.step(params, params, state)[1], model, optimizer, scheduler)
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx(run(position + 2)[2].get_last_lr(), rel=1e-12)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.fc = layer(0)[0]

    def training_step(self, x, _):
        return (self.fc(x) - 1).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def fit(folder, averaging, resume=None):
    """Returns the averaged weights, which Lightning puts into the model at the end."""
    saver = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=8, callbacks=[averaging, saver], **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(X.repeat(STEPS_PER_EPOCH, 1), 4), ckpt_path=resume)
    return trainer.lightning_module.state_dict()


CALLBACKS = {
    "swa": (lambda: callbacks.StochasticWeightAveraging(0.01, 3, annealing_epochs=5), fo.swa()),
    "ema": (
        lambda: callbacks.EMAWeightAveraging(decay=0.7, update_every_n_steps=3, update_starting_at_step=2),
        fo.ema(0.7, start_step=2, interval=3),
    ),
}


@pytest.mark.filterwarnings("error::UserWarning:functional_optim")
@pytest.mark.parametrize("name", CALLBACKS)
def test_a_lightning_run_with_an_average_goes_on_in_jax_and_comes_back(name, tmp_path):
    callback, averager = CALLBACKS[name]
    expected, like = fit(tmp_path, callback()), tmp_path / "8.ckpt"
    params, opt, state = interop.from_checkpoint(like)
    average = interop.average_from_torch(averager, like)
    gradient = jax.grad(lambda p: jnp.mean((X.numpy() @ p["fc.weight"].T + p["fc.bias"] - 1) ** 2))
    while state.count < 12:
        if name == "swa" and state.count % STEPS_PER_EPOCH == 0:
            average = averager.update(average, params)
        params, state = opt.step(params, gradient(params), state)
        if name == "ema":
            average = averager.update(average, params)
    interop.save_checkpoint(tmp_path / "ours.ckpt", params, opt, state, like=like, average=average)
    found = fit(tmp_path / "later", callback(), tmp_path / "ours.ckpt")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
