"""What `Optimizer` and `TrainState` share: the step, the scaler and the schedule."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import optax

from functional_optim.base.messages import describe
from functional_optim.base.paths import flatten
from functional_optim.base.types import Grads, Pattern, PyTree, Tree
from functional_optim.engine import optimizer as engine
from functional_optim.engine.edits import RowEdits
from functional_optim.engine.resolution import frozen_leaves
from functional_optim.engine.state import State
from functional_optim.gradients.leaves import is_gradient
from functional_optim.privacy import PrivateOptimizer
from functional_optim.scaler import GradScaler, ScalerState, guards


class ScaledState(NamedTuple):
    """What `opt_state` holds where there is a scaler. Without one, it is the optimizer's state alone.

    Attributes:
        optimizer: The optimizer's state.
        scaler: The scaler's state.

    Examples:
        >>> from functional_optim.flax import TrainState
        >>> params, scaler = {"w": jnp.ones(2)}, fo.GradScaler()
        >>> state = TrainState.create(apply_fn=jnp.dot, params=params, tx=fo.sgd(), scaler=scaler)
        >>> float(state.opt_state.scaler.scale), int(state.opt_state.optimizer.count)
        (65536.0, 0)
    """

    optimizer: State
    scaler: ScalerState


def as_ours(tx: object, purpose: str) -> engine.Optimizer:
    """`tx`, which must be an optimizer of this library for `purpose`."""
    if not isinstance(tx, engine.Optimizer):
        raise TypeError(f"tx is {describe(tx)}; {purpose} expects an optimizer such as fo.adamw().")
    return tx


def with_scaler(tx: optax.GradientTransformation, scaler: GradScaler | None) -> optax.GradientTransformation:
    """A transformation whose `init` makes the whole `opt_state`."""
    if isinstance(tx, PrivateOptimizer):
        raise TypeError(
            "tx is a PrivateOptimizer; expected one with an update method. A private step needs each "
            "example's gradient, so call dp.forward and dp.step on the parameters yourself."
        )
    if scaler is None:
        return tx
    if not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler is {describe(scaler)}; expected an fo.GradScaler, or None.")
    opt = as_ours(tx, "scaler=")
    guards.forget_steps()
    return optax.GradientTransformation(lambda params: ScaledState(opt.init(params), scaler.init()), None)


def frozen_paths(tx: object, params: PyTree) -> frozenset[str]:
    """The paths of the parameters that `tx` has frozen."""
    flat = flatten(params)
    frozen = frozen_leaves(engine.config_of(as_ours(tx, "scaler=")), flat)
    return frozenset(flat.paths[index] for index in frozen)


def optimizer_state(opt_state: State | ScaledState) -> State:
    """The optimizer's part of `opt_state`."""
    return opt_state.optimizer if isinstance(opt_state, ScaledState) else opt_state


class Step(NamedTuple):
    """The results of one step. `metrics` is `None` unless they were asked for."""

    params: PyTree
    opt_state: Any
    metrics: Any = None


class Methods:
    """What the two classes have in common."""

    if TYPE_CHECKING:  # Flax's classes make their fields from annotations, and must not see these
        tx: optax.GradientTransformation
        scaler: GradScaler | None
        opt_state: PyTree

    def _arrays(self) -> PyTree:
        """`opt_state`, without NNX's variables around its arrays."""
        return self.opt_state

    def scale(self, loss: Tree) -> Tree:
        """Multiplies the loss by the scaler's scale. Without a scaler, it returns the loss."""
        return loss if self.scaler is None else self.scaler.scale(loss, self._arrays().scaler)

    def unscale(self, grads: Grads) -> tuple[Grads, ScalerState | None]:
        """`GradScaler.unscale`. Pass the second result on to the step, as `scaler_state=`.

        As in PyTorch, a parameter that the optimizer does not train has no gradient in the result.
        """
        if self.scaler is None:
            return grads, None
        flat, untrained = flatten(grads, is_gradient), self._untrained()
        grads = flat.rebuild(None if path in untrained else grad for path, grad in flat.by_path().items())
        return self.scaler.unscale(grads, self._arrays().scaler)

    def _untrained(self) -> frozenset[str]:
        """The paths at which a step ignores the gradient."""
        raise NotImplementedError

    def learning_rate(self, group: Pattern | int | None = None) -> jax.Array | float:
        """The rate of the next step."""
        return as_ours(self.tx, "learning_rate").learning_rate(optimizer_state(self._arrays()), group)

    def _scheduled(self, metric: jax.typing.ArrayLike | None) -> State | ScaledState:
        old = self._arrays()
        new = as_ours(self.tx, "step_scheduler").step_scheduler(optimizer_state(old), metric)
        return new if self.scaler is None else old._replace(optimizer=new)

    def _extended(
        self, old_params: PyTree, params: PyTree, rows: RowEdits | None, drop: Pattern | None
    ) -> State | ScaledState:
        old = self.opt_state
        new = as_ours(self.tx, "extend").extend(
            optimizer_state(old), old_params, params, rows=rows, drop=drop
        )
        return new if self.scaler is None else old._replace(optimizer=new)

    def _stepped(
        self, params: PyTree, grads: Grads, scaler_state: ScalerState | None, measured: bool
    ) -> Step:
        opt, old = as_ours(self.tx, "a step with metrics"), self._arrays()
        if self.scaler is None:
            if measured:
                return Step(*opt.step_with_metrics(params, grads, old))
            return Step(*opt.step(params, grads, old))
        if scaler_state is None:  # the gradients have not been unscaled
            scaler_state = old.scaler
        args = opt, params, grads, old.optimizer, scaler_state
        metrics = None
        if measured:
            params, state, scaler_state, metrics = self.scaler.step_with_metrics(*args, update=True)
        else:
            params, state, scaler_state = self.scaler.step(*args, update=True)
        if self.scaler.enabled:
            guards.check_own_scale(old.scaler.scale, scaler_state.scale)
        return Step(params, ScaledState(state, scaler_state), metrics)
