"""Schedulers that are functions of an index, and how the engine evaluates them.

Most have a closed form. The others, which are `MultiplicativeLR` and some combinations, depend on the rate
that the previous step left. For those the state holds the latest point of torch's recursion, as a cache: if
the count is set to anything else, the recursion catches up. So the count alone positions every curve.
"""

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp

from functional_optim.engine.options import Options
from functional_optim.schedulers.arguments import LONGEST, Checked
from functional_optim.schedulers.arithmetic import real

Values: TypeAlias = dict[str, Any]
"""One group's `lr`, and its `momentum` if that is cycled."""


def select(condition: Any, chosen: Values, otherwise: Values) -> Values:
    """`jnp.where` for each value."""
    return {name: jnp.where(condition, chosen[name], otherwise[name]) for name in otherwise}


class Curve(Checked):
    """A scheduler whose values depend only on its index, which torch calls the epoch.

    A subclass defines `at`. The default recursion ignores the previous rate. All these formulas are for
    the copy that `bind` returns.
    """

    last_epoch: int
    base: Any

    @property
    def closed(self) -> bool:
        """Whether `at` gives the values."""
        return True

    @property
    def treats_groups_alike(self) -> bool:
        parts = (part for part in jax.tree.leaves(vars(self)) if isinstance(part, Curve))
        return self.closed and not self.lists() and all(part.treats_groups_alike for part in parts)

    @property
    def separable(self) -> bool:
        """Whether `at` is also right inside a `SequentialLR`, and no other part depends on this one."""
        return self.closed

    @property
    def scales(self) -> bool:
        """Whether the rate is the group's own times `multiplier`."""
        return False

    @property
    def start(self) -> int:
        """The index at count 0."""
        return self.last_epoch + 1

    def bind(self, index: int, notes: dict[str, Any]) -> Self:
        """Returns a copy for one group.

        `notes` holds the keys that torch's schedulers write into that group and read from it, such as
        `initial_lr`.
        """
        return self.for_group(index).evolve(base=notes.setdefault("initial_lr", notes["lr"]))

    def multiplier(self, epoch: Any) -> Any:
        """The rate, as a multiple of the group's own."""
        raise NotImplementedError

    def at(self, epoch: Any) -> Values:
        """The closed form."""
        return {"lr": self.base * self.multiplier(epoch)}

    def follow(self, values: Values, epoch: Any) -> Values:
        """One step of the recursion."""
        return {**values, **self.at(epoch)}

    def begin(self, values: Values) -> Values:
        """The step to index 0 with which a scheduler starts."""
        return self.follow(values, 0)

    def construct(self, values: Values) -> Values:
        """What torch's constructor does to the group."""
        return self.begin(values)

    def restart(self, values: Values) -> Values:
        """The step with which `SequentialLR` hands over to this scheduler."""
        return {**values, **self.at(0)}

    def ahead(self) -> Self:
        """This scheduler as the first part of a `SequentialLR`, which takes its first step again."""
        return self

    def init(self, groups: Sequence[Options]) -> dict[str, Any]:
        return self.extend(groups, jnp.zeros((), jnp.int32), {})

    def extend(self, groups: Sequence[Options], count: jax.Array, state: Any) -> Any:
        return {} if self.closed else self._recur(len(groups), count, None)

    def advance(self, groups: Sequence[Options], count: jax.Array, state: Any) -> Any:
        return state if self.closed else self._recur(len(groups), count, state)

    def overrides(
        self, groups: Sequence[Options], indices: Sequence[int], count: jax.Array, state: Any
    ) -> list[Options]:
        self.check_covers(max(indices, default=0))
        if self.closed:
            values = [self.bind(i, {"lr": groups[i]["lr"]}).at(self._index(count)) for i in indices]
        else:
            state = self._recur(len(groups), count, state)
            values = [_row(state, i) for i in indices]
            for i, row in zip(indices, values, strict=True):
                offset, unit = row["lr"]
                row["lr"] = offset + (unit - offset) * groups[i]["lr"]
        return [_as_options(row, groups[i]) for i, row in zip(indices, values, strict=True)]

    def _index(self, count: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.asarray(count, jnp.int32), LONGEST - max(self.start, 0)) + self.start

    def _recur(self, size: int, count: jax.Array, state: Any) -> dict[str, jax.Array]:
        """Brings the state of `size` groups to `count`: from where it is, or else from the beginning."""
        # Every recursion gives `a + b * lr` for the group's own lr. Running it for an lr of 0 and of 1 finds
        # a and b. The real lr can then be traced, scheduled or changed, as it can under a closed form.
        probes = real([0.0, 1.0])
        curves = [self.bind(i, {"lr": probes}) for i in range(size)]
        first = _packed(jnp.zeros((), jnp.int32), [curve.construct({"lr": probes}) for curve in curves])
        state = first if state is None else state
        self.check_state(state, {name: value.shape for name, value in first.items()})
        target = self._index(count)

        def follow(state: Any) -> Any:
            epoch = state["index"] + 1
            return _packed(epoch, [curve.follow(_row(state, i), epoch) for i, curve in enumerate(curves)])

        gap = target - state["index"]
        if not isinstance(gap, jax.core.Tracer) and int(gap) in (0, 1):  # outside jit, compile no loop
            return follow(state) if gap else state
        return jax.lax.while_loop(lambda s: s["index"] < target, follow, select(gap < 0, first, state))


def _packed(index: jax.Array, rows: Sequence[Values]) -> dict[str, jax.Array]:
    state = {"index": index, "lr": jnp.stack([jnp.broadcast_to(real(row["lr"]), (2,)) for row in rows])}
    if "momentum" in rows[0]:
        state["momentum"] = jnp.stack([real(row["momentum"]) for row in rows])
    return state


def _row(state: Any, index: int) -> Values:
    return {name: value[index] for name, value in state.items() if name != "index"}


def _as_options(values: Values, options: Options) -> Options:
    values = {name: real(value) for name, value in values.items()}
    if "momentum" in values and "betas" in options:
        values["betas"] = (values.pop("momentum"), *options["betas"][1:])
    return values
