"""Flax's `TrainState`, on `opt.step`."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from functional_optim.base.types import Grads, Pattern, PyTree
from functional_optim.engine import optimizer as engine
from functional_optim.engine.edits import RowEdits
from functional_optim.engine.step import Metrics
from functional_optim.flax.shared import Methods, as_ours, frozen_paths, optimizer_state, with_scaler
from functional_optim.gradients.lifecycle import densify
from functional_optim.scaler import GradScaler, ScalerState


class TrainState(Methods, train_state.TrainState):
    """Flax's `TrainState`, with the fused step and every kind of gradient. Subclass it in the same way.

    Without a scaler it holds the same arrays as Flax's class, so each restores the other's checkpoints.

    Examples:
        >>> from functional_optim.flax import TrainState
        >>> state = TrainState.create(apply_fn=jnp.dot, params={"w": jnp.ones(2)}, tx=fo.sgd(lr=0.5))
        >>> state.apply_gradients(grads={"w": jnp.ones(2)}).params["w"].tolist()
        [0.5, 0.5]
    """

    scaler: GradScaler | None = struct.field(pytree_node=False, default=None, kw_only=True)

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable[..., Any],
        params: PyTree,
        tx: optax.GradientTransformation,
        scaler: GradScaler | None = None,
        **fields: Any,
    ) -> Self:
        """Returns the state before the first step.

        Args:
            apply_fn: Usually `model.apply`.
            params: The parameters.
            tx: One of this library's optimizers. Any other optax transformation is left to Flax's class.
            scaler: A `GradScaler`. The loss must then go through `scale`.
            **fields: The fields that a subclass adds.
        """
        made = super().create(apply_fn=apply_fn, params=params, tx=with_scaler(tx, scaler), **fields)
        return made.replace(tx=tx, scaler=scaler)

    def apply_gradients(
        self, *, grads: Grads, scaler_state: ScalerState | None = None, **fields: Any
    ) -> Self:
        """Returns the state after one step. To update in place, donate this one to the `jit`.

        Args:
            grads: The gradients of `params`, of any kind.
            scaler_state: What `unscale` returned, if it was called.
            **fields: Other fields to replace.
        """
        if not isinstance(self.tx, engine.Optimizer):
            return super().apply_gradients(grads=grads, **fields)
        state, _ = self._apply(grads, scaler_state, fields, measured=False)
        return state

    def apply_gradients_with_metrics(
        self, *, grads: Grads, scaler_state: ScalerState | None = None, **fields: Any
    ) -> tuple[Self, Metrics]:
        """`apply_gradients`, which also returns the metrics of `opt.step_with_metrics`."""
        return self._apply(grads, scaler_state, fields, measured=True)

    def unscale(self, grads: Grads) -> tuple[Grads, ScalerState | None]:
        """`GradScaler.unscale`. Pass the second result on to the step, as `scaler_state=`.

        As in PyTorch, a parameter that the optimizer does not train has no gradient in the result.
        """
        if grads is None or not _has_fp8(self.params):
            return super().unscale(grads)
        trained, scaler_state = super().unscale(grads.get("params"))  # the rest are scales, and no gradients
        return type(grads)({**grads, "params": trained}), scaler_state

    def _trained_params(self) -> PyTree:
        return self.params["params"] if _has_fp8(self.params) else self.params

    def _untrained(self) -> frozenset[str]:
        return frozen_paths(self.tx, self._trained_params())

    def _apply(
        self, grads: Grads, scaler_state: ScalerState | None, fields: dict[str, Any], measured: bool
    ) -> tuple[Self, Any]:
        if not _has_fp8(self.params):
            params, opt_state, metrics = self._stepped(self.params, grads, scaler_state, measured)
        else:
            grads, key = grads or {}, OVERWRITE_WITH_GRADIENT
            trained, opt_state, metrics = self._stepped(
                self.params["params"], grads.get("params"), scaler_state, measured
            )
            taken = optimizer_state(opt_state).skipped == optimizer_state(self.opt_state).skipped
            scales = _overwritten(self.params[key], grads.get(key), taken)
            params = type(self.params)({**self.params, "params": trained, key: scales})
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **fields), metrics

    def step_scheduler(self, metric: jax.typing.ArrayLike | None = None) -> Self:
        """Steps a scheduler that does not follow the count, such as `ReduceLROnPlateau` with its metric."""
        return self.replace(opt_state=self._scheduled(metric))

    def extend(self, params: PyTree, *, rows: RowEdits | None = None, drop: Pattern | None = None) -> Self:
        """Returns the state with the edited `params` in place of its own, and `opt_state` from `opt.extend`.

        To go on with other groups, call it on `state.replace(tx=new_opt)`.
        """
        edited = self.replace(params=params)
        opt_state = self._extended(self._trained_params(), edited._trained_params(), rows, drop)
        return edited.replace(opt_state=opt_state)

    def step_counts(self) -> dict[str, jax.Array]:
        """The number of steps that each parameter has taken, under its path."""
        return as_ours(self.tx, "step_counts").step_counts(
            self._trained_params(), optimizer_state(self.opt_state)
        )


def _has_fp8(params: PyTree) -> bool:
    return isinstance(params, Mapping) and OVERWRITE_WITH_GRADIENT in params


def _overwritten(scales: PyTree, grads: Grads, taken: jax.Array) -> PyTree:
    """Flax's FP8 layers return their next scales as gradients. An idle layer keeps the ones it has."""
    return jax.tree.map(
        lambda old, new, present: jnp.where(present & taken, new, old), scales, *densify(grads, scales)
    )
