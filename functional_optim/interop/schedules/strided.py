"""Schedulers whose position is not the optimizer's count, as under Accelerate or Lightning."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from functional_optim.base.types import PyTree
from functional_optim.engine.options import Options
from functional_optim.engine.schedule import Scheduled, Scheduler
from functional_optim.interop.schedules.timetable import Timetable
from functional_optim.schedulers.arguments import LONGEST


@dataclasses.dataclass(frozen=True, eq=False)
class Paced(Scheduler):
    """Shows `scheduler` its position in place of the optimizer's count."""

    scheduler: Scheduler

    def position(self, count: jax.Array | int) -> jax.Array:
        """How often torch has stepped the scheduler after `count` of the optimizer's steps."""
        raise NotImplementedError

    def check(self, groups: Sequence[Options]) -> None:
        self.scheduler.check(groups)

    def init(self, groups: Sequence[Options]) -> PyTree:
        return self.scheduler.init(groups)

    def act_on(
        self, targets: Sequence[Scheduled], groups: Sequence[Options], count: jax.Array, state: PyTree
    ) -> list[Options]:
        return self.scheduler.act_on(targets, groups, self.position(count), state)

    def advance(self, groups: Sequence[Options], count: jax.Array, state: PyTree) -> PyTree:
        return self.scheduler.advance(groups, self.position(count), state)

    def extend(self, groups: Sequence[Options], count: jax.Array, state: PyTree) -> PyTree:
        return self.scheduler.extend(groups, self.position(count), state)


@dataclasses.dataclass(frozen=True, eq=False)
class Strided(Paced):
    """Takes `stride` steps with each of the optimizer's."""

    stride: int

    def position(self, count: jax.Array | int) -> jax.Array:
        return jnp.minimum(count, LONGEST // self.stride) * self.stride


@dataclasses.dataclass(frozen=True, eq=False)
class OnTimetable(Paced):
    """Takes a step whenever `timetable` has one."""

    timetable: Timetable

    def position(self, count: jax.Array | int) -> jax.Array:
        return self.timetable.position(count)
