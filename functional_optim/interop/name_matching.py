"""Finding the torch tensor that each JAX leaf stands for, and the order of its axes."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from functional_optim.base.messages import listing, suggestion
from functional_optim.base.patterns import matches
from functional_optim.interop.tensor_mapping import Link
from functional_optim.interop.weights import Weight, class_names

Shape = tuple[int, ...]

# Flax's names for a layer's arrays. Equinox uses torch's.
_TORCH_NAMES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


class _Leaf(NamedTuple):
    path: str
    shape: Shape
    axes: Shape | None  # as the user gave them
    in_flat_dict: bool

    @property
    def key(self) -> str:
        return self.path.rpartition(".")[2]


def match(
    shapes: Mapping[str, Shape],
    weights: Sequence[Weight],
    names: Mapping[str, str],
    axes: Mapping[str, Shape],
    is_flat_dict: bool,
) -> list[Link]:
    """Links every leaf in `shapes`, or raises. `Layout` describes `names` and `axes`."""
    for glob in axes:
        if not any(matches(glob, path, None) for path in shapes):
            raise ValueError(f"axes has {glob!r}, which matches no leaf. The paths are {listing(shapes)}.")
    leaves = [
        _Leaf(
            path, shape, next((axes[glob] for glob in axes if matches(glob, path, None)), None), is_flat_dict
        )
        for path, shape in shapes.items()
    ]
    by_name = {name: weight for weight in weights for name in weight.layers}
    stated = _stated(list(shapes), names, by_name)
    found = {**_by_name([path for path in shapes if path not in stated], by_name), **stated}
    free = {name: weight for name, weight in by_name.items() if name not in stated.values()}
    found |= _by_shape([leaf for leaf in leaves if leaf.path not in found], free)
    owners: dict[Weight, str] = {}
    for path, name in found.items():
        if (other := owners.setdefault(by_name[name], path)) != path:
            tie = "Tied weights are one parameter: keep one leaf and use it twice."
            advice = tie if found[other] != name else "Pair each with its own tensor in Layout(names=...)."
            raise ValueError(f"The leaves {other!r} and {path!r} both stand for torch's {name!r}. {advice}")
    links = [_link(leaf, found[leaf.path], by_name[found[leaf.path]]) for leaf in leaves]
    _check_squares(leaves, links, found)
    return links


def _spellings(name: str) -> list[str]:
    layer, dot, key = name.rpartition(".")
    return [name, layer + dot + _TORCH_NAMES.get(key, key)]


def _stated(paths: Sequence[str], names: Mapping[str, str], known: Mapping[str, Weight]) -> dict[str, str]:
    found: dict[str, str] = {}
    for ours in sorted(names, key=lambda ours: (-ours.count("."), ours.count("*"), -len(ours))):
        start = re.escape(ours).replace(r"\*", "([^.]*)") + r"(?:\.|$)" if ours else ""
        hits = [hit for path in paths if (hit := re.match(rf"(?:params\.|batch_stats\.)?{start}(.*)", path))]
        if not hits:
            raise ValueError(f"names has {ours!r}, which starts no path. The paths are {listing(paths)}.")
        for hit in hits:
            if hit.string in found:
                continue
            *stars, rest = hit.groups()
            theirs = ".".join(filter(None, (names[ours].replace("*", "{}").format(*stars), rest)))
            if (name := _by_name([theirs], known).get(theirs)) is None:
                raise ValueError(
                    f"names sends {hit.string!r} to {_spellings(theirs)[1]!r}, which the torch model lacks."
                    f"{suggestion(theirs, known)} It has {listing(known)}."
                )
            found[hit.string] = name
    return found


def _by_name(paths: Sequence[str], known: Mapping[str, Weight]) -> dict[str, str]:
    """Pairs equal names, first as they are and then less what only containers add to them."""
    levels = zip(*(name.split(".")[:-1] for name in known), strict=False)
    wrapper = "".join(f"{keys[0]}." for keys in itertools.takewhile(lambda keys: len({*keys}) == 1, levels))

    def bare(name: str) -> str:
        name = re.sub(r"_(\d+)\.", r".\1.", re.sub(r"^(params|batch_stats)\.", "", name))
        return re.sub(r"(^|\.)layers\.(?=\d+\.)", r"\1", name)

    passes: list[tuple[Callable[[str], str], str]] = [(str, ""), (bare, ""), (bare, wrapper)]
    found: dict[str, str] = {}
    for simplify, prefix in passes:
        index = collections.defaultdict(list)
        for name in known:
            index[simplify(name.removeprefix(prefix))].append(name)
        for path in paths:
            for spelling in _spellings(simplify(path)):
                if len(index[spelling]) == 1:
                    found.setdefault(path, index[spelling][0])
        if len(found) == len(paths):
            break
    return found


def _by_shape(leaves: Sequence[_Leaf], known: Mapping[str, Weight]) -> dict[str, str]:
    """Pairs a layer with the only one of its shapes. Order is never used: JAX sorts keys."""
    layers = collections.defaultdict(list)
    for leaf in leaves:
        layers[leaf.path.rpartition(".")[0]].append(leaf)

    def partner(leaf: _Leaf, prefix: str) -> str | None:
        for name in _spellings(prefix + leaf.key):
            if name in known:
                for axes in _orders(leaf, name, known[name]):
                    if _squeezed(known[name].shape[axis] for axis in axes) == _squeezed(leaf.shape):
                        return name
        return None

    prefixes = dict.fromkeys("".join(name.rpartition(".")[:2]) for name in known)
    found: dict[str, str] = {}
    for layer, own in layers.items():
        candidates = {}
        for prefix in prefixes:
            if len(partners := [name for leaf in own if (name := partner(leaf, prefix))]) == len(own):
                candidates[tuple(known[name] for name in partners)] = partners
        if len(candidates) != 1:
            rivals = [partners[0] for partners in candidates.values()]
            cause = (
                f"{listing(rivals)} all have its shape"
                if rivals
                else f"no layer has its shapes. The model has {listing(known)}"
            )
            raise ValueError(
                f"The leaf {own[0].path!r} of shape {own[0].shape} has no namesake in the torch model, and "
                f"{cause}. Say which it is with Layout(names={{{layer or own[0].path!r}: ...}})."
            )
        found.update(zip((leaf.path for leaf in own), *candidates.values(), strict=True))
    return found


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _orders(leaf: _Leaf, name: str, weight: Weight) -> list[Shape]:
    """The orders of axes that the two frameworks' conventions leave open."""
    same = tuple(range(len(weight.shape)))
    if leaf.axes is not None:
        return [leaf.axes] if len(leaf.axes) == len(same) else []
    if len(same) < 2 or (leaf.in_flat_dict and leaf.path == name):
        return [same]
    flax = (*same[2:], 1, 0)
    layer = weight.layers[name]
    kinds = set(class_names(layer))
    if "_ConvTransposeNd" in kinds:
        return []
    if leaf.key == "kernel" and not name.endswith("kernel"):
        if layer is None or kinds & {"Linear", "_ConvNd"}:
            return [flax]
        return [same] if "Conv1D" in kinds else [same, flax]  # transformers' Conv1D is (in, out) already
    return [same] if leaf.key in _TORCH_NAMES or leaf.key == name.rpartition(".")[2] else [same, flax]


def _link(leaf: _Leaf, name: str, weight: Weight) -> Link:
    options = [Link(leaf.path, weight, axes, leaf.shape) for axes in _orders(leaf, name, weight)]
    fitting = [link for link in options if link.fits]
    if len(fitting) == 1 or (fitting and len(_squeezed(leaf.shape)) < 2):
        return fitting[0]
    if fitting:
        cause = "It fits both as it is and transposed"
    elif options:
        cause = f"It does not fit with the axes in the order {' or '.join(str(o.axes) for o in options)}"
    elif leaf.axes is not None:
        cause = f"The axes {leaf.axes} are for another number of dimensions"
    else:
        cause = "Libraries lay out a transposed convolution in several ways, some of them mirrored"
    raise ValueError(
        f"The leaf {leaf.path!r} has shape {leaf.shape}, and torch's {name!r} has {weight.shape}. {cause}. "
        f"Give the order with Layout(axes={{{leaf.path!r}: ...}}), or another partner with names=."
    )


def _check_squares(leaves: Sequence[_Leaf], links: Sequence[Link], names: Mapping[str, str]) -> None:
    """Shapes force the user to correct every oblong matrix of a kind, but not the square ones among them."""

    def kind(link: Link) -> tuple[str, type]:
        return link.path.rpartition(".")[2], type(link.weight.layers[names[link.path]])

    corrected = {
        kind(link): link.path
        for leaf, link in zip(leaves, links, strict=True)
        if len(link.axes) == 2
        and np.ptp(link.weight.shape)
        and link.axes not in _orders(leaf._replace(axes=None), names[link.path], link.weight)
    }
    for leaf, link in zip(leaves, links, strict=True):
        is_square = len(link.axes) == 2 and link.weight.shape[0] == link.weight.shape[1] > 1
        if is_square and leaf.axes is None and kind(link) in corrected:
            raise ValueError(
                f"The leaf {leaf.path!r} is square, and axes gives {corrected[kind(link)]!r}, "
                "which is of the "
                "same kind, an unusual order. Give this one its order too: (1, 0) to transpose, or (0, 1)."
            )
