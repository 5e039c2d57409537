"""Working out which parameter each id in an optimizer's state dict stands for."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from functional_optim.base.messages import listing, suggestion
from functional_optim.base.types import Shape
from functional_optim.interop.blockwise_moments import Blockwise
from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.torch_optimizers import FACTORS, SCALARS
from functional_optim.interop.weights import Weight, by_any_name, unwrapped, without_wrappers

ADVICE = (
    "Pass param_names=, the parameters' names in the order of the ids, which run on from group to group. For "
    "an optimizer made from model.parameters(), that is [name for name, _ in model.named_parameters()]."
)


def by_names(names: Sequence[str], weights: Sequence[Weight]) -> list[Weight]:
    """Looks up saved names, which may lack a prefix that the model's have, or carry a wrapper's."""
    known = by_any_name(weights)
    if all(name in known for name in names):
        return [known[name] for name in names]
    names = [name if name in known else without_wrappers(name) for name in unwrapped(list(names))]
    prefixes = {"", *(key.removesuffix(names[0]) for key in known if key.endswith(f".{names[0]}"))}
    readings = set()
    for prefix in prefixes:
        if all(prefix + name in known for name in names):
            readings.add(tuple(known[prefix + name] for name in names))
    if len(readings) > 1:
        raise ValueError(f"The optimizer's {listing(names)} fit several parts of the model. {ADVICE}")
    if not readings:
        name = next(name for name in names if name not in known)
        raise ValueError(
            f"The optimizer trains {name!r}, which the model lacks.{suggestion(name, known)} "
            f"It has {listing(weight.name for weight in weights)}."
        )
    return list(readings.pop())


def shape_of(entry: Mapping[str, Any]) -> Shape | None:
    """The shape of the parameter that a state entry belongs to, or `None` if the entry has no tensor."""
    moments = [x for name, x in entry.items() if name not in SCALARS]
    shapes = [tuple(x.shape) for x in moments if is_tensor(x) or isinstance(x, Blockwise)]
    if not shapes or not entry.keys() & FACTORS.keys():
        return next(iter(shapes), None)
    return tuple(map(max, zip(*shapes, strict=False)))  # each factor has one axis reduced to 1


def by_shapes(groups: Sequence[Sequence[Shape | None]], weights: Sequence[Weight]) -> list[Weight]:
    """Infers the parameters of groups without names, from the shapes of their state, or raises.

    An id that has state needs a shape that only one parameter has: an optimizer may list its parameters in
    any order. The ids without state get the other parameters in the model's order, which is a guess. It is
    allowed only where it cannot change a parameter's group.
    """
    weights = [weight for weight in weights if weight.is_parameter]
    shapes = [shape for group in groups for shape in group]
    if len(trainable := [weight for weight in weights if weight.requires_grad]) == len(shapes):
        weights = trainable
    of_shape = collections.defaultdict(list)
    for weight in weights:
        of_shape[weight.shape].append(weight)
    ids = collections.Counter(shape for shape in shapes if shape is not None)
    rest, idle = [weight for weight in weights if weight.shape not in ids], shapes.count(None)
    twins = [weight.name for shape in ids if len(of_shape[shape]) > 1 for weight in of_shape[shape]]

    names = [weight.name for weight in weights]
    partners = {name.removesuffix("bias") + "weight" for name in names if name.endswith("bias")}
    if (twins or idle > 1) and names == sorted(names) and partners & {*names}:  # torch puts the weight first
        cause = "the model's keys have been sorted, so not even their order is known"
    elif len(shapes) > len(weights) or any(count > len(of_shape[shape]) for shape, count in ids.items()):
        cause = "their shapes are another model's"
    elif twins:
        cause = f"more than one assignment fits the shapes, which cannot tell {listing(twins, most=4)} apart"
    elif idle and (idle < len(rest) or sum(None in group for group in groups) > 1):
        cause = f"more than one assignment fits the {idle} that have no state"
    else:
        supply = iter(rest)
        return [next(supply) if shape is None else of_shape[shape][0] for shape in shapes]
    raise ValueError(
        f"The optimizer's state has no param_names, and its {len(shapes)} ids in {len(groups)} group(s) "
        f"cannot be assigned to the model's {len(weights)} tensors: {cause}. {ADVICE}"
    )
