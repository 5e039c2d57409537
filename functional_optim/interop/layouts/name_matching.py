"""Finding the torch tensors that each JAX leaf stands for."""

import collections
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from functional_optim.base.messages import listing, suggestion
from functional_optim.base.paths import lineage
from functional_optim.interop.layouts.axis_order import Leaf, has_shape_of
from functional_optim.interop.layouts.tensor_names import (
    ATTENTION_LAYERS,
    Found,
    Source,
    TensorNames,
    spellings,
)

Names: TypeAlias = Mapping[tuple[str, ...], tuple[str, ...]]
"""`Layout`'s `names`, with a tuple on both sides."""

_COLLECTION = r"(?:params\.|batch_stats\.)?"
_RANGE = r"(?<![^.])(?:\*|(-?\d*):(-?\d*)(?::([1-9]\d*))?)(?![^.])"


class Partner(NamedTuple):
    """The torch tensors that a leaf stands for.

    Attributes:
        sources: One source, or several if the leaf fuses them.
        sharers: If the source is split between several leaves, the paths of all of them.
    """

    sources: tuple[Source, ...]
    sharers: tuple[str, ...] = ()


def partners(leaves: Mapping[str, Leaf], known: TensorNames, names: Names) -> dict[str, Partner]:
    """Pairs every leaf, or raises: as `names` states, or else by its own name, or else by shape."""
    partner_of = _stated(leaves, known, names)
    taken = {name for partner in partner_of.values() for s in partner.sources for name in s.members.values()}
    for path, leaf in leaves.items():
        if path not in partner_of and (hit := _look_up(path, leaf, known)):
            partner_of[path] = _partner(path, hit)
    rest = [leaf for path, leaf in leaves.items() if path not in partner_of]
    partner_of |= _attention_by_shape(rest, known)
    return partner_of | _by_shape([leaf for leaf in rest if leaf.path not in partner_of], known, taken)


def _look_up(name: str, leaf: Leaf, known: TensorNames) -> Found | None:
    """Finds the tensor with the leaf's name.

    A numbered series of tensors counts only if it has as many elements as the leaf, since most numbered
    layers are not a stack.
    """
    if single := known.find(name, series=False):
        return single
    hit = known.find(name, series=True)
    return hit if hit and (hit.layers or known.size(hit.source) == math.prod(leaf.shape)) else None


def _partner(path: str, hit: Found) -> Partner:
    *outer, _, key = path.split(".") if hit.layers else ("", path)
    return Partner((hit.source,), tuple(".".join([*outer, layer, key]) for layer in hit.layers))


def _hits(paths: Sequence[str], keys: Sequence[str]) -> Iterator[tuple[str, list[tuple[str, re.Match[str]]]]]:
    """Yields each path with the keys of `names` that start it, as matches of their stars and of the rest."""
    # A key that spells out the path of a leaf or a subtree is text, whatever characters it holds.
    starts = {path: {*lineage(path), *lineage(re.sub(f"^{_COLLECTION}", "", path))} for path in paths}
    spelled = set().union(*starts.values())
    starred = {key for key in keys if "*" in key and key not in spelled}

    @functools.cache  # re's own cache holds only a few hundred
    def pattern(key: str) -> re.Pattern[str]:
        start = "([^.]*)".join(map(re.escape, key.split("*") if key in starred else [key]))
        end = r"(?:\.|\Z)" if key else ""
        return re.compile(f"(?s)(?P<collection>{_COLLECTION}){start}{end}(.*)")

    # A key with stars can match only the paths that have each of its other parts. It is filed under the
    # rarest of them, so that a path tries few keys. One without any such part is filed under None.
    uses = collections.Counter(part for key in starred for part in key.split("."))
    by_part: dict[str | None, list[str]] = collections.defaultdict(list)
    for key in starred:
        plain_parts = [part for part in key.split(".") if "*" not in part]
        by_part[min(plain_parts, key=uses.__getitem__, default=None)].append(key)
    all_keys = set(keys)
    for path in paths:
        near = sorted(
            starts[path] & all_keys | {key for part in (None, *path.split(".")) for key in by_part[part]},
            key=lambda key: (-key.count("."), key.count("*") if key in starred else 0, -len(key), key),
        )
        yield path, [(key, hit) for key in near if (hit := pattern(key).match(path))]


def _joined(template: str, stars: Sequence[str], rest: str) -> str:
    supply = iter(stars)
    # One pass, since what a star stands for may hold a star.
    filled = re.sub(r"\*", lambda _: next(supply, "*"), template)
    return ".".join(filter(None, (filled, rest)))


def _stated(leaves: Mapping[str, Leaf], known: TensorNames, names: Names) -> dict[str, Partner]:
    entries = {key: (ours, theirs) for ours, theirs in names.items() for key in ours}
    unused, partner_of = dict.fromkeys(entries), {}
    for path, hits in _hits(list(leaves), list(entries)):
        for key, _ in hits:
            unused.pop(key, None)
        if not hits:
            continue
        key, hit = hits[0]
        (ours, theirs), (collection, *stars, rest) = entries[key], hit.groups()
        results = [_named(path, _joined(name, stars, rest), known) for name in theirs]
        if len(ours) == len(theirs) == 1:
            partner_of[path] = _partner(path, results[0])
        else:
            sharers = tuple(collection + _joined(other, stars, rest) for other in ours)
            partner_of[path] = Partner(tuple(result.source for result in results), sharers * (len(ours) > 1))
    if unused:
        key = next(iter(unused))
        raise ValueError(f"names has {key!r}, which starts no path. The paths are {listing(leaves)}.")
    return partner_of


def _named(path: str, name: str, known: TensorNames) -> Found:
    ranges = []
    for written in re.finditer(_RANGE, name):
        ranges.append(slice(*(int(end) if end else None for end in written.groups())))
    starred = re.sub(_RANGE, "*", name)
    hit = known.find(name, series=False) or known.find(starred, series=True)
    if hit is None or not (source := hit.source.limited(ranges)).members:
        raise ValueError(
            f"names sends {path!r} to {spellings(name)[1]!r}, which the torch model lacks."
            f"{suggestion(name, known.weights)} It has {listing(known.weights)}."
        )
    return hit._replace(source=source)


def _attention_by_shape(leaves: Sequence[Leaf], known: TensorNames) -> dict[str, Partner]:
    """Pairs an attention layer that has no namesake with torch's only `MultiheadAttention` of its width."""
    prefixes = collections.defaultdict(list)
    for name, weight in known.weights.items():
        if name.endswith("in_proj_weight"):
            prefixes[math.prod(weight.shape)].append(name.removesuffix("in_proj_weight"))
    queries, theirs = {layers[0] for layers in ATTENTION_LAYERS}, {}
    for leaf in leaves:
        outer, inner = _last_two_keys(leaf.path)
        if inner.partition(".")[0] in queries and len(fitting := prefixes[3 * math.prod(leaf.shape)]) == 1:
            theirs[outer] = fitting[0]
    partner_of = {}
    for leaf in leaves:
        outer, inner = _last_two_keys(leaf.path)
        if outer in theirs and (hit := known.find(theirs[outer] + inner, series=False)):
            partner_of[leaf.path] = _partner(leaf.path, hit)
    return partner_of


def _last_two_keys(path: str) -> tuple[str, str]:
    keys = path.split(".")
    return ".".join(keys[:-2]), ".".join(keys[-2:])


def _by_shape(leaves: Sequence[Leaf], known: TensorNames, taken: set[str]) -> dict[str, Partner]:
    """Pairs a layer with the only one of its shapes. Order is never used: JAX sorts keys."""
    if not leaves:
        return {}
    layers = collections.defaultdict(list)
    for leaf in leaves:
        layers[leaf.path.rpartition(".")[0]].append(leaf)
    pools = [_Pool(sources, known, taken) for sources in (known.singles, known.series)]
    partner_of = {}
    for layer, its_leaves in layers.items():
        candidates = pools[0].layers_like(its_leaves) or pools[1].layers_like(its_leaves)
        if len(candidates) != 1:
            raise ValueError(
                f"The leaf {its_leaves[0].path!r} of shape {its_leaves[0].shape} "
                f"{_why_unpaired(its_leaves[0], candidates, known)}. Say which it is with "
                f"Layout(names={{{layer or its_leaves[0].path!r}: ...}})."
            )
        partner_of.update(
            {leaf.path: Partner((s,)) for leaf, s in zip(its_leaves, candidates[0], strict=True)}
        )
    return partner_of


def _why_unpaired(leaf: Leaf, candidates: Sequence[Sequence[Source]], known: TensorNames) -> str:
    start = "has no namesake in the torch model, and"
    if candidates:
        return f"{start} {listing(sources[0].name for sources in candidates)} all have its shape"
    if hit := known.find(leaf.path, series=True):
        shapes = dict.fromkeys(known.weights[name].shape for name in hit.source.members.values())
        return (
            f"is no stack of torch's {len(hit.source.members)} tensors {hit.source.name!r}, of shape "
            f"{' and '.join(map(str, shapes))}. A range, as in 'layers.1:', takes some of them"
        )
    return f"{start} no layer has its shapes. The model has {listing(known.weights)}"


class _Pool:
    """The sources that `names` has not taken, by name and by size."""

    def __init__(self, sources: Sequence[Source], known: TensorNames, taken: set[str]) -> None:
        self._known = known
        self._sources = {source.name: source for source in sources if source.first not in taken}
        self._prefixes: dict[int, dict[str, None]] = collections.defaultdict(dict)
        for name, source in self._sources.items():
            self._prefixes[known.size(source)]["".join(name.rpartition(".")[:2])] = None

    def layers_like(self, leaves: Sequence[Leaf]) -> list[list[Source]]:
        """Each distinct torch layer that has a tensor of the right key and shape for every leaf."""
        candidates = {}
        for prefix in self._prefixes[math.prod(leaves[0].shape)]:
            if len(sources := [s for leaf in leaves if (s := self._fitting(leaf, prefix))]) == len(leaves):
                candidates[tuple(self._known.weights[s.first] for s in sources)] = sources
        return list(candidates.values())

    def _fitting(self, leaf: Leaf, prefix: str) -> Source | None:
        named = (self._sources.get(name) for name in spellings(prefix + leaf.key))
        return next((s for s in named if s and has_shape_of(leaf, s, self._known)), None)
