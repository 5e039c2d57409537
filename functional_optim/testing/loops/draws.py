"""Recording the random numbers that torch draws, in the form in which `jax.random` would return them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_optim.interop.tensors import to_numpy, to_tensor
from functional_optim.interop.torch_types import Tensor
from functional_optim.testing.snapshot import widened
from functional_optim.testing.torch_operations import arguments_of, is_random, name_of


class Cut(NamedTuple):
    """A comparison such as `torch.rand(n) > 0.1`, which is torch's usual way to draw a mask."""

    threshold: float
    keeps_lower: bool


class _Shifted(NamedTuple):
    """The uniform draw with that index, plus `shift`."""

    tensor: Tensor
    index_of_draw: int
    shift: float


class Draw(NamedTuple):
    """One call's random numbers.

    Attributes:
        kind: The function of `jax.random` that draws the like, or torch's name for one that cannot be
            replayed.
        values: A normal, uniform or exponential draw is standardised, so the port must scale it itself.
        law: What a discrete draw was drawn with: probabilities or bounds, along a further last axis.
        cut: How torch has made a mask of a uniform draw, if it has compared that with a number.
    """

    kind: str
    values: np.ndarray
    law: np.ndarray | None = None
    cut: Cut | None = None


class TorchDraws:
    """A handler of torch's operations that records the random ones.

    Args:
        forced: Another run's draws. A twin takes its discrete outcomes from these, since its probabilities
            are a little off, and another outcome would be taken for rounding.
    """

    def __init__(self, forced: Sequence[Draw] = ()) -> None:
        self.draws: list[Draw] = []
        self._forced = forced
        self._shifted: _Shifted | None = None

    def __call__(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(operation).removesuffix("_")
        source = None
        if name in ("lt", "le", "gt", "ge", "add") and isinstance(args[1], float):
            source = self._uniform_draw_in(args[0])
        result = operation(*args, **kwargs)
        if source is not None and name == "add":  # stochastic depth is often `(keep + rand).floor()`
            self._shifted = _Shifted(result, source, args[1])
        elif source is not None:
            self._note_cut(source, Cut(args[1], keeps_lower=name in ("lt", "le")))
        elif name == "floor" and self._shifted is not None and args[0] is self._shifted.tensor:
            self._note_cut(self._shifted.index_of_draw, Cut(1 - self._shifted.shift, keeps_lower=False))
        if not is_random(operation) or (draw := _draw_of(operation, args, kwargs, result)) is None:
            return result
        place = len(self.draws)
        if place < len(self._forced) and name in ("multinomial", "bernoulli"):
            result.copy_(to_tensor(self._forced[place].values).reshape(result.shape))
        self.draws.append(draw)
        return result

    def _uniform_draw_in(self, tensor: Tensor) -> int | None:
        """The index of the draw whose numbers it holds, unless a mask has been made of them."""
        for index, draw in enumerate(self.draws):
            if draw.kind != "uniform" or draw.cut is not None or draw.values.size != tensor.numel():
                continue
            if np.array_equal(draw.values.ravel(), widened(to_numpy(tensor)).ravel()):
                return index
        return None

    def _note_cut(self, index: int, cut: Cut) -> None:
        self.draws[index] = self.draws[index]._replace(cut=cut)


def _draw_of(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Draw | None:
    name = name_of(operation).removesuffix("_").removesuffix("_like")
    given = arguments_of(operation, args, kwargs)
    if name == "native_dropout":
        _, mask = result
        return _bernoulli(to_numpy(mask), 1 - given["p"]) if given["train"] is not False else None
    values = to_numpy(result[0] if isinstance(result, tuple) else result)
    if name in ("randn", "normal"):
        return Draw("normal", _standardised(values, given.get("mean", 0), given.get("std", 1)))
    if name in ("rand", "uniform"):
        low = given.get("from", 0)
        return Draw("uniform", _standardised(values, low, given.get("to", 1) - low))
    if name == "exponential":
        return Draw("exponential", widened(values) * given["lambd"])
    if name == "bernoulli":
        return _bernoulli(values, given["p"] if "p" in given else given["self"])
    if name == "randperm":
        return Draw("permutation", values)
    if name in ("randint", "random"):
        low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
        if high is None:
            return None  # a seed, such as a DataLoader draws
        return Draw("randint", values, np.broadcast_to(np.array([low, high], np.float64), (*values.shape, 2)))
    if name == "multinomial" and (given["replacement"] or given["num_samples"] == 1):
        weights = to_numpy(given["self"])
        chances = (weights / weights.sum(-1, keepdims=True))[..., None, :]
        return Draw("categorical", values, np.broadcast_to(chances, (*values.shape, weights.shape[-1])))
    return Draw(f"torch's {name}", values)


def _standardised(values: np.ndarray, shift: Any, scale: Any) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num((widened(values) - to_numpy(shift)) / to_numpy(scale), posinf=0, neginf=0)


def is_certain(chances: np.ndarray) -> bool:
    """Whether a mask is not random at all. One side may skip such a draw, so neither side's counts."""
    return bool(np.isin(chances, (0, 1)).all())


def _bernoulli(values: np.ndarray, chance: Any) -> Draw | None:
    chances = np.broadcast_to(to_numpy(chance), values.shape)
    return None if is_certain(chances) else Draw("bernoulli", values != 0, chances[..., None])
