"""The names and shapes under which transformers and PEFT save a module's tensors."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from functional_optim.base.messages import listing
from functional_optim.interop.state.param_groups import groups_of
from functional_optim.interop.state.parameter_ids import shape_of
from functional_optim.interop.tensors import release
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.interop.weights import Loaded, class_names, identity, inner_module, outline, unwrapped


def loaded(
    module: Module, saved: dict[str, Tensor], *, is_pretrained_format: bool, folders: Collection[str] = ("",)
) -> tuple[Loaded, bool]:
    """`saved` as the weights of `module`, and whether that took a conversion, as `restore_names` says."""
    keys = adapter_keys(module, saved, folders)
    is_converted = keys is None and restore_names(module, saved, is_pretrained_format)
    return Loaded(module, saved, keys, never_saved(module)), is_converted


def never_saved(module: Module) -> set[str]:
    """The tensors that `save_pretrained` leaves out since the model computes them, as Marian's positions."""
    return set(getattr(inner_module(module), "_keys_to_ignore_on_save", None) or ())


def adapters_of(module: Module) -> list[str]:
    """The names of a PEFT model's adapters. Any other module has none."""
    return list(getattr(inner_module(module), "peft_config", None) or ())


def adapter_keys(
    module: Module, saved: Mapping[str, Tensor], folders: Collection[str] = ("",)
) -> dict[int, list[str]] | None:
    """`Loaded.adapter_keys` if `saved` holds only the adapters of a PEFT model, and otherwise `None`.

    Each key starts with one of `folders`: `"name/"` for an adapter's subfolder, or `""` for the top level.
    """
    module = inner_module(module)
    if not adapters_of(module):
        return None
    from peft import get_peft_model_state_dict

    in_module = module.state_dict(keep_vars=True)
    if in_module.keys() <= set(unwrapped(list(saved))):
        return None
    ids = {identity(tensor): id(tensor) for tensor in in_module.values()}
    trainable = [tensor for tensor in in_module.values() if tensor.requires_grad]
    keys = collections.defaultdict(list)
    for adapter, starts in _starts_of_adapters(module, folders).items():
        tensors = get_peft_model_state_dict(module, dict(in_module), adapter, save_embedding_layers=False)
        for key, tensor in tensors.items():
            key = next((start + key for start in starts if start + key in saved), starts[0] + key)
            if identity(tensor) in ids:
                owners = [ids[identity(tensor)]]
            else:  # prompt tuning saves its encoder's output, which may be a copy of the parameter
                owners = [id(x) for x in trainable if x.shape == tensor.shape and x.equal(tensor)]
            for owner in owners:
                keys[owner].append(key)
        # With each adapter, PEFT may also save the whole of the embedding layers, under the module's names.
        for start, (name, tensor) in itertools.product(starts, in_module.items()):
            if start + name in saved:
                keys[id(tensor)].append(start + name)
    return dict(keys)


def _starts_of_adapters(module: Module, folders: Collection[str]) -> dict[str, list[str]]:
    """What the keys of each adapter may start with. One that was not saved counts as part of the base."""
    active = module.active_adapters  # a property in PEFT, and a method in transformers
    # Trainer takes the top level for the active adapter only if there is no subfolder.
    at_top = "default" if any(folders) else next(iter(active() if callable(active) else active), None)
    starts = {}
    for adapter in adapters_of(module):
        places = [f"{adapter}/", ""] if adapter == at_top else [f"{adapter}/"]
        if places := [place for place in places if place in folders]:
            # transformers' own add_adapter saves with a prefix.
            starts[adapter] = [place + prefix for place in places for prefix in ("", "base_model.model.")]
    return starts


def restore_names(module: Module, saved: dict[str, Tensor], is_pretrained_format: bool) -> bool:
    """Undoes what `save_pretrained` does to names and tensors, such as splitting packed experts, in `saved`.

    Args:
        module: The model.
        saved: Its state dict.
        is_pretrained_format: Whether `save_pretrained` is known to have written it. If not, only missing
            names show that.

    Returns:
        Whether anything changed.
    """
    module = inner_module(module)
    if "PreTrainedModel" not in class_names(module):
        return False
    try:
        from transformers.core_model_loading import revert_weight_conversion as as_saved
    except ImportError:  # before transformers 5, nothing was converted
        return False
    in_module = {name: tensor.to("meta") for name, tensor in module.state_dict().items()}
    if not is_pretrained_format and in_module.keys() <= saved.keys():
        return False
    names, theirs = {id(tensor): name for name, tensor in in_module.items()}, as_saved(module, in_module)
    had_legacy_names = _rename_legacy(saved, {*in_module, *theirs})
    if len(theirs.keys() & saved.keys()) < len(in_module.keys() & saved.keys()):  # it has the module's names
        return had_legacy_names
    renamed = {key: names[id(tensor)] for key, tensor in theirs.items() if id(tensor) in names}
    converted = {key: tensor for key, tensor in theirs.items() if key not in renamed}
    restored: dict[str, Tensor] = {}
    if all(key in saved and saved[key].shape == tensor.shape for key, tensor in converted.items()):
        # One layer at a time, since _reassembled allocates an integer for each element.
        layers: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for name in in_module.keys() - renamed.values():
            prefix = re.split(r"(?<=\d)\.", name)[0] if re.search(r"\d\.", name) else ""
            layers[prefix][name] = in_module[name]
        for layer in layers.values():
            restored |= _reassembled(layer, saved, lambda tensors: as_saved(module, tensors))
    restored |= {name: saved.pop(key) for key, name in renamed.items() if key != name and key in saved}
    saved.update(restored)
    return bool(restored) or had_legacy_names


def _rename_legacy(saved: dict[str, Tensor], known: set[str]) -> bool:
    """A model that was loaded from old names, as BERT's `gamma`, saves under them. A fresh one knows none."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    renamings, renamed = get_checkpoint_conversion_mapping("legacy") or (), False
    unknown = [key for key in saved if key not in known]
    for key in unknown:
        name = key
        for renaming in renamings:
            name = renaming.rename_source_key(name)[0]
        if name in known and name not in saved:
            saved[name], renamed = saved.pop(key), True
    return renamed


def _reassembled(
    like: Mapping[str, Tensor],
    saved: dict[str, Tensor],
    as_saved: Callable[[dict[str, Tensor]], dict[str, Tensor]],
) -> dict[str, Tensor]:
    """Takes the parts of the tensors `like` out of `saved`.

    To find those parts, it converts arrays of element positions as `save_pretrained` converts the tensors.
    """
    import torch

    sizes = [tensor.numel() for tensor in like.values()]

    def named(flat: Tensor) -> dict[str, Tensor]:
        return {name: part.view(like[name].shape) for name, part in zip(like, flat.split(sizes), strict=True)}

    positions = as_saved(
        named(torch.arange(sum(sizes), dtype=torch.int32 if sum(sizes) < 2**31 else torch.int64))
    )
    dtypes = {saved[key].dtype for key in positions}
    is_filled = torch.zeros(sum(sizes), dtype=torch.bool)
    flat = torch.empty(sum(sizes), dtype=dtypes.pop())
    for key, places in positions.items():
        if not (dtypes or places.is_floating_point()):
            part = saved.pop(key)
            flat[places.flatten()], is_filled[places.flatten()] = part.flatten(), True
            release(part)
    if not is_filled.all():
        raise ValueError(
            f"transformers saved {listing(like)} as {listing(positions)}, which do not hold the same "
            "elements in one dtype. Load the model with from_pretrained, and pass its state_dict() as model=."
        )
    return named(flat)


def trainer_param_names(module: Module, optimizer: Mapping[str, Any]) -> Sequence[str] | None:
    """The name for each id, if the saved groups are the two that Trainer makes for this module."""
    from transformers import Trainer

    module = inner_module(module)
    decayed = set(Trainer.get_decay_parameter_names(Trainer.__new__(Trainer), module))
    names = {id(weight.tensor): weight.name for weight in outline(module)}
    trainable = {name: param for name, param in module.named_parameters() if param.requires_grad}
    expected = [
        [param for name, param in trainable.items() if name in decayed],
        [param for name, param in trainable.items() if name not in decayed],
    ]
    if [len(group["params"]) for group in optimizer["param_groups"]] != list(map(len, expected)):
        return None
    params = [param for group in expected for param in group]
    shapes = [shape_of(entry) for group in groups_of(optimizer) for entry in group.entries()]
    fits = all(shape in (None, param.shape) for shape, param in zip(shapes, params, strict=True))
    return [names[id(param)] for param in params] if fits else None
