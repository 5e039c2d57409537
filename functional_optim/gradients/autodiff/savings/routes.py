"""Finding the inputs that a loss reaches through one switch and in no other way.

Only such a leaf may be left with a shared buffer, which holds its gradient if one of its own branches ran and
another leaf's otherwise. Any second use could make it present while the buffer is another's, and the backward
pass would not show that use if its slope is zero.
"""

import enum
from collections.abc import Sequence

from functional_optim.gradients.autodiff.presence import plans
from functional_optim.jax_compat.nesting import Work, finish


class Route(enum.IntEnum):
    """How a value may reach the outputs."""

    NONE = 0
    ONE_SWITCH = 1  # as one operand of one switch, perhaps after casts and reshapes
    OTHER = 2


def routes(plan: plans.Plan) -> list[Route]:
    """The route from each input of a plan to its outputs."""
    return finish(_routes(plan, [Route.OTHER] * len(plan.outputs)))


def _routes(plan: plans.Plan, outputs: Sequence[Route]) -> Work[list[Route]]:
    route_of: dict[int, Route] = {}

    def hand_on(values: Sequence[int], each: Sequence[Route]) -> None:
        for value, route in zip(values, each, strict=True):
            if value != plans.NO_GRADIENT and route:
                route_of[value] = Route.OTHER if value in route_of else route

    hand_on(plan.outputs, outputs)
    for step in reversed(plan.steps):
        results = [route_of.get(value, Route.NONE) for value in step.results]
        used = [Route.OTHER if route else Route.NONE for route in results]
        if not any(used):
            continue
        if step.is_view:
            hand_on(step.operands, results)
        elif isinstance(step, plans.Call | plans.ShardMap):
            hand_on(step.operands, (yield _routes(step.bodies[0], used)))
        elif isinstance(step, plans.Branch):
            inside = []
            for body in step.bodies:
                inside.append((yield _routes(body, used)))
            hand_on(step.operands, [Route(any(by_branch)) for by_branch in zip(*inside, strict=True)])
        else:
            hand_on(step.operands, [Route.OTHER] * len(step.operands))
    return [route_of.get(value, Route.NONE) for value in plan.inputs]
