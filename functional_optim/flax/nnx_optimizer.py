"""Flax's `nnx.Optimizer`, on `opt.step`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.nnx.training.optimizer import OptVariable

from functional_optim.base.messages import listing
from functional_optim.base.paths import flatten, lineage
from functional_optim.base.types import Grads, Pattern, PyTree, Tree
from functional_optim.engine import optimizer as engine
from functional_optim.engine.edits import RowEdits
from functional_optim.engine.state import State
from functional_optim.engine.step import Metrics
from functional_optim.flax.shared import (
    Methods,
    ScaledState,
    Step,
    as_ours,
    frozen_paths,
    optimizer_state,
    with_scaler,
)
from functional_optim.gradients.leaves import is_gradient
from functional_optim.gradients.lifecycle import mask
from functional_optim.scaler import GradScaler, ScalerState


@dataclasses.dataclass(frozen=True)
class _Static:
    """Hides an optimizer's arrays, such as its rate, from Flax, which refuses them in a static attribute."""

    tx: optax.GradientTransformation


class _Vacant(OptVariable):
    """The variable of a leaf that lacks a slot. It holds `None`, and keeps that place in checkpoints."""

    # Under a mesh, `nnx.eval_shape` makes an array's outline for each variable that has no sharding.
    sharding = jax.P()


def _with_vacancies(opt_state: Tree) -> Tree:
    """Replaces each variable that holds `None`. It loses its partition spec, which fits nothing."""

    def marked(node: Any) -> Any:
        return node if jax.tree.leaves(node) else _Vacant(None)

    return jax.tree.map(marked, opt_state, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _read_refs(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda leaf: leaf[...] if isinstance(leaf, jax.Ref) else leaf, tree, is_leaf=is_gradient
    )


def _variables(tree: PyTree) -> dict[str, nnx.Variable]:
    nodes = flatten(tree, lambda node: isinstance(node, nnx.Variable)).by_path()
    return {path: node for path, node in nodes.items() if isinstance(node, nnx.Variable)}


def _check_differentiated(grads: Grads, trained: PyTree) -> None:
    """Raises for gradients that were taken for other variables than `wrt`, as without an `nnx.DiffState`.

    A variable that they lack is otherwise absent. So this asks only that they name some variable of `wrt`,
    and that they are not the default's, of `nnx.Param`s alone, if `wrt` has other types.
    """
    given, wanted = _variables(grads), _variables(trained)
    if not given and not (isinstance(grads, nnx.State) and not grads):
        return
    named = set(flatten(grads, is_gradient).paths)
    lacking = [path for path in wanted if named.isdisjoint(lineage(path))]
    if len(lacking) < len(wanted):
        has_only_params = all(isinstance(variable, nnx.Param) for variable in given.values())
        lacking = [path for path in lacking if has_only_params and not isinstance(wanted[path], nnx.Param)]
    if lacking:
        raise ValueError(
            f"The gradients are of {listing(given) if given else 'no variable'}; expected an entry for "
            f"{listing(lacking)}, which wrt selects. Pass the same filter to fo.grad, as in "
            "argnums=nnx.DiffState(0, wrt), or give a variable that is to be skipped None."
        )


class Optimizer(Methods, nnx.Optimizer):
    """`nnx.Optimizer`, with the fused step and every kind of gradient.

    Without a scaler it holds the same variables as Flax's class, so each restores the other's checkpoints.

    Args:
        model: The module to train.
        tx: One of this library's optimizers. Any other optax transformation is left to Flax's class.
        wrt: The filter for the variables to train, such as `nnx.Param`.
        scaler: A `GradScaler`. The loss must then go through `scale`.
        graph: As for `nnx.Optimizer`: whether the model is a graph that may share variables, or a tree.
        **options: Further arguments of `nnx.Optimizer`.

    Examples:
        >>> from flax import nnx
        >>> from functional_optim.flax import Optimizer
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = Optimizer(model, fo.sgd(lr=0.1), wrt=nnx.Param)
        >>> changes = optimizer.update(model, fo.grad(lambda model: model(jnp.ones(2)).sum())(model))
    """

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        *,
        wrt: nnx.filterlib.Filter,
        scaler: GradScaler | None = None,
        graph: bool | None = None,
        **options: Any,
    ) -> None:
        whole = with_scaler(tx, scaler)
        if isinstance(tx, engine.Optimizer):  # Flax hands `init` a variable's ref, and not its array
            init = whole.init
            whole = optax.GradientTransformation(lambda params: init(_read_refs(params)), None)
        super().__init__(model, whole, wrt=wrt, graph=graph, **options)
        if isinstance(tx, engine.Optimizer):
            self.opt_state = nnx.data(_with_vacancies(self.opt_state))
        self.tx, self.scaler = tx, scaler
        self._note_ignored(model)

    def _note_ignored(self, model: nnx.Module) -> None:
        """Records the paths that a step ignores, since `unscale` does not get the model."""
        if self.scaler is not None:
            params = self._params(model)
            self._ignored = _other_variables(model, params, self.graph) | frozen_paths(self.tx, params)
            self._ignored_under = _frozen_pattern(self.tx)

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, _Static(value) if name == "tx" and nnx.has_data(value) else value)

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            return value.tx if isinstance(value, _Static) else value

    def update(
        self,
        model: nnx.Module,
        grads: Grads,
        /,
        *,
        scaler_state: ScalerState | None = None,
        **extra_args: Any,
    ) -> PyTree:
        """Steps the model's variables. To do that in place, donate the model and this object to the `jit`.

        Args:
            model: The module.
            grads: Its gradients, of any kind. Those of variables outside `wrt` are passed over.
            scaler_state: What `unscale` returned, if it was called.
            **extra_args: As for `opt.update`, which reads only `present=`.

        Returns:
            The change of each parameter, as Flax's method does. Under `jit` it costs nothing unless used.
        """
        if not isinstance(self.tx, engine.Optimizer):
            return super().update(model, grads, **extra_args)
        before = self._params(model)
        step = self._update(model, before, grads, scaler_state, extra_args, measured=False)
        return _changes(before, step.params)

    def update_with_metrics(
        self,
        model: nnx.Module,
        grads: Grads,
        /,
        *,
        scaler_state: ScalerState | None = None,
        **extra_args: Any,
    ) -> Metrics:
        """`update`, which returns the gradient norm, whether the step was skipped, and each group's rate."""
        return self._update(
            model, self._params(model), grads, scaler_state, extra_args, measured=True
        ).metrics

    def _update(
        self,
        model: nnx.Module,
        params: PyTree,
        grads: Grads,
        scaler_state: ScalerState | None,
        extra_args: dict[str, Any],
        measured: bool,
    ) -> Step:
        if "metric" in extra_args:
            raise TypeError("update got metric=; expected it in a call of optimizer.step_scheduler(metric).")
        if nnx.graph.is_graph_node(grads):  # as a pytree, a module has a tied variable under each name
            grads = nnx.state(grads, graph=self.graph)
        _check_differentiated(grads, nnx.state(model, self.wrt, graph=self.graph))
        grads = _read_refs(grads)
        if (present := extra_args.get("present")) is not None:
            grads = mask(grads, present)
        step = self._stepped(params, self._trained(model, grads, params), scaler_state, measured)
        nnx.update(model, step.params)
        self._store(step.opt_state)
        self.step[...] += 1
        return step

    def step_scheduler(self, metric: jax.typing.ArrayLike | None = None) -> None:
        """Steps a scheduler that does not follow the count, such as `ReduceLROnPlateau` with its metric."""
        self._store(self._scheduled(metric))

    def extend(
        self,
        old_model: nnx.Module | nnx.State,
        model: nnx.Module,
        *,
        rows: RowEdits | None = None,
        drop: Pattern | None = None,
    ) -> None:
        """`opt.extend`, after the model was edited. To go on with other groups, assign `tx` first.

        Args:
            old_model: `nnx.clone(model)` from before the edit, or the state of its trained variables.
            model: The edited module.
            rows: As for `opt.extend`.
            drop: As for `opt.extend`.
        """
        old = old_model if isinstance(old_model, nnx.State) else self._params(old_model)
        # The new moments take their metadata from the variables, so those stay around the arrays.
        new = nnx.state(model, self.wrt, graph=self.graph)
        extended = self._extended(_read_refs(old), _read_refs(new), rows, drop)
        self.opt_state = nnx.data(_with_vacancies(extended))
        self._note_ignored(model)

    def step_counts(self, model: nnx.Module) -> dict[str, jax.Array]:
        """The number of steps that each of the model's parameters has taken, under its path."""
        return as_ours(self.tx, "step_counts").step_counts(
            self._params(model), optimizer_state(self._arrays())
        )

    def _arrays(self) -> PyTree:
        return nnx.as_pure(self.opt_state)

    def _untrained(self) -> frozenset[str]:
        is_current = hasattr(self, "_ignored") and self._ignored_under == _frozen_pattern(self.tx)
        return self._ignored if is_current else frozenset()

    def _params(self, model: nnx.Module) -> PyTree:
        return nnx.as_pure(nnx.state(model, self.wrt, graph=self.graph))

    def _store(self, opt_state: State | ScaledState) -> None:
        nnx.update(self.opt_state, nnx.state(opt_state, graph=self.graph))

    def _trained(self, model: nnx.Module, grads: Grads, params: PyTree) -> PyTree:
        """The gradients under their paths, without those of the model's other variables."""
        others = _other_variables(model, params, self.graph)
        leaves = flatten(grads, is_gradient).by_path()
        return {path: grad for path, grad in leaves.items() if grad is not None and path not in others}


def _frozen_pattern(tx: object) -> Pattern | None:
    return engine.config_of(as_ours(tx, "scaler=")).frozen


def _other_variables(model: nnx.Module, params: PyTree, graph: bool) -> frozenset[str]:
    return frozenset(flatten(nnx.state(model, graph=graph)).paths) - frozenset(flatten(params).paths)


@jax.jit
def _changes(old: PyTree, new: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: b - a if jnp.issubdtype(a.dtype, jnp.inexact) else None, old, new)
