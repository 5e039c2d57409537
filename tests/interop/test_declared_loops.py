"""What a tool does not save about its loop is declared, and its counters are those that it reaches itself."""

import itertools
import json
import pickle

import pytest

from functional_optim import interop
from tests.support import require, torch_in_double

torch = require("torch")

from tests.interop import tools  # noqa: E402
from tests.interop.tools import accelerate, lightning  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
EACH_STEP = {"every_n_train_steps": 1}
callbacks, schedulers = lightning.pytorch.callbacks, torch.optim.lr_scheduler


class Scheduled(tools.Module):
    def __init__(self, **timing):
        super().__init__()
        self.timing = timing

    def training_step(self, _, index):
        """Each step has the whole gradient, even an epoch's last, which may have fewer batches."""
        accumulation = self.trainer.accumulate_grad_batches
        batches_left = self.trainer.num_training_batches - (index - index % accumulation)
        return tools.loss_of(self) * accumulation / min(accumulation, batches_left)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [{"scheduler": schedulers.ExponentialLR(optimizer, 0.8), **self.timing}]


def loop_of(path):
    saved = torch.load(path)
    return saved["epoch"], saved["global_step"], saved["loops"], saved["lr_schedulers"][0]["last_epoch"]


def run_to(last, like, **arguments):
    params, opt, state = interop.from_checkpoint(like, **arguments)
    return tools.continued(params, opt, state, last - int(state.count))


def assert_saves_as_lightning(run, like, expected, **arguments):
    ours = like.parent / "ours.ckpt"
    interop.save_checkpoint(ours, *run, like=like, **arguments)
    assert loop_of(ours) == loop_of(expected)
    weights = torch.load(expected)["state_dict"]
    torch.testing.assert_close(torch.load(ours)["state_dict"], weights, rtol=0, atol=1e-9)


@pytest.fixture(autouse=True)
def in_double():
    with torch_in_double():
        yield


@pytest.mark.parametrize(
    ("interval", "frequency", "batches", "accumulation", "first", "last"),
    [
        ("step", 3, 4, 1, 4, 11),  # once in each epoch, but not at its end
        ("step", 2, 5, 2, 4, 8),  # not after the short step
        ("step", 5, 5, 2, 3, 7),  # only after the short step
        ("epoch", 2, 2, 1, 3, 8),
        ("epoch", 1, 5, {0: 1, 2: 4}, 7, 13),
        ("step", 2, 4, {1: 2, 2: 1}, 4, 11),
    ],
)
def test_a_declared_loop_goes_on_as_lightnings(
    interval, frequency, batches, accumulation, first, last, tmp_path
):
    by_epoch = dict(accumulation) if isinstance(accumulation, dict) else {0: accumulation}
    changes = callbacks.GradientAccumulationScheduler(by_epoch)
    module = Scheduled(interval=interval, frequency=frequency)
    tools.fit(module, tmp_path, batches=batches, callbacks=[changes], saving=EACH_STEP, max_epochs=4)
    like, loop = tmp_path / f"{first}.ckpt", {"accumulate_grad_batches": accumulation}
    params, opt, state = run_to(last, like, scheduler_frequency=frequency, **loop)
    assert pickle.loads(pickle.dumps(opt)) == opt
    assert_saves_as_lightning((params, opt, state), like, tmp_path / f"{last}.ckpt", **loop)


def test_a_file_that_contradicts_the_timing_is_refused(tmp_path):
    tools.fit(Scheduled(interval="step", frequency=3), tmp_path, batches=4, saving=EACH_STEP, max_epochs=2)
    for arguments in ({}, {"interval": "step"}, {"scheduler_frequency": 2}):
        with pytest.raises(ValueError, match="stepped 2 times.*scheduler_frequency="):
            interop.from_checkpoint(tmp_path / "7.ckpt", **arguments)
    with pytest.raises(
        ValueError, match=r"expected counters that follow from accumulate_grad_batches=\{0: 2"
    ):
        interop.from_checkpoint(tmp_path / "7.ckpt", accumulate_grad_batches={0: 2, 1: 1})
    with pytest.raises(TypeError, match=r"accumulate_grad_batches\[1\] is 'two'"):
        interop.from_checkpoint(tmp_path / "7.ckpt", accumulate_grad_batches={1: "two"})


def test_saving_refuses_other_epochs_than_the_scheduler_has_gone_by(checkpoint_of):
    like = checkpoint_of("Lightning")  # two epochs of two steps
    declared = run_to(6, like, accumulate_grad_batches={2: 2})
    by_hand = run_to(6, like, interval="epoch")
    for run, arguments in ((declared, {}), (by_hand, {}), (run_to(6, like), {"accumulate_grad_batches": 2})):
        with pytest.raises(ValueError, match=r"has gone through \d epoch.*accumulate_grad_batches="):
            interop.to_checkpoint(*run, like, **arguments)
    assert interop.to_checkpoint(*declared, like, accumulate_grad_batches={2: 2})["epoch"] == 3
    assert interop.to_checkpoint(*declared, like, ignore="loops")["loops"] == torch.load(like)["loops"]


def test_an_epoch_of_one_step_does_not_show_the_interval(tmp_path):
    tools.fit(Scheduled(), tmp_path, accumulate_grad_batches=2, max_epochs=1)
    with pytest.raises(ValueError, match="fits both of Lightning's intervals.*interval="):
        interop.from_checkpoint(tmp_path / "1.ckpt", accumulate_grad_batches={0: 2, 1: 1})


def test_a_scheduler_that_the_module_steps_is_not_taken_for_lightnings(tmp_path):
    class ByHand(Scheduled):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, _, index):
            tools.take_steps(self, [self.optimizers()], [self.lr_schedulers()] if index == 0 else [], 1)

    tools.fit(ByHand(), tmp_path, max_epochs=1)
    with pytest.raises(ValueError, match="the module steps it.*steps_per_epoch="):
        interop.from_checkpoint(tmp_path / "2.ckpt")


class SavesAt(lightning.Callback):
    """Saves from each of these hooks, into a folder of its name."""

    HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end")

    def __init__(self, folder):
        for hook in self.HOOKS:
            setattr(self, hook, lambda trainer, *_, into=folder / hook: self.save(trainer, into))

    def save(self, trainer, folder):
        trainer.save_checkpoint(folder / f"{trainer.global_step}.ckpt")


def test_the_counters_are_those_of_a_hook_that_runs_at_the_new_step(tmp_path):
    module = Scheduled()
    module.validation_step = lambda *_: None
    module.val_dataloader = lambda: torch.utils.data.DataLoader(range(2))
    options = {"max_epochs": 4, "num_sanity_val_steps": 0}
    tools.fit(module, tmp_path, batches=3, callbacks=[SavesAt(tmp_path)], **options)
    for hook, last in itertools.product(SavesAt.HOOKS, (8, 9)):
        like, expected = tmp_path / hook / "6.ckpt", tmp_path / hook / f"{last}.ckpt"
        if hook == "on_validation_end" or not expected.exists():  # no validation need be due there
            expected = tmp_path / "on_train_batch_end" / f"{last}.ckpt"
        assert_saves_as_lightning(run_to(last, like), like, expected)


def test_lightning_counts_a_plateaus_step_only_after_it_has_saved(tmp_path):
    class OnPlateau(Scheduled):
        def on_train_epoch_end(self):
            self.log("metric", 1.0)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            return [optimizer], [{"scheduler": schedulers.ReduceLROnPlateau(optimizer), "monitor": "metric"}]

    tools.fit(OnPlateau(), tmp_path, max_epochs=3)
    params, opt, state = interop.from_checkpoint(like := tmp_path / "4.ckpt")
    run = tools.continued(params, opt, opt.step_scheduler(state, 1.0), 2)
    assert_saves_as_lightning(run, like, tmp_path / "6.ckpt")

    without_metric = run_to(7, like)
    with pytest.raises(ValueError, match=r"no metric since like, though 1 epoch.*ignore=\['lr_schedulers'"):
        interop.to_checkpoint(*without_metric, like=like)
    assert interop.to_checkpoint(*without_metric, like=like, ignore="lr_schedulers")["global_step"] == 7
    assert interop.to_checkpoint(*run_to(6, like), like=like)["global_step"] == 6  # its step is yet to come


def test_an_epoch_that_max_steps_has_cut_short_goes_on_only_on_request(tmp_path):
    tools.fit(Scheduled(), tmp_path / "4", batches=3, max_steps=4)
    tools.fit(Scheduled(), tmp_path / "unbroken", batches=3, callbacks=[SavesAt(tmp_path)], max_epochs=3)
    like = tmp_path / "4/4.ckpt"
    with pytest.raises(ValueError, match="fit was left after 1 batches of an epoch.*steps_per_epoch="):
        interop.from_checkpoint(like)
    run = run_to(8, like, steps_per_epoch=3)
    assert_saves_as_lightning(run, like, tmp_path / "on_train_batch_end/8.ckpt", steps_per_epoch=3)


def test_a_file_from_within_an_accumulation_does_not_pass_for_a_longer_one(tmp_path):
    class SavesEachBatch(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / f"batch {trainer.fit_loop.total_batch_idx + 1}.ckpt")

    options = {"accumulate_grad_batches": 2, "max_epochs": 2}
    tools.fit(Scheduled(interval="step"), tmp_path, batches=6, callbacks=[SavesEachBatch()], **options)
    like = tmp_path / "batch 9.ckpt"  # three batches into an epoch, after one step
    assert_saves_as_lightning(run_to(5, like), like, tmp_path / "batch 10.ckpt")


def accumulating_run(folder, batches):
    """Saves after each step of two batches. Without a number of batches, no data loader is prepared."""
    model, accelerator = tools.Net(), accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.named_parameters()))
    data = accelerator.prepare(torch.utils.data.DataLoader(range(batches))) if batches else range(6)
    steps = 0
    for _ in range(2):
        for _ in data:
            with accelerator.accumulate(model):
                accelerator.backward(tools.loss_of(model))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                steps += 1
                accelerator.save_state(folder / str(steps))
    return accelerator


@pytest.mark.parametrize("batches", [5, None])
def test_accelerates_count_of_batches_moves_on(batches, tmp_path):
    accelerator, ours = accumulating_run(tmp_path, batches), tmp_path / "ours"
    loop = {"accumulate_grad_batches": 2, "batches_per_epoch": batches}

    def count_in(folder):
        accelerator.load_state(folder)
        return accelerator.step

    for first, last in ((1, 5), (3, 4), (2, 6)):
        like = tmp_path / str(first)
        interop.save_checkpoint(ours, *run_to(last, like), like=like, **loop)
        assert count_in(ours) == count_in(tmp_path / str(last))
    like = tmp_path / "1"
    run = run_to(2, like)
    with pytest.raises(ValueError, match="counted 2 batches.*accumulate_grad_batches=.*batches_per_epoch="):
        interop.save_checkpoint(ours, *run, like=like)
    with pytest.raises(ValueError, match="random states is 2; expected 3 after 1 steps"):
        interop.save_checkpoint(ours, *run, like=like, **loop | {"accumulate_grad_batches": 3})
    interop.save_checkpoint(ours, *run, like=like, ignore="step")
    assert count_in(ours) == count_in(like)
    interop.save_checkpoint(like, *run, like=like, **loop)
    assert count_in(like) == count_in(tmp_path / "2")


def test_trainers_epoch_is_not_guessed_from_an_epochs_end(tmp_path):
    def epoch_in(folder):
        return json.loads((folder / "trainer_state.json").read_text())["epoch"]

    tool, ours = tools.TOOLS["Trainer"], tmp_path / "ours"  # five batches, which make three steps
    for name, logging_steps in (("logged", 1), ("silent", 100)):
        recipe = {"gradient_accumulation_steps": 2, "save_steps": 1, "logging_steps": logging_steps}
        tool.train(tool.recipe(tmp_path / name, **recipe), 4)
        like, arguments = tmp_path / name / "checkpoint-3", tool.arguments()
        run = run_to(4, like, **arguments)
        if name == "silent":
            with pytest.raises(ValueError, match="5 and 6 both fit.*batches_per_epoch="):
                interop.save_checkpoint(ours, *run, like=like, **arguments)
            arguments["batches_per_epoch"] = 5
        interop.save_checkpoint(ours, *run, like=like, **arguments)
        assert epoch_in(ours) == epoch_in(tmp_path / name / "checkpoint-4")
