"""Calling a user's function of the count, so that it gives the value that it gives in Python.

Python's integers do not wrap and its floats have 53 bits, and no dtype of JAX does both. So the function is
traced with the count in each of `_FORMS` in turn. The first form that traces, and that agrees with Python at
probes up to a billion and around its own thresholds, goes into the program. If there is none, the
program calls the function on the host.
"""

import bisect
import concurrent.futures
import contextlib
import functools
import gc
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functional_optim.base.dtypes import is_inexact, is_numeric, widest_float
from functional_optim.jax_compat.float64 import call_in_float64
from functional_optim.jax_compat.numpy_constants import closes_over_numpy, holds_numpy_scalar_array
from functional_optim.jax_compat.python_operators import (
    compared_numbers,
    comparisons,
    has_boolean_sum,
    has_remainder,
)
from functional_optim.jax_compat.python_rounding import draws_random_numbers, replay

Function: TypeAlias = Callable[[Any], Any]

# A float comes first because it behaves like Python's int in `2 ** -count` and `count ** 4`. An index needs
# an integer. The weakly typed and the narrow forms are for functions whose own dtypes clash with float64.
_FORMS = (np.float64, np.int64, float, int, np.float32, np.int32)
_PROBES = (0, 1, 2, 3, 7, 64, 101, 1031, 10_007, 65_537, 250_007, 500_009, 750_019, 999_983, 1_000_000)
_LATE_PROBES = (2_000_003, 5_000_011, 16_777_259, 50_000_017, 200_000_033, 1_000_000_007)

# How a function fails on an argument that it was not written for.
_UNFIT = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_MOST_THRESHOLDS = 32

_findings: weakref.WeakKeyDictionary[Function, dict[Any, bool]] = weakref.WeakKeyDictionary()


class Result(NamedTuple):
    """A function's value in the widest float, and `value - 1`, which is taken before the value is rounded."""

    value: jax.Array
    less_one: jax.Array


def call(function: Any, count: Any, name: str, *, scalar: bool = True) -> Result:
    """Returns `function(count)` for an integer `count`, which may be traced.

    `name` is for error messages. Unless `scalar` is false, the result must have one element.
    """
    failure = None
    for form in _FORMS:
        widens = np.dtype(form).itemsize > widest_float().itemsize
        if widens and _once(_uses_numpy_array, function, count):
            continue
        try:
            traced, outline = _trace(function, form, count)
        except _UNFIT as error:
            failure = failure or error
            continue
        _check_result(outline, name, scalar)
        # Under x64 a random draw has other bits, and a callback would see other dtypes.
        if widens and (traced.effects or draws_random_numbers(traced)):
            continue
        agrees = functools.partial(_agrees_with_python, traced)
        if traced.effects or _once(agrees, function, form, key=form):  # probing would repeat its effects
            return Result(*_in_program(traced, form, count, widens))
    try:
        value = _in_python(function, 1 if _is_traced(count) else int(count), name, scalar)
    except _UNFIT as error:
        if failure is not None and str(failure) != str(error):
            error.add_note(f"{name} was called with an int, since tracing it raised {failure!r}")
        raise
    pair = _on_host(function, count, value.shape) if _is_traced(count) else _pair(value, widest_float())
    return Result(*jnp.asarray(pair))


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


@contextlib.contextmanager
def _settings(form: type) -> Iterator[None]:
    """The JAX settings for tracing with a count of dtype `form`.

    Promotion is the standard one, since the count stands for a Python number, which mixes with any dtype.
    """
    wide = np.dtype(form).itemsize == 8 or jax.enable_x64.value
    with jax.enable_x64(wide), jax.numpy_dtype_promotion("standard"):
        yield


def _trace(function: Function, form: type, count: ArrayLike) -> tuple[Any, Any]:
    count = jnp.asarray(count, jnp.int32)
    with _settings(form):
        return jax.make_jaxpr(_in_form(function, form), return_shape=True)(count)


def _in_form(function: Function, form: type) -> Function:
    return lambda count: function(jax.lax.full_like(form(0), count))  # astype would drop a weak type


def _check_result(value: object, name: str, scalar: bool) -> None:
    if not is_numeric(value):
        raise TypeError(f"{name} returned {value!r}; expected a number.")
    if scalar and math.prod(shape := getattr(value, "shape", ())) != 1:
        raise ValueError(f"{name} has shape {tuple(shape)}; expected a scalar.")


def _in_program(traced: Any, form: type, count: ArrayLike, widens: bool) -> jax.Array:
    dtype = widest_float()
    fixed = [None if _is_traced(const) else const for const in traced.consts]
    tracers = list(filter(_is_traced, traced.consts))

    def pair(count: jax.Array, *tracers: jax.Array) -> jax.Array:
        supply = iter(tracers)
        with _settings(form):
            (value,) = replay(traced, [next(supply) if const is None else const for const in fixed], count)
            value = _squeezed(jnp.real(jnp.asarray(value)).astype(widest_float()))
            return jnp.stack([value, value - 1]).astype(dtype)

    count = jnp.asarray(count, jnp.int32)
    return call_in_float64(pair, count, *tracers) if widens else pair(count, *tracers)


def _once(find: Callable[[Function, Any], bool], function: Function, argument: Any, key: Any = None) -> bool:
    """`find(function, argument)`, which is remembered under `key` for as long as the function lives."""
    try:
        findings = _findings.setdefault(function, {})
    except TypeError:  # it cannot be hashed, or weakly referred to
        findings = {}
    if key not in findings:
        findings[key] = find(function, argument)
    return findings[key]


def _uses_numpy_array(function: Function, count: ArrayLike) -> bool:
    """Whether the function closes over a NumPy array, and so must be traced under the caller's x64 setting.

    The 32-bit forms are tried first, because tracing them leaves no float64 copy of the array in JAX's cache.
    """
    if holds_numpy_scalar_array(function):
        return True
    for form in reversed(_FORMS):
        try:
            uses_array = closes_over_numpy(lambda form=form: _trace(function, form, count)[0])  # type: ignore[misc]
        except _UNFIT:
            continue
        if uses_array and np.dtype(form).itemsize == 8:
            gc.collect()  # frees JAX's float64 copy of the array
        return uses_array
    return False


def _agrees_with_python(traced: Any, function: Function, form: type) -> bool:
    is_closed = not any(map(_is_traced, traced.consts))
    is_suspect = has_boolean_sum(traced) or has_remainder(traced) or np.issubdtype(form, np.integer)
    # Other arithmetic on floats is Python's, and ill-fitting stand-ins could make it seem not to be.
    if not (is_closed or is_suspect):
        return True
    thresholds = sorted({int(x) for x in compared_numbers(traced) if 0 <= x < 2**31 - 1})[:_MOST_THRESHOLDS]
    probes = sorted({*_PROBES, *_LATE_PROBES, *thresholds, *(threshold + 1 for threshold in thresholds)})
    function = function if is_closed else _with_stand_ins(function)
    # A new thread is outside the caller's `jit`, `shard_map` and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        agrees = thread.submit(_compare, function, form, probes, jax.enable_x64.value).result()
    if agrees is None:  # the values of a `shard_map` cannot be used outside it
        return not is_closed and not has_boolean_sum(traced)
    return agrees


def _with_stand_ins(function: Function) -> Function:
    """`function`, with made-up numbers in place of the traced values that it closes over."""
    numbers: dict[int, int] = {}

    def stand_in(value: Any) -> Any:
        if not _is_traced(value):
            return value
        number = numbers.setdefault(id(value), len(numbers) + 1)
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return jnp.zeros(value.shape, value.dtype)
        rising = number + np.arange(value.size).reshape(value.shape)
        # Floats are mostly rates and decays, and integers are mostly counts.
        return jnp.asarray(1 - 0.25 / rising if is_inexact(value) else 10 * rising, value.dtype)

    def closed(count: Any) -> Any:
        arguments = [count] if _is_traced(count) else []
        traced = jax.make_jaxpr(lambda count=count: function(count))(*arguments)
        return replay(traced, list(map(stand_in, traced.consts)), *arguments)[0]

    return closed


def _compare(function: Function, form: type, probes: list[int], x64: bool) -> bool | None:
    """Checks the traced function against Python, for an integer overflow or an operator that differs.

    Differences of the size of rounding are accepted. The result is `None` if the traced function fails.
    """
    with (
        jax.enable_x64(x64),
        _settings(form),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        traced = _in_form(function, form)
        try:
            probes = sorted({*probes, *_turning_points(traced, probes)})
            traced_values = np.real(np.asarray(jax.vmap(traced)(jnp.asarray(probes, jnp.int32))))
        except _UNFIT:
            return None
        # The late counts come second. An integer power such as `10 ** count` would take Python hours there,
        # and shows its overflow at the early ones. Their values would also hide small early differences.
        early = bisect.bisect_right(probes, _PROBES[-1])
        if not _matches(function, probes[:early], traced_values[:early], slack_from=traced_values[:0]):
            return False
        return _matches(function, probes[early:], traced_values[early:], slack_from=traced_values[:early])


def _turning_points(function: Function, probes: list[int]) -> list[int]:
    """The counts on both sides of each change in a condition, if the function adds conditions.

    Such a sum is wrong only where two of them hold, which may be between two probes. The constants do not
    say where, since `count * tokens > 1e13` compares the count with none of them. So this bisects.
    """
    traced = jax.make_jaxpr(function)(np.int32(0))
    if not has_boolean_sum(traced):
        return []

    @jax.jit
    @jax.vmap
    def conditions(count: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.zeros(0, bool), *map(jnp.ravel, comparisons(traced, count))])

    counts = np.array(probes, np.int32)
    at_probes = np.asarray(conditions(counts))
    interval, condition = np.nonzero(at_probes[:-1] != at_probes[1:])
    low, high, at_low = counts[interval], counts[interval + 1], at_probes[interval, condition]
    while (high - low > 1).any():
        middle = low + (high - low) // 2
        is_before = np.asarray(conditions(middle))[np.arange(len(middle)), condition] == at_low
        low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
    return [*low.tolist(), *high.tolist()]


def _matches(
    function: Function, counts: list[int], traced_values: np.ndarray, slack_from: np.ndarray
) -> bool:
    """Whether `traced_values` has Python's value at each of `counts` at which there is one."""
    expected = {}
    for probe, count in enumerate(counts):
        if count > _PROBES[-1] and _overflows(function, count):
            continue
        # The function may fail at a probe, as by indexing past a table's end or by dividing by zero.
        with contextlib.suppress(*_UNFIT):
            value = function(count)
            if np.iscomplexobj(value):
                continue
            value = _numbers(value)
            if np.isfinite(value).all():
                expected[probe] = value
    wanted = np.array(list(expected.values()))
    sizes = np.abs(np.concatenate([wanted.ravel(), slack_from.ravel()]))
    slack = 3e-7 * sizes.max(initial=0, where=np.isfinite(sizes))
    return np.allclose(
        traced_values[list(expected)].astype(float).ravel(), wanted.ravel(), rtol=1e-6, atol=slack
    )


def _overflows(function: Function, count: int) -> bool:
    """Whether a float overflows in the function, as in `1 / 10 ** count`, where an int would just grow."""
    try:
        function(float(count))
    except _UNFIT as error:
        return isinstance(error, OverflowError)
    return False


def _in_python(function: Function, count: int, name: str, scalar: bool) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        value = function(count)
    if _is_traced(value):
        raise TypeError(
            f"{name} uses a traced value, but JAX cannot trace it to the value that it has in Python; "
            "expected jnp.where and jnp.minimum in place of if, min and sums of conditions, and floats in "
            "place of integers that may overflow or have a negative power."
        )
    value = _numbers(value) if hasattr(value, "__float__") else value
    _check_result(value, name, scalar)
    return value


def _squeezed(value: Any) -> Any:
    return value.reshape(()) if value.size == 1 else value


def _numbers(value: Any) -> np.ndarray:
    return _squeezed(np.asarray(jax.device_get(value), float))


def _pair(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.array([value, value - 1], dtype)


def _on_host(function: Function, count: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    dtype = widest_float()

    def run(count: np.ndarray) -> np.ndarray:
        # The result goes back as uint32 bits, since this thread may not see the caller's float64 setting.
        return _pair(_numbers(function(int(count))), dtype).view(np.uint32).reshape(outline.shape)

    outline = jax.ShapeDtypeStruct((2, *shape, dtype.itemsize // 4), np.uint32)
    bits = jax.pure_callback(run, outline, count, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(bits, dtype).reshape(2, *shape)
