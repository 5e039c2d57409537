"""What would make torch go on differently is carried or refused."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import require

torch = require("torch")

from tests.interop import runs, tools  # noqa: E402
from tests.interop.tools import accelerate, lightning, transformers  # noqa: E402

nn, S = torch.nn, torch.optim.lr_scheduler
pytestmark = pytest.mark.filterwarnings("ignore")


def adam(model=None):
    model = model or tools.Net()
    return model, torch.optim.AdamW(model.named_parameters(), 0.1)


def assert_goes_on_alike(run, model, optimizer, *schedulers):
    tools.take_steps(model, [optimizer], schedulers, tools.MORE_STEPS)
    tools.assert_same_weights(tools.continued(*run)[0], tools.weights_of(model))


HOOKS = {
    "before": lambda model, optimizer: optimizer.register_step_pre_hook(lambda *_: None),
    "after": lambda model, optimizer: optimizer.register_step_post_hook(lambda *_: None),
    "gradient": lambda model, optimizer: model.first.bias.register_hook(lambda grad: grad),
    "replaced": lambda model, optimizer: setattr(optimizer, "step", lambda: None),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_is_dropped_only_on_request(name):
    HOOKS[name](*(run := adam()))
    with pytest.raises(ValueError, match=r"Nothing in JAX runs torch's 'hooks'.*ignore=\['hooks'\]"):
        interop.from_torch(*run)
    assert interop.from_torch(*run, ignore="hooks")[1] == fo.adamw(0.1)


def test_a_scheduler_that_counts_the_batches_of_an_accumulation_is_not_taken_for_a_steps():
    model, optimizer = adam()
    scheduler = S.ExponentialLR(optimizer, 0.9)
    for batches in (2, 2, 1):
        tools.take_steps(model, [optimizer], [scheduler] * batches, 1)
    with pytest.raises(ValueError, match="stepped 5 times and the optimizer 3 times.*interval="):
        interop.from_torch(model, optimizer, scheduler)


def test_views_of_one_memory_are_refused_only_where_they_overlap():
    flat = torch.arange(12.0).reshape(3, 4)
    interop.from_torch(*adam(nn.ParameterDict({"left": flat[:, :2], "right": flat[:, 2:]})))
    for other in (flat.T, flat[1:]):
        with pytest.raises(ValueError, match="'a' and 'b' are different views of the same memory"):
            interop.from_torch(*adam(nn.ParameterDict({"a": flat, "b": other})))


def test_a_layer_that_is_called_like_opacus_wrapper_keeps_its_name():
    model = nn.Linear(3, 2)
    model._module = nn.Linear(3, 2)
    expected = dict(model.named_parameters()).keys()
    assert interop.from_torch(*adam(model))[0].keys() == expected
    assert interop.from_checkpoint(runs.saved(*adam(model)))[0].keys() == expected


def test_a_resized_leaf_is_not_blamed_on_its_axes():
    with pytest.raises(ValueError, match="24 elements against 18. Build the torch model in the leaf's size"):
        interop.Layout({"xyz": np.ones((8, 3))}).read({"xyz": torch.ones(6, 3)})


@pytest.mark.parametrize(("key", "message"), [("maximize", "maximize=True"), ("damping", "holds 'damping'")])
def test_lbfgs_with_an_option_that_we_lack(key, message):
    model = nn.Linear(1, 1)
    file = runs.saved(model, torch.optim.LBFGS(model.named_parameters()))
    file["optimizer"]["param_groups"][0][key] = True
    with pytest.raises(ValueError, match=message):
        interop.from_checkpoint(file)


def test_restarts_that_are_stepped_by_fractions_cross_as_the_error_advises():
    model, optimizer = adam()
    scheduler = S.CosineAnnealingWarmRestarts(optimizer, 4)
    for step in range(1, 11):
        tools.take_steps(model, [optimizer], [], 1)
        scheduler.step(step / 5)
    with pytest.raises(ValueError, match=r"fraction.*T_0=4 \* steps_per_epoch"):
        interop.from_torch(model, optimizer, scheduler, steps_per_epoch=5)
    _, opt, state = interop.from_torch(model, optimizer, fo.schedulers.CosineAnnealingWarmRestarts(20))
    scheduler.step(13 / 5)
    assert opt.learning_rate(state._replace(count=state.count + 3)) == pytest.approx(
        scheduler.get_last_lr()[0]
    )


def test_schedulers_that_were_rebuilt_with_last_epoch_cross_as_the_errors_advise():
    def rebuilt(kind, last_epoch):
        model, optimizer = adam()
        tools.take_steps(model, [optimizer], [kind(optimizer)], 13)
        tools.take_steps(model, [optimizer], [scheduler := kind(optimizer, last_epoch=last_epoch)], 2)
        return model, optimizer, scheduler

    run = rebuilt(functools.partial(S.ExponentialLR, gamma=0.9), 12)
    run[1].param_groups[0]["lr"] *= 0.5
    with pytest.raises(ValueError, match=r"passes through torch's rate with lr=([\d.]+)\.$") as error:
        interop.from_torch(*run)
    assert_goes_on_alike(interop.from_torch(*run, lr=float(str(error.value).rpartition("=")[2][:-1])), *run)

    run = rebuilt(functools.partial(S.CosineAnnealingWarmRestarts, T_0=4, T_mult=2), 12)
    with pytest.raises(ValueError, match=r"Restarts\(T_0=8, T_mult=2, eta_min=0.0\) and count=3"):
        interop.from_torch(*run)
    ours = fo.schedulers.CosineAnnealingWarmRestarts(T_0=8, T_mult=2)
    assert_goes_on_alike(interop.from_torch(*run[:2], ours, count=3), *run)


def test_epochs_of_the_wrong_length_are_noticed_while_the_rate_still_agrees():
    model, optimizer = adam()
    scheduler = S.StepLR(optimizer, 30)
    tools.take_steps(model, [optimizer], [], 6)
    scheduler.step()
    with pytest.raises(ValueError, match="stepped 1 times, but 6 steps are 3 epochs"):
        interop.from_torch(model, optimizer, scheduler, steps_per_epoch=2)


def test_transformers_greedy_scheduler_is_no_plateau():
    model, optimizer = adam()
    file = runs.saved(model, optimizer)
    file["scheduler"] = transformers.get_scheduler("greedy", optimizer).state_dict()
    with pytest.raises(ValueError, match="nearest to ReduceLROnPlateau, but also holds .*Pass scheduler="):
        interop.from_checkpoint(file)


@pytest.mark.parametrize(
    "build",
    [lambda o: S.MultiStepLR(o, [1, 4, 4]), lambda o: S.LambdaLR(o, functools.partial(pow, 0.9))],
    ids=["keys become strings", "the function's entry is dropped"],
)
def test_schedulers_that_distributed_checkpoint_changes_cross(build, tmp_path):
    model, optimizer = adam()
    tools.take_steps(model, [optimizer], [scheduler := build(optimizer)], 2)
    content = tools.TOOLS["Distributed"].content(model, optimizer, scheduler)
    tools.dcp.save(content, checkpoint_id=tmp_path, no_dist=True)
    fresh = build(adam()[1])
    run = tools.continued(*interop.from_checkpoint(tmp_path, scheduler=fresh), 1)
    interop.save_checkpoint(tmp_path, *run, like=tmp_path)
    tools.take_steps(model, [optimizer], [scheduler], 1)
    assert_goes_on_alike(interop.from_checkpoint(tmp_path, scheduler=fresh), model, optimizer, scheduler)


def test_a_scheduler_that_accelerate_steps_for_each_process_keeps_its_pace(tmp_path):
    """A second process adds its own file of random states, and a second call of the scheduler's step."""
    accelerator, (model, optimizer) = accelerate.Accelerator(cpu=True), adam()
    chained = S.ChainedScheduler([S.CosineAnnealingLR(optimizer, 30, 1e-3), S.StepLR(optimizer, 3, 0.5)])
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, chained)
    tools.take_steps(model, [optimizer], [scheduler] * 2, 3)
    accelerator.save_state(tmp_path)
    with pytest.raises(ValueError, match="stepped 6 times and the optimizer 3 times.*scheduler_stride="):
        interop.from_checkpoint(tmp_path)
    shutil.copyfile(tmp_path / "random_states_0.pkl", tmp_path / "random_states_1.pkl")
    run = tools.continued(*interop.from_checkpoint(tmp_path), 2)
    interop.save_checkpoint(tmp_path, *run, like=tmp_path)
    accelerator.load_state(tmp_path)
    assert S.ChainedScheduler.state_dict(chained)["_schedulers"][0]["last_epoch"] == 10
    assert_goes_on_alike(run, model, optimizer, scheduler, scheduler)


def test_accelerates_other_objects_are_not_passed_over(checkpoint_of, tmp_path):
    folder = tools.copy_of(checkpoint_of("Accelerate"), tmp_path)
    torch.save({"temperature": 0.3}, folder / "custom_checkpoint_0.pkl")
    with pytest.raises(ValueError, match=r"ignore=\['custom_checkpoint_0.pkl'\]"):
        interop.from_checkpoint(folder, model=tools.Net())
    for name in ("custom_checkpoint_0.pkl", "optimizer_1.bin", "scheduler_1.bin"):
        (folder / name).unlink()
    with pytest.raises(ValueError, match="expected the others in 'optimizer_1.bin'.*frozen="):
        interop.from_checkpoint(folder, model=tools.Net())
    assert "second.bias" in repr(interop.from_checkpoint(folder, model=tools.Net(), frozen="second.*")[1])


def test_a_schedule_that_meets_the_arguments_at_the_saved_step_is_not_taken_for_them(tmp_path):
    """Halfway, a cosine is where a straight line is."""
    tool, model = tools.TOOLS["Trainer"], tools.Net()
    arguments = tool.recipe(tmp_path, lr_scheduler_type="linear", warmup_steps=0, max_steps=8)
    optimizer = torch.optim.AdamW(model.named_parameters(), 0.05)
    cosine = transformers.get_cosine_schedule_with_warmup(optimizer, 0, 8)
    tool.train(arguments, 4, model=model, optimizers=(optimizer, cosine))
    with pytest.raises(ValueError, match="Trainer did not make this optimizer.*Pass scheduler="):
        interop.from_checkpoint(tmp_path / "checkpoint-4", model=model)
    run = interop.from_checkpoint(
        tmp_path / "checkpoint-4", model=model, scheduler=cosine, max_grad_norm=None
    )
    assert_goes_on_alike(run, model, optimizer, cosine)

    tool.train(tool.recipe(tmp_path, warmup_steps=0, max_steps=8), 4)
    torch.save(arguments, tmp_path / "checkpoint-4/training_args.bin")
    with pytest.raises(ValueError, match="the log_history has the rate .* at step 3"):
        interop.from_checkpoint(tmp_path / "checkpoint-4", model=model)


def test_an_adapter_on_a_layer_with_a_slash_keeps_its_keys(tmp_path):
    def build():
        model = tools.Net()
        model.heads = nn.ModuleDict({name: nn.Linear(3, 2) for name in ("glue/cls", "xnli/cls")})
        return tools.peft.get_peft_model(model, tools.peft.LoraConfig(r=2, target_modules=list(model.heads)))

    tool, like = tools.TOOLS["Trainer"], tmp_path / "checkpoint-1"
    tool.train(tool.recipe(tmp_path), 1, model=build())
    load = require("safetensors.torch").load_file
    keys = load(like / "adapter_model.safetensors").keys()
    interop.save_checkpoint(like, *interop.from_checkpoint(like, model=build()), like=like, model=build())
    assert load(like / "adapter_model.safetensors").keys() == keys


def test_old_names_and_tensors_that_save_pretrained_leaves_out(tmp_path):
    files = require("safetensors.torch")
    sizes = {"vocab_size": 8, "d_model": 4, "max_position_embeddings": 4, "pad_token_id": 0}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 4}
    bert = transformers.BertConfig(
        vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    for name, model in {
        "marian": transformers.MarianMTModel(transformers.MarianConfig(**sizes, decoder_start_token_id=0)),
        "bert": transformers.BertModel(bert),
    }.items():
        optimizer = torch.optim.Adam([pair for pair in model.named_parameters() if pair[1].requires_grad])
        tools.take_steps(model, [optimizer], [], 1)
        model.save_pretrained(folder := tmp_path / name)
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        tensors = files.load_file(folder / "model.safetensors")
        old = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): x.clone() for key, x in tensors.items()}
        files.save_file(old, folder / "model.safetensors", {"format": "pt"})
        params, opt, state = interop.from_checkpoint(folder, model=type(model)(model.config))
        tools.assert_same_weights(params, tools.weights_of(model))
        params, state = opt.step(params, params, state)
        interop.save_checkpoint(folder, params, opt, state, like=folder, model=type(model)(model.config))
        tools.assert_same_weights(params, tools.weights_of(type(model).from_pretrained(folder)))


def test_a_tensor_that_the_module_lacks_is_not_dropped():
    file = runs.saved(*adam())
    file["model"]["third.weight"] = torch.ones(2)
    with pytest.raises(ValueError, match="hold 'third.weight', which the module lacks"):
        interop.from_checkpoint(file, model=tools.Net())


def counters(path):
    saved = torch.load(path)
    return saved["epoch"], saved["global_step"], saved["loops"]["fit_loop"]["epoch_loop.batch_progress"]


def test_lightnings_counters_after_the_length_of_an_epoch_has_changed(tmp_path):
    class Plain(tools.Module):
        def configure_optimizers(self):
            return adam(self)[1]

    def fit(**saving):  # five steps, and then two in each epoch, of four batches and of one
        callback = lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 1, 1: 4})
        tools.fit(Plain(), tmp_path, batches=5, callbacks=[callback], saving=saving, max_epochs=4)

    fit(every_n_train_steps=10)
    fit()
    like, ours = tmp_path / "7.ckpt", tmp_path / "ours.ckpt"
    run = tools.continued(*interop.from_checkpoint(like), 2)
    with pytest.raises(ValueError, match="epochs of several lengths.*steps_per_epoch="):
        interop.save_checkpoint(ours, *run, like=like)
    interop.save_checkpoint(ours, *run, like=like, steps_per_epoch=2)
    assert counters(ours) == counters(tmp_path / "9.ckpt")
    run = tools.continued(*run, 1)
    with pytest.raises(ValueError, match="how many batches make a step.*accumulate_grad_batches="):
        interop.save_checkpoint(ours, *run, like=like, steps_per_epoch=2)
    interop.save_checkpoint(ours, *run, like=like, steps_per_epoch=2, accumulate_grad_batches=4)
    assert counters(ours) == counters(tmp_path / "10.ckpt")


def test_a_lightning_run_that_has_itself_been_resumed_within_an_epoch(tmp_path):
    tools.fit(tools.Module(), tmp_path / "a", batches=3, saving={"every_n_train_steps": 4}, max_steps=4)
    unbroken = tools.fit(tools.Module(), tmp_path, tmp_path / "a/4.ckpt", batches=3, max_epochs=4)
    run = tools.continued(*interop.from_checkpoint(tmp_path / "9.ckpt"), 3)
    np.testing.assert_allclose(run[0]["net.first.bias"], unbroken.net.first.bias.detach(), rtol=1e-6)
    interop.save_checkpoint(tmp_path / "ours.ckpt", *run, like=tmp_path / "9.ckpt")
    assert counters(tmp_path / "ours.ckpt") == counters(tmp_path / "12.ckpt")


def test_lightning_callbacks_that_will_change_the_run_are_named(tmp_path):
    callback = lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=3)
    tools.fit(tools.Module(), tmp_path, callbacks=[callback], max_epochs=3)
    with pytest.raises(ValueError, match="'StochasticWeightAveraging' has yet to replace the scheduler"):
        interop.from_checkpoint(tmp_path / "2.ckpt")
    assert interop.from_checkpoint(tmp_path / "2.ckpt", ignore="StochasticWeightAveraging")[2].count == 2


def test_apexs_masters_cross_in_both_directions():
    class FusedAdam(torch.optim.Optimizer):  # the attributes of Apex's class, which needs CUDA
        def __init__(self, params):
            options = {
                "lr": 1e-4,
                "bias_correction": True,
                "betas": (0.9, 0.999),
                "eps": 0,
                "weight_decay": 0,
            }
            super().__init__(params, options)
            self.adam_w_mode, self.master_weights = 1, True
            self.param_groups_master = [{"params": [torch.tensor([1.0001])]}]

    model = nn.ParameterDict({"w": torch.ones(1).half()})
    params, opt, state = interop.from_torch(model, apex := FusedAdam(model.parameters()))
    params, state = opt.step(params, jax.tree.map(jnp.ones_like, params), state)
    params, state = opt.step(params, jax.tree.map(jnp.ones_like, params), state)
    interop.to_torch(params, opt, state, model, apex)
    assert apex.param_groups_master[0]["params"][0].item() == pytest.approx(0.9999, abs=2e-7)
