"""Putting both runs in one precision."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_inexact, working_dtype
from functional_optim.base.messages import describe
from functional_optim.base.types import PyTree
from functional_optim.engine.state import State
from functional_optim.engine.storage import MASTER_NAMES
from functional_optim.interop.layouts.tensor_mapping import TensorMap
from functional_optim.interop.tensors import is_tensor, to_numpy


def is_array(leaf: object) -> bool:
    """Whether `leaf` is a tensor or an array of any library."""
    return is_tensor(leaf) or isinstance(leaf, np.ndarray | np.generic | jax.Array)


def plain_batch(batch: PyTree, real: np.dtype) -> PyTree:
    """A batch with NumPy arrays for its tensors, and its floating-point values in the precision `real`."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):  # such as a tokenizer's, which JAX does not look into
            return plain_batch(dict(leaf), real)
        if not is_array(leaf):
            return leaf
        array = to_numpy(leaf)
        if not is_inexact(array):
            return array
        return array.astype(np.result_type(real, np.complex64) if array.dtype.kind == "c" else real)

    return jax.tree.map(convert, batch)


def precision_of(mapping: TensorMap, leaves: Mapping[str, jax.Array]) -> tuple[np.dtype, np.dtype | None]:
    """The precision in which to compare, and the half precision that torch's parameters have, if any do."""
    real, half = None, None
    for path, links in mapping.links.items():
        weight, leaf = links[0].weights[0], leaves[path]
        dtype = to_numpy(weight.tensor.new_zeros(())).dtype
        allowed = (
            {dtype, working_dtype(dtype)} if jnp.issubdtype(dtype, jnp.inexact) else {jnp.result_type(leaf)}
        )
        if jnp.result_type(leaf) not in allowed or np.shape(leaf) != mapping.shapes[path]:
            lacks_x64 = jax.dtypes.canonicalize_dtype(dtype) != dtype
            advice = " JAX has float64 only under jax_enable_x64." if lacks_x64 else ""
            raise TypeError(
                f"The parameter {path!r} is {describe(leaf)}; expected {dtype}{list(mapping.shapes[path])}, "
                f"like torch's.{advice}"
            )
        if not jnp.issubdtype(dtype, jnp.inexact):
            continue
        half = dtype if dtype.itemsize < 4 else half
        working = np.zeros((), working_dtype(dtype)).real.dtype
        if real is not None and working != real:
            raise TypeError(
                f"torch's {weight.name!r} is {dtype}; expected all parameters in float64, or none of them."
            )
        real = working
    assert real is not None
    return real, half


def in_full_precision(tree: PyTree) -> PyTree:
    """Parameters or a state, with float32 for half precision. Master copies then have no more use."""
    if isinstance(tree, State):
        return tree._replace(
            slots={name: slot for name, slot in tree.slots.items() if name not in MASTER_NAMES}
        )

    def widen(leaf: Any) -> Any:
        return leaf.astype(jnp.float32) if is_array(leaf) and is_inexact(leaf) and leaf.itemsize < 4 else leaf

    return jax.tree.map(widen, tree)


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Turns off TF32, to which each framework on a GPU rounds the inputs of some products."""
    import torch

    backends = torch.backends
    kinds = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    kinds += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with contextlib.ExitStack() as stack:
        for kind in kinds:
            if kind.fp32_precision in ("none", "ieee"):
                continue
            stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
            kind.fp32_precision = "ieee"
        stack.enter_context(jax.default_matmul_precision("highest"))
        yield
