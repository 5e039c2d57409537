"""One optimizer step, from checked inputs to the new parameters and state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.backends import native_kernel as cpu
from functional_optim.base.dtypes import widest_float
from functional_optim.base.paths import PyTree, flatten_params
from functional_optim.base.sharding import keep_shardings
from functional_optim.engine.config import Config
from functional_optim.engine.grad_norm import screen
from functional_optim.engine.groups import assign
from functional_optim.engine.options import evaluate
from functional_optim.engine.rule_call import Shared, Work, no_update, update_group
from functional_optim.engine.state import State, check_layout, read_slots, write_slots
from functional_optim.engine.stochastic_rounding import leaf_seeds
from functional_optim.gradients.alignment import align
from functional_optim.gradients.leaves import Gradient, Maybe, flag_of, value_of


def saturating_add(count: jax.Array, condition: Any) -> jax.Array:
    """Adds one where `condition` holds, and stops at the dtype's largest value."""
    return count + (condition & (count < jnp.iinfo(count.dtype).max)).astype(count.dtype)


def _packed_flags(grads: list[Gradient]) -> jax.Array:
    flags = [flag_of(grad) for grad in grads]
    return jnp.stack(flags) if any(isinstance(grad, Maybe) for grad in grads) else jnp.array(flags, bool)


def take_step(
    config: Config,
    params: PyTree,
    grads: PyTree,
    state: State,
    *,
    unscale: jax.Array | None = None,
    skip_nonfinite: bool = False,
    were_finite: jax.Array | None = None,
    as_updates: bool = False,
) -> tuple[PyTree, State, jax.Array]:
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

    Returns:
        The new parameters, the new state, and whether the step was taken rather than skipped.
    """
    flat = flatten_params(params)
    check_layout(state, flat)
    aligned = align(grads, flat)
    owners = assign(config.members, flat)
    options = config.options_at(owners, state.count, state.scheduler)
    slots = read_slots(config, state, flat, owners, options)
    active = [row for row, grad in enumerate(aligned) if grad is not None]
    use_kernels = config.fused is not False and cpu.kernel_status().available

    present = _packed_flags(aligned)
    scale, finite = screen(
        [value_of(aligned[row]) for row in active],
        present if len(active) == len(aligned) else present[np.array(active, int)],
        unscale=unscale,
        max_norm=evaluate("max_grad_norm", config.max_grad_norm, state.count),
        check_finite=skip_nonfinite or config.skip_nonfinite,
        kernel=use_kernels and all(cpu.supports(value_of(aligned[row])) for row in active),
    )
    if were_finite is not None:
        finite = were_finite if finite is None else finite & were_finite
    taken = jnp.ones((), bool) if finite is None else finite
    seeds = None if config.moment_dtype is None else leaf_seeds(flat.paths, state.steps)
    shared = Shared(present & taken, scale, seeds)

    new_params = [no_update(param) for param in flat.leaves] if as_updates else list(flat.leaves)
    new_slots, scalars = list(slots), dict(state.scalars)
    always_counted = np.zeros(len(owners), bool)
    step_number = state.steps.astype(widest_float()) + 1
    for owner, values in options.items():
        rule, inside = config.members[owner].rule, np.equal(owners, owner)
        always_counted |= inside & rule.counts_absent_steps(values)
        rows = [row for row in active if inside[row]]
        if not rows:
            continue
        own = {name: state.scalars[name] for name in rule.init_scalars(values)}
        coefficients = rule.coefficients(values, step_number, own)
        for name in own.keys() & coefficients.keys():
            scalars[name] = jnp.where(shared.go & inside, coefficients[name], scalars[name]).astype(
                own[name].dtype
            )
        work = Work(
            rows,
            guarded=[finite is not None or isinstance(aligned[row], Maybe) for row in rows],
            params=[flat.leaves[row] for row in rows],
            grads=[value_of(aligned[row]) for row in rows],
            slots=[slots[row] for row in rows],
        )
        # With updates, XLA fuses the rule into the caller's addition, which a kernel could not.
        kernel = (
            use_kernels and not as_updates and cpu.implements(rule) and all(map(cpu.supports, work.params))
        )
        results = update_group(
            rule, {**values, **coefficients}, shared, work, kernel=kernel, as_updates=as_updates
        )
        for row, param, leaf_slots in zip(
            rows, *keep_shardings(results, (work.params, work.slots)), strict=True
        ):
            new_params[row], new_slots[row] = param, leaf_slots

    count = saturating_add(state.count, True)
    scheduler = state.scheduler
    if config.scheduler is not None:
        scheduler = config.scheduler.advance(config.unscheduled(state.count), count, scheduler)
    new_state = state._replace(
        count=count,
        steps=saturating_add(state.steps, (present | always_counted) & taken),
        slots=write_slots(state.slots, new_slots),
        scalars=scalars,
        skipped=state.skipped if finite is None else saturating_add(state.skipped, ~finite),
        scheduler=scheduler,
    )
    return flat.rebuild(new_params), new_state, taken
