"""Running a torch model and its JAX port side by side."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from functional_optim.base.messages import describe, listing
from functional_optim.base.paths import PyTree, flatten
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.options import NON_NEGATIVE
from functional_optim.gradients import differentiation
from functional_optim.interop.layout import Layout, filled, layout_or_flat, leaves_of
from functional_optim.interop.param_groups import read_groups
from functional_optim.interop.reading import linked
from functional_optim.interop.tensor_mapping import Link
from functional_optim.interop.tensors import to_numpy
from functional_optim.interop.weights import class_names, read_weights
from functional_optim.testing.lockstep import Finding, Lockstep
from functional_optim.testing.report import Report
from functional_optim.testing.rounding import Rounding, distance
from functional_optim.testing.runs import JaxPort, TorchRun, plain_batch

_WHAT = {"start": "the parameters", "presence": "a gradient's presence", "state": "the optimizer's state"}


def compare(
    model: Any,
    optimizer: Any,
    torch_loss: Callable[[Any, Any], Any],
    jax_loss: Callable[[PyTree, Any], Any],
    opt: Any,
    batches: Iterable[Any],
    *,
    scheduler: Any = None,
    before_step: Callable[[Any], Any] | None = None,
    params: PyTree = None,
    state: Any = None,
    layout: Layout | None = None,
    value_and_grad: Callable[..., Any] | None = None,
    rtol: float = 0.0,
) -> Report:
    """Trains copies of a torch model and its port on the same batches, and reports where they first differ.

    No argument is changed. A difference counts only if it is well beyond the distance between torch's own
    float32 and float64 results.

    Args:
        model: The `torch.nn.Module`, in float32 or float64.
        optimizer: Its optimizer.
        torch_loss: `torch_loss(model, batch)` returns the loss.
        jax_loss: `jax_loss(params, batch)` returns the loss. It is compiled.
        opt: One of our optimizers, or any optax transformation.
        batches: One tree of arrays or tensors for each step. Each side gets it in its own form.
        scheduler: The torch scheduler, which is stepped after each step.
        before_step: Is called with the torch model between `backward()` and `step()`, to clip.
        params: The port's starting values, which are checked too. By default, copies of torch's.
        state: The state of `opt`. By default, `opt.init(params)`.
        layout: How the model maps to the JAX tree. By default `Layout(params)`, or else a flat dict.
        value_and_grad: What the port applies to `jax_loss` to get the loss and the gradients for `opt`. By
            default, `fo.value_and_grad` for our optimizers and `jax.value_and_grad` for others.
        rtol: A further relative difference to accept in each loss, gradient, moment and update.
    """
    NON_NEGATIVE("rtol", rtol)
    if "Module" not in class_names(model) or not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"The first arguments are {describe(model)} and {describe(optimizer)}; "
            "expected a torch.nn.Module "
            "and its optimizer."
        )
    if not (hasattr(opt, "init") and hasattr(opt, "update")):
        raise TypeError(f"opt is {describe(opt)}; expected one of our optimizers or an optax transformation.")
    weights = read_weights(model)
    layout = Layout(params) if layout is None and params is not None else layout_or_flat(layout, weights)
    groups = read_groups(optimizer, weights)
    links = list(linked(layout, weights, groups).values())
    params = filled(layout, links) if params is None else params
    real = _precision(links, leaves_of(links, params))
    other = np.dtype(np.float64 if real == np.float32 else np.float32)
    reference, twin, free_twin = (
        TorchRun((model, optimizer, scheduler), layout, dtype) for dtype in (real, other, other)
    )
    default = differentiation.value_and_grad if isinstance(opt, Optimizer) else jax.value_and_grad
    port = JaxPort((value_and_grad or default)(jax_loss), opt)
    state = opt.init(params) if state is None else state
    rounding = Rounding(real, max(rtol, *(group.record.rtol for group in groups)))
    lockstep = Lockstep(reference, twin, torch_loss, before_step, port, params, state, rounding)

    def measure() -> tuple[float, float]:
        expected = reference.values()
        return _farthest(flatten(params).by_path(), expected), _farthest(free_twin.values(), expected)

    finding, curves = lockstep.start(), [measure()]
    for number, raw in enumerate(batches, start=1):
        batch = plain_batch(raw, real)
        free = [free_twin] if finding is None else [free_twin, reference]
        finding = finding or lockstep.step(number, batch)
        for run in free:
            run.backward(torch_loss, batch)
            run.step(before_step)
        params, state = port.step(params, port.backward(params, batch)[1], state)
        curves.append(measure())
    if len(curves) == 1:
        raise ValueError("batches is empty; expected at least one.")
    distances, noise = zip(*((ours, own * rounding.scale) for ours, own in curves), strict=True)
    return _report(distances, noise, finding, lockstep.harmless)


def assert_equivalent(*args: Any, **kwargs: Any) -> Report:
    """`compare`, for a test: raises AssertionError with the report's text unless the runs agree."""
    __tracebackhide__ = True
    report = compare(*args, **kwargs)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def _precision(links: list[Link], leaves: list[Any]) -> np.dtype:
    dtypes = [to_numpy(link.weight.tensor.new_zeros(())).dtype for link in links]
    real = np.zeros((), dtypes[0]).real.dtype
    for link, leaf, dtype in zip(links, leaves, dtypes, strict=True):
        if real not in (np.float32, np.float64) or np.zeros((), dtype).real.dtype != real:
            raise TypeError(
                f"torch's {link.weight.name!r} is {dtype}; expected all parameters in float32 or all in "
                "float64. Half precision would hide faults: compare model.float()."
            )
        if (jax.numpy.result_type(leaf), np.shape(leaf)) != (dtype, link.shape):
            raise TypeError(
                f"The parameter {link.path!r} is {describe(leaf)}; expected {dtype}{list(link.shape)}, like "
                "torch's. JAX has float64 only under jax_enable_x64."
            )
    return real


def _farthest(found: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    return max(distance(found[path], value) for path, value in expected.items())


def _report(
    distances: tuple[float, ...],
    noise: tuple[float, ...],
    finding: Finding | None,
    harmless: dict[str, Finding],
) -> Report:
    end = (
        f"After {len(distances) - 1} steps the parameters are {distances[-1]:.2g} apart, and torch's own "
        f"rounding comes to {noise[-1]:.2g}."
    )
    if finding is None:
        lines = ["The runs agree: every step is torch's, up to rounding.", end]
        if paths := [path for path, found in harmless.items() if found.kind == "presence"]:
            lines.append(
                f"The gradients of {listing(paths)} differed in presence, with no effect in these steps."
            )
        return Report(distances, noise, message="\n".join(lines))
    what = _WHAT.get(finding.kind, f"the {finding.kind}")
    when = f"at step {finding.step}" if finding.step else "before any step"
    message = f"The runs first differ {when}, in {what}.\n{finding.message}\n{end}"
    return Report(distances, noise, finding.step, finding.kind, finding.path, finding.cause, message)
