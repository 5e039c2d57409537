"""Per-example gradients, in the cheapest form that each parameter allows.

One example's gradient is traced, and the trace is replayed under `vmap`. On the way, a layer's gradient is
kept as its inputs and cotangents, for as long as it is only rearranged, scaled and added up. Any other
parameter gets its gradients in full, so every model works.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import describe
from functional_optim.base.paths import Flat
from functional_optim.base.types import PyTree
from functional_optim.gradients.leaves import in_torch_convention
from functional_optim.jax_compat.factoring.blocks import Block, of_array
from functional_optim.jax_compat.factoring.explicit_axes import BatchAxes, by_compiler, gathered_over
from functional_optim.jax_compat.factoring.replay import Value, replay
from functional_optim.jax_compat.factoring.terms import joined
from functional_optim.jax_compat.jaxprs import without_dead_code
from functional_optim.privacy.batches import Batch
from functional_optim.privacy.book_keeping import is_worth_keeping, multiplied_out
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
) -> tuple[jax.Array, PyTree, dict[str, tuple[Block, ...]]]:
    """Returns each example's loss and aux, and the `blocks` of each trained leaf's `Examples`."""
    leaves, batch_axes = params.by_path(), _batch_axes(batch)
    moving = [jnp.asarray(leaves[path]) for path in trained]

    def loss_of(moving: list[jax.Array], example: PyTree) -> tuple[jax.Array, PyTree]:
        tree = params.rebuild({**leaves, **dict(zip(trained, moving, strict=True))}.values())
        return _loss_and_aux(example_loss(tree, example), has_aux)

    def one(example: PyTree) -> tuple[PyTree, list[tuple[Block, ...]]]:
        trace = jax.make_jaxpr(jax.value_and_grad(loss_of, has_aux=True), return_shape=True)
        closed, outline = trace(moving, example)
        check_sees_one_example(closed.consts, batch, released=(params.leaves, state))
        inputs = [*map(Value, moving), *(Value(leaf, varies=True) for leaf in jax.tree.leaves(example))]

        def replayed() -> tuple[PyTree, list[tuple[Block, ...]]]:
            outputs = replay(closed, inputs, batch_axes)
            outputs = [output._replace(array=gathered_over(output.array, batch_axes)) for output in outputs]
            count = len(outputs) - len(moving)
            results = jax.tree.unflatten(
                jax.tree.structure(outline[0]), [output.array for output in outputs[:count]]
            )
            return results, list(map(_cheapest_form, outputs[count:]))

        return without_dead_code(replayed)

    (losses, aux), blocks = jax.vmap(one)(batch.data)
    return losses, aux, dict(zip(trained, blocks, strict=True))


def _batch_axes(batch: Batch) -> BatchAxes:
    """The explicit mesh axes that split the examples."""
    specs = [jax.typeof(leaf).sharding.spec for leaf in jax.tree.leaves(batch.data)]
    return frozenset(jax.tree.leaves([spec[:1] for spec in specs]))


def _cheapest_form(gradient: Value) -> tuple[Block, ...]:
    if gradient.factored is None:
        return of_array(jnp.asarray(in_torch_convention(gradient.array))).blocks
    blocks = []
    for block in gradient.factored.blocks:
        terms = joined(block.terms)
        if terms and not is_worth_keeping(terms, math.prod(block.shape)):
            whole = by_compiler(functools.partial(multiplied_out, shape=block.shape), terms)
            blocks.append(Block(block.start, block.shape, whole=whole))
        else:
            blocks.append(Block(block.start, block.shape, terms, block.whole))
    return tuple(blocks)
