"""Looking up torch's tensors, and its numbered series of them, by the names that JAX models use."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from functional_optim.base.types import Shape
from functional_optim.interop.weights import Weight, class_names, without_wrappers

# Flax's names for a layer's arrays. Equinox uses torch's.
TORCH_NAMES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}

# The layers of Flax's and of Equinox's attention. The first three are the parts of one tensor in torch.
ATTENTION_LAYERS = (("query", "key", "value", "out"), ("query_proj", "key_proj", "value_proj", "output_proj"))

_MOST_STACKED_AXES = 3


class Source(NamedTuple):
    """One tensor, or a series whose names differ only in the numbers at the stars of `name`.

    Attributes:
        members: The name of each tensor, under its numbers.
    """

    name: str
    members: Mapping[Shape, str]

    @property
    def first(self) -> str:
        """The name of one of its tensors."""
        return next(iter(self.members.values()))

    def numbers(self) -> list[list[int]]:
        """The numbers that occur at each star, in rising order."""
        return [sorted(set(column)) for column in zip(*self.members, strict=True)]

    def limited(self, ranges: Sequence[slice]) -> "Source":
        """The tensors whose leading numbers lie in `ranges`."""
        allowed = [
            range(max(numbers) + 1)[limit] for numbers, limit in zip(self.numbers(), ranges, strict=False)
        ]
        members = {}
        for index, name in self.members.items():
            if all(number in numbers for number, numbers in zip(index, allowed, strict=False)):
                members[index] = name
        return self._replace(members=members)


class Found(NamedTuple):
    """The result of a look-up. `layers` names the JAX layers that share the source, if it is split."""

    source: Source
    layers: tuple[str, ...] = ()


def spellings(name: str) -> list[str]:
    """`name` as it is, and with torch's word for its last key."""
    layer, dot, key = name.rpartition(".")
    return [name, layer + dot + TORCH_NAMES.get(key, key)]


def _bare(name: str) -> str:
    """Removes Flax's collection from a name, and spells numbered layers in one way."""
    name = re.sub(r"_(\d+)\.", r".\1.", re.sub(r"^(params|batch_stats)\.", "", name))
    return re.sub(r"(^|\.)layers\.(?=\d+\.)", r"\1", name)


def _loose(name: str) -> str:
    """Also removes what wrappers, transformers' heads and LoRA's layers add."""
    name = re.sub(r"^((base_model|model|transformer)\.)+", "", without_wrappers(_bare(name)))
    name = re.sub(r"(^|\.)(base_layer|base_module|lora)\.", r"\1", name)
    return re.sub(r"lora_([AB])\.[^.]+\.weight$", lambda hit: f"lora_{hit[1].lower()}", name)


def _without_stars(name: str) -> str:
    return ".".join(key for key in name.split(".") if key != "*")


class TensorNames:
    """An index of a torch model's tensors.

    Attributes:
        weights: The tensors, under each of their names.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = {name: weight for weight in weights for name in weight.layers}
        levels = zip(*(name.split(".")[:-1] for name in self.weights), strict=False)
        shared = itertools.takewhile(lambda keys: len({*keys}) == 1, levels)
        prefix = "".join(f"{keys[0]}." for keys in shared)
        # Each pass simplifies names further: a function for both sides, and a prefix that torch's lose.
        self._passes: list[tuple[Callable[[str], str], str]] = [
            (str, ""),
            (_bare, ""),
            (_bare, prefix),
            (_loose, ""),
            (_loose, prefix),
        ]
        self._indices: dict[tuple[bool, int], dict[str, list[Source]]] = {}

    @functools.cached_property
    def singles(self) -> list[Source]:
        """A source for each name."""
        return [Source(name, {(): name}) for name in self.weights]

    @functools.cached_property
    def series(self) -> list[Source]:
        """A source for each way to leave numbers out of a name."""
        members: dict[str, dict[Shape, str]] = collections.defaultdict(dict)
        for name in self.weights:
            keys = name.split(".")
            places = [i for i, key in enumerate(keys) if key.isdecimal()]
            for count in range(1, _MOST_STACKED_AXES + 1):
                for chosen in itertools.combinations(places, count):
                    starred = ".".join("*" if i in chosen else key for i, key in enumerate(keys))
                    members[starred][tuple(int(keys[i]) for i in chosen)] = name
        return [Source(name, of_series) for name, of_series in members.items()]

    def size(self, source: Source) -> int:
        """The elements of all its tensors."""
        return sum(math.prod(self.weights[name].shape) for name in source.members.values())

    def find(self, name: str, *, series: bool) -> Found | None:
        """The one tensor, or the one series, that a JAX model would call `name`."""
        if source := self._namesake(name, series):
            return Found(source)
        *outer, key = spellings(name)[1].split(".")
        layer = outer.pop() if outer else ""
        for layers in ATTENTION_LAYERS:
            if layer not in layers:
                continue
            if layer == layers[-1]:
                forms = {f"out_proj.{key}": False, f"c_proj.{key}": False}
            else:
                forms = {f"in_proj_{key}": True, f"c_attn.{key}": True, f"{layer[0]}_proj_{key}": False}
            for theirs, is_split in forms.items():
                source = self._namesake(".".join([*outer, theirs]), series)
                is_flax = layers is ATTENTION_LAYERS[0]  # Equinox's `weight` would not be transposed
                if source and (not theirs.startswith("c_") or (is_flax and self._is_gpt2s(source))):
                    return Found(source, layers[:-1] if is_split else ())
        return None

    def _is_gpt2s(self, source: Source) -> bool:
        """Other models use GPT-2's names for a `Linear` whose parts are in another order."""
        return "Conv1D" in class_names(self.weights[source.first].layers[source.first])

    def _namesake(self, name: str, series: bool) -> Source | None:
        for level, (simplify, _) in enumerate(self._passes):
            simple = simplify(_without_stars(name) if series and level else name)
            for spelling in spellings(simple):
                if len(sources := self._index(series, level).get(spelling, [])) == 1:
                    return sources[0]
        return None

    def _index(self, series: bool, level: int) -> dict[str, list[Source]]:
        if (series, level) not in self._indices:
            simplify, prefix = self._passes[level]
            index = self._indices[series, level] = collections.defaultdict(list)
            for source in self.series if series else self.singles:
                name = source.name.removeprefix(prefix)
                index[simplify(_without_stars(name) if series and level else name)].append(source)
        return self._indices[series, level]
