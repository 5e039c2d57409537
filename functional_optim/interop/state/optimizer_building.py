"""Building our optimizer from torch's groups, for leaves that may each hold tensors of several groups."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_optim.base.paths import Flat
from functional_optim.base.patterns import check_pattern, select_some
from functional_optim.base.types import Shape
from functional_optim.engine.groups import Group
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.options import fingerprint
from functional_optim.engine.schedule import Scheduler
from functional_optim.gradients.slices import check_stacked, stack_axes
from functional_optim.interop.layouts.tensor_mapping import Link, TensorMap
from functional_optim.interop.torch_optimizers import Constructor, by_constructor
from functional_optim.interop.weights import Weight

Translated = tuple[Constructor, dict[str, Any]]
"""Our constructor for a torch group, and its options."""


class Part(NamedTuple):
    """One member of the optimizer to be built.

    Attributes:
        origins: The torch groups of its tensors, in rising order.
        slices: The torch group of each slice, in an array of the stack's shape or with no axes.
        transposed: Whether the rule must be told that the matrices are (inputs, outputs).
    """

    origins: tuple[int, ...]
    paths: list[str]
    slices: np.ndarray
    transposed: bool = False


class Blueprint:
    """Sorts the leaves into frozen ones and `parts`.

    Each torch group with leaves of its own is a part, in torch's order. Leaves whose tensors lie in several
    groups follow. The last part has the optimizer's own options. `held` has the group of each tensor that
    torch trains.
    """

    def __init__(
        self,
        mapping: TensorMap,
        tree: Flat,
        held: Mapping[Weight, int],
        kinds: Sequence[Translated],
        engine: Mapping[str, Any],
    ) -> None:
        self._engine = dict(engine)
        given = self._engine.pop("frozen", None)
        chosen = set() if given is None else set(select_some(check_pattern(given), tree, "frozen"))
        extra = stack_axes(check_stacked(self._engine.pop("stacked", None)), tree)
        self._frozen: list[str] = []
        self._stacked: dict[Shape, list[str]] = collections.defaultdict(list)
        parts: dict[tuple[bool, tuple[int, ...], bool, Shape, bytes], Part] = {}
        for index, (path, links) in enumerate(mapping.links.items()):
            if index in chosen or not is_trained(links, held):
                self._frozen.append(path)
                continue
            if axes := tuple(sorted({*links[0].stack, *extra[index]})):
                self._stacked[axes].append(path)
            origins = tuple(sorted({held[weight] for link in links for weight in link.weights}))
            slices = np.array(origins[0])
            if len(origins) > 1:
                _check_can_share(links, held, kinds)
                shape = [mapping.shapes[path][a] if a in links[0].stack else 1 for a in axes]
                slices = np.reshape([held[link.weights[0]] for link in links], shape)
            turned = by_constructor(kinds[origins[0]][0]).has_transposed and links[0].form.is_transposed
            key = len(origins) > 1, origins, turned, slices.shape, slices.tobytes()
            parts.setdefault(key, Part(origins, [], slices, turned)).paths.append(path)
        if not parts:
            raise ValueError(
                f"frozen={given!r} matches every parameter that torch trains; expected some to train."
            )
        self.parts = [parts[key] for key in sorted(parts)]
        if len((last := self.parts[-1]).origins) > 1:
            self.parts.append(Part(last.origins[:1], [], np.array(last.origins[0])))

    def build(self, kinds: Sequence[Translated], scheduler: Scheduler | None) -> Optimizer:
        """The optimizer, given the constructor and the options of each torch group."""
        *others, (_, constructor, defaults) = [(part, *_options(part, kinds)) for part in self.parts]
        groups = []
        for part, theirs, options in others:
            base, other = defaults, None
            if theirs is not constructor or options.keys() != defaults.keys():
                base = _options(part._replace(slices=np.array(part.origins[0])), kinds)[1]
                other = theirs(**base)
            changes = {name: x for name, x in options.items() if fingerprint(x) != fingerprint(base[name])}
            groups.append(Group(part.paths, other, **changes))
        engine = dict(self._engine)
        if self._frozen:
            engine["frozen"] = self._frozen
        if self._stacked:
            engine["stacked"] = {tuple(paths): axes for axes, paths in self._stacked.items()}
        return constructor(**defaults, groups=groups, scheduler=scheduler, **engine)


def is_trained(links: Sequence[Link], held: Mapping[Weight, int]) -> bool:
    """Whether the tensors of a leaf are among those that torch trains, which `held` has."""
    names = {weight in held: weight.name for link in reversed(links) for weight in link.weights}
    if len(names) > 1:
        raise ValueError(
            f"The leaf {links[0].path!r} holds both {names[True]!r}, which torch trains, and "
            f"{names[False]!r}, which its optimizer does not hold, or which has requires_grad=False. A "
            "leaf is frozen as a whole, so give them separate leaves. For a stack, names= takes ranges, as "
            "in 'layers.:4' and 'layers.4:'."
        )
    return True in names


def _check_can_share(links: Sequence[Link], held: Mapping[Weight, int], kinds: Sequence[Translated]) -> None:
    """Raises unless these options can govern one leaf.

    Numeric options may differ between the slices of a stack. No option may differ within a slice.
    """
    for link in links:
        pairs = [(links[0].weights[0], link.weights[0], True)]
        for first, other, may_vary in pairs + [(link.weights[0], w, False) for w in link.weights[1:]]:
            (one, ours), (two, theirs) = kinds[held[first]], kinds[held[other]]
            start = f"The leaf {link.path!r} holds both {first.name!r} and {other.name!r}"
            if one is not two or ours.keys() != theirs.keys():
                raise ValueError(f"{start}, which different optimizers train. Give them separate leaves.")
            for name, value in ours.items():
                if value != theirs[name] and not (may_vary and _can_vary(name, value, theirs[name])):
                    raise ValueError(
                        f"{start}, whose {name} is {value!r} and {theirs[name]!r}; expected one value. "
                        "Give them separate leaves."
                    )


def _can_vary(name: str, *values: object) -> bool:
    items = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
    return name != "ns_steps" and all(isinstance(x, int | float) and not isinstance(x, bool) for x in items)


def _options(part: Part, kinds: Sequence[Translated]) -> Translated:
    def merged(values: Sequence[Any]) -> Any:
        if all(value == values[0] for value in values):
            return values[0]
        if isinstance(values[0], tuple):
            return tuple(map(merged, zip(*values, strict=True)))
        return np.array(values, float).reshape(part.slices.shape)

    constructor, first = kinds[part.origins[0]]
    by_slice = [options for _, options in map(kinds.__getitem__, part.slices.flat)]
    options = {}
    for name in first:
        options[name] = merged([of_slice[name] for of_slice in by_slice])
    if by_constructor(constructor).has_transposed:  # the layout knows, whatever the leaves are called
        options["transposed"] = part.transposed or options.get("transposed") or False
    return constructor, options
