"""An extra leaf of `Maybe` and `Rows`, on which arithmetic over the gradient tree fails.

Flags and row numbers must be leaves, so that `jit`, `scan` and `vmap` can carry them. But then `jax.tree.map`
and optax see them too: a norm would count a flag as a gradient, and the sum of rows 1 and 2 would be row 3.
Both look like any other result. So each of the two kinds has one more leaf, which holds no information.

- It is a NumPy array whose operators raise, as in `g * g` or `g.sum()`.
- It is a float8, which JAX never promotes. So `jnp.square(g).sum()` cannot be added to another leaf's sum.
- It is the largest float8. So after `jnp.add` or `psum` it has changed, and rebuilding the tree raises.

Stacking, indexing, selecting, casting, saving and moving to a device leave it as it is.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.messages import NOT_TREE_MAP
from functional_optim.jax_compat.jaxprs import is_float_array
from functional_optim.jax_compat.tree_arithmetic import is_mapped_to_zeros, is_result_of_arithmetic

_DTYPE = np.dtype(jnp.float8_e4m3fn)
_AS_SAVED = np.dtype("V1")  # what `np.save` and `np.load` make of it
_VALUE = np.array(jnp.finfo(_DTYPE).max, _DTYPE)
_REDUCTIONS = (np.sum, np.mean, np.max, np.dot, np.vdot, np.linalg.norm)


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(f"A tree that holds a Maybe or Rows was changed or summed leaf by leaf.{NOT_TREE_MAP}")


class _Tripwire(np.ndarray):
    __add__ = __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = __neg__ = __abs__ = _refuse
    __mul__ = __rmul__ = __imul__ = __truediv__ = __rtruediv__ = __itruediv__ = __pow__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = sum = mean = max = _refuse

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        """A norm in float32 must still fail, so a cast changes nothing."""
        return self

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's other functions get a plain array, so that `np.allclose` can compare two trees."""
        if function in _REDUCTIONS:
            _refuse()
        return function(*jax.tree.map(_plain, args), **jax.tree.map(_plain, kwargs))


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, _Tripwire) else value


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | bool)


def tripwire_of(node: object, guarded: Any) -> Any:
    """The extra leaf of `node`, whose flags or indices are `guarded`. It has their shape, for `vmap`."""
    if "_tripwire" in vars(node):
        return vars(node)["_tripwire"]
    if not _is_array(guarded):  # as in `Maybe(P("data"), P())`, a tree of specs or of axes
        return guarded
    if isinstance(guarded, jax.ShapeDtypeStruct):
        return guarded.update(dtype=_DTYPE, weak_type=False)
    if isinstance(guarded, jax.Array) and not _numpy_can_match(guarded):
        return jnp.full_like(guarded, _VALUE, _DTYPE)
    return np.broadcast_to(_VALUE, np.shape(guarded)).view(_Tripwire)


def _numpy_can_match(array: jax.Array) -> bool:
    """A NumPy array has no symbolic sizes, and is not split over explicit mesh axes."""
    is_symbolic = any(map(jax.export.is_symbolic_dim, array.shape))
    return not is_symbolic and not any(jax.typeof(array).sharding.spec)


def take_tripwire(node: object, guarded: Any, tripwire: Any) -> None:
    """Checks the extra leaf that `node` is rebuilt from, and drops it, so that the next one is fresh."""
    if isinstance(tripwire, np.ndarray) and tripwire.dtype == _AS_SAVED:
        tripwire = tripwire.view(_DTYPE)
    has_values = isinstance(tripwire, jax.Array | np.ndarray)
    if has_values and tripwire.dtype == _DTYPE and is_result_of_arithmetic(tripwire, untouched=(0, _VALUE)):
        _refuse()
    is_ours = has_values and is_float_array(tripwire)  # also after a cast, since a wider float would not trip
    # JAX also fills trees with specs, axes and other placeholders, and expects to get them back.
    if not (is_ours and _is_array(guarded)):
        vars(node)["_tripwire"] = tripwire


def was_zeroed(tripwire: Any, values: Any) -> bool:
    """Whether a function has replaced all leaves by zeros. Raises if it has done so by their size."""
    is_ours = isinstance(tripwire, jax.Array | np.ndarray) and tripwire.dtype == _DTYPE and tripwire.size > 0
    if not is_ours or not is_mapped_to_zeros(tripwire):
        return False
    if not isinstance(values, jax.core.Tracer) and not is_mapped_to_zeros(values):
        _refuse()
    return True
