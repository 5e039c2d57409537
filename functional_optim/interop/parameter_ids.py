"""Working out which parameter each id in an optimizer's state dict stands for."""

import collections
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from functional_optim.base.messages import listing, suggestion
from functional_optim.base.types import Shape
from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.torch_optimizers import FACTORS, SCALARS
from functional_optim.interop.weights import Weight, by_any_name, unwrapped, without_wrappers

_ADVICE = (
    "Pass param_names=, the parameters' names in the order of the ids, which run on from group to group."
)
_MOST_TRIALS = 200_000  # for one tensor: the possible assignments so far, times the groups


def by_names(names: Sequence[str], weights: Sequence[Weight]) -> list[Weight]:
    """Looks up saved names, which may lack a prefix that the model's have, or carry a wrapper's."""
    known = by_any_name(weights)
    if all(name in known for name in names):
        return [known[name] for name in names]
    names = [name if name in known else without_wrappers(name) for name in unwrapped(list(names))]
    prefixes = {"", *(key.removesuffix(names[0]) for key in known if key.endswith(f".{names[0]}"))}
    readings = {
        tuple(known[prefix + name] for name in names)
        for prefix in prefixes
        if all(prefix + name in known for name in names)
    }
    if len(readings) > 1:
        raise ValueError(f"The optimizer's {listing(names)} fit several parts of the model. {_ADVICE}")
    if not readings:
        name = next(name for name in names if name not in known)
        raise ValueError(
            f"The optimizer trains {name!r}, which the model lacks.{suggestion(name, known)} "
            f"It has {listing(weight.name for weight in weights)}."
        )
    return list(readings.pop())


def shape_of(entry: Mapping[str, Any]) -> Shape | None:
    """The shape of the parameter that a state entry belongs to, or `None` if the entry has no tensor."""
    shapes = [tuple(x.shape) for name, x in entry.items() if name not in SCALARS and is_tensor(x)]
    if not shapes or not entry.keys() & FACTORS.keys():
        return next(iter(shapes), None)
    return tuple(map(max, zip(*shapes, strict=False)))  # each factor has one axis reduced to 1


def by_shapes(groups: Sequence[Sequence[Shape | None]], weights: Sequence[Weight]) -> list[Weight]:
    """Infers the parameters of groups without names, from the shapes of their state.

    Where shapes repeat, each group is taken to list its parameters in the model's order, with a warning. If
    that leaves no assignment or several, this raises.
    """
    weights = [weight for weight in weights if weight.is_parameter]
    shapes = [shape for group in groups for shape in group]
    if len(trainable := [weight for weight in weights if weight.requires_grad]) == len(shapes):
        weights = trainable
    counts = collections.Counter(weight.shape for weight in weights)
    if len(set(shapes)) == len(shapes) and all(shape is not None and counts[shape] == 1 for shape in shapes):
        unique: dict[Shape | None, Weight] = {weight.shape: weight for weight in weights}
        return [unique[shape] for shape in shapes]
    names = [weight.name for weight in weights]
    partners = {name.removesuffix("bias") + "weight" for name in names if name.endswith("bias")}
    if names == sorted(names) and partners & {*names}:  # torch puts the weight first
        raise ValueError(
            "The optimizer's state has no param_names, and the model's keys have been sorted, so their order "
            f"says nothing about the ids. Pass the torch model itself. Or: {_ADVICE}"
        )
    order = _interleaving(groups, weights)
    chosen = [weights[i] for i in sorted(range(len(weights)), key=order.__getitem__)][: len(shapes)]
    stepped = [weight for weight, shape in zip(chosen, shapes, strict=True) if shape is not None]
    if twins := [weight.name for weight in stepped if counts[weight.shape] > 1]:
        warnings.warn(
            f"The optimizer's state has no param_names, and shapes cannot tell {listing(twins, most=4)} "
            "apart. They are read in the model's order, as model.parameters() gives it. If that may be "
            f"wrong: {_ADVICE}",
            stacklevel=2,
        )
    return chosen


def _interleaving(groups: Sequence[Sequence[Shape | None]], weights: Sequence[Weight]) -> list[int]:
    """The group of each weight, or `len(groups)` for none, if exactly one assignment keeps every order."""
    spare = len(weights) - sum(map(len, groups))
    queues = [*groups, [None] * max(spare, 0)]
    # Keyed by how many entries of each queue have been used: the number of assignments that get there, and
    # one of them as a linked list.
    readings: dict[tuple[int, ...], tuple[int, Any]] = {(0,) * len(queues): (1, None)}
    for weight in weights:
        further: dict[tuple[int, ...], tuple[int, Any]] = {}
        for used, (ways, chain) in readings.items():
            for index, queue in enumerate(queues):
                if used[index] < len(queue) and queue[used[index]] in (None, weight.shape):
                    key = (*used[:index], used[index] + 1, *used[index + 1 :])
                    further[key] = (min(ways + further.get(key, (0,))[0], 2), (index, chain))
            if len(further) * len(queues) > _MOST_TRIALS:
                raise _unassignable(groups, weights, ways=2)
        readings = further
    ways, chain = readings.get(tuple(map(len, queues)), (0, None))
    if ways != 1:
        raise _unassignable(groups, weights, ways)
    order = []
    while chain is not None:
        index, chain = chain
        order.append(index)
    return order[::-1]


def _unassignable(
    groups: Sequence[Sequence[Shape | None]], weights: Sequence[Weight], ways: int
) -> ValueError:
    cause = (
        "more than one assignment fits the shapes"
        if ways
        else "their shapes do not follow the model's order, or are another model's"
    )
    return ValueError(
        f"The optimizer's state has no param_names, and its {sum(map(len, groups))} ids in {len(groups)} "
        f"group(s) cannot be assigned to the model's {len(weights)} tensors: {cause}. {_ADVICE}"
    )
