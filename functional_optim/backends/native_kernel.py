"""Loading and calling the C++ kernels."""

import ctypes
import functools
import importlib.util
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The columns of the coefficient table, in the order of `Coefficients` in native/leaf.h.
_COLUMNS = ("scale", "l2", "shrink", "weight1", "beta2", "weight2", "step_size", "root_correction", "eps")
_SLOTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "master")
_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")

# XLA's compile time grows faster than a call's operands. And a call keeps all its gradients alive at once,
# so it ends after a few large leaves, whose gradients can then be freed while the backward pass goes on.
_LEAVES_PER_CALL = 32
_ELEMENTS_PER_CALL = 1 << 20


class KernelStatus(NamedTuple):
    """Whether the CPU kernel can be used; `detail` is its instruction set, or else the reason."""

    available: bool
    detail: str


@functools.cache
def kernel_status() -> KernelStatus:
    """Says whether the C++ Adam kernel was built and loads. Without it, steps on the CPU use XLA."""
    spec = importlib.util.find_spec("functional_optim.backends._native")
    if spec is None or spec.origin is None:
        return KernelStatus(
            False, "the kernel was not built; install the package with a C++17 compiler at hand"
        )
    try:
        jax.local_devices(backend="cpu")  # with the backend up, a refused registration raises here
        library = ctypes.CDLL(spec.origin)
        for name in ("functional_optim_adam", "functional_optim_norms"):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    except (OSError, RuntimeError) as error:
        logging.getLogger(__name__).info("The CPU kernel is not available: %s", error)
        return KernelStatus(False, f"the kernel could not be loaded: {error}")
    library.functional_optim_instruction_set.restype = ctypes.c_char_p
    return KernelStatus(True, library.functional_optim_instruction_set().decode())


def implements(rule: Any) -> bool:
    """Whether the kernel does this rule's arithmetic. A subclass, which may change it, is not trusted."""
    return vars(type(rule)).get("kernel") == "adam"


def supports(array: jax.Array) -> bool:
    """Whether the kernels can read this array's dtype."""
    return array.dtype.name in _DTYPES


def _calls(sizes: Sequence[int], kinds: Sequence[Any], order: Sequence[int]) -> Iterator[list[int]]:
    """Splits the leaves into calls, each of one kind, in the order in which their gradients are computed."""
    filling: dict[Any, list[int]] = {}
    for index in sorted(range(len(sizes)), key=order.__getitem__):
        kind = kinds[index]
        call = filling.setdefault(kind, [])
        call.append(index)
        if len(call) == _LEAVES_PER_CALL or sum(sizes[i] for i in call) >= _ELEMENTS_PER_CALL:
            yield filling.pop(kind)
    yield from filling.values()


def _readable(grad: jax.Array, param: jax.Array) -> jax.Array:
    """The gradient in the parameter's dtype, or in the float32 that a half-precision one is updated in."""
    return grad if grad.dtype == param.dtype else grad.astype(jnp.promote_types(param.dtype, jnp.float32))


def adam(
    values: Mapping[str, Any],
    go: jax.Array,
    scale: jax.Array | None,
    seeds: jax.Array | None,
    rows: Sequence[int],
    params: Sequence[jax.Array],
    grads: Sequence[jax.Array],
    slots: Sequence[dict[str, jax.Array]],
    order: Sequence[int],
) -> tuple[list[jax.Array], list[dict[str, jax.Array]]]:
    """Updates the leaves in place and in one pass.

    `rows` are the leaves' places in `go` and the other vectors, and `order` their gradients' in the program.
    """
    values = {
        **values,
        "scale": (-1.0 if values.get("maximize") else 1.0) * (1.0 if scale is None else scale),
    }
    table = jnp.stack([jnp.broadcast_to(jnp.asarray(values[name], float), go.shape) for name in _COLUMNS], 1)
    seeds = jnp.zeros(go.shape, jnp.uint32) if seeds is None else seeds
    kinds = [tuple(name for name in _SLOTS if name in leaf) for leaf in slots]
    new_params, new_slots = list(params), list(slots)
    calls = sorted(_calls([param.size for param in params], kinds, order), key=lambda call: order[call[-1]])
    for call, following in zip(calls, [*calls[1:], calls[-1]], strict=True):
        # The backward pass still reads a weight after it has computed that weight's gradient, and XLA copies
        # the weight unless the call provably comes later. So the call also takes a later gradient, unread.
        later = [grads[following[-1]]] if order[following[-1]] > order[call[-1]] else []
        names = kinds[call[0]]
        written = [array for i in call for array in (params[i], *(slots[i][name] for name in names))]
        read = [table, go, seeds, *(_readable(grads[i], params[i]) for i in call)]
        results = jax.ffi.ffi_call(
            "functional_optim_adam",
            [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in written],
            input_output_aliases={len(read) + i: i for i in range(len(written))},
        )(
            *read,
            *written,
            *later,
            rows=np.array([rows[i] for i in call], np.int32),
            amsgrad="max_exp_avg_sq" in names,
            master="master" in names,
        )
        supply = iter(results)
        for i in call:
            new_params[i] = next(supply)
            new_slots[i] = {name: next(supply) for name in names}
    return new_params, new_slots


def norms(
    grads: Sequence[jax.Array], present: jax.Array, factor: jax.Array | None, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """Returns the present gradients' sum of squares after `factor`, and whether they are finite."""
    factor = jnp.asarray(1.0 if factor is None else factor, dtype)
    results = []
    for first in range(0, len(grads), _LEAVES_PER_CALL):
        chunk = grads[first : first + _LEAVES_PER_CALL]
        outputs = [jax.ShapeDtypeStruct((len(chunk),), kind) for kind in (dtype, bool)]
        call = jax.ffi.ffi_call("functional_optim_norms", outputs)
        results.append(call(present, factor, *chunk, first=np.int64(first)))
    squares, finite = zip(*results, strict=True)
    return jnp.sum(jnp.concatenate(squares)), jnp.all(jnp.concatenate(finite))
