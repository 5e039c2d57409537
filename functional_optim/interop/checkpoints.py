"""Reading a saved run, and writing one that the program which saved it can resume."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, overload

from functional_optim.averaging import Average
from functional_optim.base.messages import describe, listing
from functional_optim.base.types import PyTree
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.state import State
from functional_optim.interop.averages import average_writes, record_counts
from functional_optim.interop.formats.declared_loop import DeclaredLoop
from functional_optim.interop.formats.interface import Format, Run
from functional_optim.interop.formats.opacus import find_accountant, with_budget
from functional_optim.interop.layouts.layout import Layout, split_layout, tree_writes
from functional_optim.interop.lbfgs_history import is_lbfgs, only_group
from functional_optim.interop.opacus_runs import AnyOptimizer, AnyState, inner_run
from functional_optim.interop.reading import from_torch
from functional_optim.interop.refusals import Ignore
from functional_optim.interop.saved import saved_averages, saving
from functional_optim.interop.saved.nodes import tensors_in
from functional_optim.interop.saved.opening import Checkpoint, Saved, open_checkpoint
from functional_optim.interop.saved.parts import find_parts
from functional_optim.interop.saved.stale_tensors import EarlierTensors
from functional_optim.interop.state.extras import check_nothing_else_acts
from functional_optim.interop.state.optimizer_state import steps_of
from functional_optim.interop.state.param_groups import by_key, groups_of, identify
from functional_optim.interop.tensors import mark_mapped
from functional_optim.interop.ties import Tied, tied_weights
from functional_optim.interop.torch_types import Each, Module, Tensor
from functional_optim.interop.weights import Loaded, Weight, by_any_name, is_module, outline, read_weights
from functional_optim.interop.writing import to_torch
from functional_optim.privacy import PrivateOptimizer, PrivateState
from functional_optim.quasi_newton.iteration import LBFGSState
from functional_optim.quasi_newton.optimizer import LBFGS


class WriteArguments(TypedDict, total=False):
    """The keyword arguments of `to_checkpoint` and `save_checkpoint`."""

    layout: Layout | None
    param_names: Sequence[str] | None
    tied: Tied
    weights: str | None
    model: Module | str
    optimizer: Each[str]
    scheduler: Each[str] | None
    average: Average | tuple[Layout, Average] | None
    buffers: PyTree
    ignore: Ignore
    key: str | None
    private: Literal[False] | None
    steps_per_epoch: int | None
    batches_per_epoch: int | None
    accumulate_grad_batches: int | Mapping[int, int] | None


@overload
def from_checkpoint(
    checkpoint: Checkpoint, *, constructor: Callable[..., LBFGS], **arguments: Any
) -> tuple[PyTree, LBFGS, LBFGSState]: ...


@overload
def from_checkpoint(
    checkpoint: Checkpoint, *, private: Literal[False] | None = None, **arguments: Any
) -> tuple[PyTree, Optimizer, State]: ...


@overload
def from_checkpoint(
    checkpoint: Checkpoint, *, private: Mapping[str, object], **arguments: Any
) -> tuple[PyTree, PrivateOptimizer, PrivateState]: ...


def from_checkpoint(
    checkpoint: Checkpoint, *, private: Mapping[str, object] | Literal[False] | None = None, **arguments: Any
) -> tuple[PyTree, Optimizer | PrivateOptimizer | LBFGS, State | PrivateState | LBFGSState]:
    """`from_torch` for a saved run. The model, the optimizers and their schedulers are found at any depth.

    A Trainer's folder also gives its schedule and its `max_grad_norm`, and a Lightning file the interval of
    its scheduler, unless you pass them. Anything else of the tool's that could affect training is an error,
    until `ignore=` has the name that the error gives.

    Args:
        checkpoint: A dict, a file of `torch.save`, or a folder of transformers' Trainer, of Accelerate or of
            `torch.distributed.checkpoint`. No code in a file is run.
        private: Required for a checkpoint of Opacus: the arguments of `make_private`, of which the noise and
            the sample rate default to the last ones used. The results are then a `PrivateOptimizer`, and a
            `PrivateState` that holds the budget spent. A `"key"` goes to `dp.init`, for an experiment that
            must repeat. `False` gives a plain optimizer, with no clipping and no noise.
        **arguments: As for `from_torch`. A string in `weights=`, `model=`, `optimizer=` or `scheduler=` is
            the dotted key of the part to use, and the last two also take a list or a dict of keys.
            A module in `model=` gives the parameters' ties, their
            `requires_grad` and their kinds of layer. The values are still the checkpoint's, apart from the
            base of a PEFT adapter. Likewise a scheduler in `scheduler=` defines the schedule, at the
            checkpoint's position. For a Lightning file, three more say what it cannot:
            `scheduler_frequency=` is the scheduler's `frequency`, `batches_per_epoch=` the length of the
            data, and `accumulate_grad_batches=` a number, or the dict of a `GradientAccumulationScheduler`.

    Examples:
        >>> import torch
        >>> from functional_optim import interop
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.AdamW(model.named_parameters())
        >>> torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
        >>> params, opt, state = interop.from_checkpoint("run.pt")
    """
    saved = open_checkpoint(checkpoint, mapped=True)
    for tensor in tensors_in(saved.content) if saved.name else ():
        mark_mapped(tensor)
    with _naming(saved):
        formats = _checked_formats(saved, {**arguments, "private": private}, writing=False)
        parts = find_parts(saved, arguments)
        for each in formats:
            parts |= each.settings(parts)
            parts = {name: value for name, value in parts.items() if name not in each.reading_arguments}
        params, opt, state = from_torch(**parts, private=None if private is None else False)
        if private is None or private is False:
            return params, opt, state
        return params, *with_budget(find_accountant(saved.content), private, params, opt, state)


def to_checkpoint(
    params: PyTree,
    opt: AnyOptimizer,
    state: AnyState,
    like: Checkpoint,
    **arguments: Unpack[WriteArguments],
) -> dict[str, Any]:
    """Returns a copy of the checkpoint `like` that holds this run, ready for `torch.save`.

    Names, prefixes, ids and nesting are those of `like`, so the program that wrote it can read the result.
    Lightning's counters move to `state.count`, and the user's own entries stay. A folder of Trainer or of
    Accelerate gives the keys `"model"`, `"optimizer"` and `"scheduler"`.

    Args:
        params: The parameters.
        opt: The optimizer. A private one also updates the budget in a checkpoint of Opacus.
        state: Its state.
        like: A checkpoint of the same model and optimizer, at any step. It is not changed.
        **arguments: As for `to_torch`. `weights=`, `model=`, `optimizer=` and `scheduler=` take keys, and
            `model=` also a module, as in `from_checkpoint`. `scheduler=None` leaves the saved one where it
            is. `average=` takes an `fo.Average`, which is required for a checkpoint that holds averaged
            weights, unless `average=None` says to keep those as they are. `key=` chooses among several.
            Likewise `buffers=` takes a tree of the buffers that training changes, or `None`. Either may be a
            pair of a `Layout` and the value. `ignore=` names other things that may stay as they are.
            `private=False` writes a private run without its budget if `like` has none, or a plain run into a
            checkpoint of Opacus, whose history then records steps without noise. `steps_per_epoch=`,
            `batches_per_epoch=` and `accumulate_grad_batches=` describe the loop that has run in JAX, where
            `like` does not show it or it has changed. For Lightning, the last also takes the dict of a
            `GradientAccumulationScheduler`, and `ignore="loops"` leaves the counters as they are.

    Examples:
        >>> import torch
        >>> from functional_optim import interop
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.AdamW(model.named_parameters())
        >>> saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        >>> params, opt, state = interop.from_checkpoint(saved)  # train in JAX, and then:
        >>> sorted(interop.to_checkpoint(params, opt, state, like=saved))
        ['model', 'optimizer']
    """
    saved = open_checkpoint(like, mapped=False)
    with _naming(saved):
        _update(saved, params, opt, state, arguments, None)
    return saved.content


def save_checkpoint(
    path: str | os.PathLike[str],
    params: PyTree,
    opt: AnyOptimizer,
    state: AnyState,
    *,
    like: Checkpoint,
    **arguments: Unpack[WriteArguments],
) -> None:
    """Saves this run in the form of `like`, so that the program which saved that resumes from `path`.

    The counters of Trainer, Accelerate and Lightning move to `state.count`. Only the tool's own files are
    replaced, all at once, so after an error or a kill `path` holds the old checkpoint or the new one.

    Args:
        path: The file, or the folder if `like` is one. A checkpoint that is there is replaced, even `like`,
            unless it records a privacy budget that this run's does not include.
        params: The parameters.
        opt: The optimizer.
        state: Its state.
        like: A checkpoint of the same model and optimizer, at any step.
        **arguments: As for `to_checkpoint`.

    Examples:
        >>> import torch
        >>> from functional_optim import interop
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.AdamW(model.named_parameters())
        >>> saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        >>> params, opt, state = interop.from_checkpoint(saved)  # train in JAX, and then:
        >>> interop.save_checkpoint("next.pt", params, opt, state, like=saved)
    """
    path, saved = Path(path).expanduser(), open_checkpoint(like, mapped=os.name == "posix")
    saving.check_target(path, saved.storage)
    with _naming(saved):
        run = _update(saved, params, opt, state, arguments, path)
    saving.check_target_folder(path, saved.storage)
    with _naming(saved):
        saved.storage.move_counters(run)
    saving.save(path, saved.storage)


def _checked_formats(saved: Saved, arguments: Mapping[str, Any], *, writing: bool) -> list[Format]:
    formats = saved.formats()
    for each in formats:
        each.check(arguments, arguments.get("ignore", ()), writing=writing)
    return formats


def _update(
    saved: Saved,
    params: PyTree,
    opt: AnyOptimizer,
    state: AnyState,
    arguments: Mapping[str, Any],
    path: Path | None,
) -> Run:
    """Puts the run into `saved`, which is to be written to `path`, if there is one."""
    _check_write_arguments(arguments)
    loop = DeclaredLoop.among(arguments)
    formats, parts = _checked_formats(saved, arguments, writing=True), find_parts(saved, arguments)
    average, buffers, key = (parts.pop(name, None) for name in ("average", "buffers", "key"))
    ignore = parts.pop("ignore", ())
    parts = {name: value for name, value in parts.items() if name not in loop._fields}
    inner = inner_run(opt, state)[1]
    if not isinstance(inner, State | LBFGSState):
        raise TypeError(f"The state is {describe(inner)}; expected the fo.State that init returned.")
    run = Run(opt, state, int(inner.count), arguments, parts)
    for each in formats:
        each.record(run)

    groups = groups_of(parts["optimizer"])
    check_nothing_else_acts(groups, ignore)  # such as master weights, which would stay behind
    has_stepped = any(any(steps_of(group)) for group in groups)
    earlier = EarlierTensors(saved.content, parts["model"], has_stepped)
    to_torch(params, opt, state, **parts)
    weights = tied_weights(parts["model"], parts.get("tied"))
    held = identify([only_group(groups)] if is_lbfgs(groups) else groups, weights, parts.get("param_names"))
    trained = {key for weight in held for key in weight.keys}
    for write in [] if buffers is None else tree_writes(buffers, parts["model"]):
        write()
    if average is not None:
        earlier.follow_buffers(_record_average(saved, average, key, parts, weights), trained, ignore)
    if average is not None or "average" not in arguments:
        places = () if path is None else (saved.storage.location, path)
        earlier.check_no_average_is_stale([place for place in places if place and place.is_dir()], ignore)
    if buffers is not None or "buffers" not in arguments:
        earlier.check_no_buffer_is_stale(trained, ignore)
    for each in formats:
        each.finish(run)
    return run


def _check_write_arguments(arguments: Mapping[str, Any]) -> None:
    known = WriteArguments.__annotations__
    if unknown := [name for name in arguments if name not in known]:
        raise TypeError(
            f"Saving got {listing(unknown)}; expected only {listing(known, most=len(known))}. What you gave "
            "for the optimizer on reading is in opt."
        )
    # Writing into any other object than a part of the checkpoint would leave that as it was.
    for name in arguments.keys() & {"weights", "model", "optimizer", "scheduler"}:
        given = arguments[name]
        is_valid = all(isinstance(key, str | None) for key in by_key(given).values())
        if not (is_valid or (name == "model" and is_module(given))):
            raise TypeError(f"{name} is {describe(given)}; expected a key of the checkpoint.")


def _record_average(
    saved: Saved, given: Any, key: str | None, parts: Mapping[str, Any], weights: Sequence[Weight]
) -> MutableMapping[str, Tensor]:
    """Writes an average into the checkpoint, tied as the trained `weights` are. Returns its tensors."""
    (layout, average), model = split_layout(given), parts["model"]
    names = None
    if isinstance(model, Loaded):
        parameters = set(map(id, model.module.parameters()))
        names = [weight.name for weight in outline(model.module) if id(weight.tensor) in parameters]
    target = saved_averages.of_checkpoint(saved.content, key, names)
    known = by_any_name(read_weights(target.weights))
    ties: dict[str, str] = {}
    for weight in weights:
        ties |= {name: weight.name for name in list(weight.layers)[1:] if {name, weight.name} <= known.keys()}
    for write in average_writes(average, target, layout or parts.get("layout"), ties):
        write()
    record_counts(average, target, saved.content)
    assert isinstance(target.weights, MutableMapping)
    return target.weights


@contextlib.contextmanager
def _naming(saved: Saved) -> Iterator[None]:
    """Puts the file's name at the start of the message of a TypeError or a ValueError."""
    try:
        yield
    except (TypeError, ValueError) as error:
        # The name may also be a word of the message, as "checkpoint" is.
        is_named = str(error).startswith((f"{saved.name} ", f"{saved.name}{os.sep}"))
        if saved.name is not None and len(error.args) == 1 and not is_named:
            error.args = (f"{saved.name}: {error}",)
        raise
