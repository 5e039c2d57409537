"""Tied weights in a state dict that holds them as separate copies, as `{k: v.cpu()}` leaves them."""

from __future__ import annotations

import collections
import types
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from functional_optim.base.messages import suggestion
from functional_optim.interop.tensors import view_of
from functional_optim.interop.torch_types import Model
from functional_optim.interop.weights import (
    Loaded,
    Weight,
    by_any_name,
    check_copies_agree,
    outline,
    read_weights,
)

Tied = Mapping[str, str] | None


def tied_weights(model: Model | Loaded, tied: Tied) -> list[Weight]:
    """`read_weights`, with each key of `tied` as another name for the tensor that its value names."""
    weights = read_weights(model)
    if not isinstance(tied, Mapping | None):
        raise TypeError(f"tied is {tied!r}; expected a dict from a copy's name to its original's.")
    for weight in weights:
        weight.may_be_copy = tied is None and isinstance(model, Mapping)
    known, copies = by_any_name(weights) if tied else {}, set()
    for pair in (tied or {}).items():
        for name in pair:
            if name not in known:
                raise ValueError(f"tied has {name!r}, which the model lacks.{suggestion(name, known)}")
        copy, original = (known[name] for name in pair)
        check_copies_agree([original, copy])
        if copy is not original:
            original.layers.update(copy.layers)
            original.keys += copy.keys
            known.update(dict.fromkeys((*copy.layers, *copy.keys), original))
            copies.add(copy)
    return [weight for weight in weights if weight not in copies]


def check_ties_are_known(weights: Iterable[Weight], trained: Collection[Weight]) -> None:
    """Raises if one of `weights` would stay behind, although it may be a copy of one that is `trained`."""
    others = [w for w in weights if w.may_be_copy and w.is_parameter and w not in trained and all(w.shape)]
    shapes, alike = {weight.shape for weight in others}, collections.defaultdict(list)
    for weight in trained:
        if weight.shape in shapes:
            alike[_sample(weight)].append(weight)
    pairs = {}
    for other in others:
        if equal := next((w for w in alike.get(_sample(other), ()) if w.tensor.equal(other.tensor)), None):
            pairs[other.name] = equal.name
    if pairs:
        copy, original = next(iter(pairs.items()))
        raise ValueError(
            f"{copy!r} equals the trained {original!r}, but a state dict of copies does not say whether they "
            f"are tied. Pass the torch module as model=; or tied={pairs} if they are, and tied={{}} if they "
            "are not."
        )


def check_no_overlap(model: Model | Loaded, weights: Sequence[Weight], trained: Collection[Weight]) -> None:
    """Raises if a step on one tensor would also move another, which is a different view of its memory."""
    if isinstance(model, Loaded):  # a file may hold copies of what the module has as views
        names = {weight.name for weight in trained}
        weights = outline(model.module)
        trained = {weight for weight in weights if weight.name in names}
    storages = collections.defaultdict(list)
    for weight in weights:
        tensor = weight.tensor
        if not tensor.is_sparse and tensor.numel() and tensor.data_ptr():
            storages[tensor.device, tensor.untyped_storage().data_ptr()].append(weight)
    for views in storages.values():
        if len(views) == 1:
            continue
        reaching: list[Weight] = []  # the earlier views that end after this one starts
        for weight in sorted(views, key=lambda view: view.tensor.data_ptr()):
            start = weight.tensor.data_ptr()
            reaching = [other for other in reaching if byte_bounds(_addresses(other))[1] > start]
            for other in reaching:
                if (weight in trained or other in trained) and np.shares_memory(
                    _addresses(weight), _addresses(other)
                ):
                    raise ValueError(
                        f"{other.name!r} and {weight.name!r} are different views of the same memory, so a "
                        "step on one moves the other; expected separate tensors, or one parameter under two "
                        "names. To train them apart, give one a copy: param.data = param.data.clone()."
                    )
            reaching.append(weight)


def _addresses(weight: Weight) -> np.ndarray:
    """An array at the tensor's addresses. It must not be read, since they may be those of another device."""
    tensor = weight.tensor
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": weight.shape,
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _sample(weight: Weight) -> Hashable:
    first = weight.tensor[(slice(2),) * len(weight.shape)]
    return weight.shape, first.dtype, view_of(first).tobytes()
