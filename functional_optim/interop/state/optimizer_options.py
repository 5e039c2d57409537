"""Translating the options of a torch group into one of our constructors with its arguments, and back."""

import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

from functional_optim.base.messages import listing
from functional_optim.engine.constructor import TORCH_ONLY, Common
from functional_optim.engine.optimizer import config_of
from functional_optim.engine.options import Options
from functional_optim.engine.rule import Rule
from functional_optim.interop.refusals import Ignore, check_ignored
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.interop.torch_optimizers import (
    ADAM,
    ADAMW,
    BITSANDBYTES,
    FUSED_ADAM,
    RECORDS,
    Constructor,
    by_class,
)
from functional_optim.rules.adam import Adam, AdamW, FusedAdam, adam, adamw, fused_adam

# What torch and its schedulers keep in a group besides the rule's options, and the label that users give it.
BOOKKEEPING = {
    *TORCH_ONLY,
    *("fused", "params", "param_names", "name"),
    *("initial_lr", "swa_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"),
}
# Apex counts steps in the group. bitsandbytes gives every optimizer the options that only AdEMAMix reads.
_MORE_BOOKKEEPING = {FUSED_ADAM: {"step"}, BITSANDBYTES: {"alpha", "t_alpha", "t_beta3"}}
# What a saved group may lack: our own options, and the switches that torch turns off if they are missing.
_OPTIONAL = {
    *("groups", "scheduler", "transposed", "step_count", "adam_w_mode"),
    *("maximize", "amsgrad", "nesterov", "decoupled_weight_decay"),
}

# The switches that only some of the Adams have, and how the others behave.
_NEUTRAL = {"amsgrad": False, "maximize": False, "bias_correction": True}

ENGINE_OPTIONS = frozenset(Common.__annotations__.keys() - {"groups", "scheduler"} | {"set_grad_none"})


def plain(value: Any) -> Any:
    """An option with its tensors and arrays as Python numbers, and its lists as tuples."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value.item() if hasattr(value, "item") else value


def translate(
    groups: list[TorchGroup], constructors: Sequence[Constructor | None], overrides: Options, ignore: Ignore
) -> list[tuple[Constructor, dict[str, Any]]]:
    """Returns each group's constructor and its rule's options. The engine's options are left out.

    `constructors` has the caller's choice, if any, for each optimizer.
    """
    results = []
    decaying = {group.place for group in groups if plain(group.options.get("weight_decay"))}
    coupled = {group.place for group in groups if not group.options.get("decoupled_weight_decay")}
    _check_one_class_each([group for group in groups if constructors[group.place] is None])
    for index, group in enumerate(groups):
        _check_is_not_transformers_adafactor(group)
        decays, constructor = group.place in decaying, constructors[group.place]
        chosen = constructor or _recognized(group, decays, group.place not in coupled, overrides)
        accepted = _options_of(chosen)
        options = {name: plain(value) for name, value in group.options.items() if name in accepted}
        if chosen is fused_adam:
            options |= _of_apex(group, decays, overrides)
        elif (
            chosen is adamw
            and group.options.get("decoupled_weight_decay") is False
            and options.get("weight_decay")
        ):
            raise ValueError(
                "constructor is fo.adamw, but the optimizer's decay is an L2 penalty: use fo.adam."
            )
        for name, neutral in _NEUTRAL.items():
            if name not in accepted and group.options.get(name, neutral) != neutral:
                raise ValueError(f"The optimizer has {name}={not neutral}, which {chosen.__name__} lacks.")
        if constructor is None and not group.is_live:
            _check_keys(group, index, chosen, overrides, ignore)
        results.append((chosen, options))
    for name in overrides.keys() - ENGINE_OPTIONS:
        takers = [name in _options_of(chosen) for chosen, _ in results]
        if not any(takers):
            first_constructor, _ = results[0]
            first_constructor(**{name: overrides[name]})  # raises, and lists the options that there are
        values = _for_each_group(name, overrides[name], groups)
        for (_, options), takes_it, value in zip(results, takers, values, strict=True):
            if takes_it:
                options[name] = value
    return results


def _for_each_group(name: str, value: Any, groups: Sequence[TorchGroup]) -> list[Any]:
    """The caller's value of an option. A list that holds a function has one for each group."""
    saved = [group.options[name] for group in groups if name in group.options]
    if name == "lr":
        saved = [group.options.get("initial_lr", group.options.get("lr")) for group in groups]
    distinct = list(dict.fromkeys(map(plain, saved)))
    is_pair = any(isinstance(each, tuple) for each in distinct)  # such as betas, which may be a list too
    if isinstance(value, list) and not is_pair and any(map(callable, value)):
        if len(value) != len(groups):
            raise ValueError(
                f"{name} has {len(value)} entries; expected one for each of {len(groups)} groups."
            )
        return value
    if callable(value) and len(distinct) > 1:
        raise ValueError(
            f"torch's groups have the {name} {listing(distinct)}, and one function would give them all the "
            f"same. Pass {name}= a list, with a function or a number for each of the {len(groups)} groups."
        )
    return [value] * len(groups)


def _check_keys(
    group: TorchGroup, index: int, chosen: Constructor, overrides: Options, ignore: Ignore
) -> None:
    """A state dict does not name its class, so a group must hold what that class saves and nothing else."""
    accepted, start = _options_of(chosen), f"The optimizer's groups look like those of fo.{chosen.__name__}"
    known = {*accepted, *BOOKKEEPING, *_MORE_BOOKKEEPING.get(group.record, ()), "decoupled_weight_decay"}
    advice = f"If these do not change the step, pass constructor=fo.{chosen.__name__}."
    check_ignored(group.options.keys() - known, ignore, f"{start}, but also hold {{}}. {advice}")
    if missing := sorted(accepted - _OPTIONAL - group.options.keys() - overrides.keys()):
        raise ValueError(f"{start}, but group {index} lacks {listing(missing)}. Pass it as {missing[0]}=.")


def _check_one_class_each(groups: Sequence[TorchGroup]) -> None:
    for one, other in itertools.pairwise(groups):
        if one.place == other.place and one.record is not other.record:
            raise ValueError(
                f"The optimizer's groups look like those of {one.record.name} and of {other.record.name}, as "
                f"only some hold {listing(sorted(one.options.keys() ^ other.options.keys()))}; expected one "
                "class. If there is one, name it with constructor=."
            )


def _check_is_not_transformers_adafactor(group: TorchGroup) -> None:
    if {"relative_step", "scale_parameter", "clip_threshold"} <= group.options.keys():
        raise ValueError(
            "The optimizer has 'relative_step', so it is the Adafactor of transformers or fairseq. That is "
            "another algorithm than torch's, which fo.adafactor follows, and its state cannot be continued. "
            "Read the weights with Layout.read, and start a new optimizer."
        )


@functools.cache
def _options_of(constructor: Constructor) -> set[str]:
    return inspect.signature(constructor).parameters.keys() - ENGINE_OPTIONS


@functools.cache
def _rule_of(constructor: Constructor) -> type[Rule]:
    return type(config_of(constructor()).members[-1].rule)


def _recognized(group: TorchGroup, decays: bool, is_decoupled: bool, overrides: Options) -> Constructor:
    constructor = (by_class(group.source) if group.is_live else group.record).constructor
    if constructor is None:
        description = (
            f"is a {type(group.source).__name__}"
            if group.is_live
            else f"has the options {listing(name for name in group.options if name not in BOOKKEEPING)} "
            f"and the state {listing(sorted(group.state_keys))}{_missing_mark(group)}"
        )
        raise ValueError(
            f"The optimizer {description}; expected one that functional_optim has: "
            f"{listing((record.name for record in (*RECORDS, BITSANDBYTES)), most=20)}. "
            "If its step is the same as one of these, name that with constructor=."
        )
    if constructor is not adam or group.is_live:
        return constructor
    if is_decoupled:
        return adam if "decoupled_weight_decay" in overrides else adamw
    if "decoupled_weight_decay" not in {*group.options, *overrides} and decays:
        raise ValueError(
            "The optimizer's state has weight decay, and comes from a torch that saved Adam and AdamW alike, "
            "with no 'decoupled_weight_decay'. Pass constructor=fo.adam or constructor=fo.adamw."
        )
    return adam


def _missing_mark(group: TorchGroup) -> str:
    """The end of a sentence that names a class of which the group lacks only the key that tells it apart."""
    keys = group.options.keys() - BOOKKEEPING
    for record in RECORDS:
        accepted = _options_of(record.constructor) if record.constructor else set()
        if record.mark in accepted and accepted - _OPTIONAL - {record.mark} <= keys <= accepted:
            return f", but not the {record.mark!r} of {record.name}"
    return ""


def _of_apex(group: TorchGroup, decays: bool, overrides: Options) -> dict[str, Any]:
    options: dict[str, Any] = {"step_count": "per_group" if group.counts_by_group else "per_parameter"}
    if hasattr(group.source, "adam_w_mode"):
        options["adam_w_mode"] = bool(group.source.adam_w_mode)
    elif "decoupled_weight_decay" in group.options:
        options["adam_w_mode"] = group.options["decoupled_weight_decay"]
    elif "adam_w_mode" not in overrides and decays:
        raise ValueError(
            "The optimizer's state has weight decay, and does not record whether that is decoupled. "
            "Pass adam_w_mode=True (Apex's default) or adam_w_mode=False."
        )
    return options


def torch_options(rule: Rule, options: Options, group: TorchGroup, path: str) -> dict[str, Any]:
    """A leaf's current options as `group` spells them. Raises if torch would take another step with them."""
    kind = group.record
    values = {
        name: plain(value) for name, value in options.items() if name not in ("transposed", "step_count")
    }
    name = type(group.source).__name__ if group.is_live else kind.name
    mismatch = f"The leaf {path!r} is trained by {type(rule).__name__}, and in torch by {name}"
    if type(rule) not in (Adam, AdamW, FusedAdam) or kind not in (ADAM, ADAMW, FUSED_ADAM, BITSANDBYTES):
        same = (
            type(rule) is _rule_of(kind.constructor)
            if kind.constructor
            else values.keys() <= group.options.keys()
        )
        if not same:
            raise ValueError(f"{mismatch}; expected the same optimizer on both sides.")
        return values
    decoupled = values.pop("adam_w_mode", values.pop("decoupled_weight_decay", True))
    for switch, neutral in _NEUTRAL.items():
        if switch in group.options:
            values.setdefault(switch, neutral)
        elif values.pop(switch, neutral) != neutral:
            raise ValueError(f"{mismatch}, which cannot have {switch}={not neutral}.")
    fixed = True if kind in (ADAMW, BITSANDBYTES) else getattr(group.source, "adam_w_mode", None)
    if fixed is not None and values["weight_decay"] and bool(fixed) != decoupled:
        raise ValueError(
            f"{mismatch}: one decouples the weight decay, and the other adds it to the gradient."
        )
    return values | ({"decoupled_weight_decay": decoupled} if kind is ADAM else {})
