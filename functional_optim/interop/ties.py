"""Tied weights in a state dict that holds them as separate copies, as `{k: v.cpu()}` leaves them."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Mapping, Sequence

from functional_optim.base.messages import suggestion
from functional_optim.interop.tensors import view_of
from functional_optim.interop.torch_types import Model, Tensor
from functional_optim.interop.weights import Loaded, Weight, by_any_name, check_copies_agree, read_weights

Tied = Mapping[str, str] | None


def tied_weights(model: Model | Loaded, tied: Tied) -> list[Weight]:
    """`read_weights`, with each key of `tied` as another name for the tensor that its value names."""
    weights = read_weights(model)
    if not isinstance(tied, Mapping | None):
        raise TypeError(f"tied is {tied!r}; expected a dict from a copy's name to its original's.")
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


def doubt_about_ties(
    model: Model | Loaded, tied: Tied, others: Sequence[Weight], held: Collection[Weight]
) -> str | None:
    """A message if `tied` is unset, and one of `others` may be a copy of a tensor that is trained."""
    others = [weight for weight in others if weight not in held and weight.is_parameter]
    if tied is not None or not isinstance(model, Mapping) or not others:
        return None
    shapes, alike = {weight.shape for weight in others}, collections.defaultdict(list)
    for weight in held:
        if weight.shape in shapes:
            alike[_sample(weight)].append(weight)
    pairs = {}
    for other in others:
        for weight in alike.get(_sample(other), ()):
            if not _is_fresh(other.tensor) and weight.tensor.equal(other.tensor):
                pairs[other.name] = weight.name
                break
    if not pairs:
        return None
    copy, original = next(iter(pairs.items()))
    return (
        f"{copy!r} equals the trained {original!r}, but a state dict of copies does not say whether they are "
        f"tied. Pass the torch module as model=; or tied={pairs} if they are, and tied={{}} if they are not."
    )


def _sample(weight: Weight) -> Hashable:
    first = weight.tensor[(slice(2),) * len(weight.shape)]
    return weight.shape, first.dtype, view_of(first).tobytes()


def _is_fresh(tensor: Tensor) -> bool:
    """Whether it is all zeros or all ones, as unrelated biases and scales start."""
    return not tensor.any() or bool((tensor == 1).all())
