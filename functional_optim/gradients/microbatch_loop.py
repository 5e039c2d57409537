"""The loop that sums gradients over micro-batches, and takes the sum over devices after it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import is_numeric, widened, working_dtype
from functional_optim.base.messages import describe
from functional_optim.base.paths import flatten
from functional_optim.base.sharding import keep_shardings
from functional_optim.base.types import Grads, PyTree
from functional_optim.gradients.addition import add, weighted
from functional_optim.gradients.autodiff.backward import Backward
from functional_optim.gradients.autodiff.in_place import added_in_place
from functional_optim.gradients.autodiff.loss import Loss
from functional_optim.gradients.autodiff.nnx_loops import Variables
from functional_optim.gradients.autodiff.savings.hoisting import with_copies_hoisted
from functional_optim.gradients.autodiff.traced_pass import TracedPass
from functional_optim.gradients.leaves import Gradient, Maybe, map_values, present_rows
from functional_optim.gradients.rows import UNUSED, Rows, add_at, flattened, kept, listed, replaced
from functional_optim.jax_compat import partial_sums
from functional_optim.jax_compat.jaxprs import Traced, plain_zeros
from functional_optim.jax_compat.mesh_axes import as_varying, sharded_as_rows, varying_axes
from functional_optim.jax_compat.split_batch import SplitBatch, with_splits


class _Sums(NamedTuple):
    """The carry of the loop. Each part is a dict by path.

    The values are plain arrays that start as zeros. XLA can then move a sum over devices out of the loop.

    Attributes:
        values: The dense gradients, and those tables that are smaller than all their lookups together.
        flags: The flags that are known only at run time.
        listed: For those tables, whether each row was looked up.
    """

    values: dict[str, jax.Array]
    flags: dict[str, jax.Array]
    listed: dict[str, jax.Array]


def summed_over(
    loss: Loss, arguments: Any, batches: PyTree, weights: jax.Array | None, count: int
) -> tuple[PyTree, Grads]:
    """Returns each micro-batch's result, and the sum of the gradients."""
    variables = Variables(arguments)

    def forward(values: Sequence[Any], batch: PyTree) -> tuple[PyTree, Backward, dict[int, Any]]:
        (params, args, kwargs), written = variables.entered(values)
        result, backward = loss.forward((params, batch, *args), kwargs)
        for path, leaf in flatten(result[1] if loss.has_aux else None).by_path().items():
            if not (is_numeric(leaf) or isinstance(leaf, jax.Array)):
                raise TypeError(
                    f"aux holds {describe(leaf)} at {path!r}; expected arrays, which can be stacked."
                )
        return result, backward, written()

    # The loss is traced once. That shows the gradients' kinds, which the carry must have from the start.
    traced = Traced(forward, [variables.values, jax.tree.map(lambda leaf: leaf[0], batches)])
    loop = functools.partial(_loop, traced.with_constants(()), count)
    operands = traced.jaxpr.consts, variables.values, batches, weights
    params = flatten(arguments[0]).by_path()
    results, changed, gradients = with_splits(loop, operands, params, batches, traced.jaxpr)
    variables.update(changed)
    gradients = _sharded_like(gradients, params)
    return results, traced.types[1].recording.tree(gradients)


def _loop(
    forward: Traced,
    count: int,
    splits: Mapping[str, SplitBatch],
    constants: Sequence[Any],
    variables: Sequence[Any],
    batches: PyTree,
    weights: jax.Array | None,
) -> tuple[PyTree, dict[int, Any], dict[str, Gradient]]:
    """Returns each micro-batch's result, the NNX `variables` that were written, and the gradients by path.

    It may be traced again while the program is lowered. So `forward` gets its `constants` only here.
    """
    _, outline, written = forward.types
    first, tables, pending = _outlined(outline, count, splits)
    forward = forward.with_constants(constants)
    run_forward: Callable[[Sequence[Any]], Any] = forward
    if outline.recording.savings.within(outline.recording.plan).consumers:
        fixed = {i: value for i, value in enumerate(variables) if i not in written}
        run_forward = with_copies_hoisted(forward, fixed)

    def iteration(carry: tuple[_Sums, dict[int, Any]], sliced: Any) -> Any:
        (sums, changed), (batch, weight) = carry, sliced
        values = [changed.get(i, value) for i, value in enumerate(variables)]
        result, backward, changed = run_forward([values, batch])
        sums, rows = _added(_summand(backward, splits), sums, weight)
        return (sums, changed), (result, rows)

    if weights is not None:  # a weight that differs between devices makes the sums differ too
        axes = varying_axes(jax.typeof(weights))
        first = first._replace(values=jax.tree.map(lambda value: as_varying(value, axes), first.values))
        if axes & set().union(*pending.values()):
            raise ValueError(
                f"weights differs along the mesh axes {sorted(axes)}, over which the gradients are summed; "
                "expected the same on every device. Sum the counts over those axes first."
            )
    start = first, {i: variables[i] for i in written}
    (sums, changed), (results, rows) = jax.lax.scan(iteration, start, (batches, weights))

    gradients: dict[str, Gradient] = {}
    for path in [*sums.values, *rows]:
        value: Any = _joined(rows[path], tables[path]) if path in rows else sums.values[path]
        if path in pending:
            value = partial_sums.total(value, pending[path])
        if path in sums.listed:
            value = _as_rows(value, sums.listed[path])
        if weights is None and isinstance(value, Rows):
            value = replaced(value, values=weighted(value.values, 1 / count))
        elif weights is None:
            value = weighted(value, 1 / count)
        gradients[path] = Maybe(value, sums.flags[path]) if path in sums.flags else value
    return results, changed, gradients


def _summand(backward: Backward, splits: Mapping[str, SplitBatch]) -> TracedPass:
    traced = backward.traced()
    traced.put_off_reductions(splits)
    return traced


def _outlined(
    outline: Backward, count: int, splits: Mapping[str, SplitBatch]
) -> tuple[_Sums, dict[str, Any], dict[str, tuple[Any, ...]]]:
    """The empty sums, the type of each table, and the axes of the sums over devices that are put off."""
    tables: dict[str, Any] = {}
    pending: dict[str, tuple[Any, ...]] = {}

    def empty(backward: Backward) -> _Sums:
        traced = _summand(backward, splits)
        pending.update(traced.pending)
        tables.update({path: traced.type_of(path) for path in traced.flags if traced.is_rows(path)})
        new = traced.run()[0] if tables else {}
        sums = _Sums({}, {path: flag for path, flag in traced.flags.items() if flag is not True}, {})
        for path in traced.flags:
            aval = traced.type_of(path)
            if path in tables:
                rows = present_rows(new[path])
                if count * len(rows.indices) <= aval.shape[0]:
                    continue
                sums.listed[path] = listed(rows)
            sums.values[path] = plain_zeros(aval.update(dtype=working_dtype(aval.dtype)))
        return sums

    return jax.tree.map(plain_zeros, Traced(empty, [outline]).types), tables, pending


def _sharded_like(gradients: dict[str, Gradient], params: Mapping[str, Any]) -> dict[str, Gradient]:
    """Over automatic mesh axes the compiler could replicate a sum. Other axes are part of its type."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return gradients
    return {
        path: map_values(functools.partial(keep_shardings, models=params[path]), gradient)
        for path, gradient in gradients.items()
    }


def _added(traced: TracedPass, sums: _Sums, weight: jax.Array | None) -> tuple[_Sums, dict[str, Rows]]:
    """Adds one micro-batch. Returns the new sums, and the rows that the loop must stack."""
    totals, remaining = added_in_place(traced, sums.values, weight)
    values: dict[str, Any] = {**sums.values, **totals}
    looked_up, stacked = dict(sums.listed), {}
    for path, new in remaining.items():
        if not traced.is_rows(path):
            values[path] = add(values[path], new, weight, path)
            continue
        rows = present_rows(new)
        rows = kept(replaced(rows, values=weighted(widened(rows.values), weight)))
        if path in values:
            values[path] = add_at(values[path], rows.indices, rows.values)
            looked_up[path] |= listed(rows)
        else:
            stacked[path] = rows
    flags = {path: flag | traced.flags[path] for path, flag in sums.flags.items()}
    return _Sums(values, flags, looked_up), stacked


def _joined(stacked: Rows, table: Any) -> Rows:
    rows = flattened(stacked)
    return Rows(*sharded_as_rows(rows.indices, rows.values, table), table.shape[0])


def _as_rows(dense: jax.Array, is_listed: jax.Array) -> Rows:
    every = jnp.where(is_listed, jnp.arange(len(dense), dtype=jnp.int32), UNUSED)
    return Rows(*sharded_as_rows(every, dense, jax.typeof(dense)), len(dense))
