"""Running a torch model and its JAX port side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec

import optax

from functional_optim.base.messages import describe
from functional_optim.base.types import PyTree
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.options import NON_NEGATIVE
from functional_optim.engine.state import State
from functional_optim.interop.layouts.layout import Layout, filled, layout_or_flat, leaves_of, mapping_of
from functional_optim.interop.schedules.pairing import have_had_one
from functional_optim.interop.state.param_groups import as_list, groups_of, identify
from functional_optim.interop.torch_types import LiveOptimizer, LiveScheduler
from functional_optim.interop.weights import is_module, read_weights
from functional_optim.testing.buffers import Buffers
from functional_optim.testing.coverage import Coverage
from functional_optim.testing.gaps import Gaps
from functional_optim.testing.jax_port import JaxPort, Loss, ValueAndGrad
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.lockstep import Lockstep
from functional_optim.testing.precision import exact_products, in_full_precision, plain_batch, precision_of
from functional_optim.testing.report import Distances, Finding, Report, report_of
from functional_optim.testing.rounding import Rounding, distance
from functional_optim.testing.torch_run import TorchLoss, TorchModel, TorchRun
from functional_optim.testing.twins import TorchRuns

P = ParamSpec("P")


def compare(
    model: TorchModel,
    optimizer: LiveOptimizer | Sequence[LiveOptimizer],
    torch_loss: TorchLoss[TorchModel],
    jax_loss: Loss,
    opt: Optimizer | optax.GradientTransformation,
    batches: Iterable[PyTree],
    *,
    scheduler: LiveScheduler | Sequence[LiveScheduler] | None = None,
    before_step: Callable[[TorchModel], object] | None = None,
    params: PyTree = None,
    state: State | optax.OptState | None = None,
    layout: Layout | None = None,
    buffers: PyTree | Layout = None,
    value_and_grad: ValueAndGrad | None = None,
    rtol: float = 0.0,
    waive: str | Iterable[str] = (),
) -> Report:
    """Trains copies of a torch model and its port on the same batches, and reports where they first differ.

    No argument is changed. A difference counts only if it is well beyond what other rounding does to that
    quantity in torch. Both sides multiply matrices in full precision, without TF32. For a loop that is more
    than one loss and one step for each batch, use `compare_loops`.

    Args:
        model: The `torch.nn.Module`. Half-precision parameters are widened to float32 on both sides.
        optimizer: Its optimizer, or a list of those that share it.
        torch_loss: `torch_loss(model, batch)` returns the loss, or `(loss, aux)`.
        jax_loss: `jax_loss(params, batch)` returns the loss, or `(loss, aux)`. It is compiled.
        opt: An `fo.Optimizer`, or any optax transformation. LBFGS cannot be compared.
        batches: One tree of arrays or tensors for each step. Each side gets it in its own form.
        scheduler: The torch scheduler, or a list of them, which is stepped after each step.
        before_step: Is called with the torch model between `backward()` and `step()`, to clip.
        params: The port's starting values, which are checked too. By default, copies of torch's.
        state: The state of `opt`. By default, `opt.init(params)`.
        layout: How the model maps to the JAX tree. By default `Layout(params)`, or else a flat dict.
        buffers: The port's tree of buffers, such as `batch_stats`, or a `Layout` of it. It starts with
            torch's values. The loss is then `jax_loss(params, batch, buffers)`, and its `aux` is or holds the
            new ones.
        value_and_grad: What the port applies to `jax_loss` to get the loss and the gradients for `opt`. By
            default, `fo.value_and_grad` for our optimizers and `jax.value_and_grad` for others.
        rtol: A further relative difference to accept in each loss, gradient, moment and update.
        waive: What need not be checked: subjects such as `"buffers"`, or globs of the tensors concerned.

    Examples:
        >>> import torch
        >>> from functional_optim import testing
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> def torch_loss(model, x):
        ...     return model(x).sum()
        >>> def jax_loss(params, x):
        ...     return jnp.sum(params["weight"] @ x + params["bias"])
        >>> batches = [torch.ones(2)]
        >>> report = testing.compare(model, optimizer, torch_loss, jax_loss, fo.sgd(lr=0.2), batches)
        >>> report.ok, report.step, report.cause
        (False, 1, 'hyperparameters')
    """
    NON_NEGATIVE("rtol", rtol)
    coverage = Coverage(waive)
    if not is_module(model) or not all(hasattr(x, "param_groups") for x in as_list(optimizer)):
        raise TypeError(
            f"The first arguments are {describe(model)} and {describe(optimizer)}; "
            "expected a torch.nn.Module and its optimizer."
        )
    if not (hasattr(opt, "init") and hasattr(opt, "update")):
        raise TypeError(f"opt is {describe(opt)}; expected an fo.Optimizer or an optax transformation.")
    weights, groups = read_weights(model), groups_of(optimizer)
    held = identify(groups, weights)
    if layout is None and params is not None:
        layout = Layout(params)
    layout = layout_or_flat(layout, weights)
    mapping = mapping_of(layout, weights)
    mapping.check_covers(held)
    params = filled(layout, mapping) if params is None else params
    real, half = precision_of(mapping, leaves_of(mapping, params))
    if half is not None:
        params, state = in_full_precision(params), in_full_precision(state)

    runs = TorchRuns((model, optimizer, scheduler), layout, real, torch_loss, before_step)
    tracked = None
    if buffers is not None:
        tracked = Buffers(runs.reference, buffers if isinstance(buffers, Layout) else Layout(buffers))
    port = JaxPort(jax_loss, bool(tracked), value_and_grad, opt, params, mapping)
    scheduled = {group.place for group, had_one in zip(groups, have_had_one(groups), strict=True) if had_one}
    are_scheduled = [place in scheduled for place in range(len(as_list(optimizer)))]
    gaps = Gaps(runs.reference, port, tracked, half, are_scheduled)
    lockstep = Lockstep(
        runs=runs,
        buffers=tracked,
        port=port,
        params=params,
        state=opt.init(params) if state is None else state,
        has_state=state is not None,
        is_widened=half is not None,
        rounding=Rounding(rtol),
        coverage=coverage,
        gaps=gaps,
    )
    with exact_products():
        finding, curves = _run(lockstep, runs.copy(), (plain_batch(batch, real) for batch in batches))
    lockstep.finish(is_complete=finding is None)
    ending = (
        f"After {len(curves) - 1} steps the parameters are {curves[-1].port:.2g} apart, and other rounding "
        f"moves torch's by {curves[-1].twin:.2g}."
    )
    return report_of(finding, curves, coverage, ending)


def _run(
    lockstep: Lockstep, free_twin: TorchRun, batches: Iterable[PyTree]
) -> tuple[Finding | None, list[Distances]]:
    """Judges each step until one differs. The port and a twin also train on their own, for the curves."""
    runs, port, params, state = lockstep.runs, lockstep.port, lockstep.params, lockstep.state
    buffers = lockstep.buffers.start if lockstep.buffers else None

    def measure() -> Distances:
        expected, ours, twin = runs.reference.values(), port.snapshot(params), free_twin.values()
        return Distances(
            max(distance(ours[label].param, value) for label, value in expected.items()),
            max(distance(twin[label], value) for label, value in expected.items()),
        )

    finding, curves = lockstep.start(), [measure()]
    for number, batch in enumerate(batches, start=1):
        if finding is None:
            finding = lockstep.step(number, batch)
        else:
            runs.train(runs.reference, batch, None)
        runs.train(free_twin, batch, Jitter(number))
        inputs = (batch, buffers) if lockstep.buffers else batch
        buffers = port.next_buffers(params, inputs) if lockstep.buffers else None
        _, grads = port.backward(params, inputs)
        params, state = port.step(params, grads, state)
        curves.append(measure())
    if len(curves) == 1:
        raise ValueError("batches is empty; expected at least one.")
    return finding, curves


def _typed_like(_: Callable[P, Report]) -> Callable[[Callable[..., Report]], Callable[P, Report]]:
    """A decorator that tells a type checker which arguments a function passes on."""
    return lambda function: function


@_typed_like(compare)
def assert_equivalent(*args: Any, **kwargs: Any) -> Report:
    """`compare`, for a test: raises AssertionError with the report's text unless the runs agree.

    It also raises for whatever could not be checked, unless `waive=` names it.

    Examples:
        >>> import torch
        >>> from functional_optim import testing
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> def torch_loss(model, x):
        ...     return model(x).sum()
        >>> def jax_loss(params, x):
        ...     return jnp.sum(params["weight"] @ x + params["bias"])
        >>> batches = [torch.ones(2)]
        >>> report = testing.assert_equivalent(model, optimizer, torch_loss, jax_loss, fo.sgd(0.1), batches)
    """
    __tracebackhide__ = True
    report = compare(*args, **kwargs)
    report.check()
    return report
