"""Saving changes only the tool's own files, all at once, and leaves nothing stale beside new weights."""

import json
import os
import resource
import signal
import sys

import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from functional_optim.interop.saved import replacing
from tests.support import ROOT, require, run_python, torch_in_double

torch = require("torch")

from tests.interop import runs, tools  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")
FOLDERS = ["Trainer", "Peft", "Accelerate", "Distributed"]
USERS = ["notes [1]*.txt", "export/model.safetensors", "export/optimizer.pt", "logs/a/trainer_state.json"]
USERS += ["__0_0.backup.distcp"]


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_users_files(folder, text):
    for name in USERS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def two_steps_on(name, path):
    arguments = tools.TOOLS[name].arguments()
    return tools.continued(*interop.from_checkpoint(path, **arguments), 2), arguments


@pytest.mark.parametrize("name", FOLDERS)
def test_the_tool_resumes_from_a_folder_whose_other_files_are_untouched(name, checkpoint_of, tmp_path):
    like = with_users_files(tools.copy_of(checkpoint_of(name), tmp_path / "like"), "like's")
    other = with_users_files(tools.copy_of(checkpoint_of(name), tmp_path / "other"), "its own")
    (other / "link").symlink_to("nowhere")
    (other / "empty").mkdir()
    if name == "Distributed":
        (other / "__7_0.distcp").touch()  # what a process with nothing to save writes
    run, arguments = two_steps_on(name, like)
    inodes = [os.stat(path).st_ino for path in (other, other / USERS[0])]
    for target, text in ((tmp_path / "new", "like's"), (other, "its own"), (like, "like's")):
        interop.save_checkpoint(target, *run, like=like, **arguments)
        assert [(target / own).read_text() for own in USERS] == [text] * len(USERS)
        assert files_in(target).keys() == files_in(like).keys()
        assert interop.from_checkpoint(target, **arguments)[2].count == tools.SAVED_AT + 2
    assert inodes == [os.stat(path).st_ino for path in (other, other / USERS[0])]
    assert (other / "link").is_symlink() and (other / "empty").is_dir()
    assert not list(tmp_path.rglob(".unfinished-*"))
    with torch_in_double():
        tools.assert_same_weights(tools.continued(*run)[0], tools.TOOLS[name].theirs(other))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot swap two folders")
def test_a_kill_at_any_call_leaves_the_old_files_or_the_new(tmp_path):
    swapped, renamed = run_python(ROOT / "tests/interop/kills.py", cwd=tmp_path).splitlines()
    assert swapped.endswith("[(False, True), (True, True)]") and "(False, False)" in renamed


@pytest.mark.parametrize("name", ["Trainer", "Distributed", "Lightning"])
def test_a_full_disk_is_named_and_changes_nothing(name, checkpoint_of, tmp_path):
    path = tools.copy_of(checkpoint_of(name), tmp_path)
    (run, arguments), before = two_steps_on(name, path), files_in(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    for size in (100, 3000):  # in the weights, and in the optimizer's state
        with pytest.raises(OSError, match=f"{path.name} could not be written.*File too large"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
            try:
                interop.save_checkpoint(path, *run, like=path, **arguments)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert files_in(tmp_path) == before


def test_targets_that_would_lose_something_or_not_open_are_refused(checkpoint_of, tmp_path):
    like = checkpoint_of("Trainer")
    run, arguments = two_steps_on("Trainer", like)
    (tmp_path / "model.safetensors").write_text("an exported model")
    for target in (tmp_path, tools.copy_of(checkpoint_of("Distributed"), tmp_path)):
        with pytest.raises(FileExistsError, match="holds other things than a checkpoint"):
            interop.save_checkpoint(target, *run, like=like, **arguments)
    with pytest.raises(ValueError, match="run.safetensors has the name of a safetensors file"):
        interop.save_checkpoint(tmp_path / "run.safetensors", *run, like=checkpoint_of("Lightning"))


def test_a_damaged_shard_is_refused(checkpoint_of, tmp_path):
    path = tools.copy_of(checkpoint_of("Distributed"), tmp_path)
    content = bytearray((path / "__0_0.distcp").read_bytes())
    content[content.index(np.asarray(interop.from_checkpoint(path)[0]["first.bias"]).tobytes())] ^= 1
    (path / "__0_0.distcp").write_bytes(content)
    with pytest.raises(ValueError, match="0.distcp is damaged.*Bad CRC"):
        interop.from_checkpoint(path)


def test_an_average_in_a_subfolder_is_kept_only_on_request(checkpoint_of, tmp_path):
    like = tools.copy_of(checkpoint_of("Accelerate"), tmp_path)
    (like / "unet_ema").mkdir()
    (like / "unet_ema/diffusion_pytorch_model.safetensors").touch()
    run, arguments = two_steps_on("Accelerate", like)
    with pytest.raises(ValueError, match="averaged weights under 'unet_ema/.*average=None"):
        interop.save_checkpoint(like, *run, like=like, **arguments)
    with pytest.raises(ValueError, match="averaged weights under 'unet_ema/"):  # only the target has it
        interop.save_checkpoint(like, *run, like=checkpoint_of("Accelerate"), **arguments)
    interop.save_checkpoint(like, *run, like=like, average=None, **arguments)


def test_an_average_in_a_file_is_known_by_a_whole_word_of_its_name(checkpoint_of, tmp_path):
    like = tools.copy_of(checkpoint_of("Trainer"), tmp_path)
    for name in ("EMAModel.pt", "modelSwa.pt", "EMAILS.pt", "schema.pt", "Swap.pt"):
        (like / name).touch()
    run, arguments = two_steps_on("Trainer", like)
    with pytest.raises(ValueError, match="under 'EMAModel.pt', 'modelSwa.pt', which .*a save cannot write"):
        interop.save_checkpoint(like, *run, like=like, **arguments)


def test_a_folder_whose_weights_a_hook_saves_is_read_but_not_written(checkpoint_of, tmp_path):
    like = tools.copy_of(checkpoint_of("Accelerate"), tmp_path)
    (like / "unet").mkdir()
    weights = require("safetensors.torch").load_file(
        (like / "model.safetensors").rename(like / "unet/weights")
    )
    run = interop.from_checkpoint(like, model={name: weights[name] for name in tools.Net().state_dict()})
    with pytest.raises(ValueError, match="has no weights.*call to_torch, and let the tool save"):
        interop.save_checkpoint(tmp_path / "new", *run, like=like)


def test_trainers_epoch_counts_batches(tmp_path):
    tool = tools.TOOLS["Trainer"]  # five batches, so an epoch's third step has only one
    tool.train(tool.recipe(tmp_path, gradient_accumulation_steps=2, save_steps=1), 5)
    like = tmp_path / "checkpoint-1"
    for step in (3, 5):
        run = tools.continued(*interop.from_checkpoint(like, model=tools.Net()), step - 1)
        interop.save_checkpoint(tmp_path / "ours", *run, like=like, model=tools.Net())
        states = (tmp_path / name / "trainer_state.json" for name in ("ours", f"checkpoint-{step}"))
        ours, theirs = (json.loads(path.read_text()) for path in states)
        assert (ours["global_step"], ours["epoch"]) == (theirs["global_step"], theirs["epoch"])


def normalized():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    model.register_buffer("mask", torch.ones(2, 2).tril())
    model.register_buffer("table", torch.arange(3.0))
    return model


def after_a_step(model, /, **arguments):
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    like = runs.saved(model, optimizer)
    params, opt, state = interop.from_checkpoint(like, **arguments)
    interop.to_checkpoint(params, opt, state, like, **arguments)  # no step, so nothing is stale
    params, state = opt.step(params, params, state)
    return params, opt, state, like


@pytest.mark.parametrize("with_module", [False, True])
def test_batch_statistics_are_written_or_kept_on_request(with_module):
    arguments = {"model": normalized()} if with_module else {}
    *run, like = after_a_step(normalized(), **arguments)
    constants = [] if with_module else ["mask", "table"]  # only the module shows that training leaves them
    arguments["ignore"] = constants
    with pytest.raises(
        ValueError, match="buffers 'num_batches_tracked', 'running_mean', 'running_var', as in"
    ):
        interop.to_checkpoint(*run, like, **arguments)
    kept = interop.to_checkpoint(*run, like, buffers=None, **arguments)["model"]
    assert kept["1.running_mean"].equal(like["model"]["1.running_mean"])

    statistics = {"norm": {"mean": np.float32([1, 2]), "var": np.float32([3, 4])}}
    buffers = interop.Layout(statistics, names={"norm": "1"}), statistics
    with pytest.raises(ValueError, match=r"ignore=\['num_batches_tracked'\]"):
        interop.to_checkpoint(*run, like, buffers=buffers, **arguments)
    arguments["ignore"] = [*constants, "num_batches_tracked"]
    new = interop.to_checkpoint(*run, like, buffers=buffers, **arguments)
    (model := normalized()).load_state_dict(new["model"])
    assert (model[1].running_mean.tolist(), model[1].running_var.tolist()) == ([1, 2], [3, 4])


def test_any_other_buffer_that_training_has_changed_is_noticed():
    def build():
        return nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2))

    *run, like = after_a_step(build(), model=build())
    with pytest.raises(ValueError, match="buffers '_u', '_v'"):
        interop.to_checkpoint(*run, like, model=build())
    *run, like = after_a_step(build())  # they are read as frozen leaves, and come back as they went
    with pytest.raises(ValueError, match="buffers '_u', '_v'"):
        interop.to_checkpoint(*run, like)


def test_a_mask_is_kept_only_if_a_fresh_module_has_the_same():
    def build(amount):
        torch.manual_seed(0)
        return require("torch.nn.utils.prune").l1_unstructured(nn.Linear(3, 2), "weight", amount)

    *run, like = after_a_step(build(2), model=build(2))
    interop.to_checkpoint(*run, like, model=build(2))
    with pytest.raises(ValueError, match="buffers 'weight_mask'"):
        interop.to_checkpoint(*run, like, model=build(1))


def test_a_loss_scaler_is_left_behind_only_on_request():
    like = runs.saved(*runs.trained(steps=1)) | {"amp": torch.amp.GradScaler("cpu", 512.0).state_dict()}
    with pytest.raises(ValueError, match=r"loss scaler under 'amp', at the scale 512.*ignore=\['amp'\]"):
        interop.from_checkpoint(like)
    run = interop.from_checkpoint(like, ignore=["amp"])
    with pytest.raises(ValueError, match="loss scaler under 'amp'.*would stay"):
        interop.to_checkpoint(*run, like)
    assert interop.to_checkpoint(*run, like, ignore=["amp"])["amp"] == like["amp"]
    assert isinstance(interop.from_checkpoint(like | {"amp": {}})[1], fo.Optimizer)  # turned off


@pytest.mark.parametrize(
    "extra",
    [
        "optimizer.pt",
        "pytorch_model.bin",
        "adapter_model.bin",
        "model-00001-of-00002.safetensors",
        "optimizer_1",
    ],
)
def test_a_users_file_with_one_of_the_tools_names_is_neither_read_nor_deleted(extra, checkpoint_of, tmp_path):
    plain, like = checkpoint_of("Accelerate"), tools.copy_of(checkpoint_of("Accelerate"), tmp_path)
    (like / extra).write_text("mine")
    run, arguments = two_steps_on("Accelerate", like)
    with pytest.raises(FileExistsError, match=extra):
        interop.save_checkpoint(like, *run, like=plain, **arguments)
    with pytest.raises(ValueError, match=f"also has '{extra}'.*ignore="):
        interop.save_checkpoint(like, *run, like=like, **arguments)
    for target in (tmp_path / "new", like):
        interop.save_checkpoint(target, *run, like=like, ignore=extra, **arguments)
        assert (target / extra).read_text() == "mine"
    with torch_in_double():
        tools.assert_same_weights(tools.continued(*run)[0], tools.TOOLS["Accelerate"].theirs(like))


def test_a_shard_that_the_index_does_not_list_is_kept(checkpoint_of, tmp_path):
    plain, like = checkpoint_of("Distributed"), tools.copy_of(checkpoint_of("Distributed"), tmp_path)
    (like / "__7_0.distcp").write_text("mine")
    run, arguments = two_steps_on("Distributed", like)
    with pytest.raises(FileExistsError, match="__7_0.distcp"):
        interop.save_checkpoint(like, *run, like=plain, **arguments)
    for target in (tmp_path / "new", like):
        interop.save_checkpoint(target, *run, like=like, **arguments)
        assert (target / "__7_0.distcp").read_text() == "mine"


def test_an_adapter_is_read_before_the_shards_of_its_merged_export(checkpoint_of, tmp_path):
    like, tool = tools.copy_of(checkpoint_of("Peft"), tmp_path), tools.TOOLS["Peft"]
    shard, index = "pytorch_model-00001-of-00001.bin", "pytorch_model.bin.index.json"
    weights = tools.Net().state_dict()
    torch.save(weights, like / shard)
    (like / index).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(weights, shard)}))
    run, arguments = two_steps_on("Peft", like)
    interop.save_checkpoint(like, *run, like=like, ignore=[shard, index], **arguments)
    assert (like / shard).exists()
    with torch_in_double():
        tools.assert_same_weights(tools.continued(*run)[0], tool.theirs(like))


def test_an_adapter_that_the_module_lacks_is_the_users(checkpoint_of, tmp_path):
    like, other = (tools.copy_of(checkpoint_of("Peft"), tmp_path / name) for name in ("like", "other"))
    for seed, folder in enumerate((like, other, tmp_path / "elsewhere")):
        model = tools.TOOLS["Peft"].model()
        torch.manual_seed(seed)
        for weight in model.parameters():
            nn.init.normal_(weight)
        model.save_pretrained(folder / "best")
    (like / "linked").symlink_to(tmp_path / "elsewhere/best")
    before = {folder: files_in(folder / "best") for folder in (like, other, tmp_path / "elsewhere")}
    run, arguments = two_steps_on("Peft", like)
    for target in (other, tmp_path / "new", like):
        interop.save_checkpoint(target, *run, like=like, **arguments)
        tools.assert_same_weights(run[0], interop.from_checkpoint(target, **arguments)[0])
    assert before[like] != before[other] and files_in(tmp_path / "new/best") == before[like]
    assert {folder: files_in(folder / "best") for folder in before} == before


@pytest.mark.parametrize("export", ["model.safetensors", "default/adapter_model.safetensors"])
def test_an_export_that_the_tool_would_take_for_the_run_is_named(export, checkpoint_of, tmp_path):
    like, model = tools.copy_of(checkpoint_of("Peft"), tmp_path / "{like}"), tools.TOOLS["Peft"].model()
    if export.startswith("default"):
        model.save_pretrained(like / "default")
    else:
        require("safetensors.torch").save_file(model.merge_and_unload().state_dict(), like / export)
    with pytest.raises(ValueError, match=f"The weights are from .*'{export}'.*Move any export"):
        interop.from_checkpoint(like, **tools.TOOLS["Peft"].arguments())


@pytest.mark.parametrize("first", ["default", "org/first"])
def test_an_adapter_with_a_slash_in_its_name_is_refused_by_name(first, checkpoint_of, tmp_path):
    like = tools.copy_of(checkpoint_of("Peft"), tmp_path)
    (like / "adapter_model.safetensors").unlink()
    config = tools.peft.LoraConfig(r=2, target_modules=["first", "second"])
    model = tools.peft.get_peft_model(tools.Net(), config, adapter_name=first)
    model.add_adapter("org/mine", config)
    model.set_adapter("org/mine")
    model.save_pretrained(like)
    with pytest.raises(ValueError, match="'org/mine' has a slash in its name"):
        interop.from_checkpoint(like, model=model)


def test_an_argument_for_reading_is_named_on_saving(checkpoint_of, tmp_path):
    like = checkpoint_of("Trainer")
    run, arguments = two_steps_on("Trainer", like)
    with pytest.raises(TypeError, match="Saving got 'frozen'; expected only 'layout', "):
        interop.save_checkpoint(tmp_path / "new", *run, like=like, frozen="bias", **arguments)


def with_a_reference_adapter():
    model = tools.TOOLS["Peft"].model()
    model.add_adapter("reference", tools.peft.LoraConfig(r=2, target_modules=["first", "second"]))
    for name, weight in model.named_parameters():
        if "reference" in name:
            nn.init.constant_(weight, 0.25)
    return model


def test_an_adapter_that_was_not_saved_keeps_the_modules_values(checkpoint_of, tmp_path):
    like = tools.copy_of(checkpoint_of("Peft"), tmp_path)
    with torch_in_double():
        model, resumed = with_a_reference_adapter(), with_a_reference_adapter()
    resumed.load_adapter(like, "default")
    run = interop.from_checkpoint(like, model=model)
    for name, weight in resumed.named_parameters():
        np.testing.assert_array_equal(run[0][name], weight.detach())

    # Trainer would load the target's own in its place.
    target = tools.copy_of(like, tmp_path / "target")
    model.save_pretrained(target, selected_adapters=["reference"])
    with pytest.raises(FileExistsError, match="'reference/adapter_model.safetensors'"):
        interop.save_checkpoint(target, *run, like=like, model=model)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("Accelerate", "model_2000.safetensors"),
        ("Accelerate", "optimizer_2.bin"),
        ("Accelerate", "random_states_42.pkl"),
        ("Accelerate", "custom_checkpoint_0.pkl"),
        ("Trainer", "rng_state_2024.pth"),
        ("Trainer", "scaler.pt"),
        ("Accelerate", "optimizer.pt"),
        ("Peft", "model.safetensors"),
        ("Peft", "default/adapter_model.safetensors"),
    ],
)
def test_a_target_loses_no_file_of_which_the_save_has_no_new_version(name, extra, checkpoint_of, tmp_path):
    like, target = checkpoint_of(name), tools.copy_of(checkpoint_of(name), tmp_path)
    (target / extra).parent.mkdir(exist_ok=True)
    (target / extra).write_text("mine")
    (run, arguments), before = two_steps_on(name, like), files_in(target)
    with pytest.raises(FileExistsError, match=f"for it: '{extra}'. Name"):
        interop.save_checkpoint(target, *run, like=like, **arguments)
    assert files_in(target) == before


@pytest.mark.parametrize(
    ("name", "refusal", "cure"),
    [
        ("model_7.safetensors", r"ignore=\['model_7.safetensors'\]", {"ignore": "model_7.safetensors"}),
        ("model_1.safetensors", "Choose one with weights=", {"weights": "model"}),
    ],
)
def test_a_numbered_file_that_is_kept_keeps_its_bytes(name, refusal, cure, checkpoint_of, tmp_path):
    like = tools.copy_of(checkpoint_of("Accelerate"), tmp_path)
    require("safetensors.torch").save_file(tools.Net().state_dict(), like / name, {"note": "the best"})
    arguments, before = {"model": tools.Net(), **cure}, (like / name).read_bytes()
    with pytest.raises(ValueError, match=refusal):
        interop.from_checkpoint(like, model=tools.Net())
    run = tools.continued(*interop.from_checkpoint(like, **arguments), 2)
    for target in (tmp_path / "new", like):
        interop.save_checkpoint(target, *run, like=like, average=None, **arguments)
        assert (target / name).read_bytes() == before


def test_a_read_only_subfolder_gets_no_file_and_leaves_no_litter(checkpoint_of, tmp_path, monkeypatch):
    like, other = (tools.copy_of(checkpoint_of("Accelerate"), tmp_path / name) for name in ("like", "other"))
    for folder in (like, other):
        (folder / "export").mkdir()
        (folder / "export" / folder.parent.name).touch()
        (folder / "export").chmod(0o555)
    unlink = os.unlink

    def unlink_as_a_user(path, *, dir_fd=None):  # root may change any folder
        if dir_fd is not None and not os.stat(dir_fd).st_mode & 0o200:
            raise PermissionError(path)
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", unlink_as_a_user)
    run, arguments = two_steps_on("Accelerate", like)
    for target in (other, like):
        interop.save_checkpoint(target, *run, like=like, **arguments)
        assert os.listdir(target / "export") == [target.parent.name]
        assert (target / "export").stat().st_mode & 0o777 == 0o555
    assert not list(tmp_path.rglob(".unfinished-*"))


def test_links_empty_folders_and_permissions_reach_the_new_folder(checkpoint_of, tmp_path):
    like = with_users_files(tools.copy_of(checkpoint_of("Accelerate"), tmp_path), "mine")
    (tmp_path / "blob").write_text("cached")
    (like / "empty").mkdir()
    (like / USERS[0]).chmod(0o700)
    within = {"logs/a/link": "../../export", "export/link": "../logs/a", "alias": "model.safetensors"}
    for name, text in {**within, "dangling": "nowhere", "up": "..", "cached": "../blob"}.items():
        (like / name).symlink_to(text)
    run, arguments = two_steps_on("Accelerate", like)
    for target in (tmp_path / "deeper/new", tools.copy_of(checkpoint_of("Accelerate"), tmp_path / "other")):
        interop.save_checkpoint(target, *run, like=like, **arguments)
        assert {name: os.readlink(target / name) for name in within} == within
        assert (target / "up").resolve() == tmp_path.resolve() and (target / "dangling").is_symlink()
        assert (target / "cached").read_text() == "cached" and not (target / "cached").is_symlink()
        assert [(target / name).read_text() for name in USERS] == ["mine"] * len(USERS)
        assert (target / "empty").is_dir() and (target / USERS[0]).stat().st_mode & 0o777 == 0o700


def test_a_file_that_a_logger_makes_during_a_save_is_kept(checkpoint_of, tmp_path, monkeypatch):
    path = with_users_files(tools.copy_of(checkpoint_of("Accelerate"), tmp_path), "mine")
    run, arguments = two_steps_on("Accelerate", path)
    swap, made = replacing._swap, []

    def log_and_swap(*folders):
        made.append(path / f"logs/{len(made)}.txt")
        made[-1].touch()
        swap(*folders)

    monkeypatch.setattr(replacing, "_swap", log_and_swap)
    interop.save_checkpoint(path, *run, like=path, **arguments)
    assert [file.exists() for file in made] == [True, True]


@pytest.mark.parametrize("name", ["Trainer", "Accelerate"])
def test_a_config_json_that_is_not_transformers_is_the_users(name, checkpoint_of, tmp_path):
    like, target = (tools.copy_of(checkpoint_of(name), tmp_path / own) for own in ("like", "target"))
    (like / "config.json").write_text('{"seed": 1}')
    (target / "config.json").write_text('{"seed": 2}')
    run, arguments = two_steps_on(name, like)
    interop.save_checkpoint(target, *run, like=like, **arguments)
    assert (target / "config.json").read_text() == '{"seed": 2}'


@pytest.mark.parametrize("name", ["Lightning", "Trainer"])
def test_a_link_to_a_checkpoint_of_another_name_is_not_written_through(name, tmp_path, checkpoint_of):
    path = tools.copy_of(checkpoint_of(name), tmp_path)
    (link := tmp_path / "latest").symlink_to(path)
    (run, arguments), before = two_steps_on(name, path), files_in(tmp_path)
    with pytest.raises(FileExistsError, match=r"latest is a link to .* path.resolve\(\)"):
        interop.save_checkpoint(link, *run, like=link, **arguments)
    assert files_in(tmp_path) == before
    interop.save_checkpoint(link.resolve(), *run, like=link, **arguments)
    assert interop.from_checkpoint(link, **arguments)[2].count == tools.SAVED_AT + 2
