"""When a loop steps its scheduler, if that is not after equally many of the optimizer's steps each time."""

import dataclasses
from fractions import Fraction

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Season:
    """Successive epochs that are alike. A tick is a moment at which the loop may step the scheduler.

    Attributes:
        first_step: The optimizer's steps before these epochs.
        first_tick: The ticks before them.
        steps_per_epoch: The optimizer's steps in each.
        ticks_per_epoch: The ticks in each, with any at its very end.
        steps_per_tick: The steps from an epoch's start to its first tick, and from there to the next.
    """

    first_step: int
    first_tick: int
    steps_per_epoch: int
    ticks_per_epoch: int
    steps_per_tick: int


@dataclasses.dataclass(frozen=True)
class Timetable:
    """The scheduler is stepped at every `frequency`-th tick. The last season never ends."""

    seasons: tuple[Season, ...]
    frequency: int = 1

    def position(self, count: jax.Array | int) -> jax.Array:
        """The scheduler's steps after `count` of the optimizer's."""
        ticks = jnp.zeros_like(count)
        for season in self.seasons:
            epochs, steps = divmod(count - season.first_step, season.steps_per_epoch)
            in_season = epochs * season.ticks_per_epoch + steps // season.steps_per_tick
            ticks = jnp.where(count >= season.first_step, season.first_tick + in_season, ticks)
        return ticks // self.frequency

    def epochs_between(self, first: int, last: int) -> Fraction:
        """The epochs that pass from one count to another, with a fraction for a part of one."""
        passed = Fraction()
        ends = [season.first_step for season in self.seasons[1:]]
        for season, end in zip(self.seasons, [*ends, last], strict=True):
            steps = min(end, last) - max(season.first_step, first)
            passed += Fraction(max(steps, 0), season.steps_per_epoch)
        return passed
