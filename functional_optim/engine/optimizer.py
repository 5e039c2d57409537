"""The optimizer object that users hold."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from functional_optim.backends import native_kernel as cpu
from functional_optim.base.messages import describe
from functional_optim.base.paths import PyTree, flatten, unboxed
from functional_optim.base.patterns import check_pattern
from functional_optim.engine.config import Config
from functional_optim.engine.extension import extend_state
from functional_optim.engine.groups import Group, Member
from functional_optim.engine.options import NON_NEGATIVE, Hyperparameter, Options, boolean
from functional_optim.engine.rule import Rule
from functional_optim.engine.schedule import Scheduler
from functional_optim.engine.state import State, check_layout, init_state, trained_part
from functional_optim.engine.step import take_step
from functional_optim.gradients import lifecycle


@jax.tree_util.register_pytree_node_class
class Optimizer(optax.GradientTransformationExtraArgs):
    """A rule with its options: immutable, equal and hashable by value, and an optax transformation.

    Call a constructor such as `fo.adamw`, unless you have written a `Rule` of your own. Every constructor
    takes the keyword arguments below.

    Args:
        rule: The arithmetic.
        options: The rule's options and their values.
        groups: `Group`s of parameters with other options.
        scheduler: One of `fo.schedulers`.
        max_grad_norm: Clips the present gradients to this joint 2-norm, inside the step.
        skip_nonfinite: Skips a step in which a present gradient holds NaN or infinity, and counts it in
            `state.skipped`.
        fused: `None` picks the fastest path, `False` the plain XLA one, and `True` raises where there is
            no one-pass path.
        master_weights: Keeps and updates a float32 copy of each half-precision parameter.
        moment_dtype: `jnp.bfloat16` stores float32 slots in half the bytes, with stochastic rounding.
    """

    _config: Config
    _parts: tuple[list[jax.Array], Config]

    def __new__(
        cls,
        rule: Rule,
        options: Options,
        *,
        groups: Sequence[Group] = (),
        scheduler: Scheduler | None = None,
        max_grad_norm: Hyperparameter | None = None,
        skip_nonfinite: bool = False,
        fused: bool | None = None,
        master_weights: bool = False,
        moment_dtype: jax.typing.DTypeLike | None = None,
    ) -> "Optimizer":
        if not isinstance(rule, Rule):
            raise TypeError(f"rule is {rule!r}; expected an instance of a subclass of fo.Rule.")
        if not isinstance(groups, list | tuple) or not all(isinstance(group, Group) for group in groups):
            raise TypeError(f"groups is {groups!r}; expected a list of fo.Group.")
        if not isinstance(scheduler, Scheduler | None):
            raise TypeError(
                f"scheduler is {scheduler!r}; expected one of fo.schedulers. A function goes in lr=."
            )
        dtype = None if moment_dtype is None else jnp.dtype(moment_dtype)
        if dtype is not None and dtype != jnp.bfloat16:
            raise ValueError(f"moment_dtype is {dtype}; expected bfloat16, or None for float32 and wider.")
        rest = Member.checked(None, rule, options, {})
        members = (*(_member(group, rest) for group in groups), rest)
        if scheduler is not None:
            scheduler.check([member.options for member in members])
        config = Config(
            members,
            scheduler,
            max_grad_norm=None if max_grad_norm is None else NON_NEGATIVE("max_grad_norm", max_grad_norm),
            skip_nonfinite=boolean("skip_nonfinite", skip_nonfinite),
            fused=None if fused is None else boolean("fused", fused),
            master_weights=boolean("master_weights", master_weights),
            moment_dtype=dtype,
        )
        return from_config(config)

    def init(self, params: PyTree) -> State:
        """Returns the state for `params`, sharded like them."""
        _check_fused(self._config)
        return init_state(self._config, params)

    def step(self, params: PyTree, grads: PyTree, state: State) -> tuple[PyTree, State]:
        """Returns the parameters and state after one step. A leaf whose gradient is absent keeps every bit.

        The call is pure. To update in place, donate `params` and `state` to the `jit` around it.
        """
        return _step(self, params, grads, state, False)

    def update(
        self, grads: PyTree, state: State, params: PyTree = None, *, present: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, State]:
        """optax's form of `step`: returns dense updates for `optax.apply_updates`, and the new state.

        Args:
            grads: Gradients, with all three kinds of leaf.
            state: The state.
            params: The parameters, which are required.
            present: Flags for dense gradients, as `fo.densify` returns them.
            **extra_args: Ignored; they are meant for other links of an `optax.chain`.
        """
        if params is None:
            raise ValueError("params is None; expected the parameters: call update(grads, state, params).")
        params = trained_part(params, state)
        return _step(self, params, grads if present is None else lifecycle.mask(grads, present), state, True)

    def zero_grad(self, grads: PyTree, set_to_none: bool | None = None) -> PyTree:
        """`fo.zero_grad`, with this optimizer's default where `set_to_none` is left out."""
        return lifecycle.zero_grad(grads, self._config.set_to_none if set_to_none is None else set_to_none)

    def extend(self, state: State, old_params: PyTree, params: PyTree) -> State:
        """Returns a state for `params`, a tree that holds `old_params` and more, as `add_param_group` does.

        The old leaves keep their state, and the new ones start afresh. Call it on the optimizer that will
        go on, which may have further groups after the old ones.
        """
        return extend_state(self._config, state, old_params, params)

    def step_scheduler(self, state: State, metric: jax.typing.ArrayLike | None = None) -> State:
        """Steps a scheduler that does not follow the count, such as `ReduceLROnPlateau` with its metric."""
        config = self._config
        if config.scheduler is None:
            raise ValueError("This optimizer has no scheduler to step; pass scheduler= to its constructor.")
        count, before = unboxed((state.count, state.scheduler))  # nnx.Optimizer boxes each array
        after = flatten(config.scheduler.step(config.unscheduled(count), count, before, metric)).by_path()
        stored = flatten(state.scheduler)
        return state._replace(scheduler=stored.rebuild(after[path] for path in stored.paths))

    def hyperparams(self, state: State, group: Any = None) -> dict[str, Any]:
        """Returns the options that the next step will use, with schedules and the scheduler applied.

        Args:
            state: The state.
            group: A group's pattern or its position in `groups`. By default, the leaves in no group.
        """
        patterns = [member.pattern for member in self._config.members]
        if isinstance(group, int) and 0 <= group < len(patterns):
            index = group
        elif not isinstance(group, int) and (key := group and check_pattern(group)) in patterns:
            index = patterns.index(key)
        else:
            raise ValueError(f"group is {group!r}; expected None, or one of {patterns[:-1]} or its position.")
        return dict(self._config.options_at([index], *unboxed((state.count, state.scheduler)))[index])

    def learning_rate(self, state: State, group: Any = None) -> jax.Array | float:
        """Returns the `lr` of `hyperparams`."""
        return self.hyperparams(state, group)["lr"]

    def step_counts(self, params: PyTree, state: State) -> dict[str, jax.Array]:
        """Returns the number of steps that each leaf has taken, under its path."""
        flat = flatten(params)
        check_layout(state, flat)
        return dict(zip(flat.paths, state.steps, strict=True))

    def active_path(self, params: PyTree = None) -> Literal["cpu-kernel", "xla"]:
        """Says which path `step` takes for parameters on the devices of `params`, or on the default one.

        The answer is `"cpu-kernel"` if any group uses the kernel. Under `vmap` and `grad` none does.
        """
        placed = [
            x
            for x in jax.tree.leaves(params)
            if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        ]
        devices: set[Any] = {device for leaf in placed for device in leaf.sharding.device_set} or {
            jax.devices()[0]
        }
        wanted = self._config.fused is not False and any(cpu.implements(m.rule) for m in self._config.members)
        one_cpu = len(devices) == 1 and devices.pop().platform == "cpu"
        return "cpu-kernel" if wanted and one_cpu and cpu.kernel_status().available else "xla"

    def tree_flatten(self) -> tuple[list[jax.Array], Config]:
        """The hyperparameters that are arrays are the leaves, so an optimizer can pass through `jit`."""
        return self._parts

    @classmethod
    def tree_unflatten(cls, static: Config, arrays: Sequence[Any]) -> "Optimizer":
        """Undoes `tree_flatten`."""
        return from_config(static.join(arrays), (list(arrays), static))

    def __iter__(self) -> Any:
        return iter((self.init, self.update))

    def __getitem__(self, index: Any) -> Any:
        return (self.init, self.update)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimizer) and self._config == other._config

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._config)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"An optimizer is immutable; build another to change {name!r}.")

    def __reduce__(self) -> Any:
        return from_config, (self._config,)

    def __repr__(self) -> str:
        *groups, rest = self._config.members
        parts = [repr(rest.rule), repr(rest.options)]
        if groups:
            parts.append(f"groups={[group.pattern for group in groups]}")
        for field in dataclasses.fields(Config)[1:]:
            if (value := getattr(self._config, field.name)) is not field.default:
                parts.append(f"{field.name}={value!r}")
        return f"Optimizer({', '.join(parts)})"


def from_config(config: Config, parts: tuple[list[Any], Config] | None = None) -> Optimizer:
    """Wraps a configuration that is already checked."""
    optimizer: Any = tuple.__new__(Optimizer, (None, None))  # iteration and indexing give the two methods
    optimizer.__dict__.update(_config=config, _parts=parts or config.split())
    return optimizer


def config_of(optimizer: Optimizer) -> Config:
    """An optimizer's configuration, for the package's other modules."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"The optimizer is {describe(optimizer)}; expected an fo.Optimizer.")
    return optimizer._config


def _member(group: Group, rest: Member) -> Member:
    if group.optimizer is not None:
        config = config_of(group.optimizer)
        rest = config.members[-1]
        if config != Config((rest,)):
            raise ValueError(
                f"In the group {group.pattern!r}: the optimizer is {group.optimizer!r}; expected only a "
                "rule's own options. Give groups, the scheduler, clipping and so on to the outer optimizer."
            )
    return Member.checked(group.pattern, rest.rule, rest.options, group.options)


def _check_fused(config: Config) -> None:
    if not config.fused:
        return
    on_cpu = jax.default_backend() == "cpu"
    for rule in (member.rule for member in config.members):
        if not rule.elementwise:
            reason = "its update is not elementwise"
        elif on_cpu and not cpu.implements(rule):
            reason = "the CPU kernel is for Adam and AdamW"
        elif on_cpu and not cpu.kernel_status().available:
            reason = cpu.kernel_status().detail
        else:
            continue
        raise RuntimeError(f"fused=True, but {type(rule).__name__} has no one-pass path here: {reason}.")


# Inlined while tracing, so that the CPU kernel sees in which order the caller computes the gradients.
@functools.partial(jax.jit, static_argnums=4, inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True)
def _step(
    opt: Optimizer, params: PyTree, grads: PyTree, state: State, as_updates: bool
) -> tuple[PyTree, State]:
    _check_fused(opt._config)
    return take_step(opt._config, params, grads, state, as_updates=as_updates)[:2]
