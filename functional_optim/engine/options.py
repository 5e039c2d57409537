"""The values that an option may take, and their evaluation at a step."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functional_optim.base.dtypes import widest_float
from functional_optim.engine.user_functions import call

Hyperparameter: TypeAlias = float | jax.Array | Callable[[Any], Any]
"""A number, a scalar array (which may be traced), or a function of the count."""

Options: TypeAlias = Mapping[str, Any]

Domain: TypeAlias = Callable[[str, Any], Any]
"""Takes an option's name and value, and returns the value in its stored form or raises."""


def hyperparameter(name: str, value: Any) -> Hyperparameter:
    """The domain of any real scalar or schedule. Numbers become Python floats; JAX arrays stay arrays."""
    if callable(value):
        return value
    if hasattr(value, "shape") and math.prod(value.shape) != 1:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected a scalar.")
    if isinstance(value, jax.Array):
        value = value.real if jnp.iscomplexobj(value) else value  # optax casts to the parameters' dtype
        return value.reshape(()) if value.ndim else value
    number = value.item() if hasattr(value, "shape") else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number, a scalar array or a function of the count.")
    return float(number)


def known(value: Any) -> float | None:
    """The value of a hyperparameter, unless it is traced or scheduled, or varies along a stack."""
    return None if callable(value) or isinstance(value, jax.core.Tracer) or np.ndim(value) else float(value)


@dataclasses.dataclass(frozen=True)
class Range:
    """The domain of a hyperparameter whose value, where it is known, must pass `test`."""

    test: Callable[[float], bool]
    expected: str

    def __call__(self, name: str, value: Any) -> Hyperparameter:
        value = hyperparameter(name, value)
        number = known(value)
        if number is not None and not self.test(number):
            raise ValueError(f"{name} is {number}; expected {self.expected}.")
        return value


NUMBER = Range(lambda x: not math.isnan(x), "a number")
NON_NEGATIVE = Range(lambda x: x >= 0, "a number of at least 0")
BELOW_ONE = Range(lambda x: 0 <= x < 1, "a number in [0, 1)")


def boolean(name: str, value: Any) -> bool:
    """The domain of a switch, which shapes the program and so cannot be traced."""
    if not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise TypeError(f"{name} is {value!r}; expected True or False.")
    return bool(value)


@dataclasses.dataclass(frozen=True)
class _TupleOf:
    domains: tuple[Domain, ...]

    def __call__(self, name: str, value: Any, stacked: bool = False) -> tuple[Any, ...]:
        is_sequence = isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1
        if not is_sequence or len(value) != len(self.domains):
            raise ValueError(f"{name} is {value!r}; expected {len(self.domains)} values.")
        return tuple(
            checked_option(domain, f"{name}[{i}]", value[i], stacked=stacked)
            for i, domain in enumerate(self.domains)
        )


def tuple_of(*domains: Domain) -> Domain:
    """The domain of a tuple such as `betas`."""
    return _TupleOf(domains)


def checked_option(domain: Domain, name: str, value: Any, *, stacked: bool) -> Any:
    """`domain(name, value)`. Under `stacked`, an array in place of a number is checked element by element."""
    if isinstance(domain, _TupleOf):
        return domain(name, value, stacked)
    if stacked and isinstance(domain, Range) and isinstance(value, list | tuple):
        value = (jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)) else np).array(value)
    if not (stacked and isinstance(value, jax.Array | np.ndarray) and value.size != 1):
        return domain(name, value)
    if not isinstance(value, jax.core.Tracer):
        for index, number in np.ndenumerate(np.asarray(value)):
            domain(f"{name}{list(index)}", number)
    return value if isinstance(value, jax.Array) else value.astype(float)


def one_of(*choices: Any) -> Domain:
    """The domain of an option with a few fixed values."""

    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")
        return value

    return check


def anything(name: str, value: Any) -> Any:
    """The domain of an option for which a rule declares none."""
    if isinstance(value, tuple | list):
        return tuple(anything(f"{name}[{i}]", item) for i, item in enumerate(value))
    return value if value is None or isinstance(value, int | str) else hyperparameter(name, value)


def evaluate(name: str, value: Any, count: jax.Array, *, stacked: bool = False) -> Any:
    """An option's value at `count`. Python numbers stay as they are, and so keep double precision.

    Under `stacked`, a schedule may return an array that varies along a stack.
    """
    if isinstance(value, tuple):
        return tuple(evaluate(f"{name}[{i}]", item, count, stacked=stacked) for i, item in enumerate(value))
    if callable(value):
        return call(value, count, f"The schedule's {name}", scalar=not stacked).value
    return value.astype(widest_float()) if isinstance(value, jax.Array) else value


def fingerprint(value: Any) -> Any:
    """A stand-in for `value` that is equal and hashable by value; a traced array stands for itself."""
    if isinstance(value, Mapping):
        return tuple((key, fingerprint(value[key])) for key in sorted(value))
    if isinstance(value, tuple | list) and not isinstance(value, optax.GradientTransformation):
        return tuple(map(fingerprint, value))
    if isinstance(value, jax.core.Tracer):
        return ("traced", id(value))
    if isinstance(value, jax.Array | np.ndarray):
        return ("array", fingerprint(value.tolist()))
    if isinstance(value, ByValue):
        return (type(value), fingerprint(vars(value)))
    return value if isinstance(value, Hashable) else ("object", id(value))


class ByValue:
    """A base for objects that are equal and hashable by their type and attributes."""

    def __eq__(self, other: object) -> bool:
        return self is other or (type(self) is type(other) and fingerprint(self) == fingerprint(other))

    def __hash__(self) -> int:
        return hash(fingerprint(self))
