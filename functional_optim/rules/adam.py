"""Adam and AdamW, as PyTorch and as Apex define them."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal, Unpack

import jax
import jax.numpy as jnp

from functional_optim.base.types import Hyperparameter, Slots
from functional_optim.engine.constructor import Common, KeywordOnly, build, constructor
from functional_optim.engine.optimizer import Optimizer, config_of, from_config
from functional_optim.engine.options import (
    BELOW_ONE,
    NON_NEGATIVE,
    Domain,
    Options,
    boolean,
    one_of,
    tuple_of,
)
from functional_optim.engine.rule import Coefficients, Rule, SlotKind
from functional_optim.rules.arithmetic import (
    Number,
    below_one,
    bias_correction,
    decays,
    is_off,
    lerp,
    sqrt,
    with_l2,
    zeros,
)


class Adam(Rule):
    """Kingma and Ba's Adam, https://arxiv.org/abs/1412.6980.

    Its options include AdamW's decay, and Reddi et al.'s AMSGrad, https://openreview.net/forum?id=ryQu7f-RZ.
    """

    kernel = "adam"
    domains: ClassVar[Mapping[str, Domain]] = {
        "lr": NON_NEGATIVE,
        "betas": tuple_of(BELOW_ONE, BELOW_ONE),
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "amsgrad": boolean,
        "maximize": boolean,
        "decoupled_weight_decay": boolean,
    }

    def init(self, param: jax.Array, options: Options) -> Slots:
        if options.get("amsgrad"):  # FusedAdam and SparseAdam have no such option
            return zeros(param, "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return zeros(param, "exp_avg", "exp_avg_sq")

    def slot_kinds(self, options: Options) -> dict[str, SlotKind]:
        kinds: dict[str, SlotKind] = {"exp_avg": "first moment", "exp_avg_sq": "second moment"}
        if options.get("amsgrad"):
            kinds["max_exp_avg_sq"] = "running maximum"
        return kinds

    def coefficients(self, options: Options, step: jax.Array, scalars: Slots) -> dict[str, Number]:
        return adam_coefficients(options, step, decoupled=options["decoupled_weight_decay"])

    def needs_params(self, options: Options) -> bool:
        return decays(options)

    def update(
        self, param: jax.Array, grad: jax.Array, slots: Slots, c: Coefficients
    ) -> tuple[jax.Array, Slots]:
        m, v = moments(with_l2(grad, param, c.l2), slots, c)
        new_slots = {"exp_avg": m, "exp_avg_sq": v}
        if "max_exp_avg_sq" in slots:
            v = jnp.maximum(slots["max_exp_avg_sq"], v)
            new_slots["max_exp_avg_sq"] = v
        # As in torch, eps is added after the bias correction.
        denominator = sqrt(v) * c.root_correction + c.eps
        return param * c.shrink - c.step_size * m / denominator, new_slots


class AdamW(Adam):
    """Adam with Loshchilov and Hutter's decoupled weight decay, https://arxiv.org/abs/1711.05101."""

    kernel = "adam"  # not inherited, since a subclass may compute something else

    def coefficients(self, options: Options, step: jax.Array, scalars: Slots) -> dict[str, Number]:
        return adam_coefficients(options, step, decoupled=True)


class FusedAdam(Adam):
    """Adam, with the names that Apex gives its options: https://nvidia.github.io/apex/optimizers.html."""

    kernel = "adam"
    domains: ClassVar[Mapping[str, Domain]] = {
        **Adam.domains,
        "bias_correction": boolean,
        "adam_w_mode": boolean,
        "step_count": one_of("per_parameter", "per_group"),
    }

    def coefficients(self, options: Options, step: jax.Array, scalars: Slots) -> dict[str, Number]:
        return adam_coefficients(options, step, options["adam_w_mode"], corrected=options["bias_correction"])

    def counts_absent_steps(self, options: Options) -> bool:
        return options["step_count"] == "per_group"


def moments(grad: jax.Array, slots: Slots, c: Coefficients) -> tuple[jax.Array, jax.Array]:
    """The new first and second moment. `c` holds `adam_coefficients`."""
    first = lerp(slots["exp_avg"], grad, c.weight1)
    second = c.beta2 * slots["exp_avg_sq"] + c.weight2 * grad * grad
    return first, second


def adam_coefficients(
    options: Options, step: jax.Array, decoupled: bool, corrected: bool = True
) -> dict[str, Number]:
    """The numbers in Adam's update. The CPU kernel reads them under these names."""
    lr, decay = options["lr"], options["weight_decay"]
    beta1, beta2 = map(below_one, options["betas"])
    return {
        "l2": 0.0 if decoupled else decay,
        "shrink": 1 - lr * decay if decoupled and not is_off(decay) else 1.0,
        "weight1": 1 - beta1,
        "beta2": beta2,
        "weight2": 1 - beta2,
        "step_size": lr / bias_correction(beta1, step) if corrected else lr,
        "root_correction": 1 / jnp.sqrt(bias_correction(beta2, step)) if corrected else 1.0,
    }


@constructor
def adam(
    lr: Hyperparameter = 1e-3,
    betas: tuple[Hyperparameter, Hyperparameter] = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    **common: Unpack[Common],
) -> Optimizer:
    """`torch.optim.Adam`. `Optimizer` describes the arguments that all constructors share.

    Args:
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: Added to the root of the corrected second moment.
        weight_decay: An L2 penalty, added to the gradient.
        amsgrad: Divides by the largest second moment so far.
        maximize: Ascends instead of descending.
        decoupled_weight_decay: Shrinks the parameter instead of adding a penalty, as AdamW does.

    Examples:
        >>> opt = fo.adam(lr=3e-4, betas=(0.9, 0.98), max_grad_norm=1.0)
    """
    return build(
        Adam(),
        common,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
        decoupled_weight_decay=decoupled_weight_decay,
    )


@constructor
def adamw(
    lr: Hyperparameter = 1e-3,
    betas: tuple[Hyperparameter, Hyperparameter] = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    **common: Unpack[Common],
) -> Optimizer:
    """`torch.optim.AdamW`: `adam`, but each step first multiplies the parameter by `1 - lr * weight_decay`.

    `Optimizer` describes the arguments that all constructors share.

    Args:
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: Added to the root of the corrected second moment.
        weight_decay: The decoupled weight decay.
        amsgrad: Divides by the largest second moment so far.
        maximize: Ascends instead of descending.

    Examples:
        >>> opt = fo.adamw(lr=0.1, weight_decay=0.0)
        >>> params = {"used": jnp.ones(()), "idle": jnp.ones(())}
        >>> params, state = opt.step(params, {"used": 1.0, "idle": None}, opt.init(params))
        >>> {name: round(float(value), 4) for name, value in params.items()}
        {'idle': 1.0, 'used': 0.9}
    """
    return build(
        AdamW(),
        common,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
    )


@constructor
def fused_adam(
    lr: Hyperparameter = 1e-3,
    bias_correction: bool = True,
    betas: tuple[Hyperparameter, Hyperparameter] = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: Hyperparameter = 0.0,
    amsgrad: bool = False,
    set_grad_none: bool = True,
    capturable: bool = False,
    master_weights: bool | Literal["compact"] = False,
    *,
    step_count: Literal["per_parameter", "per_group"] = "per_parameter",
    **common: Unpack[KeywordOnly],
) -> Optimizer:
    """Apex's `FusedAdam`, on the same one-pass paths as `adamw`.

    Args:
        lr: The learning rate.
        bias_correction: Corrects the bias that the moments have from starting at zero.
        betas: The decay rates of the first and second moments.
        eps: Added to the root of the corrected second moment.
        adam_w_mode: Decouples the weight decay; otherwise it is an L2 penalty.
        weight_decay: The strength of the weight decay.
        amsgrad: Must be false, as in Apex.
        set_grad_none: What `opt.zero_grad(grads)` does when it is not given `set_to_none`.
        capturable: Has no effect: every step can be compiled.
        master_weights: Keeps and updates a float32 copy of each half-precision parameter.
        step_count: `"per_parameter"` counts as PyTorch does. `"per_group"` counts as Apex does: also for
            leaves whose gradient is absent.

    Examples:
        >>> opt = fo.fused_adam(lr=1e-3, weight_decay=0.01, set_grad_none=False)
    """
    if amsgrad:
        raise RuntimeError("amsgrad is True, which FusedAdam does not offer; use fo.adamw(amsgrad=True).")
    shared: Common = {**common, "master_weights": master_weights}
    optimizer = build(
        FusedAdam(),
        shared,
        lr=lr,
        bias_correction=bias_correction,
        betas=betas,
        eps=eps,
        adam_w_mode=adam_w_mode,
        weight_decay=weight_decay,
        step_count=step_count,
    )
    set_to_none = boolean("set_grad_none", set_grad_none)
    return from_config(dataclasses.replace(config_of(optimizer), set_to_none=set_to_none))
