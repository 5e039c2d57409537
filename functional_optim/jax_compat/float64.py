"""Running a small function in float64 inside a program that has float64 off.

`jax.enable_x64` governs tracing only. JAX batches, differentiates and lowers an equation later, under the
caller's setting, and then truncates or mixes dtypes. So the function stays inside a primitive of its own,
whose rules turn float64 on again, and whose operands and result are 32 bits wide.

See https://github.com/jax-ml/jax/issues/5982.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def call_in_float64(function: Callable[..., jax.Array], *args: jax.Array) -> jax.Array:
    """Returns `function(*args)`, computed with float64 on.

    The function has no effects, closes over no tracer, and returns one array of the caller's float dtype.
    """
    if jax.enable_x64.value:
        return function(*args)

    @jax.custom_jvp
    def call(*args: jax.Array) -> jax.Array:
        return _primitive().bind(*args, function=function)

    def derivative(args: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        result = call(*args)
        change = jnp.zeros_like(result)
        for position, tangent in enumerate(tangents):
            if isinstance(tangent, jax.custom_derivatives.SymbolicZero) or tangent.dtype == jax.dtypes.float0:
                continue
            jacobian = (jax.jacfwd if tangent.size == 1 else jax.jacrev)(function, position)
            slope = call_in_float64(jacobian, *args).astype(result.dtype)
            change += jnp.tensordot(slope, tangent.astype(result.dtype), tangent.ndim, precision="highest")
        return result, change

    call.defjvp(derivative, symbolic_zeros=True)
    return call(*args)


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import stablehlo
    from jax.interpreters import batching, mlir

    primitive = Primitive("call_in_float64")

    def run(*args: Any, function: Any) -> Any:
        with jax.enable_x64(True):
            return function(*args)

    def result_type(*types: Any, function: Any) -> Any:
        with jax.enable_x64(True):
            return jax.make_jaxpr(function)(*types).out_avals[0]

    def lower(context: Any, *args: Any, function: Any) -> Any:
        # jax.export passes the platform and symbolic sizes to each function, as the default integer type.
        wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        context = context.replace(dim_var_values=[stablehlo.convert(wide, x) for x in context.dim_var_values])
        with jax.enable_x64(True):
            return mlir.lower_fun(function, multiple_results=False)(context, *args)

    def batch(args: Any, axes: Any, *, function: Any) -> tuple[Any, int]:
        return call_in_float64(jax.vmap(function, tuple(axes)), *args), 0

    primitive.def_impl(run)
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    return primitive
