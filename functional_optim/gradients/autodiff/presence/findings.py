"""What the core finds for the inputs of a loss."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.presence import flags, plans
from functional_optim.gradients.autodiff.presence.flags import Flag, Listing
from functional_optim.gradients.autodiff.presence.plans import Plan, Step
from functional_optim.gradients.autodiff.presence.reach import Outline, Reach
from functional_optim.gradients.autodiff.presence.walk import Walk
from functional_optim.gradients.slices import varying_rank
from functional_optim.jax_compat.mesh_axes import replicated, stacked_over_devices, varying_axes
from functional_optim.jax_compat.nesting import finish


@dataclasses.dataclass(frozen=True)
class Presence:
    """Where one input has a gradient.

    Attributes:
        flag: `True`, a scalar boolean, or a boolean for each slice.
        rows: The indices of the rows that have one, with -1 for unused entries, if it is only looked up.
    """

    flag: Any
    rows: jax.Array | None = None


class Findings(NamedTuple):
    """The `Presence` of each input that the loss may reach, and whether it always `reaches_every_lookup`."""

    inputs: dict[int, Presence]
    reaches_every_lookup: bool


def find(
    plan: Plan, notes: Sequence[Any], axes: frozenset[Any], sparse: frozenset[int], types: Sequence[Any]
) -> Findings:
    """Walks a plan back from its one output. Call it after the backward pass, which shows what rules return.

    Args:
        plan: The plan of a loss.
        notes: Its notes.
        axes: The named axes along which devices must agree on whether a whole input is reached.
        sparse: The inputs that may get rows, or a flag for each slice.
        types: The type of each input's gradient.
    """
    outline = Outline()
    presences, wanted = {}, []
    for i, reach in enumerate(finish(outline.body(plan, [Reach(True, True)]))):
        flag = reach.served if i in sparse else flags.whole(reach.served)
        if flag is True:
            presences[i] = Presence(True)
        elif flag is not False:
            wanted.append((i, flag.is_certain, i in sparse))
    if wanted:
        names = tuple(sorted(axes, key=str))
        followed = _follow_notes(_settled(plan), tuple(wanted), outline.has_cuts, names, list(notes))
        for i, (flag, rows) in followed.items():
            presences[i] = _typed_like(types[i], flag, rows)
    return Findings(presences, not outline.skips_rows)


def _typed_like(gradient: Any, flag: Any, rows: Any) -> Presence:
    """Inside a `shard_map`, JAX sums a replicated leaf's gradient over the devices, so presence follows."""

    def summed_axes(part: jax.Array) -> tuple[Any, ...]:
        return tuple(sorted(varying_axes(jax.typeof(part)) - varying_axes(gradient), key=str))

    if rows is not None and summed_axes(rows):
        rows = stacked_over_devices(rows, summed_axes(rows)).ravel()
    return Presence(True if flag is None else flags.on_any_device(flag, summed_axes(flag)), rows)


def _settled(plan: Plan) -> Plan:
    """Replaces each intercepted rule with its answer, so that the same loss gives the same plan again."""

    def settled(step: Step) -> Step:
        if isinstance(step, plans.Rule) and not isinstance(step.rule, frozenset):
            return dataclasses.replace(step, rule=step.rule.answer or frozenset())
        return step

    return plans.plan(plan.inputs, plan.outputs, list(map(settled, plan.steps)), plan.kinds)


# The jit is for calls outside any other, which would otherwise compile each scan of the walk every time.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _follow_notes(
    plan: Plan, wanted: tuple[tuple[int, bool, bool], ...], has_cuts: bool, axes: tuple[Any, ...], notes: Any
) -> dict[int, tuple[Any, Any]]:
    """The flag, or `None` for `True`, and the rows of each `(input, is_certain, is_sparse)` in `wanted`."""
    inputs = finish(Walk(Outline(), axes).body(plan, [Reach(True, has_cuts)], list(map(replicated, notes))))
    wholes = [jnp.asarray(flags.whole(inputs[i].served)) for i, _, _ in wanted]
    if axes:  # one collective for all
        wholes = list(flags.on_any_device(jnp.stack(wholes), axes))
    followed: dict[int, tuple[Any, Any]] = {}
    for (i, is_certain, is_sparse), whole in zip(wanted, wholes, strict=True):
        flag: Flag = inputs[i].served
        if is_sparse and not isinstance(flag, Listing) and (rank := varying_rank(flag)):
            followed[i] = flag.reshape(flag.shape[:rank]), None
        else:
            followed[i] = None if is_certain else whole, flag.indices if isinstance(flag, Listing) else None
    return followed
