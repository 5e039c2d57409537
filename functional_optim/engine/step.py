"""One optimizer step, from checked inputs to the new parameters and state."""

import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functional_optim.backends.choice import run_norm, run_updates
from functional_optim.backends.interface import Leaf, Norm, Place, Update, Updated, Vectors
from functional_optim.base.dtypes import is_inexact, no_update, widest_float, working_dtype
from functional_optim.base.sharding import keep_shardings
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Flag, Grads, PyTree, Slots
from functional_optim.engine.cohorts import Cohort, find_cohorts
from functional_optim.engine.config import Config
from functional_optim.engine.fusion import kernel_for
from functional_optim.engine.intake import Intake, packed_flags, placed, take_in
from functional_optim.engine.offloading import fetched
from functional_optim.engine.options import Options, evaluate
from functional_optim.engine.resolution import Resolved, first_entries, resolve
from functional_optim.engine.rule_call import apply_rule, split_arrays, stages_of
from functional_optim.engine.shards import check_shards, on_all_shards, shard_axes, summed_squares
from functional_optim.engine.slots import check_state, read_slots, write_slots
from functional_optim.engine.state import State, check_format, raised_format
from functional_optim.engine.storage import Form, path_numbers
from functional_optim.gradients.alignment import check_known_rows
from functional_optim.gradients.clipping import clip_factor, root
from functional_optim.gradients.leaves import with_sums_taken
from functional_optim.jax_compat.mesh_axes import varying_axes


class Metrics(NamedTuple):
    """What a loop logs about a step.

    Attributes:
        grad_norm: The 2-norm of the present gradients, after unscaling and before clipping.
        skipped: Whether the step was skipped for a non-finite gradient.
        lr: The rates that the step used: one for each of `groups=`, and last one for the remaining leaves,
            if there are any.

    Examples:
        >>> opt, params = fo.sgd(lr=0.5), jnp.ones(2)
        >>> _, _, metrics = opt.step_with_metrics(params, jnp.array([3.0, 4.0]), opt.init(params))
        >>> float(metrics.grad_norm), bool(metrics.skipped), float(metrics.lr[0])
        (5.0, False, 0.5)
    """

    grad_norm: jax.Array
    skipped: jax.Array
    lr: tuple[jax.Array, ...]


class Stepped(NamedTuple):
    """A step's results. `taken` is false if it was skipped."""

    params: PyTree
    state: State
    taken: jax.Array
    metrics: Metrics | None


class Reading(NamedTuple):
    """Of some present gradients, the sum of squares after unscaling, and whether all are finite."""

    squares: jax.Array
    finite: jax.Array

    @staticmethod
    def joined(readings: Sequence["Reading"]) -> "Reading":
        """The reading of all their gradients together."""
        dtype = max((reading.squares.dtype for reading in readings), key=lambda dtype: dtype.itemsize)
        squares = functools.reduce(operator.add, (reading.squares.astype(dtype) for reading in readings))
        return Reading(squares, functools.reduce(operator.and_, (reading.finite for reading in readings)))


class Work(NamedTuple):
    """What a back end needs to update some leaves of one cohort, and the `indices` of those leaves."""

    task: Update
    vectors: Vectors
    leaves: list[Leaf]
    indices: list[int]

    def only(self, leaves: dict[int, Leaf]) -> "Work":
        """The same work on other arrays, for the leaves at some of the indices."""
        places = dict(zip(self.indices, self.task.places, strict=True))
        task = dataclasses.replace(self.task, places=[places[index] for index in leaves])
        return Work(task, self.vectors, list(leaves.values()), list(leaves))


def saturating_add(count: jax.Array, condition: Flag) -> jax.Array:
    """Adds one where `condition` holds, and stops at the dtype's largest value."""
    return count + (condition & (count < jnp.iinfo(count.dtype).max)).astype(count.dtype)


def check_before_jit(
    config: Config, params: PyTree, grads: Grads, state: State, reads_all: bool = False
) -> None:
    """The checks that need concrete values or a history, which the arguments of a `jit` have lost."""
    check_format(state)
    check_known_rows(grads, params)
    check_shards(config, params, grads, state, reads_all)


def take_step(
    config: Config,
    params: PyTree,
    grads: Grads,
    state: State,
    *,
    unscale: jax.Array | None = None,
    skip_nonfinite: bool = False,
    were_finite: jax.Array | None = None,
    as_updates: bool = False,
    with_metrics: bool = False,
) -> Stepped:
    """Traces one step. Every leaf of the arguments must be a JAX array.

    Args:
        config: The optimizer.
        params: The parameters.
        grads: Their gradients.
        state: The optimizer's state.
        unscale: A factor for the gradients, applied before clipping.
        skip_nonfinite: Skips a non-finite step even if the optimizer does not ask for that.
        were_finite: The result of an earlier check of the gradients. The step is skipped if it is false.
        as_updates: Returns optax's updates in place of the new parameters.
        with_metrics: Also returns the metrics.
    """
    step = Step(config, params, state, unscale, skip_nonfinite, were_finite, as_updates)
    intakes = step.take_in(grads)
    reading = step.read(intakes, squares=with_metrics) if with_metrics or step.reads_first else None
    return step.finish(intakes, step.run(step.work(intakes, reading)), reading, with_metrics)


class Step:
    """The stages of `take_step`, with its arguments. `minimize` takes some for a few leaves at a time.

    Attributes:
        forms: How the state of each leaf that is not frozen is stored.
        slots: Each leaf's stored arrays.
    """

    def __init__(
        self,
        config: Config,
        params: PyTree,
        state: State,
        unscale: jax.Array | None = None,
        skip_nonfinite: bool = False,
        were_finite: jax.Array | None = None,
        as_updates: bool = False,
    ) -> None:
        self.config, self._given = config, (params, state)
        self._unscale, self._were_finite, self._as_updates = unscale, were_finite, as_updates
        self._axes = shard_axes(config)
        self._checks_finite = skip_nonfinite or config.skip_nonfinite
        (params, self._state), self._put_back = fetched((params, state))
        self.resolved = resolve(config, params)
        check_state(self.resolved, self._state)
        self._groups = config.unscheduled(self._state.count)
        self._cohorts = find_cohorts(self.resolved, self._groups, self._state.count, self._state.scheduler)
        self.forms, self.slots = read_slots(self.resolved, self._state, self._cohorts)
        self._max_norm = evaluate("max_grad_norm", config.max_grad_norm, self._state.count)
        self._next_scalars: dict[int, dict[str, ArrayLike]] = {}  # under the position of their cohort

    @property
    def reads_first(self) -> bool:
        """Whether an update depends on the reading of all gradients."""
        return self._max_norm is not None or self._checks_finite

    def take_in(self, grads: Grads) -> dict[int, Intake]:
        """The checked gradients, under their leaves' indices."""
        return take_in(self.resolved, self._cohorts, with_sums_taken(fetched(grads)[0]))

    def read(self, intakes: dict[int, Intake], squares: bool = True) -> Reading:
        """The one pass over some gradients that comes before a clipped or checked step."""
        squares = squares or self._max_norm is not None
        alike: dict[frozenset[Hashable], dict[int, Intake]] = {}
        for leaf, intake in intakes.items():
            # A shard's gradient may have the type of a replicated one, if it was made from constants.
            param = self.resolved.params.leaves[leaf]
            varying = varying_axes(jax.typeof(intake.value)) | varying_axes(jax.typeof(param))
            alike.setdefault(varying & {*self._axes}, {})[leaf] = intake
        readings = [Reading(jnp.zeros((), jnp.float32), jnp.ones((), bool))] if not intakes else []
        for varying, same_axes in alike.items():
            readings.append(self.of_all_shards(self._read_shard(same_axes, squares), varying, squares))
        return Reading.joined(readings)

    def of_all_shards(self, reading: Reading, varying: frozenset[Hashable], squares: bool = True) -> Reading:
        """From one device's reading of gradients that are `varying` along those axes, that of all devices."""
        if not self._axes:
            return reading
        total = summed_squares(reading.squares, varying, self._axes) if squares else reading.squares
        return Reading(total, on_all_shards(reading.finite, self._axes))

    def _read_shard(self, intakes: dict[int, Intake], squares: bool) -> Reading:
        resolved, present = self.resolved, packed_flags(self.resolved, intakes)
        grads = [intake.value for intake in intakes.values()]
        dtype = max((jnp.finfo(working_dtype(grad.dtype)).dtype for grad in grads), key=lambda d: d.itemsize)
        # Absent rows already hold zeros and need no flag, so they point at an extra entry, which is true.
        places = [
            Place(resolved.starts[leaf], resolved.stacks[leaf], "often")
            if intake.indices is None
            else Place(len(present), Stack(), "never")
            for leaf, intake in intakes.items()
        ]
        if any(intake.indices is not None for intake in intakes.values()):
            present = jnp.append(present, True)
        task = Norm(places, dtype, squares, self._checks_finite)
        return Reading(*run_norm(task, grads, present, self._unscale, kernel=self.config.fused is not False))

    def _finite(self, reading: Reading | None) -> jax.Array | None:
        """Whether the step is taken, or `None` if it cannot be skipped."""
        if reading is None or not self._checks_finite:
            return self._were_finite
        return reading.finite if self._were_finite is None else reading.finite & self._were_finite

    def _scale(self, reading: Reading | None) -> jax.Array | None:
        """The factor that unscales and clips the gradients."""
        if reading is None or self._max_norm is None:
            return self._unscale
        norm = root(reading.squares)
        factor = clip_factor(norm, jnp.asarray(self._max_norm, norm.dtype))
        return factor if self._unscale is None else factor * self._unscale.astype(factor.dtype)

    def work(self, intakes: dict[int, Intake], reading: Reading | None) -> list[Work]:
        """The updates of some leaves, by cohort. `reading` is that of all gradients, if the step needs it."""
        resolved, state = self.resolved, self._state
        finite, scale = self._finite(reading), self._scale(reading)
        go = packed_flags(resolved, intakes) & (True if finite is None else finite)
        work = []
        for position, cohort in enumerate(self._cohorts):
            if not (indices := [leaf for leaf in cohort.leaves if leaf in intakes]):
                continue
            values, self._next_scalars[position] = _coefficients(cohort, state)
            arrays, named = split_arrays(values)
            vectors = Vectors(arrays, cohort.of(go), scale, _seeds(resolved, cohort, state))
            if any(resolved.stacks[leaf].axes for leaf in cohort.leaves):
                # Without this, the compiler would shard the vectors like a stack, and the state's counts too.
                vectors = keep_shardings(vectors, jax.tree.map(lambda _: state.steps, vectors))
            places, leaves = _leaves(
                resolved, cohort, intakes, self.forms, self.slots, may_skip=finite is not None
            )
            # For `opt.update`, XLA fuses the rule into `apply_updates`. It could not fuse a kernel.
            kernel = None if self._as_updates else kernel_for(self.config, cohort.member)
            apply = functools.partial(apply_rule, cohort.rule, named)
            task = Update(apply, named, kernel, places, self._as_updates, stages_of(cohort.rule, named))
            work.append(Work(task, vectors, leaves, indices))
        return work

    @staticmethod
    def run(work: Sequence[Work]) -> dict[int, Updated]:
        """Each leaf's new parameter and slots, under its index."""
        updated = run_updates([(part.task, part.vectors, part.leaves) for part in work])
        before = []
        for part in work:
            before.append([(leaf.param, leaf.slots) for leaf in part.leaves])
        updated = keep_shardings(updated, before)
        results: dict[int, Updated] = {}
        for part, of_cohort in zip(work, updated, strict=True):
            results.update(zip(part.indices, of_cohort, strict=True))
        return results

    def finish(
        self,
        intakes: dict[int, Intake],
        results: dict[int, Updated],
        reading: Reading | None,
        with_metrics: bool,
    ) -> Stepped:
        """Writes the results of all `intakes` into new trees, and counts the step."""
        config, state, flat = self.config, self._state, self.resolved.params
        present, finite = packed_flags(self.resolved, intakes), self._finite(reading)
        taken = jnp.ones((), bool) if finite is None else finite
        params, slots = list(flat.leaves), list(self.slots)
        if self._as_updates:
            dtypes = [
                self.forms[i].update_dtype if i in self.forms else x.dtype for i, x in enumerate(params)
            ]
            params = list(map(no_update, params, dtypes))
        for leaf, result in results.items():
            params[leaf], slots[leaf] = result
        always_counted = np.zeros(self.resolved.starts[-1], bool)
        for cohort in self._cohorts:
            always_counted[cohort.entries] = cohort.rule.counts_absent_steps(cohort.options)
        count = saturating_add(state.count, taken if config.hold_schedule_on_skip else True)
        active = [self._cohorts[position] for position in self._next_scalars]
        scheduler = state.scheduler
        if config.scheduler:
            scheduler = config.scheduler.advance(self._groups, count, scheduler)
        new_state = state._replace(
            count=count,
            steps=_next_steps(state.steps, self._cohorts, (present | always_counted) & taken),
            slots=write_slots(state.slots, flat.paths, slots),
            scalars=_stored_scalars(
                state.scalars, active, list(self._next_scalars.values()), present & taken
            ),
            skipped=state.skipped if finite is None else saturating_add(state.skipped, ~finite),
            scheduler=scheduler,
            layout=raised_format(state.layout, self.forms.values()),
        )
        metrics = None
        if with_metrics:
            assert reading is not None
            metrics = Metrics(root(reading.squares), ~taken, _rates(self.resolved, self._groups, state))
        new_params, new_state = self._put_back((flat.rebuild(params), new_state), self._given)
        return Stepped(new_params, new_state, taken, metrics)


def _coefficients(cohort: Cohort, state: State) -> tuple[Options, dict[str, ArrayLike]]:
    """The cohort's options and coefficients, and the next values of its scalars."""
    scalars = {name: cohort.of(state.scalars[name]) for name in cohort.rule.init_scalars(cohort.options)}
    step = cohort.of(state.steps).astype(widest_float()) + 1
    coefficients = cohort.rule.coefficients(cohort.options, step, scalars)
    for name, value in coefficients.items():
        if isinstance(value, jax.Array) and value.shape[:1] not in ((), step.shape):
            raise ValueError(
                f"{type(cohort.rule).__name__}.coefficients returned the shape {value.shape} for {name!r}; "
                f"expected a scalar, or the shape of step, {step.shape}."
            )
    next_scalars = {name: coefficients[name] for name in scalars if name in coefficients}
    for name, value in next_scalars.items():
        if is_inexact(value) and not is_inexact(scalars[name]):
            raise TypeError(
                f"{type(cohort.rule).__name__}.coefficients returned floats for {name!r}; expected "
                f"{scalars[name].dtype}. For a scalar of floats, return a float from init_scalars, such as "
                "0.0."
            )
    return {**cohort.options, **coefficients}, next_scalars


def _seeds(resolved: Resolved, cohort: Cohort, state: State) -> jax.Array | None:
    """A seed for each of the cohort's entries, if its slots are rounded at random."""
    encoding = resolved.config.storage_of(cohort.member).encoding
    if not encoding.is_random:
        return None
    paths = [resolved.params.paths[leaf] for leaf in cohort.leaves]
    names = path_numbers(paths, [resolved.stacks[leaf].size for leaf in cohort.leaves])
    return encoding.next_seeds(names, cohort.of(state.steps))


def _next_steps(steps: jax.Array, cohorts: Sequence[Cohort], counted: jax.Array) -> jax.Array:
    """Counts a step where `counted` holds.

    A count is negative while the rule has postponed its leaf's start. The sign holds that flag because the
    structure of a saved state may not change.
    """
    counts = saturating_add(jnp.abs(steps), counted)
    stays = ~counted
    for cohort in cohorts:
        postponed = cohort.rule._postpones_start(cohort.options)
        if postponed is not None:
            stays = placed(stays, cohort.entries, cohort.of(stays) | postponed)
    return jnp.where((steps <= 0) & stays, -counts, counts)


def _leaves(
    resolved: Resolved,
    cohort: Cohort,
    intakes: dict[int, Intake],
    forms: dict[int, Form],
    slots: Sequence[Slots],
    *,
    may_skip: bool,
) -> tuple[list[Place], list[Leaf]]:
    places, leaves = [], []
    always: Literal["never", "rarely"] = "rarely" if may_skip else "never"
    for i, entry in zip(
        cohort.leaves, first_entries([resolved.stacks[i] for i in cohort.leaves]), strict=False
    ):
        if intake := intakes.get(i):
            if intake.indices is not None and not forms[i].encoding.takes_rows:
                raise ValueError(
                    f"The gradient at {resolved.params.paths[i]!r} is Rows of a vector, whose stored blocks "
                    "each span several rows; expected a table with two axes. Give that parameter "
                    "fo.Group(pattern, moment_dtype=None)."
                )
            places.append(Place(entry, resolved.stacks[i], always if intake.present is True else "often"))
            leaves.append(Leaf(resolved.params.leaves[i], intake.value, slots[i], forms[i], intake.indices))
    return places, leaves


def _stored_scalars(
    stored: dict[str, jax.Array],
    cohorts: Sequence[Cohort],
    values: Sequence[dict[str, ArrayLike]],
    go: jax.Array,
) -> dict[str, jax.Array]:
    def updated(name: str, vector: jax.Array) -> jax.Array:
        entries, parts = [], []
        for cohort, scalars in zip(cohorts, values, strict=True):
            if name in scalars:
                entries.append(cohort.entries)
                parts.append(jnp.broadcast_to(jnp.asarray(scalars[name], vector.dtype), cohort.entries.shape))
        if not parts:
            return vector
        return jnp.where(go, placed(vector, np.concatenate(entries), jnp.concatenate(parts)), vector)

    return {name: updated(name, vector) for name, vector in stored.items()}


def _rates(resolved: Resolved, groups: Sequence[Options], state: State) -> tuple[jax.Array, ...]:
    rest = len(groups) - 1
    indices = range(rest + (rest in resolved.owners))
    options = resolved.config.scheduled(groups, indices, state.count, state.scheduler)
    return tuple(jnp.asarray(options[index].get("lr", jnp.nan), widest_float()) for index in indices)
