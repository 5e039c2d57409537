"""Per-example gradients, in the cheapest form that each parameter allows.

One example's gradient is traced, and the trace is replayed under `vmap`. On the way, an outer product is kept
as its two factors for as long as its elements are only rearranged. Any other operation multiplies it out. So
every model works: a weight that is tied, penalised or applied to a sequence gets its gradients in full.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import describe
from functional_optim.base.paths import Flat
from functional_optim.base.types import PyTree
from functional_optim.gradients.leaves import in_torch_convention
from functional_optim.jax_compat.outer_products import Outer, multiplied_out, replay_factored
from functional_optim.privacy.batches import Batch
from functional_optim.privacy.closures import check_sees_one_example
from functional_optim.privacy.state import PrivateState


def _loss_and_aux(output: PyTree, has_aux: bool) -> tuple[jax.Array, PyTree]:
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError(f"example_loss returned {describe(output)}; with has_aux, expected (loss, aux).")
    loss, aux = output if has_aux else (output, None)
    if not is_numeric(loss) or jnp.shape(loss) != ():
        advice = " To return more, pass has_aux=True." if isinstance(loss, tuple) else ""
        raise ValueError(
            f"example_loss returned {describe(loss)} for one example; expected one scalar per example. "
            f"It gets each example alone, without the batch axis.{advice}"
        )
    if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise TypeError(f"example_loss returned {describe(loss)}; expected a real floating-point scalar.")
    return loss, aux


def per_example_gradients(
    example_loss: Callable[[PyTree, PyTree], object],
    params: Flat,
    trained: Sequence[str],
    batch: Batch,
    state: PrivateState,
    has_aux: bool,
) -> tuple[jax.Array, PyTree, dict[str, tuple[jax.Array, jax.Array | None]]]:
    """Returns each example's loss and aux, and the `left` and `right` of each trained leaf's `Examples`."""
    leaves = params.by_path()
    moving = [jnp.asarray(leaves[path]) for path in trained]

    def loss_of(moving: list[jax.Array], example: PyTree) -> tuple[jax.Array, PyTree]:
        tree = params.rebuild({**leaves, **dict(zip(trained, moving, strict=True))}.values())
        return _loss_and_aux(example_loss(tree, example), has_aux)

    def one(example: PyTree) -> tuple[PyTree, Sequence[tuple[jax.Array, jax.Array | None]]]:
        trace = jax.make_jaxpr(jax.value_and_grad(loss_of, has_aux=True), return_shape=True)
        closed, outline = trace(moving, example)
        check_sees_one_example(closed.consts, batch, released=(params.leaves, state))
        args = jax.tree.leaves((moving, example))
        outputs = replay_factored(closed, args, [index >= len(moving) for index in range(len(args))])
        results, grads = jax.tree.unflatten(jax.tree.structure(outline), outputs)
        factors = [(grad.left, grad.right) if isinstance(grad, Outer) else (grad, None) for grad in grads]
        return jax.tree.map(multiplied_out, results), jax.tree.map(in_torch_convention, factors)

    (losses, aux), factors = jax.vmap(one)(batch.data)
    return losses, aux, dict(zip(trained, factors, strict=True))
