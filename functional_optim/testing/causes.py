"""Naming the usual causes of a difference. Each is named only if it accounts for the numbers."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jax.typing import ArrayLike

from functional_optim.base.messages import listing
from functional_optim.engine.options import Options
from functional_optim.interop.state.optimizer_options import plain
from functional_optim.testing.rounding import distance, magnitude
from functional_optim.testing.snapshot import Difference, Snapshot, widened

Cause: TypeAlias = Literal[
    "zeros-for-none",
    "none-for-zeros",
    "frozen",
    "conjugate",
    "transpose",
    "swap",
    "scale",
    "accumulation",
    "clipping",
    "hyperparameters",
    "precision",
    "batch-norm-momentum",
    "stale-buffer",
    "forward",
    "backward",
    "order",
    "draws",
    "average",
    "shape",
    "unknown",
]


class Diagnosis(NamedTuple):
    """A cause, and a sentence or two about it."""

    cause: Cause
    text: str


_BACKWARD = (
    "The losses agree, so look in the backward pass for a detach, a custom derivative, or a kink: at 0, abs, "
    "clamp, leaky_relu and norms have other derivatives in torch than in JAX. A slip in the forward pass "
    "shows in this way too, if the loss is not yet sensitive to it."
)
_MOST_TRIALS = 64


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What is known about the step in which a difference arose.

    Attributes:
        before: torch's run before the step.
        expected: torch's run after it.
        ours: The port's run after it.
        allowed: The distance that rounding explains in the quantity that differs.
        options: The torch group of each leaf, as the step found it.
        other_options: Says how the port's options for a leaf differ from torch's, as far as it can tell.
        port_rate: The `lr` at which torch would step a leaf as far as the port does, if that can be told.
        loss_with: The port's loss with some parameters replaced.
        advice_on_zeros: Says what the port must change so that a parameter's gradient is absent.
        has_state: Whether the user passed the optimizer's state.
    """

    before: Snapshot
    expected: Snapshot
    ours: Snapshot
    allowed: float = 0.0
    options: Mapping[str, Options] = dataclasses.field(default_factory=dict)
    other_options: Callable[[str], str] = lambda path: ""
    port_rate: Callable[[str], float | None] = lambda path: None
    loss_with: Callable[[Mapping[str, np.ndarray]], ArrayLike] = lambda values: np.nan
    advice_on_zeros: Callable[[str], str] = lambda path: ""
    has_state: bool = False

    def has_same_rate(self, path: str) -> bool | None:
        """Whether both optimizers step a leaf equally far on one gradient, or `None` if that is not known."""
        rate = self.port_rate(path)
        return None if rate is None else math.isclose(rate, plain(self.options[path]["lr"]), rel_tol=1e-9)


def diagnose(pair: Difference, evidence: Evidence) -> Diagnosis:
    """Explains a difference by what its kind of quantity usually suffers from."""
    by_kind = {"start": _of_start, "loss": _of_loss, "presence": _of_presence, "gradient": _of_gradient}
    return by_kind.get(pair.kind, _of_optimizer)(pair, evidence)


def _is_square(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.shape[0] == array.shape[1] > 1


def factor_between(array: ArrayLike, basis: ArrayLike, allowed: float) -> float | None:
    """The number `c` for which `array` is `c * basis`, if there is one."""
    array, basis = widened(array).ravel(), widened(basis).ravel()
    if not (np.isfinite(array).all() and np.isfinite(basis).all() and basis.any()):
        return None
    factor = float(np.vdot(basis, array).real / np.vdot(basis, basis).real)
    residue = distance(array, factor * basis)
    return factor if residue <= min(allowed * max(1, abs(factor)), magnitude(array) / 4) else None


def common_factor(
    our_loss: np.ndarray, their_loss: np.ndarray, our_grads: np.ndarray, their_grads: np.ndarray
) -> float | None:
    """The number by which both the loss and the gradients are multiples of torch's, if there is one."""
    share = 1e-4  # to which the gradients must fit, so a factor that is nearer to 1 says nothing
    factor = factor_between(our_grads, their_grads, share * magnitude(their_grads))
    if factor is None or abs(factor - 1) <= share or not their_loss:
        return None
    return factor if abs(factor - our_loss / their_loss) < 1e-2 * abs(factor - 1) else None


def times_as_large(factor: float) -> str:
    """Ends a sentence about a gradient that reaches the optimizer with a factor."""
    if abs(factor - 1) >= 1e-4:
        return f"reaches the optimizer {factor:.6g} times as large as in torch."
    return (
        f"reaches the optimizer 1{factor - 1:+.2g} times as large as in torch. torch's clipping adds 1e-6 to "
        "the norm, as fo.clip_grad_norm does, and optax's does not."
    )


def _of_start(pair: Difference, evidence: Evidence) -> Diagnosis:
    ours, theirs = pair.arrays
    if _is_square(ours) and distance(ours.T, theirs) <= evidence.allowed:
        return Diagnosis(
            "transpose", "It starts transposed. torch's Linear is (out, in), and Flax's Dense is (in, out)."
        )
    for path, leaf in evidence.expected.items():
        if leaf.param.shape == ours.shape and distance(ours, leaf.param) <= evidence.allowed:
            return Diagnosis("swap", f"It starts with the values that belong to {path!r}.")
    return Diagnosis(
        "unknown", "The runs start from other values. Leave out params=, and torch's are copied."
    )


def _of_loss(pair: Difference, evidence: Evidence) -> Diagnosis:
    our_loss, their_loss = pair.arrays
    squares = {path: leaf.param.T for path, leaf in evidence.before.items() if _is_square(leaf.param)}
    trials = [{path: value} for path, value in squares.items()][:_MOST_TRIALS]
    if len(squares) > 1:  # a port that has one matrix the wrong way round often has all of them so
        trials.append(squares)
    for trial in trials:
        if distance(evidence.loss_with(trial), their_loss) <= evidence.allowed:
            return Diagnosis(
                "transpose",
                f"The loss is right after transposing {listing(trial)}. Correct the model, or give the "
                "layout axes=.",
            )
    our_grads, their_grads = [], []
    for path, leaf in evidence.expected.items():
        if leaf.grad is not None and (grad := evidence.ours[path].grad) is not None:
            our_grads.append(grad.ravel())
            their_grads.append(leaf.grad.ravel())
    if our_grads:
        factor = common_factor(our_loss, their_loss, np.concatenate(our_grads), np.concatenate(their_grads))
        if factor is not None:
            return Diagnosis(
                "scale", f"The loss and its gradients are {factor:.6g} times torch's. Is a mean a sum?"
            )
    return Diagnosis("forward", "Both had the same parameters and batch, so the forward passes differ.")


def _of_presence(pair: Difference, evidence: Evidence) -> Diagnosis:
    if pair.found is None:
        if np.any(pair.arrays.expected):
            return Diagnosis(
                "frozen", "torch trains it, and in JAX it is frozen, cut off by stop_gradient, or unused."
            )
        return Diagnosis(
            "none-for-zeros",
            "JAX has None where torch has zeros. torch takes a real step on zeros: it decays the weight and "
            "the moments, and counts the step.",
        )
    if np.any(pair.found):
        return Diagnosis(
            "frozen", "In torch it is frozen or detached. Use fo.freeze or jax.lax.stop_gradient."
        )
    return Diagnosis(
        "zeros-for-none",
        "JAX has zeros where torch has None. torch skips such a parameter: no weight decay, no moment decay, "
        f"and no step counted. {evidence.advice_on_zeros(pair.path)}",
    )


def _of_gradient(pair: Difference, evidence: Evidence) -> Diagnosis:
    ours, theirs = pair.arrays
    if distance(np.conj(ours), theirs) <= evidence.allowed:
        return Diagnosis(
            "conjugate",
            "It is the conjugate of torch's. Apply jnp.conj to a gradient of jax.grad, and leave one of "
            "fo.grad as it is.",
        )
    if _is_square(ours) and distance(ours.T, theirs) <= evidence.allowed:
        return Diagnosis("transpose", "It is the transpose of torch's.")
    if ours.size > 1 and (factor := factor_between(ours, theirs, evidence.allowed)):
        return Diagnosis("scale", f"It is {factor:.6g} times torch's.")
    return Diagnosis("backward", _BACKWARD)


def _of_optimizer(pair: Difference, evidence: Evidence) -> Diagnosis:
    if pair.path not in evidence.options:
        return Diagnosis(
            "frozen", "The torch optimizer does not hold this parameter, and the JAX one moves it."
        )
    if others := evidence.other_options(pair.path):
        return Diagnosis("hyperparameters", others)
    if pair.name == "step":
        is_under_way = any(leaf.step for leaf in evidence.before.values()) and not evidence.has_state
        advice = " If torch has already trained, pass its state as state=." if is_under_way else ""
        return Diagnosis("unknown", f"The step counts differ.{advice}")
    if _is_along_gradient(pair, evidence) and evidence.has_same_rate(pair.path):
        return Diagnosis(
            "clipping",
            "Both had the same gradients and the same rate, and one side has scaled the gradients.",
        )
    if (fitted := fitted_options(pair, evidence)) is not None:
        return fitted
    shown = {}
    for name, value in _torch_options(pair, evidence).items():
        if isinstance(value, float | tuple) and name != "param_names":
            shown[name] = value
    text = "Both optimizers had the same gradients, so their options, clipping or formulas differ."
    return Diagnosis("hyperparameters", f"{text} torch has {shown}.")


def _is_along_gradient(pair: Difference, evidence: Evidence) -> bool:
    """Whether the sides are apart by a multiple of the gradient or its square, as another length leaves them.

    Adam's betas would do the same to one of its moments, so those are left to `_of_moments`.
    """
    gradient = evidence.expected[pair.path].grad
    if gradient is None or pair.name.startswith("exp_avg") or not pair.is_comparable:
        return False
    gap = widened(pair.arrays.found) - pair.arrays.expected
    if gap.size < 2 or gap.shape != gradient.shape:
        return False
    return any(factor_between(gap, widened(gradient) ** power, evidence.allowed) for power in (1, 2))


def _torch_options(pair: Difference, evidence: Evidence) -> Options:
    return {name: plain(value) for name, value in evidence.options[pair.path].items()}


def fitted_options(pair: Difference, evidence: Evidence) -> Diagnosis | None:
    """The option or the clipping that accounts for a difference in an update or in Adam's moments."""
    options = _torch_options(pair, evidence)
    ours, theirs = pair.arrays
    if ours.shape != theirs.shape or ours.size < 2:
        return None
    if pair.name == "param" and "lr" in options:
        return _of_update(pair, evidence, options)
    if pair.name in ("exp_avg", "exp_avg_sq") and "betas" in options:
        return _of_moments(pair, evidence, options)
    return None


def _of_moments(pair: Difference, evidence: Evidence, options: Options) -> Diagnosis | None:
    ours, theirs = pair.arrays
    before, expected = evidence.before[pair.path], evidence.expected[pair.path]
    port_slots = evidence.ours[pair.path].slots

    def intake(name: str, kept: float) -> float | None:
        """How much the port added to `kept` times the old moment, as a multiple of what torch added."""
        if name not in port_slots or name not in expected.slots:
            return None
        old = kept * before.slots.get(name, np.zeros(()))
        allowed = evidence.allowed * magnitude(expected.slots[name]) / (magnitude(theirs) or 1)
        return factor_between(port_slots[name] - old, expected.slots[name] - old, allowed)

    beta1, beta2 = options["betas"][:2]
    first, second = intake("exp_avg", beta1), intake("exp_avg_sq", beta2)
    # A factor on the gradient shows in the first moment, and its square in the second.
    if first and second and np.isclose(first * first, second, rtol=1e-3):
        return Diagnosis("clipping", f"The gradient {times_as_large(first)}")
    index = ("exp_avg", "exp_avg_sq").index(pair.name)
    beta = options["betas"][index]
    if ratio := intake(pair.name, 1.0):
        return Diagnosis(
            "hyperparameters", f"betas[{index}] acts as {1 - ratio * (1 - beta):.6g}; torch has {beta:.6g}."
        )
    if index == 0 and (extra := factor_between(ours - theirs, before.param, evidence.allowed)):
        return Diagnosis(
            "hyperparameters",
            f"The L2 penalty in the gradient is {extra / (1 - beta):+.4g} from torch's. "
            "Adam adds weight_decay to the gradient; AdamW does not.",
        )
    return None


def _of_update(pair: Difference, evidence: Evidence, options: Options) -> Diagnosis | None:
    ours, theirs = pair.arrays
    start, lr = widened(evidence.before[pair.path].param), options["lr"]
    if not np.any(ours - start):
        return Diagnosis(
            "hyperparameters", f"JAX does not move it, as if it were masked or lr were 0; torch has {lr:.6g}."
        )
    if not lr and not np.any(theirs - start):
        rate = evidence.port_rate(pair.path)
        found = f"lr acts as {rate:.6g}" if rate else "lr is not 0 in the port"
        return Diagnosis("hyperparameters", f"{found}; torch has 0. Is the port's warm-up a step ahead?")
    if ratio := factor_between(ours - start, theirs - start, evidence.allowed):
        if abs(ratio - 1) < 1e-6:
            return Diagnosis(
                "hyperparameters",
                f"The update is 1{ratio - 1:+.2g} times torch's. Either the schedule is another, or the rate "
                "was rounded to float32, as optax's schedules do. To tell which, compute it in float64.",
            )
        return Diagnosis(
            "hyperparameters",
            f"The update is {ratio:.6g} times torch's, as if lr were {ratio * lr:.6g} and not {lr:.6g}.",
        )
    if lr and (shrink := factor_between(widened(theirs) - ours, start, evidence.allowed)):
        decay = options.get("weight_decay", 0.0)
        text = f"weight_decay acts as {decay + shrink / lr:.2g}; torch has {decay:.6g}."
        if decay and options.get("momentum"):
            text += " Or the port adds it on the other side of the momentum."
        return Diagnosis("hyperparameters", text)
    return None
