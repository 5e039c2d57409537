"""The interface between the engine and a scheduler."""

from collections.abc import Sequence
from typing import Any

import jax

from functional_optim.engine.options import ByValue, Options


class Scheduler(ByValue):
    """Changes each group's options as training goes on.

    `groups` holds the options of each `Group` in order, and last the optimizer's own, which govern the
    remaining leaves. `count` is the number of steps taken. `state` is `State.scheduler`.
    """

    def check(self, groups: Sequence[Options]) -> None:
        """Raises if the scheduler does not fit the groups. Their options are not evaluated yet."""

    def init(self, groups: Sequence[Options]) -> dict[str, Any]:
        """Returns the state that cannot be derived from the count."""
        return {}

    def overrides(self, groups: Sequence[Options], index: int, count: jax.Array, state: Any) -> Options:
        """Returns the options of group `index` that differ at the next step."""
        raise NotImplementedError

    def advance(self, groups: Sequence[Options], count: jax.Array, state: Any) -> Any:
        """Returns the state after the optimizer's step that brought the count to `count`."""
        return state

    def step(self, groups: Sequence[Options], count: jax.Array, state: Any, metric: Any) -> Any:
        """Returns the state after a call of `Optimizer.step_scheduler`."""
        raise ValueError(
            f"{type(self).__name__} follows the optimizer's count and cannot be stepped by hand."
        )

    def extend(self, groups: Sequence[Options], count: jax.Array, state: Any) -> Any:
        """Returns the state for `groups`, given that of an optimizer which lacked the last few `Group`s."""
        return state
