"""Calling a user's function of the count, so that it gives the value that it gives in Python.

Python's integers do not wrap and its floats have 53 bits, and no dtype of JAX does both. So the function is
traced with the count in each of `_FORMS` in turn. The first form that traces, and that agrees with Python at
`_PROBES`, goes into the program. If there is none, the program calls the function on the host.
"""

import concurrent.futures
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_numeric, widest_float
from functional_optim.jax_compat.float64 import call_in_float64
from functional_optim.jax_compat.python_rounding import draws_random_numbers, replay

Function: TypeAlias = Callable[[Any], Any]

# A float comes first because it behaves like Python's int in `2 ** -count` and `count ** 4`. An index needs
# an integer. The weakly typed and the narrow forms are for functions whose own dtypes clash with float64.
_FORMS = (np.float64, np.int64, float, int, np.float32, np.int32)
_PROBES = (0, 1, 2, 3, 7, 64, 101, 1031, 10_007, 65_537, 250_007, 500_009, 750_019, 999_983, 1_000_000)

# How a function fails on an argument that it was not written for.
_UNFIT = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)

_verdicts: weakref.WeakKeyDictionary[Function, dict[type, bool]] = weakref.WeakKeyDictionary()


class Result(NamedTuple):
    """A function's value in the widest float, and `value - 1`, which is taken before the value is rounded."""

    value: jax.Array
    less_one: jax.Array


def call(function: Function, count: Any, name: str) -> Result:
    """Returns `function(count)` for an integer `count`, which may be traced. `name` is for error messages."""
    failure = None
    for form in _FORMS:
        try:
            traced, outline = _trace(function, form, count)
        except _UNFIT as error:
            failure = failure or error
            continue
        _check_scalar(outline, name)
        widens = np.dtype(form).itemsize > widest_float().itemsize
        if widens and (traced.effects or draws_random_numbers(traced)):
            continue
        # A function that closes over a traced value has no value in Python to compare with.
        if traced.effects or any(map(_is_traced, traced.consts)) or _agrees_with_python(function, form):
            return Result(*_in_program(traced, form, count, widens))
    try:
        value = _in_python(function, 1 if _is_traced(count) else int(count), name)
    except _UNFIT as error:
        if failure is not None and str(failure) != str(error):
            error.add_note(f"{name} was called with an int, since tracing it raised {failure!r}")
        raise
    return Result(
        *(_on_host(function, count) if _is_traced(count) else jnp.asarray(_pair(value, widest_float())))
    )


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


@contextlib.contextmanager
def _settings(form: type) -> Iterator[None]:
    """The count stands for a Python number, which mixes with any dtype."""
    wide = np.dtype(form).itemsize == 8 or jax.config.jax_enable_x64
    with jax.enable_x64(wide), jax.numpy_dtype_promotion("standard"):
        yield


def _trace(function: Function, form: type, count: Any) -> tuple[Any, Any]:
    count = jnp.asarray(count, jnp.int32)
    with _settings(form):
        return jax.make_jaxpr(_in_form(function, form), return_shape=True)(count)


def _in_form(function: Function, form: type) -> Function:
    return lambda count: function(jax.lax.full_like(form(0), count))  # astype would drop a weak type


def _check_scalar(value: Any, name: str) -> None:
    if not is_numeric(value):
        raise TypeError(f"{name} returned {value!r}; expected a number.")
    if math.prod(shape := getattr(value, "shape", ())) != 1:
        raise ValueError(f"{name} has shape {tuple(shape)}; expected a scalar.")


def _in_program(traced: Any, form: type, count: Any, widens: bool) -> jax.Array:
    dtype = widest_float()
    fixed = [None if _is_traced(const) else const for const in traced.consts]
    tracers = list(filter(_is_traced, traced.consts))

    def pair(count: jax.Array, *tracers: jax.Array) -> jax.Array:
        supply = iter(tracers)
        with _settings(form):
            (value,) = replay(traced, [next(supply) if const is None else const for const in fixed], count)
            value = jnp.real(jnp.asarray(value)).astype(widest_float()).reshape(())
            return jnp.stack([value, value - 1]).astype(dtype)

    count = jnp.asarray(count, jnp.int32)
    return call_in_float64(pair, count, *tracers) if widens else pair(count, *tracers)


def _agrees_with_python(function: Function, form: type) -> bool:
    try:
        verdicts = _verdicts.setdefault(function, {})
    except TypeError:  # it cannot be hashed, or weakly referred to
        verdicts = {}
    if form not in verdicts:
        # A new thread is outside the caller's `jit`, `shard_map` and mesh.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            verdicts[form] = thread.submit(_compare, function, form).result()
    return verdicts[form]


def _compare(function: Function, form: type) -> bool:
    """Looks for a wrapped integer or another meaning of an operator. It does not measure rounding."""
    with (
        _settings(form),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        expected = {}
        for count in _PROBES:
            with contextlib.suppress(*_UNFIT):  # a table may end, and a formula may have a pole
                if math.isfinite(value := _number(function(count))):
                    expected[count] = value
        try:
            found = jax.vmap(_in_form(function, form))(jnp.asarray(_PROBES, jnp.int32))
        except _UNFIT:
            return False
        found = dict(zip(_PROBES, np.ravel(np.real(found)).tolist(), strict=True))
    slack = 3e-7 * max(map(abs, expected.values()), default=0)
    return all(math.isclose(found[at], value, rel_tol=1e-5, abs_tol=slack) for at, value in expected.items())


def _in_python(function: Function, count: int, name: str) -> float:
    with jax.ensure_compile_time_eval():
        value = function(count)
        if _is_traced(value):
            raise TypeError(
                f"{name} uses a traced value, but JAX cannot trace it; expected jnp.where, jnp.minimum and "
                "so on in place of if, min and math."
            )
        if hasattr(value, "shape") or not hasattr(value, "__float__"):
            _check_scalar(np.asarray(value) if hasattr(value, "shape") else value, name)
        return _number(value)


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _pair(value: float, dtype: np.dtype) -> np.ndarray:
    return np.array([value, value - 1], dtype)


def _on_host(function: Function, count: jax.Array) -> jax.Array:
    dtype = widest_float()

    def run(count: Any) -> np.ndarray:
        # As bits, since this thread may not see the caller's float64 setting.
        return _pair(_number(function(int(count))), dtype).view(np.uint32).reshape(2, -1)

    outline = jax.ShapeDtypeStruct((2, dtype.itemsize // 4), np.uint32)
    bits = jax.pure_callback(run, outline, count, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(bits, dtype).reshape(2)
