"""Building the links between a layout's leaves and torch's tensors, and refusing doubtful ones."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from jax.typing import ArrayLike

from functional_optim.base.messages import listing
from functional_optim.base.paths import Flat
from functional_optim.base.patterns import first_matches, select
from functional_optim.base.types import Shape
from functional_optim.interop.layouts.axis_order import Leaf, choose, one_slice, stack_axes, usual_orders
from functional_optim.interop.layouts.name_matching import Names, Partner, partners
from functional_optim.interop.layouts.tensor_mapping import Link, Piece, TensorMap
from functional_optim.interop.layouts.tensor_names import Source, TensorNames
from functional_optim.interop.weights import Weight

Rearrangement: TypeAlias = Callable[[np.ndarray], ArrayLike]


def link(
    leaves: Mapping[str, Leaf],
    weights: Sequence[Weight],
    names: Names,
    rearrange: Mapping[str, Rearrangement],
) -> TensorMap:
    """Links every leaf, or raises. `Layout` describes `names` and `rearrange`."""
    known = TensorNames(weights)
    partner_of = partners(leaves, known, names)
    _check_each_is_used_once(partner_of, known)
    orders = _element_orders(rearrange, known)
    links = {path: _links(leaves, path, partner_of[path], known, orders) for path in leaves}
    mapping = TensorMap({path: leaf.shape for path, leaf in leaves.items()}, links)
    for weight, holders in mapping.holders.items():
        if len({link.axis for link, _ in holders}) > 1:
            raise ValueError(
                f"The leaves {listing(link.path for link, _ in holders)} would be cut out of torch's "
                f"{weight.name!r} along different axes. Give their order with Layout(axes=...)."
            )
    _check_squares(leaves, mapping, {path: partner.sources[0].first for path, partner in partner_of.items()})
    return mapping


def _check_each_is_used_once(partner_of: Mapping[str, Partner], known: TensorNames) -> None:
    owners: dict[Weight, tuple[str, str]] = {}
    for path, partner in partner_of.items():
        names = [name for source in partner.sources for name in source.members.values()]
        for name in names:
            other, other_name = owners.get(known.weights[name], (None, None))
            if other is not None and (other == path or other not in partner.sharers):
                tie = "Tied weights are one parameter: keep one leaf and use it twice."
                advice = tie if other_name != name else "Pair each with its own tensor in Layout(names=...)."
                raise ValueError(
                    f"The leaves {other!r} and {path!r} both stand for torch's {name!r}. {advice}"
                )
            owners[known.weights[name]] = path, name
        for other in partner.sharers:
            if other not in partner_of or partner_of[other] != partner:
                raise ValueError(
                    f"The leaf {path!r} is one part of torch's {partner.sources[0].name!r}; expected a leaf "
                    f"{other!r} for another part."
                )


def _links(
    leaves: Mapping[str, Leaf],
    path: str,
    partner: Partner,
    known: TensorNames,
    orders: Mapping[Weight, np.ndarray],
) -> list[Link]:
    leaf, numbers = leaves[path], partner.sources[0].numbers()
    for source in partner.sources:
        _check_series(path, source, numbers, known)
    axes = stack_axes(leaf, [len(along_axis) for along_axis in numbers])
    if axes is None:
        raise ValueError(
            f"The leaf {path!r} has shape {leaf.shape}, and stands for "
            f"{' by '.join(str(len(n)) for n in numbers)} of torch's {partner.sources[0].name!r}, which is "
            f"not its length along {f'the axes {leaf.stacked}' if leaf.stacked else 'axis 0'}. "
            f"Name the axis with Layout(stacked={{{path!r}: ...}})."
        )
    names = [source.first for source in partner.sources]
    choice = choose(one_slice(leaf, axes), names, known, _share(leaves, path, partner, known))
    links = []
    for index in itertools.product(*(range(len(along_axis)) for along_axis in numbers)):
        key = tuple(along_axis[i] for along_axis, i in zip(numbers, index, strict=True))
        weights = [known.weights[source.members[key]] for source in partner.sources]
        pieces = tuple(Piece(weight, orders.get(weight), choice.part) for weight in weights)
        at = tuple(i for _, i in sorted(zip(axes, index, strict=True)))
        links.append(Link(path, pieces, choice.axis, choice.form, tuple(sorted(axes)), at))
    return sorted(links, key=lambda link: link.index)


def _check_series(path: str, source: Source, numbers: Sequence[Sequence[int]], known: TensorNames) -> None:
    expected = set(itertools.product(*numbers))
    shapes = {known.weights[name].shape: name for name in source.members.values()}
    if odd := expected ^ source.members.keys():
        cause = f"only some of the tensors that it needs exist for the numbers {min(odd)}"
    elif len(shapes) > 1:
        cause = " and ".join(f"{name!r} has shape {shape}" for shape, name in shapes.items())
    else:
        return
    raise ValueError(
        f"The leaf {path!r} is a stack of torch's {source.name!r}, but {cause}. A range in names=, as in "
        "'layers.1:', takes some of them."
    )


def _share(leaves: Mapping[str, Leaf], path: str, partner: Partner, known: TensorNames) -> range | None:
    """The leaf's share of the elements of each tensor that it splits with others."""
    if not partner.sharers:
        return None
    source = partner.sources[0]
    sizes = [math.prod(leaves[other].shape) for other in partner.sharers]
    if sum(sizes) != known.size(source):
        raise ValueError(
            f"The leaves {listing(partner.sharers)} have {sum(sizes)} elements, and torch's {source.name!r}, "
            f"which they split, has {known.size(source)}."
        )
    place, count = partner.sharers.index(path), len(source.members)
    return range(sum(sizes[:place]) // count, sum(sizes[: place + 1]) // count)


def _element_orders(rearrange: Mapping[str, Rearrangement], known: TensorNames) -> dict[Weight, np.ndarray]:
    """For each rearranged tensor, where its elements come from."""
    tensors = Flat(list(known.weights), list(known.weights.values()), None)
    globs = list(rearrange)
    for glob in globs:
        if not select(glob, tensors):
            raise ValueError(
                f"rearrange has {glob!r}, which matches none of torch's names: {listing(tensors.paths)}."
            )
    orders: dict[Weight, np.ndarray] = {}
    by_shape: dict[tuple[str, Shape], np.ndarray] = {}
    for index, owner in first_matches(globs, tensors, "rearrange", list(rearrange.values())).items():
        glob, weight = globs[owner], tensors.leaves[index]
        if (glob, weight.shape) not in by_shape:
            by_shape[glob, weight.shape] = _element_order(rearrange[glob], weight, glob)
        orders.setdefault(weight, by_shape[glob, weight.shape])
    return orders


def _element_order(function: Rearrangement, weight: Weight, glob: str) -> np.ndarray:
    """Calls `function` on distinct numbers of both signs, and sees where each one goes."""
    size = math.prod(weight.shape)
    numbers: np.ndarray = np.arange(1, size + 1, dtype=np.int32 if size < 2**31 else np.int64)
    numbers[::2] *= -1
    start = f"The function for {glob!r} in rearrange"
    try:
        result = np.asarray(function(numbers.reshape(weight.shape).copy()))
    except Exception as error:
        error.add_note(f"{start} got an array like torch's {weight.name!r}, of shape {weight.shape}.")
        raise
    if result.shape != weight.shape:
        raise ValueError(
            f"{start} turns {weight.name!r} of shape {weight.shape} into {result.shape}; expected the same "
            "shape. The layout transposes and reshapes its result."
        )
    order = np.clip(np.abs(np.nan_to_num(result.reshape(-1))), 1, size).astype(numbers.dtype) - 1
    used = np.zeros(size, bool)
    used[order] = True
    if not (used.all() and np.array_equal(numbers[order], result.reshape(-1))):
        raise ValueError(
            f"{start} rescales, shifts, repeats or drops elements of {weight.name!r}; expected it only to "
            "move them. An optimizer takes other steps on a rescaled parameter, so do that inside the model."
        )
    return order


def _check_squares(leaves: Mapping[str, Leaf], mapping: TensorMap, names: Mapping[str, str]) -> None:
    """Raises for a square matrix that lacks the unusual `axes=` given to other matrices of its kind.

    A wrong order of axes shows in the shape of any other matrix, but would go unnoticed in a square one.
    """
    matrices = [links[0] for links in mapping.links.values() if len(links[0].form.source) == 2]

    def kind(link: Link) -> tuple[str, type]:
        return leaves[link.path].key, type(link.weights[0].layers[names[link.path]])

    corrected = {
        kind(link): link.path
        for link in matrices
        if len(link.form.axes) == 2 and _is_oblong(link.weights[0].shape)
        if link.form.axes
        not in usual_orders(leaves[link.path]._replace(axes=None), names[link.path], link.weights[0])
    }
    for link in matrices:
        is_square = not _is_oblong(link.form.source) and link.form.source[0] > 1
        if is_square and leaves[link.path].axes is None and kind(link) in corrected:
            raise ValueError(
                f"The leaf {link.path!r} is square, so its shape does not show the order of its axes, and "
                f"axes= has an unusual order for {corrected[kind(link)]!r}, which is of the same kind. Give "
                "this one its order too: (1, 0) to transpose, or (0, 1)."
            )


def _is_oblong(shape: Shape) -> bool:
    return shape[0] != shape[1]
