"""Dynamic loss scaling, for gradients that are computed in float16.

Scaling the loss is from Micikevicius et al., https://arxiv.org/abs/1710.03740.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import widened, widest_float
from functional_optim.base.messages import describe
from functional_optim.base.paths import flatten
from functional_optim.base.types import Grads, GradsLike, Params, PyTree, Tree
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.options import Range, boolean
from functional_optim.engine.resolution import frozen_leaves
from functional_optim.engine.shards import on_all_shards, shard_axes
from functional_optim.engine.state import State
from functional_optim.engine.step import Metrics, check_before_jit, take_step
from functional_optim.gradients.clipping import all_finite
from functional_optim.gradients.leaves import (
    checked_leaves,
    jit_unless_shared,
    map_values,
    unzeroed,
)
from functional_optim.scaler import guards
from functional_optim.scaler.iteration import Midway, Unscaled, leaf_of

# XLA flushes subnormal numbers to zero. These bounds keep the scale, its inverse, and the inverse times a
# clipping factor clear of them.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100

_DOMAINS = {
    "init_scale": Range(lambda x: _SMALLEST <= x <= _LARGEST, "a number from 2**-100 to 2**100"),
    "growth_factor": Range(lambda x: x > 1, "a number above 1"),
    "backoff_factor": Range(lambda x: 0 < x < 1, "a number in (0, 1)"),
    "growth_interval": Range(lambda x: 1 <= x < 2**31 and x % 1 == 0, "a positive whole number"),
}


class ScalerState(NamedTuple):
    """A `GradScaler`'s state.

    Attributes:
        scale: The float32 number that multiplies the next loss.
        growth_tracker: The steps without an overflow since the scale last changed.

    Examples:
        >>> float(fo.GradScaler(init_scale=1024).init().scale)
        1024.0
    """

    scale: jax.Array
    growth_tracker: jax.Array


def _midway(scaler_state: object) -> Midway:
    if isinstance(scaler_state, Midway):
        return scaler_state
    if not isinstance(scaler_state, ScalerState):
        raise TypeError(f"scaler_state is {describe(scaler_state)}; expected what GradScaler.init returned.")
    return Midway(*scaler_state)


@dataclasses.dataclass(frozen=True)
class GradScaler:
    """`torch.amp.GradScaler`, with its state held by the caller.

    Args:
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` steps in a row without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: See `growth_factor`.
        enabled: If false, the scale is 1, and `step` is the optimizer's own.

    Examples:
        >>> params, opt, scaler = jnp.ones(2), fo.adamw(max_grad_norm=1.0), fo.GradScaler()
        >>> state, scaler_state = opt.init(params), scaler.init()
        >>> grads = fo.grad(lambda p: scaler.scale(jnp.sum(p**2), scaler_state))(params)
        >>> params, state, scaler_state = scaler.step(opt, params, grads, state, scaler_state)
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.init_scale, str):
            raise TypeError(
                f"init_scale is {self.init_scale!r}; expected a number. There is no device argument."
            )
        for name, domain in _DOMAINS.items():
            if callable(value := vars(self)[name]) or isinstance(value, jax.core.Tracer):
                raise TypeError(f"{name} is {value!r}; expected {domain.expected}.")
            vars(self)[name] = float(domain(name, value))  # type: ignore[arg-type]
        vars(self).update(growth_interval=int(self.growth_interval), enabled=boolean("enabled", self.enabled))

    def init(self) -> ScalerState:
        """Returns the state before the first step."""
        scale = jnp.full((), self.init_scale if self.enabled else 1, jnp.float32)
        guards.note_first(scale)
        guards.calls_of(self).note_init(scale)
        return ScalerState(scale, jnp.zeros((), jnp.int32))

    def scale(self, outputs: Tree, scaler_state: ScalerState) -> Tree:
        """Multiplies a loss, or a tree of them, by the scale. The result is float32 or wider."""
        scale = _midway(scaler_state).scale
        if not self.enabled:
            return outputs
        guards.note_scaled_loss(scale)
        guards.calls_of(self).stepped.clear()
        return jax.tree.map(lambda loss: widened(loss) * scale, outputs)

    def unscale(self, grads: Grads, scaler_state: ScalerState) -> tuple[Grads, ScalerState]:
        """Divides gradients by the scale ahead of `step`, so that you can inspect or change them.

        This writes the gradients once more. To clip by norm, the optimizer's `max_grad_norm=` is cheaper.

        With several optimizers, call it on the gradients of one at a time. If the optimizer has `frozen=`,
        give `fo.grad` the same pattern: `step` raises if a frozen parameter had a gradient here.

        Returns:
            The gradients, in float32 or wider, and the state that `step` must then be given. It records
            that they are unscaled, and whether they had overflowed.
        """
        midway = _midway(scaler_state)
        if not self.enabled:
            return grads, scaler_state
        unscaled, record = _unscale(grads, midway.scale)
        midway = midway.with_unscaled(record)
        guards.note_unscaled(midway.scale, grads)
        return unscaled, cast(ScalerState, midway)

    def step(
        self,
        opt: Optimizer,
        params: Params,
        grads: GradsLike,
        state: State,
        scaler_state: ScalerState,
        *,
        update: bool | None = None,
    ) -> tuple[Params, State, ScalerState]:
        """Torch's `step` and `update`: unscales, clips and steps, and then adjusts the scale.

        After an overflow, the parameters, slots and step counts are unchanged, and `state.skipped` goes up.
        So does `state.count`, unless the optimizer has `hold_schedule_on_skip=True`.

        Args:
            opt: The optimizer.
            params: The parameters.
            grads: The gradients of the scaled loss, or those that `unscale` returned.
            state: The optimizer's state.
            scaler_state: The scaler's state.
            update: Whether to adjust the scale, as it does by default. Pass `False` for all but the last of
                several optimizers that share the scale. If it is left out and another optimizer steps before
                a loss is scaled again, that step raises.

        Returns:
            The new parameters, the optimizer's state and the scaler's state.
        """
        return self._stepped(opt, params, grads, state, scaler_state, update, with_metrics=False)[:3]

    def step_with_metrics(
        self,
        opt: Optimizer,
        params: Params,
        grads: GradsLike,
        state: State,
        scaler_state: ScalerState,
        *,
        update: bool | None = None,
    ) -> tuple[Params, State, ScalerState, Metrics]:
        """`step`, which also returns the metrics of `Optimizer.step_with_metrics`. The norm is unscaled."""
        return self._stepped(opt, params, grads, state, scaler_state, update, with_metrics=True)

    def _stepped(
        self,
        opt: Optimizer,
        params: PyTree,
        grads: Grads,
        state: State,
        scaler_state: ScalerState,
        update: bool | None,
        with_metrics: bool,
    ) -> tuple[PyTree, State, ScalerState, Any]:
        midway = _midway(scaler_state)
        config = config_of(opt)
        if not self.enabled and not with_metrics:
            return *opt.step(params, grads, state), scaler_state, None
        if not self.enabled:
            params, state, metrics = opt.step_with_metrics(params, grads, state)
            return params, state, scaler_state, metrics
        is_last = update is None or boolean("update", update)
        check_before_jit(config, params, grads, state, reads_all=True)
        guards.check_step(midway.scale, midway is scaler_state, grads, getattr(state, "count", None))
        guards.calls_of(self).check_step(midway.scale, params, may_adjust=update is None)
        params, state, after, metrics = _step(
            self, is_last, with_metrics, opt, params, unzeroed(grads), state, midway
        )
        if update is None:
            guards.note_adjusted(after.scale, state.count)
        return params, state, after, metrics


@jit_unless_shared()
def _unscale(grads: Grads, scale: jax.Array) -> tuple[Grads, Unscaled]:
    def divided(value: jax.Array) -> jax.Array:
        wide = widened(value)
        return wide * (1 / scale).astype(wide.dtype)

    leaves = dict.fromkeys(leaf_of(path, grad) for path, grad in checked_leaves(grads).items())
    return map_values(divided, grads), Unscaled(leaves, all_finite(grads))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _step(
    scaler: GradScaler,
    is_last: bool,
    with_metrics: bool,
    opt: Optimizer,
    params: PyTree,
    grads: Grads,
    state: State,
    midway: Midway,
) -> tuple[PyTree, State, ScalerState | Midway, Metrics | None]:
    config, flat = config_of(opt), flatten(params)
    take = functools.partial(take_step, config, params, grads, state, with_metrics=with_metrics)
    unscaled, midway = midway.take(flat, is_last)
    if unscaled is None:
        params, state, finite, metrics = take(unscale=1 / midway.scale, skip_nonfinite=True)
    else:
        unscaled.check_none_frozen({flat.paths[index] for index in frozen_leaves(config, flat)})
        finite = on_all_shards(unscaled.finite, shard_axes(config))
        params, state, _, metrics = take(were_finite=finite)
    midway = midway.after_step(finite)
    return params, state, _updated(scaler, midway) if is_last else midway, metrics


def _updated(scaler: GradScaler, midway: Midway) -> ScalerState:
    assert midway.clean is not None
    streak = midway.growth_tracker + 1
    grow = streak >= scaler.growth_interval
    factor = jnp.where(midway.clean, jnp.where(grow, scaler.growth_factor, 1.0), scaler.backoff_factor)
    scale = (midway.scale.astype(widest_float()) * factor).astype(jnp.float32)
    return ScalerState(
        jnp.where((scale >= _SMALLEST) & (scale <= _LARGEST), scale, midway.scale),
        jnp.where(midway.clean & ~grow, streak, 0),
    )
