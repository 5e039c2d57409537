"""Checking a scheduler's arguments, and the state that it is handed."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import widest_float
from functional_optim.base.types import Scalar
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.options import Domain, Options, Range
from functional_optim.engine.schedule import Scheduler, Which

PerGroup: TypeAlias = Scalar | Sequence[Scalar]
SchedulerState: TypeAlias = dict[str, jax.Array]

LONGEST = 2**31 - 1
POSITIVE = Range(lambda x: x > 0, "a positive number")
FRACTION = Range(lambda x: 0 <= x <= 1, "a number in [0, 1]")


def single(value: PerGroup) -> Scalar:
    """An argument of the copy that `Checked.for_group` returns, where it is no longer a list."""
    return cast(Scalar, value)


def scalar(domain: Range) -> Domain:
    """The domain of a number or a scalar array, which may be traced."""

    def check(name: str, value: Any) -> object:
        if not (isinstance(value, numbers.Real) or hasattr(value, "shape")):
            raise TypeError(f"{name} is {value!r}; expected a number or a scalar array.")
        return domain(name, value)

    return check


def steps(least: int, *, whole: bool = True) -> Domain:
    """The domain of a number of steps. It is fixed when the step is compiled, so it cannot be traced."""
    expected = f"a {'whole ' if whole else ''}number from {least} to {LONGEST}"

    def check(name: str, value: Any) -> object:
        if getattr(value, "shape", None) == () and not isinstance(value, jax.core.Tracer):
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise TypeError(f"{name} is {value!r}; expected {expected}, which cannot be traced.")
        if not least <= value <= LONGEST or (whole and value % 1):
            raise ValueError(f"{name} is {value}; expected {expected}.")
        return value if value % 1 else int(value)

    return check


def function(name: str, value: object) -> Callable[..., object]:
    """The domain of a function of the scheduler's index."""
    if not callable(value):
        raise TypeError(f"{name} is {value!r}; expected a function.")
    return value


def optional(domain: Domain) -> Domain:
    """`domain`, or `None`."""
    return lambda name, value: None if value is None else domain(name, value)


def several(domain: Domain) -> Domain:
    """The domain of any number of values, which are stored as a tuple."""

    def check(name: str, values: Any) -> object:
        if not isinstance(values, Iterable) or isinstance(values, str):
            raise TypeError(f"{name} is {values!r}; expected a list.")
        values = values.elements() if hasattr(values, "elements") else values  # torch keeps a Counter
        return tuple(domain(f"{name}[{i}]", value) for i, value in enumerate(values))

    return check


@dataclasses.dataclass(frozen=True)
class ForEachGroup:
    """The domain of one value for all groups, or a list with one for each."""

    domain: Domain

    def __call__(self, name: str, value: object) -> object:
        is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
        if is_list:
            return several(self.domain)(name, value)
        return self.domain(name, value)


class SeveralFunctions(NamedTuple):
    """The entries of a list of functions for several groups: `positions` points into `distinct`."""

    distinct: tuple[Callable[..., object], ...]
    positions: np.ndarray


def _entries(values: Sequence[Any], which: Which) -> object:
    """A list's entry for one group, or its entries for several, in an array like `which`."""
    indices = np.minimum(which, len(values) - 1)
    if not indices.ndim:
        return values[int(indices)]
    if callable(values[0]):
        distinct = {id(values[index]): values[index] for index in indices.flat}
        position = {key: i for i, key in enumerate(distinct)}
        positions = np.reshape([position[id(values[index])] for index in indices.flat], indices.shape)
        return SeveralFunctions(tuple(distinct.values()), positions)
    if any(isinstance(value, jax.Array) for value in values):
        return jnp.asarray(values, widest_float())[indices]
    return np.array(values, float)[indices]  # sums and ratios of these round as Python's do


class Checked(Scheduler):
    """A scheduler that is a frozen dataclass, whose fields `domains` checks."""

    domains: ClassVar[Mapping[str, Domain]] = {}

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if any(isinstance(x, Optimizer) or hasattr(x, "param_groups") for x in vars(self).values()):
            raise TypeError(f"{kind} takes no optimizer; pass it to one, as fo.adamw(scheduler={kind}(...)).")
        for name, domain in {"last_epoch": steps(-1), **self.domains}.items():
            if name in vars(self):  # written through vars(), since the dataclass is frozen
                vars(self)[name] = domain(f"{kind}'s {name}", vars(self)[name])

    def lists(self) -> dict[str, tuple[object, ...]]:
        """The arguments that were given for each group."""
        names = (name for name, domain in self.domains.items() if isinstance(domain, ForEachGroup))
        return {name: vars(self)[name] for name in names if isinstance(vars(self)[name], tuple)}

    def for_group(self, which: Which) -> Self:
        """A copy with the entry of the group `which`, or those of several groups, in place of each list.

        If every leaf is in a group, a list may lack the entry for the remaining leaves. The engine still asks
        for their options, and gets those of the list's last entry.
        """
        return self.evolve(**{name: _entries(each, which) for name, each in self.lists().items()})

    def check(self, groups: Sequence[Options]) -> None:
        kind = type(self).__name__
        if any("lr" not in options for options in groups):
            raise ValueError(f"{kind} schedules the option 'lr', which this optimizer lacks.")
        for name, each in self.lists().items():
            if not max(len(groups) - 1, 1) <= len(each) <= len(groups):
                raise ValueError(
                    f"{kind}'s {name} has {len(each)} values; expected one for each of the "
                    f"{len(groups) - 1} groups, and then one for the remaining leaves, if there are any."
                )

    def check_covers(self, index: int) -> None:
        """Raises unless each list has an entry at `index`."""
        for name, each in self.lists().items():
            if index >= len(each):
                raise ValueError(
                    f"{type(self).__name__}'s {name} has {len(each)} values, one for each group, and none "
                    f"for the leaves that are in no group; expected {len(each) + 1}."
                )

    def check_state(self, state: SchedulerState, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises unless `state` holds arrays of exactly these names and shapes."""
        given_shapes = {name: np.shape(value) for name, value in state.items()}
        if given_shapes != shapes:
            raise ValueError(
                f"state.scheduler holds {given_shapes}; this {type(self).__name__} expects {dict(shapes)}. "
                "The state was made for another scheduler, or for another number of groups."
            )
