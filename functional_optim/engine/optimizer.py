"""The optimizer object that users hold."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
import optax

from functional_optim.base.messages import describe
from functional_optim.base.paths import flatten, unboxed
from functional_optim.base.patterns import check_pattern
from functional_optim.base.types import Grads, GradsLike, Hyperparameter, Params, Pattern, PyTree, Stacked
from functional_optim.engine import fusion, optax_protocol
from functional_optim.engine.config import Config
from functional_optim.engine.conversion import convert_state
from functional_optim.engine.edits import RowEdits
from functional_optim.engine.extension import extend_state
from functional_optim.engine.group_schedules import GroupSchedulers
from functional_optim.engine.groups import Group, Member
from functional_optim.engine.minimizing import Minimized, minimize
from functional_optim.engine.nnx_state import in_variables, is_in_variables
from functional_optim.engine.options import NON_NEGATIVE, Options, boolean
from functional_optim.engine.resolution import by_leaf
from functional_optim.engine.rule import Rule
from functional_optim.engine.schedule import Scheduler
from functional_optim.engine.shards import checked_axis_name
from functional_optim.engine.slots import init_state
from functional_optim.engine.state import State, check_layout
from functional_optim.engine.step import Metrics, Stepped, check_before_jit, take_step
from functional_optim.engine.storage import Storage
from functional_optim.gradients import lifecycle
from functional_optim.gradients.leaves import unzeroed
from functional_optim.gradients.slices import check_stacked
from functional_optim.jax_compat.lowering import INLINE_WHILE_TRACING


@jax.tree_util.register_pytree_node_class
class Optimizer(optax.GradientTransformationExtraArgs):
    """A rule with its options. It is immutable, compares by value, and is also an optax transformation.

    Call a constructor such as `fo.adamw`, unless you have written a `Rule` of your own. Every constructor
    takes the keyword arguments below.

    Args:
        rule: The arithmetic.
        options: The rule's options and their values.
        groups: `Group`s of parameters with other options.
        frozen: A pattern of parameters that are never trained. They get no slots, their gradients are
            ignored, and they may have any dtype.
        stacked: `{pattern: axis or axes}`. Each slice along those axes is a parameter of its own, with its
            own flag and step count. A numeric option may then be an array with a value for each slice.
        scheduler: One of `fo.schedulers`.
        max_grad_norm: Clips the present gradients to this joint 2-norm, inside the step.
        skip_nonfinite: Skips a step in which a present gradient holds NaN or infinity, and counts it in
            `state.skipped`.
        hold_schedule_on_skip: Leaves `state.count`, and so the schedules, where they are in a skipped step.
        axis_name: Inside `shard_map`, the axis or axes over which the model is sharded. Clipping, the finite
            check, a scaler and the metrics then cover all shards. `()` declares that each device steps alone.
        fused: `None` picks the fastest path, `False` the plain XLA one, and `True` raises where there is
            no one-pass path.
        master_weights: Keeps and updates a float32 copy of each half-precision parameter. `"compact"` keeps
            only the 16 bits of it that a bfloat16 parameter lacks. A weight that you change between steps
            wins over its copy.
        moment_dtype: `jnp.bfloat16` stores float32 slots in half the bytes, and `jnp.int8` in about a
            quarter. Both round at random, and so leave PyTorch's exact trajectory. A rule whose slots
            would not stay sound refuses it.

    Examples:
        >>> opt, params = fo.sgd(lr=0.5), {"w": jnp.ones(2)}
        >>> params, state = opt.step(params, {"w": jnp.ones(2)}, opt.init(params))
        >>> params["w"].tolist()
        [0.5, 0.5]
    """

    _config: Config
    _parts: tuple[list[jax.Array], Config]

    def __new__(
        cls,
        rule: Rule,
        options: Options,
        *,
        groups: Sequence[Group] = (),
        frozen: Pattern | None = None,
        stacked: Stacked | None = None,
        scheduler: Scheduler | None = None,
        max_grad_norm: Hyperparameter | None = None,
        skip_nonfinite: bool = False,
        hold_schedule_on_skip: bool = False,
        axis_name: str | Sequence[str] | None = None,
        fused: bool | None = None,
        master_weights: bool | Literal["compact"] = False,
        moment_dtype: jax.typing.DTypeLike | None = None,
    ) -> "Optimizer":
        if not isinstance(rule, Rule):
            raise TypeError(f"rule is {rule!r}; expected an instance of a subclass of fo.Rule.")
        if not isinstance(options, Mapping):
            raise TypeError(f"options is {options!r}; expected a dict, such as {{'lr': 0.001}}.")
        if not isinstance(groups, list | tuple) or not all(isinstance(group, Group) for group in groups):
            raise TypeError(f"groups is {groups!r}; expected a list of fo.Group.")
        scheduler = _with_those_of_groups(_checked_scheduler(scheduler), groups)
        stacks = check_stacked(stacked)
        rest = Member.checked(None, rule, options, {}, stacked=bool(stacks))
        members = (*(_member(group, rest, bool(stacks)) for group in groups), rest)
        if scheduler is not None:
            scheduler.check([member.options for member in members])
        config = Config(
            members,
            scheduler,
            max_grad_norm=None if max_grad_norm is None else NON_NEGATIVE("max_grad_norm", max_grad_norm),
            skip_nonfinite=boolean("skip_nonfinite", skip_nonfinite),
            fused=None if fused is None else boolean("fused", fused),
            frozen=None if frozen is None else check_pattern(frozen),
            stacked=stacks,
            hold_schedule_on_skip=boolean("hold_schedule_on_skip", hold_schedule_on_skip),
            axis_name=checked_axis_name(axis_name),
            **Storage.checked(master_weights=master_weights, moment_dtype=moment_dtype),
        )
        for member in members:
            where = "its parameters" if member is rest else f"the group {member.pattern!r}"
            config.storage_of(member).check(member.rule, member.options, where)
        return from_config(config)

    def init(self, params: PyTree) -> State:
        """Returns the state for `params`, sharded like them."""
        if optax_protocol.is_placeholder(params):
            return optax_protocol.placeholder_state(self._config, params)
        fusion.check_fused(self._config)
        return init_state(self._config, params)

    def step(self, params: Params, grads: GradsLike, state: State) -> tuple[Params, State]:
        """Returns the parameters and state after one step. A leaf whose gradient is absent keeps every bit.

        The call is pure. To update in place, donate `params` and `state` to the `jit` around it.
        """
        check_before_jit(self._config, params, grads, state)
        return traced_step(self, params, unzeroed(grads), state)[:2]

    def step_with_metrics(
        self, params: Params, grads: GradsLike, state: State
    ) -> tuple[Params, State, Metrics]:
        """`step`, which also returns the gradients' norm, whether it was skipped, and the rates that it used.

        With `max_grad_norm=` or `skip_nonfinite=`, the norm costs no further read of the gradients.
        """
        check_before_jit(self._config, params, grads, state, reads_all=True)
        params, state, _, metrics = traced_step(self, params, unzeroed(grads), state, with_metrics=True)
        return params, state, metrics

    def minimize(
        self,
        f: Callable[..., object],
        params: Params,
        state: State,
        /,
        *args: object,
        has_aux: bool = False,
        sparse: Pattern | None = None,
        **kwargs: object,
    ) -> tuple[Params, State, Minimized]:
        """`step` on the gradients of `f(params, *args, **kwargs)`, without holding them all at once.

        Under `jit`, each layer of a `scan` is updated as soon as its gradient exists. Other leaves take the
        ordinary path. With `max_grad_norm=` or `skip_nonfinite=`, the backward scan runs twice: once for the
        norm, and once to update. The optimizer's frozen leaves are not differentiated.

        Args:
            f: Returns a real scalar, or a pair of that and anything else under `has_aux`.
            params: The parameters, or an NNX module. Donate them and the state to the `jit`.
            state: The state. For a module, it may be made for `nnx.state(module, nnx.Param)`.
            *args: Further arguments of `f`.
            has_aux: Whether `f` returns `(loss, aux)`.
            sparse: As for `fo.grad`.
            **kwargs: Keyword arguments of `f`.

        Returns:
            The new parameters, the new state, and a result with the fields `loss`, `aux` and `metrics`.

        Examples:
            >>> opt, params = fo.sgd(lr=0.25), jnp.array([3.0, 4.0])
            >>> params, state, result = opt.minimize(lambda w: w @ w, params, opt.init(params))
            >>> params.tolist(), float(result.loss), float(result.metrics.grad_norm)
            ([1.5, 2.0], 25.0, 10.0)
        """
        fusion.check_fused(self._config)
        ordinary_step = functools.partial(traced_step, self, with_metrics=True)
        return minimize(self._config, ordinary_step, f, (params, *args), kwargs, state, has_aux, sparse)

    def update(
        self,
        updates: GradsLike,
        state: State,
        params: PyTree = None,
        *,
        present: PyTree = None,
        **extra_args: object,
    ) -> tuple[PyTree, State]:
        """optax's form of `step`: returns dense updates for `optax.apply_updates`, and the new state.

        An update has its parameter's dtype, or float32 if that parameter has a master.

        Args:
            updates: The gradients, with any kind of leaf, under optax's name for them.
            state: The state.
            params: The parameters. They may be left out if no update depends on them, as with `fo.adam`
                without weight decay.
            present: Flags for dense gradients, as `fo.densify` returns them.
            **extra_args: Ignored. They are meant for other transformations in an `optax.chain`.
        """
        grads = updates
        optax_protocol.check_last_in_chain(state)
        if present is not None:
            optax_protocol.check_not_under_multi_steps()
            grads = lifecycle.mask(grads, present)
        grads = unzeroed(grads)
        if params is None and isinstance(state, State):
            params = optax_protocol.stand_in_params(self._config, grads, state)
        params = optax_protocol.trained_part(params, state)
        check_before_jit(self._config, params, grads, state)
        return traced_step(self, params, grads, state, as_updates=True)[:2]

    def zero_grad(self, grads: Grads, set_to_none: bool | None = None) -> Grads:
        """`fo.zero_grad`, with this optimizer's default where `set_to_none` is left out."""
        return lifecycle.zero_grad(grads, self._config.set_to_none if set_to_none is None else set_to_none)

    def extend(
        self,
        state: State,
        old_params: PyTree,
        params: PyTree,
        *,
        rows: RowEdits | None = None,
        drop: Pattern | None = None,
    ) -> State:
        """Returns a state for `params`, which is `old_params` with leaves or rows added, removed or copied.

        Old leaves keep their state, and new ones start afresh, as with `add_param_group`. Call it on the
        optimizer that will go on, which may have further groups after the old ones.

        Args:
            state: The state for `old_params`.
            old_params: The parameters before the edit.
            params: The parameters after it.
            rows: `{pattern: source}` for the leaves whose rows were edited. `source[i]` is the old row that
                row `i` continues, or -1 for a new row. Rows lie along axis 0; for other axes, give
                `{axis: source}` in place of `source`. A leaf keeps its step count, and a new slice of a
                stack starts at 0.
            drop: A pattern of old leaves whose state is discarded. One that is still there starts afresh.

        Examples:
            >>> opt, old = fo.sgd(momentum=0.9), {"w": jnp.array([1.0, 2.0])}
            >>> old, state = opt.step(old, old, opt.init(old))
            >>> state = opt.extend(state, old, {"w": jnp.ones(3)}, rows={"w": [1, 1, -1]})
            >>> state.slots["momentum_buffer"]["w"].tolist()
            [2.0, 2.0, 0.0]
        """
        if not is_in_variables(state):
            return extend_state(self._config, state, old_params, params, rows, drop)
        return in_variables(extend_state(self._config, unboxed(state), old_params, params, rows, drop), state)

    def convert(self, params: Params, state: State) -> tuple[Params, State]:
        """Converts a state made with another `moment_dtype` or `master_weights` to this optimizer's.

        It returns the parameters too, since a compact master is partly stored in them.
        """
        return convert_state(self._config, params, state)

    def step_scheduler(self, state: State, metric: jax.typing.ArrayLike | None = None) -> State:
        """Steps a scheduler that does not follow the count, such as `ReduceLROnPlateau` with its metric."""
        config = self._config
        if config.scheduler is None:
            raise ValueError("This optimizer has no scheduler to step; pass scheduler= to its constructor.")
        count, before = unboxed((state.count, state.scheduler))  # nnx.Optimizer boxes each array
        after = flatten(config.scheduler.step(config.unscheduled(count), count, before, metric)).by_path()
        stored = flatten(state.scheduler)
        return state._replace(scheduler=stored.rebuild(after[path] for path in stored.paths))

    def hyperparams(self, state: State, group: Pattern | int | None = None) -> dict[str, Any]:
        """Returns the options that the next step will use, with schedules and the scheduler applied.

        Args:
            state: The state.
            group: A group's pattern or its position in `groups`. By default, the leaves in no group.
        """
        index = _member_index(self._config, group)
        return dict(self._config.options_at([index], *unboxed((state.count, state.scheduler)))[index])

    def learning_rate(self, state: State, group: Pattern | int | None = None) -> jax.Array | float:
        """Returns the `lr` of `hyperparams`."""
        return self.hyperparams(state, group)["lr"]

    def step_counts(self, params: PyTree, state: State) -> dict[str, jax.Array]:
        """Returns the number of steps that each leaf, or each of its slices, has taken, under its path."""
        flat, state = flatten(params), unboxed(state)
        stacks = check_layout(state, flat)
        return dict(zip(flat.paths, by_leaf(abs(state.steps), stacks), strict=True))

    def active_path(self, params: PyTree = None) -> Literal["cpu-kernel", "xla"]:
        """Says which path `step` takes for parameters on the devices of `params`, or on the default one.

        The answer is `"cpu-kernel"` if the kernel updates any of them. It never does under `vmap`, `grad`
        or `jax.export`.
        """
        return fusion.active_path(self._config, params)

    def tree_flatten(self) -> tuple[list[jax.Array], Config]:
        """The hyperparameters that are arrays are the leaves, so an optimizer can pass through `jit`."""
        return self._parts

    @classmethod
    def tree_unflatten(cls, static: Config, arrays: Sequence[jax.Array]) -> "Optimizer":
        """Undoes `tree_flatten`."""
        return from_config(static.join(arrays), (list(arrays), static))

    @classmethod
    def _make(cls, functions: Iterable[Callable[..., PyTree]]) -> optax.GradientTransformationExtraArgs:
        """What `_replace` and `copy.replace` return: a plain transformation, as `step` would not follow."""
        return optax.GradientTransformationExtraArgs(*functions)

    def __iter__(self) -> Iterator[Callable[..., PyTree]]:
        return iter((self.init, self.update))

    def __getitem__(self, index: Any) -> Any:
        return (self.init, self.update)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimizer) and self._config == other._config

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._config)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"An optimizer is immutable; build another to change {name!r}.")

    def __reduce__(self) -> tuple[Callable[[Config], "Optimizer"], tuple[Config]]:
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


def from_config(config: Config, parts: tuple[list[jax.Array], Config] | None = None) -> Optimizer:
    """Wraps a configuration that is already checked."""
    optimizer: Any = tuple.__new__(Optimizer, (None, None))  # iteration and indexing give the two methods
    optimizer.__dict__.update(_config=config, _parts=parts or config.split())
    return optimizer


def config_of(optimizer: object) -> Config:
    """An optimizer's configuration, for the package's other modules."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"The optimizer is {describe(optimizer)}; expected an fo.Optimizer.")
    return optimizer._config


def _member(group: Group, rest: Member, stacked: bool) -> Member:
    if group.optimizer is not None:
        config = config_of(group.optimizer)
        rest = config.members[-1]
        if config != Config((rest,), config.scheduler):
            raise ValueError(
                f"In the group {group.pattern!r}: the optimizer is {group.optimizer!r}; expected only a "
                "rule's own options and a scheduler. Give groups, clipping and so on to the outer optimizer."
            )
    changes = {name: value for name, value in group.options.items() if name != "scheduler"}
    return Member.checked(group.pattern, rest.rule, rest.options, changes, stacked=stacked)


def _member_index(config: Config, group: Pattern | int | None) -> int:
    """The position of a group. The last member, for the leaves in no group, has the pattern `None`."""
    patterns = [member.pattern for member in config.members]
    if isinstance(group, int | np.integer):
        if 0 <= group < len(patterns):
            return int(group)
    elif group is None:
        return len(patterns) - 1
    elif (pattern := check_pattern(group)) in patterns:
        return patterns.index(pattern)
    raise ValueError(f"group is {group!r}; expected None, or one of {patterns[:-1]} or its position.")


def _checked_scheduler(scheduler: object) -> Scheduler | None:
    if not isinstance(scheduler, Scheduler | None):
        raise TypeError(f"scheduler is {scheduler!r}; expected one of fo.schedulers. A function goes in lr=.")
    return scheduler


def _with_those_of_groups(outer: Scheduler | None, groups: Sequence[Group]) -> Scheduler | None:
    """`outer`, or one scheduler for it and for those that groups have of their own."""
    schedulers, owners = [outer], []
    for group in groups:
        inner = None if group.optimizer is None else config_of(group.optimizer).scheduler
        if "scheduler" in group.options or inner is not None:
            owners.append(len(schedulers))
            schedulers.append(_checked_scheduler(group.options.get("scheduler", inner)))
        else:
            owners.append(0)
    if len(schedulers) == 1 or not any(schedulers):
        return outer
    return GroupSchedulers(tuple(schedulers), (*owners, 0))


# Inlined while tracing, so that the CPU kernel sees in which order the caller computes the gradients.
@functools.partial(jax.jit, static_argnames=("as_updates", "with_metrics"), inline=INLINE_WHILE_TRACING)
def traced_step(opt: Optimizer, params: PyTree, grads: Grads, state: State, **options: Any) -> Stepped:
    """`take_step`, which has the options, traced once for each type of arguments."""
    fusion.check_fused(opt._config)
    return take_step(opt._config, params, grads, state, **options)
