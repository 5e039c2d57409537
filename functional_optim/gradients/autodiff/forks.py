"""Finding the leaves whose flag can be true although the branch that computes their gradient is not taken.

Such a leaf cannot share a gradient buffer, since the buffer would then hold another leaf's gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

from functional_optim.gradients.autodiff.plans import NO_GRADIENT, Plan


class _Use(NamedTuple):
    """Whether a value flows into a branch, and whether it has more than one use on the way there."""

    branches: bool = False
    forks: bool = False


def forks(plan: Plan) -> list[bool]:
    """Whether each input may be reached although the branch that gives it its gradient is not taken.

    That happens only if the input, or a value between it and the branch, has a second use. That use may add
    nothing to the gradient, as `round` does.
    """
    return [use is not None and use.forks for use in _uses(plan, [_Use()] * len(plan.outputs))]


def _together(uses: Sequence[_Use | None]) -> _Use | None:
    found = [use for use in uses if use]
    if len(found) < 2:
        return found[0] if found else None
    branches = any(use.branches for use in found)
    return _Use(branches, branches)


def _uses(plan: Plan, outputs: Sequence[_Use | None]) -> list[_Use | None]:
    uses: dict[int, _Use | None] = {}

    def hand_on(values: Sequence[int], found: Sequence[_Use | None]) -> None:
        for value, use in zip(values, found, strict=True):
            if value != NO_GRADIENT:
                uses[value] = _together([uses.get(value), use])

    hand_on(plan.outputs, outputs)
    for step in reversed(plan.steps):
        results = [uses.get(value) for value in step.results]
        if not any(results):
            continue
        if step.kind == "call":
            hand_on(step.operands, _uses(step.bodies[0], results))
        elif step.kind == "branch":
            ends = [result and _Use() for result in results]
            inside = zip(*(_uses(body, ends) for body in step.bodies), strict=True)
            used = [[use for use in each if use] for each in inside]
            hand_on(step.operands, [_Use(True, any(u.forks for u in us)) if us else None for us in used])
        else:
            hand_on(
                step.operands, results if step.kind == "pairs" else [_together(results)] * len(step.operands)
            )
    return [uses.get(value) for value in plan.inputs]
