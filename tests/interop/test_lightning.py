"""The live Lightning writes each file and resumes from ours. Its unbroken run is the oracle."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functional_optim import interop
from tests.support import require

torch = require("torch")
lightning = require("lightning")
callbacks = require("lightning.pytorch.callbacks")

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

X = torch.ones(4, 3, dtype=torch.float64).cumsum(0).sin()
STEPS_PER_EPOCH = 3  # 5 batches, of which two make a step


class Model(lightning.LightningModule):
    def __init__(self, interval, frequency=1):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.fc = torch.nn.Linear(3, 2).double()

    def training_step(self, x, index):
        return (self.fc(x) - 1).square().mean() * (2 if index == 4 else 1)  # the last step has one batch

    def validation_step(self, x, _):
        self.log("loss", self.fc(x).sum())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)  # it does not count its steps
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, **self.hparams}]


def fit(model, folder, resume=None, extra=(), clip=None, **saving):
    """Saves after each epoch, or as `saving` says, under the number of the step."""
    saver = callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **saving
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    loop = {"max_epochs": 4, "accumulate_grad_batches": 2, "gradient_clip_val": clip}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[*extra, saver], **loop, **quiet)
    loaders = (torch.utils.data.DataLoader(X.repeat(n, 1), 4) for n in (5, 1))
    trainer.fit(model, *loaders, ckpt_path=resume)
    return trainer


@pytest.fixture(scope="module", params=["step", "epoch"])
def unbroken(request, tmp_path_factory):
    """The interval, the trained model, and a folder with Lightning's file for every step."""
    folder = tmp_path_factory.mktemp("run")
    fit(Model(request.param), folder / "steps", every_n_train_steps=1)
    model = fit(Model(request.param), folder).lightning_module
    for step in range(1, 13):
        if step % STEPS_PER_EPOCH:
            shutil.copy(folder / "steps" / f"{step}.ckpt", folder)
    return request.param, model, folder


def continued(path, last, **arguments):
    params, opt, state = interop.from_checkpoint(path, **arguments)

    def loss(params):
        return jnp.mean((X.numpy() @ params["fc.weight"].T + params["fc.bias"] - 1) ** 2)

    step = jax.jit(lambda params, state: opt.step(params, jax.grad(loss)(params), state))
    while state.count < last:
        params, state = step(params, state)
    return params, opt, state


def training_counters(path):
    saved = torch.load(path)
    loop = {key: value for key, value in saved["loops"]["fit_loop"].items() if "val_loop" not in key}
    return saved["epoch"], saved["global_step"], loop


@pytest.mark.filterwarnings("error::UserWarning:functional_optim")
@pytest.mark.parametrize(("first", "last"), [(3, 9), (3, 7), (4, 9), (5, 8)])
def test_lightning_resumes_from_our_file_with_its_own_counters(first, last, unbroken, tmp_path):
    interval, model, folder = unbroken
    like = folder / f"{first}.ckpt"
    interop.save_checkpoint(tmp_path / "ours.ckpt", *continued(like, last), like=like)
    is_between_epochs = first % STEPS_PER_EPOCH == last % STEPS_PER_EPOCH == 0
    expected = folder / ("" if is_between_epochs else "steps") / f"{last}.ckpt"
    assert training_counters(tmp_path / "ours.ckpt") == training_counters(expected)
    trainer = fit(Model(interval), folder / "later", tmp_path / "ours.ckpt", every_n_epochs=0)
    assert trainer.global_step == 12
    torch.testing.assert_close(trainer.lightning_module.state_dict(), model.state_dict(), rtol=0, atol=1e-12)


def test_a_file_from_within_the_first_epoch_needs_the_epochs_length(unbroken, tmp_path):
    interval, _, folder = unbroken
    like, length = folder / "2.ckpt", {"steps_per_epoch": STEPS_PER_EPOCH}
    if interval == "epoch":
        with pytest.raises(
            ValueError, match="2.ckpt: The scheduler has been stepped 0 times.*steps_per_epoch="
        ):
            interop.from_checkpoint(like)
    run = continued(like, 6, **(length if interval == "epoch" else {}))
    np.testing.assert_allclose(
        run[0]["fc.bias"], torch.load(folder / "6.ckpt")["state_dict"]["fc.bias"], 1e-12
    )
    with pytest.raises(ValueError, match="does not show how long an epoch is"):
        interop.save_checkpoint(tmp_path / "ours.ckpt", *run, like=like)
    assert not any(tmp_path.iterdir())
    with pytest.raises(ValueError, match="6 and 5 both fit. Pass batches_per_epoch="):
        interop.save_checkpoint(tmp_path / "ours.ckpt", *run, like=like, **length)
    interop.save_checkpoint(tmp_path / "ours.ckpt", *run, like=like, batches_per_epoch=5)
    assert training_counters(tmp_path / "ours.ckpt") == training_counters(folder / "steps/6.ckpt")
    assert fit(Model(interval), tmp_path, tmp_path / "ours.ckpt", every_n_epochs=0).global_step == 12


def test_a_scheduler_with_a_frequency_is_not_guessed_at(tmp_path):
    fit(Model("step", frequency=2), tmp_path)
    with pytest.raises(ValueError, match="stepped 4 times in 6 steps"):
        interop.from_checkpoint(tmp_path / "6.ckpt")


@pytest.mark.parametrize("setting", ["gradient_clip_val", "requires_grad"])
def test_what_only_the_script_knows_is_resumed_as_lightning_resumes_it(setting, tmp_path):
    """Neither side finds it in the file. Both go on without it, unless they are told again."""

    def run(is_told, folder, resume=None):
        model = Model("step")
        model.fc.bias.requires_grad_(not (is_told and setting == "requires_grad"))
        fit(
            model, tmp_path / folder, resume, clip=0.1 if is_told and setting == "gradient_clip_val" else None
        )
        return model.state_dict()

    file = tmp_path / "first" / "6.ckpt"
    unbroken, untold = run(True, "first"), run(False, "second", file)
    assert not torch.allclose(unbroken["fc.bias"], untold["fc.bias"])
    told = {"max_grad_norm": 0.1} if setting == "gradient_clip_val" else {"frozen": "fc.bias"}
    for arguments, expected in ((told, unbroken), ({}, untold)):
        params, *_ = continued(file, 12, **arguments)
        for name, weight in expected.items():
            np.testing.assert_allclose(params[name], weight, rtol=0, atol=1e-12)


def test_the_optimizer_goes_with_the_trained_weights_and_not_with_their_average(tmp_path):
    def averaging():
        return [callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))]

    fit(Model("step"), tmp_path, extra=averaging())
    params, opt, state = continued(tmp_path / "3.ckpt", 6)
    expected = torch.load(tmp_path / "6.ckpt")
    np.testing.assert_allclose(params["fc.bias"], expected["current_model_state"]["fc.bias"], 1e-12)
    averaged = interop.from_checkpoint(tmp_path / "6.ckpt", weights="state_dict", model=Model("step"))[0]
    np.testing.assert_array_equal(averaged["fc.bias"], expected["state_dict"]["fc.bias"])
    with pytest.raises(ValueError, match="averaged weights under 'state_dict'"):
        interop.to_checkpoint(params, opt, state, tmp_path / "3.ckpt")
    written = interop.to_checkpoint(params, opt, state, tmp_path / "3.ckpt", average=None)
    torch.testing.assert_close(written["current_model_state"], expected["current_model_state"])
    torch.testing.assert_close(written["state_dict"], torch.load(tmp_path / "3.ckpt")["state_dict"])
