"""The live Trainer writes each folder and resumes from ours. Its run that was never broken is the oracle."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functional_optim import interop
from tests.support import assert_same_bits, require

torch = require("torch")
tr, peft = require("transformers"), require("peft")
require("accelerate")

from tests.interop import runs  # noqa: E402

SIZES = {"vocab_size": 24, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
TOKENS = torch.tensor(np.random.default_rng(0).integers(24, size=(8, 6)))  # 4 batches to an epoch
RECIPE = {"learning_rate": 1e-2, "weight_decay": 0.1, "warmup_steps": 2, "max_grad_norm": 0.5}


def llama():
    return tr.LlamaForCausalLM(tr.LlamaConfig(**SIZES, tie_word_embeddings=True))


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)


def with_own_adapter():
    model = llama()
    model.add_adapter(lora())
    return model


def with_two_on_the_embedding():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(tr.LlamaForCausalLM(tr.LlamaConfig(**SIZES)), config, adapter_name="idle")
    model.add_adapter("mine", config)
    model.set_adapter("mine")
    return model


def mixtral():
    config = tr.MixtralConfig(
        **SIZES, num_key_value_heads=2, num_local_experts=2, experts_implementation="eager"
    )
    return tr.MixtralForCausalLM(config)


MODELS = {
    "llama": llama,
    "lora": lambda: peft.get_peft_model(llama(), lora(modules_to_save=["input_layernorm"], use_dora=True)),
    "named adapter": lambda: peft.get_peft_model(llama(), lora(), adapter_name="mine"),
    "add_adapter": with_own_adapter,
    "two on the embedding": with_two_on_the_embedding,
    "prompt": lambda: peft.get_peft_model(
        llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "mixtral": mixtral,
    "neox": lambda: tr.GPTNeoXForCausalLM(tr.GPTNeoXConfig(**SIZES)),
}


def make(name, dtype=torch.float64):
    torch.manual_seed(0)
    return MODELS[name]().to(dtype)


def train(model, folder, resume=None, **options):
    arguments = {"max_steps": 7, "save_steps": 2, "per_device_train_batch_size": 2, **RECIPE, **options}
    arguments.setdefault("logging_strategy", "no")
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True}
    trainer = tr.Trainer(
        model,
        tr.TrainingArguments(folder, train_sampling_strategy="sequential", **arguments, **quiet),
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Gives the trainer of each model's unbroken run, and its folder at step 2."""
    done = {}

    def run(name):
        if name not in done:
            folder = tmp_path_factory.mktemp("run")
            done[name] = train(make(name), folder), folder / "checkpoint-2"
        return done[name]

    return run


def continue_in_jax(name, params, opt, state, steps):
    """The gradients are torch's, at JAX's parameters. A frozen base gets large ones, to no effect."""
    model, step = make(name), jax.jit(opt.step)
    for index in steps:
        interop.Layout(params).write(params, model)
        model.zero_grad()
        batch = TOKENS[index % 4 * 2 :][:2]
        model(input_ids=batch, labels=batch, num_items_in_batch=10).loss.backward()
        grads = {
            key: jnp.full(p.shape, 100.0)
            if not p.requires_grad
            else None
            if p.grad is None
            else p.grad.numpy()
            for key, p in model.named_parameters()
        }
        params, state = step(params, grads, state)
    return params, state


def assert_same_weights(found, expected, atol):
    torch.testing.assert_close(
        dict(found.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=atol
    )


@pytest.mark.sample(every=5)
@pytest.mark.filterwarnings("error:.*(param_names|scheduler|requires_grad)")
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_gives_the_trained_values_with_no_further_argument(name, finished):
    trainer, folder = finished(name)
    params, opt, state = interop.from_checkpoint(folder.parent / "checkpoint-7", model=make(name))
    live = interop.from_torch(trainer.model, trainer.optimizer, trainer.lr_scheduler, max_grad_norm=0.5)
    assert opt == live[1] and state.count == 7
    assert_same_bits((params, state), live[::2])
    for key, param in trainer.model.named_parameters():
        np.testing.assert_array_equal(params[key], param.detach(), key)
    runs.assert_moments(state, trainer.model, trainer.optimizer)


@pytest.mark.sample(every=3)
@pytest.mark.parametrize(
    "name", ["llama", "lora", "named adapter", "two on the embedding", "mixtral", "neox"]
)
def test_trainer_resumes_from_our_folder_and_ends_where_the_unbroken_run_does(name, finished, tmp_path):
    unbroken, folder = finished(name)
    params, opt, state = interop.from_checkpoint(str(folder), model=make(name))
    params, state = continue_in_jax(name, params, opt, state, range(2, 5))
    interop.save_checkpoint(tmp_path / "ours", params, opt, state, like=folder, model=make(name))
    assert_same_bits(interop.from_checkpoint(tmp_path / "ours", model=make(name))[::2], (params, state))
    progress = json.loads((tmp_path / "ours" / "trainer_state.json").read_text())
    assert (progress["global_step"], progress["epoch"]) == (5, 1.25)
    assert {path.name for path in folder.iterdir()} == {path.name for path in (tmp_path / "ours").iterdir()}
    resumed = train(make(name), tmp_path / "later", tmp_path / "ours", save_strategy="no")
    assert_same_weights(resumed.model, unbroken.model, atol=1e-10)
    if name in ("mixtral", "neox"):
        loaded = type(unbroken.model).from_pretrained(tmp_path / "ours")
        assert_same_bits(interop.Layout(params).read(loaded), params)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_sharded_weights_read_and_resume_like_whole_ones(name, finished, tmp_path):
    unbroken, folder = finished(name)
    shutil.copytree(folder, tmp_path / "sharded", ignore=lambda *_: ["model.safetensors"])
    type(unbroken.model).from_pretrained(folder).save_pretrained(tmp_path / "sharded", max_shard_size="4KB")
    shards = sorted((tmp_path / "sharded").glob("model-*"))
    run = interop.from_checkpoint(tmp_path / "sharded", model=make(name))
    assert len(shards) > 2
    assert_same_bits(run[::2], interop.from_checkpoint(folder, model=make(name))[::2])
    interop.save_checkpoint(tmp_path / "ours", *run, like=tmp_path / "sharded", model=make(name))
    resumed = train(make(name), tmp_path / "later", tmp_path / "ours", save_strategy="no")
    assert_same_weights(resumed.model, unbroken.model, atol=1e-10)
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"{shards[1].name} does not exist"):
        interop.from_checkpoint(tmp_path / "sharded", model=make(name))


def test_bfloat16_sgd_and_a_module_that_is_wrapped_or_has_no_values(tmp_path, x32):
    trainer = train(make("llama", torch.bfloat16), tmp_path, max_steps=2, optim="sgd", max_grad_norm=0)
    with torch.device("meta"):
        empty = llama()
    for model in (empty, torch.nn.DataParallel(llama()).cpu(), torch.compile(llama())):
        params, opt, state = interop.from_checkpoint(tmp_path / "checkpoint-2", model=model)
        assert_same_bits(params, interop.Layout(params).read(trainer.model))
        assert state.count == 2 and "max_grad_norm" not in repr(opt)
    interop.save_checkpoint(
        tmp_path / "ours", params, opt, state, like=tmp_path / "checkpoint-2", model=empty
    )
    assert_same_weights(type(empty).from_pretrained(tmp_path / "ours"), trainer.model, atol=0)


def test_what_you_pass_replaces_what_the_folder_says(finished):
    _, folder = finished("llama")
    _, opt, state = interop.from_checkpoint(folder, model=llama(), scheduler=None, max_grad_norm=None)
    assert (
        "max_grad_norm" not in repr(opt) and opt.learning_rate(state._replace(count=state.count + 3)) == 1e-2
    )
    assert state.count == 2


SCHEDULES = [
    *((name, {}) for name in ("linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt")),
    ("cosine_with_restarts", {"num_cycles": 2}),
    ("polynomial", {"power": 2.0, "lr_end": 1e-3}),
    ("cosine_with_min_lr", {"min_lr": 1e-3}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2}),
    ("warmup_stable_decay", {"num_decay_steps": 4, "warmup_type": "1-sqrt", "min_lr_ratio": 0.1}),
]


@pytest.mark.sample(every=3)
@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("name", "options"), SCHEDULES)
def test_trainers_schedules_need_no_host_callback(name, options, x32):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = tr.get_scheduler(name, optimizer, 3, 11, options)
    params, opt, state = interop.from_torch(model, optimizer, scheduler)
    assert "callback" not in str(jax.make_jaxpr(opt.step)(params, params, state))
    rate = jax.jit(lambda count: opt.learning_rate(state._replace(count=count)))
    for count in range(14):
        assert rate(jnp.int32(count)) == pytest.approx(scheduler.get_last_lr()[0], rel=2e-7, abs=1e-15), count
        scheduler.step()


def test_a_schedule_that_trainer_was_given_is_not_taken_for_its_own(finished, tmp_path):
    folder = shutil.copytree(finished("llama")[1], tmp_path / "copy")
    optimizer = torch.optim.AdamW([{"params": []}, {"params": []}], lr=1e-2)
    own = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, 1))  # equal so far
    torch.save(own.state_dict() | {"last_epoch": 2}, folder / "scheduler.pt")
    with pytest.raises(ValueError, match="defined by a function, which torch does not save"):
        interop.from_checkpoint(folder, model=llama())


def test_a_run_that_was_extended_goes_on_once_its_earlier_log_is_ignored(tmp_path):
    logged = {"logging_strategy": "steps", "logging_steps": 1, "lr_scheduler_type": "linear"}
    train(make("llama"), tmp_path, max_steps=4, **logged)
    extended = train(make("llama"), tmp_path, tmp_path / "checkpoint-4", max_steps=8, **logged)
    with pytest.raises(ValueError, match=r"such as more epochs, pass ignore=\['log_history'\]"):
        interop.from_checkpoint(tmp_path / "checkpoint-6", model=make("llama"))
    run = interop.from_checkpoint(tmp_path / "checkpoint-6", model=make("llama"), ignore="log_history")
    params, state = continue_in_jax("llama", *run, range(6, 8))
    for name, weight in extended.model.named_parameters():
        np.testing.assert_allclose(params[name], weight.detach(), rtol=0, atol=1e-10)
    assert state.count == 8


def test_folders_that_cannot_be_read_say_why(finished, tmp_path):
    _, folder = finished("lora")
    with pytest.raises(
        FileNotFoundError, match="Pass one of those inside it: 'checkpoint-7', 'checkpoint-6'"
    ):
        interop.from_checkpoint(folder.parent)
    for arguments in ({}, {"model": llama()}):
        with pytest.raises(ValueError, match="checkpoint-2: The folder holds only a PEFT adapter"):
            interop.from_checkpoint(folder, **arguments)
    with pytest.raises(
        ValueError, match=r"no '.*lora_A.default.weight' of shape \(3, 8\); its own has \(2, 8\)"
    ):
        interop.from_checkpoint(folder, model=peft.get_peft_model(llama(), peft.LoraConfig(r=3)))
    with pytest.raises(ValueError, match="has no '.*lora_A.default.weight'"):
        interop.from_checkpoint(finished("llama")[1], model=make("add_adapter"))

    train(llama(), tmp_path / "other", max_steps=1, optim="adafactor")
    with pytest.raises(
        ValueError, match="checkpoint-1: The optimizer has 'relative_step'.*another algorithm"
    ):
        interop.from_checkpoint(tmp_path / "other" / "checkpoint-1", model=llama())
    train(llama(), tmp_path / "bare", max_steps=1, save_only_model=True)
    with pytest.raises(FileNotFoundError, match="save_only_model"):
        interop.from_checkpoint(tmp_path / "bare" / "checkpoint-1", model=llama())


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.pt", "trainer_state.json", "training_args.bin"]
)
def test_a_file_that_is_cut_short_is_named(name, finished, tmp_path):
    file = shutil.copytree(finished("llama")[1], tmp_path / "copy") / name
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{name} is .*cut short"):
        interop.from_checkpoint(tmp_path / "copy", model=llama())


def test_a_trained_parameter_that_peft_did_not_save_is_not_taken_from_the_module(tmp_path):
    model = make("named adapter")
    model.base_model.model.model.norm.requires_grad_(True)
    train(model, tmp_path, max_steps=1)
    with pytest.raises(ValueError, match="has no '.*norm.weight', which the module trains"):
        interop.from_checkpoint(tmp_path / "checkpoint-1", model=model)
    names = [name for name, param in model.named_parameters() if param.requires_grad]
    with pytest.raises(ValueError, match="norm.weight', but the checkpoint holds only an adapter"):
        interop.from_checkpoint(tmp_path / "checkpoint-1", model=make("named adapter"), param_names=names)


def test_a_frozen_default_adapter_that_the_folder_lacks_comes_from_the_module(finished):
    model = make("named adapter")
    model.add_adapter("default", lora())
    model.set_adapter("mine")
    params, *_ = interop.from_checkpoint(finished("named adapter")[1], model=model)
    frozen = {name: weight for name, weight in model.named_parameters() if ".default." in name}
    assert frozen and all(np.array_equal(params[name], weight) for name, weight in frozen.items())


def test_a_base_that_changed_in_jax_cannot_go_into_an_adapters_folder(finished, tmp_path):
    _, folder = finished("lora")
    params, opt, state = interop.from_checkpoint(folder, model=make("lora"))
    params["base_model.model.model.norm.weight"] *= 2
    with pytest.raises(ValueError, match="norm.weight' is not the module's, and would be lost"):
        interop.save_checkpoint(tmp_path / "ours", params, opt, state, like=folder, model=make("lora"))
    assert not any(tmp_path.iterdir())


def test_a_failure_leaves_the_old_folder_and_success_replaces_it(finished, tmp_path, monkeypatch):
    folder = shutil.copytree(finished("llama")[1], tmp_path / "checkpoint-2")
    later = interop.from_checkpoint(finished("llama")[1].with_name("checkpoint-4"), model=llama())
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", full_disk)
        interop.save_checkpoint(folder, *later, like=folder, model=llama())
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    with pytest.raises(FileExistsError, match="holds other things than a checkpoint"):
        interop.save_checkpoint(tmp_path, *later, like=folder, model=llama())
    interop.save_checkpoint(folder, *later, like=folder, model=llama())
    assert_same_bits(interop.from_checkpoint(folder, model=llama())[::2], later[::2])
    assert list(tmp_path.iterdir()) == [folder]
