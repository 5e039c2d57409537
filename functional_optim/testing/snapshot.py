"""A run's parameters, gradients and optimizer state in one plain form, for either framework."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.paths import PyTree, flatten, flatten_params
from functional_optim.engine.state import State, check_layout
from functional_optim.engine.storage import MASTER
from functional_optim.gradients.alignment import align
from functional_optim.gradients.leaves import flag_of, value_of
from functional_optim.interop.param_groups import TorchGroup
from functional_optim.interop.tensors import to_numpy
from functional_optim.interop.torch_optimizers import NONZERO_START

Kind: TypeAlias = Literal["start", "loss", "presence", "gradient", "state", "update"]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Copies of what a run holds for one parameter.

    Attributes:
        param: Its value.
        grad: Its gradient, or `None` if that is absent.
        step: The steps that it has taken, or `None` if the optimizer keeps no count, as torch's SGD.
        slots: Its other state under torch's names, with scalars such as `"mu_product"`. It is empty while
            torch has made no state.
    """

    param: np.ndarray
    grad: np.ndarray | None = None
    step: int | None = None
    slots: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)


Snapshot: TypeAlias = dict[str, Leaf]


@dataclasses.dataclass(frozen=True)
class Difference:
    """One quantity in which a run differs from its reference.

    Attributes:
        kind: What differs.
        path: The parameter.
        name: `"grad"`, `"param"`, `"step"` or the name of a slot.
        found: The run's value; `None` if it has none.
        expected: The reference's value; `None` if it has none.
    """

    kind: Kind
    path: str
    name: str
    found: Any
    expected: Any

    def __str__(self) -> str:
        start = "The loss" if self.kind == "loss" else f"The {self.name} of {self.path!r}"
        if self.found is None or self.expected is None:
            found, expected = ("absent" if x is None else "present" for x in (self.found, self.expected))
            return f"{start} is {found}; expected it to be {expected}."
        if np.shape(self.found) != np.shape(self.expected):
            return f"{start} has shape {np.shape(self.found)}; expected {np.shape(self.expected)}."
        gap = gaps(self.found, self.expected)
        at = tuple(map(int, np.unravel_index(np.argmax(gap), gap.shape)))
        found, expected = (str(np.asarray(x)[at]) for x in (self.found, self.expected))
        return (
            f"{start} is {found}{f' at {list(at)}' if at else ''}; expected {expected} ({gap[at]:.2g} away)."
        )


def torch_snapshot(parameters: Mapping[str, Any], optimizer: Any = None) -> Snapshot:
    """Captures named torch parameters, their `.grad`, and their state in `optimizer`."""
    counts = optimizer is not None and TorchGroup(optimizer, optimizer.defaults, []).record.keeps_steps
    snapshot = {}
    for name, param in parameters.items():
        state = {} if optimizer is None else optimizer.state.get(param, {})
        snapshot[name] = Leaf(
            to_numpy(param),
            grad=None if param.grad is None else to_numpy(param.grad),
            step=int(state["step"]) if "step" in state else 0 if counts and not state else None,
            slots={key: to_numpy(x) for key, x in state.items() if key != "step" and x is not None},
        )
    return snapshot


def jax_snapshot(params: PyTree, grads: PyTree = None, state: State | None = None) -> Snapshot:
    """Captures parameters, gradients with all three kinds of leaf, and a state, under the leaves' paths."""
    flat = flatten_params(params)
    steps: list[int | None] = [None] * len(flat.paths)
    slots: dict[str, dict[str, Any]] = {}
    if state is not None:
        check_layout(state, flat)
        steps = np.asarray(state.steps).tolist()
        slots = {name: flatten(tree).by_path() for name, tree in state.slots.items() if name != MASTER}
        for name, vector in state.scalars.items():
            slots[name] = dict(zip(flat.paths, np.asarray(vector), strict=True))
    return {
        path: Leaf(
            np.array(param),
            grad=np.array(value_of(grad)) if flag_of(grad) else None,
            step=step,
            slots={name: np.array(values[path]) for name, values in slots.items() if path in values},
        )
        for path, param, grad, step in zip(flat.paths, flat.leaves, align(grads, flat), steps, strict=True)
    }


def widened(array: Any) -> np.ndarray:
    """`array` in double precision."""
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def gaps(found: Any, expected: Any) -> np.ndarray:
    """Each element's distance. Equal infinities and two NaNs are 0 apart; a lone NaN is infinitely far."""
    found, expected = widened(found), widened(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(found - expected)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))


def pairs(found: Snapshot, expected: Snapshot) -> Iterator[Difference]:
    """Yields every quantity that both runs should agree on, whether they do or not, causes before effects."""
    if found.keys() != expected.keys():
        raise ValueError(
            f"The runs have different parameters. Only found: {listing(sorted(found.keys() - expected))}. "
            f"Only expected: {listing(sorted(expected.keys() - found))}."
        )
    leaves = [(path, found[path], theirs) for path, theirs in expected.items()]
    for path, ours, theirs in leaves:
        if (ours.grad is None) != (theirs.grad is None):
            yield Difference("presence", path, "grad", ours.grad, theirs.grad)
    for path, ours, theirs in leaves:
        if ours.grad is not None and theirs.grad is not None:
            yield Difference("gradient", path, "grad", ours.grad, theirs.grad)
    for path, ours, theirs in leaves:
        if ours.step is not None and theirs.step is not None:
            yield Difference("state", path, "step", ours.step, theirs.step)
        for name, slot in theirs.slots.items():
            yield Difference("state", path, name, ours.slots.get(name), slot)
        for name in sorted(ours.slots.keys() - theirs.slots.keys() - NONZERO_START):
            yield Difference("state", path, name, ours.slots[name], np.zeros_like(ours.slots[name]))
    for path, ours, theirs in leaves:
        yield Difference("update", path, "param", ours.param, theirs.param)


def is_close(pair: Difference, rtol: float, atol: float) -> bool:
    """Whether each element is within `atol + rtol * abs(expected)`. Step counts must be equal."""
    if pair.found is None or pair.expected is None or np.shape(pair.found) != np.shape(pair.expected):
        return False
    if pair.name == "step":
        return bool(pair.found == pair.expected)
    size = np.nan_to_num(np.abs(widened(pair.expected)), posinf=0.0)
    return bool(np.all(gaps(pair.found, pair.expected) <= atol + rtol * size))


def first_difference(
    found: Snapshot, expected: Snapshot, *, rtol: float = 1e-12, atol: float = 1e-12
) -> Difference | None:
    """Returns the first difference in presence, gradient, state or parameter, in that order, or `None`.

    `expected` is torch's snapshot. A parameter for which it has no state yet equals one at step 0 whose
    moments are zeros.
    """
    return next((pair for pair in pairs(found, expected) if not is_close(pair, rtol, atol)), None)
