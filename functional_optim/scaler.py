"""Dynamic loss scaling, for gradients that are computed in float16."""

import dataclasses
import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import widened, widest_float
from functional_optim.base.messages import describe
from functional_optim.base.types import Grads, GradsLike, Params, PyTree, Tree
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.options import Range, boolean
from functional_optim.engine.state import State
from functional_optim.engine.step import Metrics, take_step
from functional_optim.gradients.clipping import all_finite
from functional_optim.gradients.leaves import (
    jit_unless_shared,
    map_values,
    unzeroed,
)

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


class _Midway(NamedTuple):
    """A `ScalerState` between the calls of one iteration. Signatures call it a `ScalerState` too.

    Whether a field is `None` is known while tracing, and records which calls have been made.

    Attributes:
        clean: Whether the optimizers that have stepped saw only finite gradients. `None` before the first.
        unscaled: Whether the gradients that `unscale` got were finite. `None` if it was not called.
    """

    scale: jax.Array
    growth_tracker: jax.Array
    clean: jax.Array | None
    unscaled: jax.Array | None


def _midway(scaler_state: object) -> _Midway:
    if isinstance(scaler_state, _Midway):
        return scaler_state
    if not isinstance(scaler_state, ScalerState):
        raise TypeError(f"scaler_state is {describe(scaler_state)}; expected what GradScaler.init returned.")
    return _Midway(*scaler_state, clean=None, unscaled=None)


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
        scale = self.init_scale if self.enabled else 1
        return ScalerState(jnp.full((), scale, jnp.float32), jnp.zeros((), jnp.int32))

    def scale(self, outputs: Tree, scaler_state: ScalerState) -> Tree:
        """Multiplies a loss, or a tree of them, by the scale. The result is float32 or wider."""
        scale = _midway(scaler_state).scale
        return jax.tree.map(lambda loss: widened(loss) * scale, outputs) if self.enabled else outputs

    def unscale(self, grads: Grads, scaler_state: ScalerState) -> tuple[Grads, ScalerState]:
        """Divides gradients by the scale ahead of `step`, so that you can inspect or change them.

        This writes the gradients once more. To clip by norm, the optimizer's `max_grad_norm=` is cheaper.

        It checks every gradient that it gets, since it does not know which parameters the optimizer has
        frozen. Give `fo.grad` the same `frozen=`, or an overflow in an unused gradient will skip the step.

        Returns:
            The gradients, in float32 or wider, and the state that `step` must then be given. It records
            that they are unscaled, and whether they had overflowed.
        """
        midway = _midway(scaler_state)
        if not self.enabled:
            return grads, scaler_state
        if midway.unscaled is not None:
            raise RuntimeError("unscale was already called on this scaler_state; expected step next.")
        grads, finite = _unscale(grads, midway.scale)
        return grads, cast(ScalerState, midway._replace(unscaled=finite))

    def step(
        self,
        opt: Optimizer,
        params: Params,
        grads: GradsLike,
        state: State,
        scaler_state: ScalerState,
        *,
        update: bool = True,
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
            update: Pass `False` for all but the last of several optimizers that share the scale.

        Returns:
            The new parameters, the optimizer's state and the scaler's state.
        """
        midway = _midway(scaler_state)
        config_of(opt)
        if not self.enabled:
            return *opt.step(params, grads, state), scaler_state
        return _step(self, boolean("update", update), False, opt, params, unzeroed(grads), state, midway)[:3]

    def step_with_metrics(
        self,
        opt: Optimizer,
        params: Params,
        grads: GradsLike,
        state: State,
        scaler_state: ScalerState,
        *,
        update: bool = True,
    ) -> tuple[Params, State, ScalerState, Metrics]:
        """`step`, which also returns the metrics of `Optimizer.step_with_metrics`. The norm is unscaled."""
        midway = _midway(scaler_state)
        config_of(opt)
        if not self.enabled:
            params, state, metrics = opt.step_with_metrics(params, grads, state)
            return params, state, scaler_state, metrics
        return _step(self, boolean("update", update), True, opt, params, unzeroed(grads), state, midway)


@jit_unless_shared()
def _unscale(grads: Grads, scale: jax.Array) -> tuple[Grads, jax.Array]:
    def divided(value: jax.Array) -> jax.Array:
        wide = widened(value)
        return wide * (1 / scale).astype(wide.dtype)

    finite = all_finite(grads)
    return map_values(divided, grads), finite


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _step(
    scaler: GradScaler,
    update: bool,
    with_metrics: bool,
    opt: Optimizer,
    params: PyTree,
    grads: Grads,
    state: State,
    midway: _Midway,
) -> tuple[PyTree, State, ScalerState | _Midway, Metrics | None]:
    take = functools.partial(take_step, config_of(opt), params, grads, state, with_metrics=with_metrics)
    if (finite := midway.unscaled) is None:
        params, state, finite, metrics = take(unscale=1 / midway.scale, skip_nonfinite=True)
    else:
        params, state, _, metrics = take(were_finite=finite)
    midway = midway._replace(clean=finite if midway.clean is None else midway.clean & finite, unscaled=None)
    return params, state, _updated(scaler, midway) if update else midway, metrics


def _updated(scaler: GradScaler, midway: _Midway) -> ScalerState:
    assert midway.clean is not None
    streak = midway.growth_tracker + 1
    grow = streak >= scaler.growth_interval
    factor = jnp.where(midway.clean, jnp.where(grow, scaler.growth_factor, 1.0), scaler.backoff_factor)
    scale = (midway.scale.astype(widest_float()) * factor).astype(jnp.float32)
    return ScalerState(
        jnp.where((scale >= _SMALLEST) & (scale <= _LARGEST), scale, midway.scale),
        jnp.where(midway.clean & ~grow, streak, 0),
    )
