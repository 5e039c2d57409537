"""A step that updates each layer of a scan inside the backward pass, so that no gradient tree exists."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.backends.choice import run_norm
from functional_optim.backends.interface import Leaf, Norm, Place, Updated
from functional_optim.base.dtypes import working_dtype
from functional_optim.base.paths import flatten
from functional_optim.base.sharding import keep_shardings
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Grads, Pattern, PyTree, Slots
from functional_optim.engine.config import Config
from functional_optim.engine.intake import Intake
from functional_optim.engine.nnx_state import trained_part
from functional_optim.engine.resolution import frozen_leaves
from functional_optim.engine.rule import is_built_in
from functional_optim.engine.shards import axes_of_shards
from functional_optim.engine.state import State
from functional_optim.engine.step import Metrics, Reading, Step, Stepped, Work, check_before_jit
from functional_optim.gradients.autodiff.loss import Loss
from functional_optim.gradients.autodiff.savings.consumers import Consumer, Part
from functional_optim.gradients.autodiff.savings.streams import Stream
from functional_optim.gradients.autodiff.traced_pass import TracedPass
from functional_optim.gradients.leaves import Gradient, array_of, unzeroed, value_or_zeros
from functional_optim.jax_compat.mesh_axes import manual_axes, varying_axes


class Minimized(NamedTuple):
    """What `Optimizer.minimize` returns beside the parameters and the state.

    Attributes:
        loss: The loss before the step.
        aux: What else the loss returned under `has_aux`, and otherwise `None`.
        metrics: The step's `Metrics`. Inside `shard_map`, the `grad_norm` of shards needs `axis_name=`,
            and is otherwise `None`.
    """

    loss: jax.Array
    aux: PyTree
    metrics: Metrics


def minimize(
    config: Config,
    ordinary_step: Callable[[PyTree, Grads, State], Stepped],
    f: Callable[..., object],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    state: State,
    has_aux: bool,
    sparse: Pattern | None,
) -> tuple[PyTree, State, Minimized]:
    """Differentiates `f` with respect to its first argument, and steps."""
    model = args[0]
    flat = flatten(trained_part(model, state)[0])
    loss = Loss(f, 0, has_aux, sparse=sparse, skipped={flat.paths[i] for i in frozen_leaves(config, flat)})
    result, backward = loss.forward(args, kwargs)
    value, aux = result if has_aux else (result, None)
    params, rebuilt = trained_part(model, state)  # the loss may have written a module's other variables
    if backward.can_save_memory:
        # There are no gradients yet, and each will differ between devices wherever its parameter does.
        check_before_jit(config, params, params, state)
        step = Step(config, *jax.tree.map(jnp.asarray, (params, state)))
        params, state, _, metrics = _step_in_backward(step, backward.traced(), flat.by_path())
    else:
        grads = backward()
        check_before_jit(config, params, grads, state)
        params, state, _, metrics = ordinary_step(params, unzeroed(grads), state)
    assert metrics is not None
    if config.axis_name is None and manual_axes() and any(axes_of_shards(x, state) for x in flat.leaves):
        metrics = metrics._replace(grad_norm=None)  # type: ignore[arg-type]  # it may be one shard's
    return rebuilt(params), state, Minimized(value, aux, metrics)


def _step_in_backward(step: Step, traced: TracedPass, params: Mapping[str, jax.Array]) -> Stepped:
    """Updates the leaves that it can within their scans, and the others afterwards."""
    index_of = step.resolved.params.index_of
    streams, reasons = _chosen_streams(step, traced)
    # The flags are known before any gradient is, and they are all that is read of these.
    early = step.take_in(traced.placeholders(streams))

    def read_all(late: dict[int, Intake], readings: Mapping[str, Reading]) -> Reading:
        in_scans = [
            step.of_all_shards(of_path, varying_axes(traced.type_of(path)))
            for path, of_path in readings.items()
        ]
        return Reading.joined([step.read(late), *in_scans])

    if step.reads_first:
        # The clipping factor needs every gradient, so a first pass keeps only the layers' sums of squares.
        start = {path: _no_reading(traced.type_of(path).dtype) for path in streams}
        gradients, readings = traced.run(Consumer(start, functools.partial(_read_parts, params)), reasons)
        late = step.take_in(unzeroed(traced.tree(gradients)))
        reading = read_all(late, readings)
        updated: dict[str, Updated] = {}
        if early:
            updated, _, _ = _updated_in_scans(step, traced, step.work(early, reading), params, None)
    else:
        work = step.work(early, None)
        updated, gradients, readings = _updated_in_scans(step, traced, work, params, reasons)
        late = step.take_in(unzeroed(traced.tree(gradients)))
        reading = read_all(late, readings)
    results = {index_of[path]: result for path, result in updated.items()}
    results |= step.run(step.work(late, reading))
    return step.finish(dict(sorted((early | late).items())), results, reading, with_metrics=True)


def _chosen_streams(step: Step, traced: TracedPass) -> tuple[dict[str, Stream], dict[str, str]]:
    """The gradients that can be used a layer at a time, and for each other one the reason why not."""
    streams, reasons = {}, {}
    for path, stream in traced.streams.items():
        if isinstance(stream, str):
            reasons[path] = stream
        elif step.reads_first and not traced.can_run_twice:
            reasons[path] = "the backward pass has an effect, and cannot run twice to clip or check the step"
        elif reason := _why_updated_whole(step, step.resolved.params.index_of[path], stream):
            reasons[path] = reason
        else:
            streams[path] = stream
    return streams, reasons


def _why_updated_whole(step: Step, leaf: int, stream: Stream) -> str | None:
    owner, param, axis = step.resolved.owners[leaf], step.resolved.params.leaves[leaf], stream.axis
    assert owner is not None
    rule, form, slots = step.config.members[owner].rule, step.forms[leaf], step.slots[leaf].values()
    # A user's subclass of one of our rules may inherit `elementwise` and not be so.
    is_apart = axis in step.resolved.stacks[leaf].axes or (is_built_in(rule) and rule.elementwise)
    if not is_apart or not rule.takes_dense:
        return f"its rule, {type(rule).__name__}, needs the whole leaf, as stacked= does not name axis {axis}"
    if form.units:
        can_be_cut = form.units[axis] % stream.iterations == 0
    elif form.encoding.is_random:  # the random bits follow an element's place in the whole leaf
        can_be_cut = all(slot.shape == param.shape for slot in slots)
    else:
        can_be_cut = all(slot.ndim == param.ndim and slot.shape[axis] == param.shape[axis] for slot in slots)
    if not can_be_cut:
        return "its state cannot be cut into layers"
    if any(jax.typeof(array).sharding.spec[axis] for array in (param, *slots)):
        return "it or its state is sharded over its layers"
    return None


def _no_reading(dtype: Any) -> Reading:
    return Reading(jnp.zeros((), jnp.finfo(working_dtype(dtype)).dtype), jnp.ones((), bool))


def _read_parts(
    params: Mapping[str, jax.Array], held: dict[str, Reading], parts: dict[str, Part]
) -> dict[str, Reading]:
    readings = {}
    for path, part in parts.items():
        task = Norm([Place(0, Stack(), "never")], held[path].squares.dtype, squares=True, finite=True)
        value = value_or_zeros(part.value)
        # Over automatic axes, the compiler would otherwise give every device all of it.
        if not jax.typeof(value).sharding.mesh.explicit_axes:
            value = keep_shardings(value, part.window.of(params[path]))
        of_part = run_norm(task, [value], jnp.ones(1, bool), None, kernel=True)
        readings[path] = Reading.joined([held[path], Reading(*of_part)])
    return readings


class _Held(NamedTuple):
    """What a scan carries for a leaf. The reading is dead code unless the metrics are used."""

    param: jax.Array
    slots: Slots
    reading: Reading


def _updated_in_scans(
    step: Step,
    traced: TracedPass,
    work: Sequence[Work],
    params: Mapping[str, jax.Array],
    reasons: Mapping[str, str] | None,
) -> tuple[dict[str, Updated], dict[str, Gradient], dict[str, Reading]]:
    """Runs the backward pass, and does `work` one layer at a time.

    Returns:
        The updated leaves, the other leaves' gradients, and the readings of the former.
    """
    paths, before = step.resolved.params.paths, {}
    for job in work:
        for index, leaf in zip(job.indices, job.leaves, strict=True):
            before[paths[index]] = _Held(leaf.param, leaf.slots, _no_reading(leaf.grad.dtype))
    take = functools.partial(_update_parts, paths, work)
    gradients, after = traced.run(Consumer(before, take, {path: params[path] for path in before}), reasons)
    updated = {path: (held.param, held.slots) for path, held in after.items()}
    updated = keep_shardings(updated, {path: (held.param, held.slots) for path, held in before.items()})
    return updated, gradients, {path: held.reading for path, held in after.items()}


def _update_parts(
    paths: Sequence[str], work: Sequence[Work], held: dict[str, _Held], parts: dict[str, Part]
) -> dict[str, _Held]:
    """One iteration's updates."""
    narrowed = []
    for job in work:
        leaves = {}
        for index, leaf in zip(job.indices, job.leaves, strict=True):
            if paths[index] in parts:
                (param, slots, _), (gradient, window) = held[paths[index]], parts[paths[index]]
                leaves[index] = Leaf(param, array_of(gradient), slots, leaf.form, window=window)
        if leaves:
            narrowed.append(job.only(leaves))
    params = {path: carried.param for path, carried in held.items()}
    readings = _read_parts(params, {path: carried.reading for path, carried in held.items()}, parts)
    after = {}
    for index, (param, slots) in Step.run(narrowed).items():
        after[paths[index]] = _Held(param, slots, readings[paths[index]])
    return after
