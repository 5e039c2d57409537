"""A run's parameters, gradients and optimizer state in one plain form, for either framework."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functional_optim.base.messages import listing
from functional_optim.base.paths import flatten
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Grads, PyTree, Shape
from functional_optim.engine.resolution import by_leaf
from functional_optim.engine.state import State, check_layout
from functional_optim.engine.storage import recognised
from functional_optim.gradients.alignment import align
from functional_optim.gradients.leaves import (
    Gradient,
    flag_of,
    is_sparse,
    present_rows,
    value_of,
    value_or_zeros,
)
from functional_optim.gradients.rows import add_at, listed
from functional_optim.gradients.slices import varying_axes
from functional_optim.interop.layouts.tensor_mapping import slice_label, slice_of
from functional_optim.interop.state.param_groups import groups_of
from functional_optim.interop.tensors import to_numpy
from functional_optim.interop.torch_optimizers import NONZERO_START
from functional_optim.interop.torch_types import LiveOptimizer, Tensor

Kind: TypeAlias = Literal["start", "loss", "value", "buffer", "presence", "gradient", "state", "update"]
Key: TypeAlias = tuple[Kind, str, str]
"""The kind, the path and the name of a quantity."""


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Copies of what a run holds for one parameter, which may be one slice of a stacked leaf.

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


class Arrays(NamedTuple):
    """A run's value of a quantity, and the reference's."""

    found: np.ndarray
    expected: np.ndarray


@dataclasses.dataclass(frozen=True)
class Difference:
    """One quantity in which a run differs from its reference.

    Attributes:
        kind: What differs.
        path: The parameter.
        name: `"grad"`, `"param"`, `"buffer"`, `"step"` or the name of a slot.
        found: The run's value; `None` if it has none.
        expected: The reference's value; `None` if it has none.
    """

    kind: Kind
    path: str
    name: str
    found: np.ndarray | float | None
    expected: np.ndarray | float | None

    @property
    def arrays(self) -> Arrays:
        """`found` and `expected` as arrays, for a quantity that both runs have."""
        return Arrays(np.asarray(self.found), np.asarray(self.expected))

    @property
    def key(self) -> Key:
        """Which quantity it is."""
        return self.kind, self.path, self.name

    @property
    def is_comparable(self) -> bool:
        """Whether both runs have it, in one shape."""
        return (
            self.found is not None
            and self.expected is not None
            and np.shape(self.found) == np.shape(self.expected)
        )

    def __str__(self) -> str:
        start = "The loss" if self.name == "loss" else f"The {self.name} of {self.path!r}"
        if self.found is None or self.expected is None:
            ours, theirs = ("absent" if x is None else "present" for x in (self.found, self.expected))
            return f"{start} is {ours}; expected it to be {theirs}."
        if np.shape(self.found) != np.shape(self.expected):
            return f"{start} has shape {np.shape(self.found)}; expected {np.shape(self.expected)}."
        gap = gaps(self.found, self.expected)
        at = tuple(map(int, np.unravel_index(np.argmax(gap), gap.shape)))
        ours, theirs = (str(x[at]) for x in self.arrays)
        where = f" at {list(at)}" if at else ""
        return f"{start} is {ours}{where}; expected {theirs} ({gap[at]:.2g} away)."


def torch_snapshot(
    parameters: Mapping[str, Tensor], optimizer: LiveOptimizer | Sequence[LiveOptimizer] | None = None
) -> Snapshot:
    """Captures named torch parameters, their `.grad`, and their state in an optimizer or a list of them.

    Args:
        parameters: The tensors, under the paths of the JAX leaves that they are compared with.
        optimizer: Their optimizer, or a list of optimizers, if the state is to be compared too.

    Examples:
        >>> import torch
        >>> from functional_optim import testing
        >>> model = torch.nn.Linear(2, 1)
        >>> sorted(testing.torch_snapshot(dict(model.named_parameters())))
        ['bias', 'weight']
    """
    groups = [] if optimizer is None else groups_of(optimizer)
    owners = {id(param): group for group in groups for param in group.options["params"]}
    snapshot = {}
    for name, param in parameters.items():
        group = owners.get(id(param))
        state = {} if group is None else group.state.get(param, {})
        counts = any(each.record.keeps_steps for each in (groups[:1] if group is None else [group]))
        step = None
        if "step" in state:
            step = int(state["step"])
        elif counts and not state:  # torch makes the state at the first step
            step = 0
        snapshot[name] = Leaf(
            to_numpy(param),
            grad=None if param.grad is None else to_numpy(param.grad),
            step=step,
            slots={key: to_numpy(x) for key, x in state.items() if key != "step" and x is not None},
        )
    return snapshot


def jax_snapshot(params: PyTree, grads: Grads = None, state: State | None = None) -> Snapshot:
    """Captures parameters, gradients with any kind of leaf, and a state, under the leaves' paths.

    A leaf that is stacked in `state` gives a parameter for each slice, under names such as `"experts[2]"`.
    Without a state, a flag for each slice does the same. `Rows` become the dense gradient.

    Args:
        params: The parameters.
        grads: Their gradients. By default, all are absent.
        state: The optimizer's state, if it is to be compared too.

    Examples:
        >>> from functional_optim import testing
        >>> params = {"w": jnp.ones(2)}
        >>> list(testing.jax_snapshot(params, {"w": None}, fo.adamw().init(params)))
        ['w']
    """
    return sliced_snapshot(params, grads, state, None)


def sliced_snapshot(
    params: PyTree, grads: Grads, state: State | None, cuts: Mapping[str, Shape] | None
) -> Snapshot:
    """`jax_snapshot`, with each leaf cut along its axes in `cuts`, whatever the state stacks.

    A cut may span several of the state's slices. It then has a gradient if any of them has one, and its step
    count is the least of theirs.
    """
    flat = flatten(params)
    stacks = [Stack()] * len(flat.paths) if state is None else check_layout(state, flat)
    vectors = {} if state is None else {"step": np.maximum(np.asarray(state.steps), 0), **state.scalars}
    numbers = {name: by_leaf(np.array(vector), stacks) for name, vector in vectors.items()}
    stored = {} if state is None else {name: flatten(tree).by_path() for name, tree in state.slots.items()}
    snapshot = {}
    for i, (path, grad) in enumerate(zip(flat.paths, align(grads, flat), strict=True)):
        param, stack = np.array(flat.leaves[i]), stacks[i]
        dense, present = _dense(grad, param, 0 in stack.axes)
        if cuts is not None:
            axes = cuts[path]
        elif state is None:
            axes = varying_axes(present)
        else:
            axes = stack.axes
        encoded = {name: leaves[path] for name, leaves in stored.items() if path in leaves}
        decoded = recognised(path, flat.leaves[i], stack, encoded).encoding.decode(encoded) if encoded else {}
        slots = {name: np.array(slot) for name, slot in decoded.items()}
        spread = [size if axis in stack.axes else 1 for axis, size in enumerate(param.shape)]
        for index in np.ndindex(*(param.shape[axis] for axis in axes)):
            least = {
                name: slice_of(np.reshape(x[i], spread), axes, index).min() for name, x in numbers.items()
            }
            step = least.pop("step", None)
            if (label := slice_label(path, index)) in snapshot:
                raise ValueError(
                    f"{label!r} is both a leaf's path and the name of a slice of a stack; expected a name "
                    "for each. Rename that leaf."
                )
            snapshot[label] = Leaf(
                slice_of(param, axes, index),
                grad=slice_of(dense, axes, index) if slice_of(present, axes, index).any() else None,
                step=None if step is None else int(step),
                slots={name: _slot_slice(x, param.ndim, axes, index) for name, x in slots.items()} | least,
            )
    return snapshot


def _slot_slice(slot: np.ndarray, rank: int, axes: Shape, index: Shape) -> np.ndarray:
    return slice_of(slot, Stack(axes, index).within(slot.ndim, rank).axes, index)


def _dense(grad: Gradient, param: np.ndarray, rows_are_slices: bool) -> tuple[np.ndarray, np.ndarray]:
    """A gradient with zeros where it is absent, and its flag, both of the parameter's rank."""
    flag, dense = flag_of(grad), param
    if is_sparse(grad):
        rows = present_rows(grad)
        dense = np.array(add_at(jnp.zeros(param.shape, rows.values.dtype), rows.indices, rows.values))
        flag = listed(rows) if rows_are_slices else flag
    elif grad is not None:
        dense = np.array(value_or_zeros(grad) if np.ndim(flag) else value_of(grad))
    return dense, np.reshape(flag, np.shape(flag) + (1,) * (param.ndim - np.ndim(flag)))


def widened(array: ArrayLike) -> np.ndarray:
    """`array` in double precision."""
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def gaps(array: ArrayLike, other: ArrayLike) -> np.ndarray:
    """Each element's distance. Equal infinities and two NaNs are 0 apart; a lone NaN is infinitely far."""
    array, other = widened(array), widened(other)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(array - other)
    same = (array == other) | (np.isnan(array) & np.isnan(other))
    return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))


def pairs(run: Snapshot, expected: Snapshot) -> Iterator[Difference]:
    """Yields every quantity that both runs should agree on, whether they do or not, causes before effects."""
    if run.keys() != expected.keys():
        raise ValueError(
            f"The runs have different parameters. Only found: {listing(sorted(run.keys() - expected))}. "
            f"Only expected: {listing(sorted(expected.keys() - run))}."
        )
    leaves = [(path, run[path], theirs) for path, theirs in expected.items()]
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
    if not pair.is_comparable:
        return False
    if pair.name == "step":
        return bool(pair.found == pair.expected)
    size = np.nan_to_num(np.abs(widened(pair.arrays.expected)), posinf=0.0)
    return bool(np.all(gaps(*pair.arrays) <= atol + rtol * size))


def first_difference(
    found: Snapshot, expected: Snapshot, *, rtol: float = 1e-12, atol: float = 1e-12
) -> Difference | None:
    """Returns the first difference in presence, gradient, state or parameter, in that order, or `None`.

    A parameter for which torch has no state yet equals one at step 0 whose moments are zeros.

    Args:
        found: The port's snapshot.
        expected: torch's snapshot.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Examples:
        >>> from functional_optim import testing
        >>> found, expected = testing.jax_snapshot({"w": 1.5}), testing.jax_snapshot({"w": 1.0})
        >>> testing.first_difference(found, expected).path
        'w'
    """
    return next((pair for pair in pairs(found, expected) if not is_close(pair, rtol, atol)), None)
