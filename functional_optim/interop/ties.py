"""Tied weights in a state dict that holds them as separate copies, as `{k: v.cpu()}` leaves them."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Iterable, Mapping

from functional_optim.base.messages import suggestion
from functional_optim.interop.tensors import view_of
from functional_optim.interop.torch_types import Model
from functional_optim.interop.weights import Loaded, Weight, by_any_name, check_copies_agree, read_weights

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
        for name in (name for name in pair if name not in known):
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


def _sample(weight: Weight) -> Hashable:
    first = weight.tensor[(slice(2),) * len(weight.shape)]
    return weight.shape, first.dtype, view_of(first).tobytes()
