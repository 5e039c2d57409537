"""Running a torch loop and its JAX port side by side, each as it is written."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from functional_optim.base.messages import describe
from functional_optim.base.types import PyTree, Shape
from functional_optim.engine.options import NON_NEGATIVE
from functional_optim.interop.layouts.layout import Layout
from functional_optim.testing.coverage import Coverage
from functional_optim.testing.loops.lockstep import LoopLockstep
from functional_optim.testing.loops.port import Port
from functional_optim.testing.loops.port_values import Layouts, Linker
from functional_optim.testing.loops.replay import Turns, axis_orders, squeezed
from functional_optim.testing.loops.running import Yielded
from functional_optim.testing.loops.twins import TorchLoops
from functional_optim.testing.precision import exact_products
from functional_optim.testing.report import Distances, Report, report_of


def compare_loops(
    torch_loop: Callable[[], Iterable[Mapping[str, Any]]],
    jax_loop: Callable[[Mapping[str, Any]], Iterable[Mapping[str, Any]]],
    *,
    layouts: Mapping[str, Layout | Callable[[PyTree], Layout]] | None = None,
    rtol: float = 0.0,
    waive: str | Iterable[str] = (),
) -> Report:
    """Runs two training loops in turn, and reports where what they yield first differs.

    Both are generator functions that yield dicts with the same names: once before they train, and then
    wherever they like. Each is called several times, so it must make whatever it changes. The port's calls of
    `jax.random` return what torch has drawn since the last yield.

    Args:
        torch_loop: Yields modules, optimizers, tensors and numbers, or dicts and lists of them.
        jax_loop: Is called with the first dict that `torch_loop` yields, to read its weights from. For a
            module it yields a tree of arrays, or a module of NNX or Equinox. For an optimizer it yields
            `(params, opt, state)`, a `TrainState` or an `nnx.Optimizer`.
        layouts: How a module maps to the JAX tree, under the name that it is yielded as. By default,
            `Layout(tree)`. If the shapes change, give a function that makes the layout from the tree.
        rtol: A further relative difference to accept in each value, moment and update.
        waive: What need not be checked: subjects such as `"buffers"`, or globs of the tensors concerned.

    Examples:
        >>> import torch
        >>> from functional_optim import interop, testing
        >>> def torch_loop():
        ...     model = torch.nn.Linear(2, 1)
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ...     yield {"model": model, "optimizer": optimizer}
        ...     model(torch.randn(2)).sum().backward()
        ...     optimizer.step()
        ...     yield {"model": model, "optimizer": optimizer}
        >>> def jax_loop(start):
        ...     params, opt, state = interop.from_torch(start["model"], start["optimizer"])
        ...     yield {"model": params, "optimizer": (params, opt, state)}
        ...     x = jax.random.normal(jax.random.key(0), (2,))
        ...     grads = fo.grad(lambda p: jnp.sum(p["weight"] @ x + p["bias"]))(params)
        ...     params, state = opt.step(params, grads, state)
        ...     yield {"model": params, "optimizer": (params, opt, state)}
        >>> testing.compare_loops(torch_loop, jax_loop).check()
    """
    NON_NEGATIVE("rtol", rtol)
    coverage = Coverage(waive)
    for name, loop in {"torch_loop": torch_loop, "jax_loop": jax_loop}.items():
        if not callable(loop):
            raise TypeError(
                f"{name} is {describe(loop)}; expected the generator function itself, which is run several "
                "times."
            )
    layouts = {} if layouts is None else layouts
    if not isinstance(layouts, Mapping) or not all(
        isinstance(x, Layout) or callable(x) for x in layouts.values()
    ):
        raise TypeError(
            f"layouts is {layouts!r}; expected a dict, such as {{'model': interop.Layout(params)}}."
        )
    attempt = functools.partial(_attempt, torch_loop, jax_loop, layouts, rtol, coverage)
    return _with_right_turns(attempt).report


class _Outcome(NamedTuple):
    """One comparison's report, and the squeezed shapes of the draws in the code that it blames."""

    report: Report
    drawn: list[Shape]


def _attempt(
    torch_loop: Callable[[], Iterable[Yielded]],
    jax_loop: Callable[[Yielded], Iterable[Yielded]],
    layouts: Layouts,
    rtol: float,
    coverage: Coverage,
    turns: Turns,
) -> _Outcome:
    coverage = copy.deepcopy(coverage)  # each attempt has gaps of its own
    with contextlib.ExitStack() as stack:
        stack.enter_context(exact_products())
        loops = TorchLoops(torch_loop, stack)
        port = stack.enter_context(contextlib.closing(Port(jax_loop, loops, turns)))
        lockstep = LoopLockstep(loops, port, Linker(layouts), rtol, coverage)
        finding = lockstep.run()
    curves = lockstep.curves if lockstep.curves else [Distances(0.0, 0.0)]  # the first yields may not fit
    report = report_of(finding, curves, coverage, ending="")
    return _Outcome(report, [] if finding is None else [squeezed(shape) for shape in finding.drawn])


def _with_right_turns(attempt: Callable[[Turns], _Outcome]) -> _Outcome:
    """Compares again with a draw's axes of equal size in other orders, while that clears the code at fault.

    A shape cannot tell which of such axes is which. No wrong port gains by this: the numbers are independent,
    so each order is as likely a draw as torch's, and their probabilities are turned with them.
    """
    turns: dict[Shape, int] = {}
    outcome = attempt(turns)
    while untried := [shape for shape in outcome.drawn if shape not in turns]:
        shape = untried[0]
        turns[shape] = 0
        for turn in range(1, len(axis_orders(shape, shape))):
            other = attempt(turns | {shape: turn})
            if _gets_further(other, outcome, shape):
                turns[shape], outcome = turn, other
                break
    return outcome


def _gets_further(other: _Outcome, outcome: _Outcome, shape: Shape) -> bool:
    if other.report.step is None or outcome.report.step is None:
        return other.report.ok
    if other.report.step != outcome.report.step:
        return other.report.step > outcome.report.step
    return shape not in other.drawn and other.report.cause != "draws"
